//! The real proxy updates simulated devices, whose updater is the real one.

use std::fs;

use anyhow::Result;
use bartizan_abi::detail::Detail;
use bartizan_abi::identity::Identity;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_fakes::board::Hardware;
use bartizan_fakes::device::{Running, Simulated};
use bartizan_harness::proxy::{Proxy, eventually};
use serde_json::Value;

use crate::rig::{Sample, start};

/// The devices `d0` and on, in the group `site`, which all run release 1.
pub struct Fleet {
    devices: Vec<(Identity, Running)>,
    proxy: Proxy,
}

fn connect(proxy: &Proxy, identity: &Identity, hardware: &mut Hardware) -> Result<Running> {
    Running::connect(
        Simulated::of_release(identity, start(hardware)?)?,
        proxy.address,
    )
}

impl Fleet {
    fn new(count: usize) -> Result<Self> {
        let mut proxy = Proxy::new()?;
        for version in [1, 2] {
            Sample::new(version).write(&proxy.folder().join(format!("{version}.bundle")))?;
        }
        let identities = (0..count).map(|number| proxy.provision(&format!("d{number}")));
        let identities = identities.collect::<Result<Vec<_>>>()?;
        Self::configure(&proxy, count, "bundle = '1.bundle'")?;
        proxy.start()?;
        let mut devices = Vec::new();
        for identity in identities {
            let running = connect(&proxy, &identity, &mut Sample::new(1).card())?;
            devices.push((identity, running));
        }
        let fleet = Self { devices, proxy };
        fleet.wait_for_stages(&vec!["updated"; count])?;
        for number in 0..count {
            fleet.wait_for_state(number, "admitted")?;
        }
        Ok(fleet)
    }

    pub fn configure(proxy: &Proxy, count: usize, group: &str) -> Result<()> {
        let entry = |n| {
            format!("[device.d{n}]\nkeys = 'd{n}.key'\nsockets = ['d{n}.device', 'd{n}.uplink']\n")
        };
        proxy.configure(&format!(
            "[defaults]\ngroup = 'site'\ninterval = '50ms'\ntimeout = '1h'\nmax_check_age = '1h'\n\
             run_timeout = '1h'\n[group.site]\n{group}\n{}",
            String::from_iter((0..count).map(entry))
        ))
    }

    /// Gives the group release 2, with these further `keys`.
    fn release(&self, keys: &str) -> Result<()> {
        let group = format!("bundle = ['1.bundle', '2.bundle']\n{keys}");
        Self::configure(&self.proxy, self.devices.len(), &group)?;
        self.proxy.run("reload").map(drop)
    }

    fn status(&self, number: usize) -> Result<Value> {
        self.proxy.json(&format!("status d{number}"))
    }

    fn wait_for_state(&self, number: usize, state: &str) -> Result<()> {
        eventually(state, || {
            Ok((self.status(number)?["state"] == state).then_some(()))
        })
    }

    fn wait_for_stages(&self, stages: &[&str]) -> Result<()> {
        eventually(&format!("the stages {stages:?}"), || {
            let all = self.proxy.json("status")?;
            let is_at =
                |(n, stage): (usize, &&str)| all["devices"][n]["update"]["stage"] == **stage;
            Ok(stages.iter().enumerate().all(is_at).then_some(()))
        })
    }

    /// Waits until a device is told to try its update, and returns its board, readied for that.
    fn await_order(&mut self, number: usize) -> Result<Hardware> {
        let running = &mut self.devices[number].1;
        eventually("the order to try", || {
            let mut device = running.lock();
            let booted = device.state.release.as_mut().unwrap();
            if !booted.updater.is_restarting() {
                return Ok(None);
            }
            booted.updater.prepare_trial(&mut booted.hardware)?;
            Ok(Some(booted.hardware.clone()))
        })
    }

    /// Likewise, and has its Linux shut down cleanly.
    fn shut_down(&mut self, number: usize) -> Result<Hardware> {
        let hardware = self.await_order(number)?;
        let running = &mut self.devices[number].1;
        running.lock().state.status.reference = false;
        running.send(|device| device.tell(ManagementResponse::ShutdownNotice))?;
        eventually("a dismissal", || {
            Ok(running
                .lock()
                .state
                .requests
                .contains(&ManagementRequest::ShutdownStored)
                .then_some(()))
        })?;
        running.hang_up();
        Ok(hardware)
    }

    fn boot(&mut self, number: usize, mut hardware: Hardware) -> Result<()> {
        let (identity, running) = &mut self.devices[number];
        *running = connect(&self.proxy, identity, &mut hardware)?;
        Ok(())
    }

    fn succeed(&mut self, number: usize) -> Result<()> {
        let hardware = self.shut_down(number)?;
        self.boot(number, hardware)
    }

    fn fail(&mut self, number: usize) -> Result<()> {
        let mut trial = start(&mut self.shut_down(number)?)?;
        trial
            .updater
            .give_up(Detail::new("<b>no root</b>"), &mut trial.hardware)?;
        self.boot(number, trial.hardware)
    }

    fn hardware(&self, number: usize) -> Hardware {
        self.devices[number]
            .1
            .lock()
            .state
            .release
            .as_ref()
            .unwrap()
            .hardware
            .clone()
    }

    fn page(&self) -> Result<String> {
        Ok(self.proxy.http("GET /", &self.proxy.bearer()?)?.1)
    }
}

#[test]
fn a_few_go_first_and_the_rest_follow_with_no_quarantine() -> Result<()> {
    let mut fleet = Fleet::new(4)?;
    fleet.release("rollout = { first = 1, at_once = 2 }")?;
    fleet.wait_for_stages(&["trying", "waiting", "waiting", "waiting"])?;
    fleet.succeed(0)?;
    fleet.wait_for_stages(&["updated", "trying", "trying", "waiting"])?;
    let progress = "The rollout of release 2 to site goes on: 1 of 4 updated, 2 under way";
    eventually(progress, || {
        Ok(fleet.proxy.run("status")?.contains(progress).then_some(()))
    })?;
    assert!(fleet.page()?.contains(progress));
    (1..4).try_for_each(|number| fleet.succeed(number))?;
    fleet.wait_for_stages(&["updated"; 4])?;
    assert_eq!(start(&mut fleet.hardware(3))?.version, 2);
    assert!(!fleet.proxy.log().concat().contains("quarantined"));
    Ok(())
}

#[test]
fn a_fall_back_stops_the_rollout_across_a_restart_until_an_operator_tries_again() -> Result<()> {
    let mut fleet = Fleet::new(2)?;
    fleet.release("rollout = { first = 0, at_once = 1 }")?;
    fleet.fail(0)?;
    fleet.proxy.expect("release 2 fell back: <b>no root</b>")?;
    fleet
        .proxy
        .expect("The rollout of release 2 to site has stopped")?;
    fleet.wait_for_state(0, "admitted")?;
    let page = fleet.page()?;
    assert!(page.contains("no root") && !page.contains("<b>no root"));

    fleet.proxy.start()?;
    for (_, running) in &mut fleet.devices {
        running.reconnect(fleet.proxy.address)?;
    }
    fleet.proxy.expect("has stopped")?;
    fleet.wait_for_state(1, "admitted")?;
    fleet.wait_for_stages(&["fell-back", "waiting"])?;
    fleet.proxy.run("update d0")?;
    fleet.wait_for_stages(&["trying", "waiting"])?;
    assert!(fleet.proxy.run("status")?.contains("has stopped"));
    (0..2).try_for_each(|number| fleet.succeed(number))?;
    fleet.wait_for_stages(&["updated"; 2])
}

#[test]
fn a_trial_that_is_not_what_was_signed_is_never_committed() -> Result<()> {
    let mut fleet = Fleet::new(1)?;
    fleet.release("")?;
    let mut trial = start(&mut fleet.shut_down(0)?)?;
    // This becomes its kernel's digest.
    trial.version = 9;
    let (identity, running) = &mut fleet.devices[0];
    *running = Running::connect(Simulated::of_release(identity, trial)?, fleet.proxy.address)?;
    fleet.proxy.expect("quarantined: attestation failed")?;
    let hardware = fleet.hardware(0);
    fleet.devices[0].1.hang_up();
    fleet.boot(0, hardware)?;
    fleet.wait_for_stages(&["fell-back"])
}

#[test]
fn a_quarantined_device_is_cured_by_an_update_only_if_that_is_ordered_and_works() -> Result<()> {
    let mut fleet = Fleet::new(1)?;
    fleet.devices[0].1.send(Simulated::tamper)?;
    fleet.wait_for_state(0, "quarantined")?;
    fleet.release("")?;
    fleet.wait_for_stages(&["held"])?;

    fleet.proxy.run("update d0")?;
    fleet.fail(0)?;
    fleet.wait_for_stages(&["fell-back"])?;
    assert_eq!(fleet.status(0)?["state"], "quarantined");

    fleet.proxy.run("update d0")?;
    fleet.succeed(0)?;
    fleet.wait_for_stages(&["updated"])?;
    fleet.wait_for_state(0, "admitted")
}

#[test]
fn a_transfer_goes_on_after_a_break_and_a_refusal_is_shown() -> Result<()> {
    let mut fleet = Fleet::new(1)?;
    let set_busy = |fleet: &Fleet, is_busy| {
        fleet.devices[0]
            .1
            .lock()
            .state
            .release
            .as_mut()
            .unwrap()
            .hardware
            .is_busy = is_busy;
    };
    set_busy(&fleet, true);
    fleet.release("")?;
    fleet.wait_for_stages(&["receiving"])?;
    fleet.devices[0].1.reconnect(fleet.proxy.address)?;
    fleet.proxy.expect("release 2 was cut off at 0%")?;
    set_busy(&fleet, false);
    fleet.succeed(0)?;
    fleet.wait_for_stages(&["updated"])?;

    Sample::new(3)
        .with(|it| it.name = "fan")
        .write(&fleet.proxy.folder().join("3.bundle"))?;
    Fleet::configure(&fleet.proxy, 1, "bundle = ['2.bundle', '3.bundle']")?;
    fleet.proxy.run("reload")?;
    fleet.wait_for_stages(&["refused"])?;
    let status = fleet.proxy.run("status")?;
    assert!(
        status.contains("it is for another board or system"),
        "{status}"
    );
    Ok(())
}

#[test]
fn a_file_that_would_strand_a_device_or_holds_a_damaged_bundle_is_not_applied() -> Result<()> {
    let mut fleet = Fleet::new(1)?;
    let path = fleet.proxy.folder().join("2.bundle");
    let whole = fs::read(&path)?;
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        bytes
    };
    Fleet::configure(&fleet.proxy, 1, "bundle = '2.bundle'")?;
    let refusal = format!("{:#}", fleet.proxy.run("reload").unwrap_err());
    assert!(refusal.contains("it runs release 1"), "{refusal}");
    for (bytes, cause) in [
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (flipped(200), "altered"),
        (flipped(bartizan_abi::bundle::HEAD + 1), "altered"),
        ([&whole[..], b"\n"].concat(), "added at its end"),
        (Vec::new(), "not a bundle"),
    ] {
        fs::write(&path, bytes)?;
        let refusal = format!("{:#}", fleet.release("").unwrap_err());
        assert!(refusal.contains(cause), "{refusal}");
    }
    fs::write(&path, flipped(whole.len() - 1))?;
    let refusal = format!("{:#}", fleet.proxy.run("check proxy.toml").unwrap_err());
    assert!(
        refusal.contains("release 2 of \"d0\": it has been altered"),
        "{refusal}"
    );
    fleet.release("")?;
    fleet
        .proxy
        .expect("it has been altered since it was signed")?;
    fleet.wait_for_stages(&["refused"])?;
    fleet.wait_for_state(0, "admitted")
}

#[test]
fn a_linux_that_has_to_be_reset_under_it_is_judged_by_its_card() -> Result<()> {
    let mut fleet = Fleet::new(2)?;
    fleet.release("rollout = { first = 0, at_once = 2 }")?;
    for number in 0..2 {
        fleet.await_order(number)?;
        fleet.devices[number].1.hang_up();
    }
    {
        let mut device = fleet.devices[1].1.lock();
        device.tamper();
        device.state.store()?;
    }
    (0..2).try_for_each(|number| fleet.boot(number, fleet.hardware(number)))?;
    fleet.wait_for_state(1, "quarantined")?;
    assert_eq!(start(&mut fleet.hardware(1))?.version, 1);
    fleet.wait_for_stages(&["updated"])?;
    fleet.wait_for_state(0, "admitted")
}
