//! What the proxy makes of a boot that follows a power cut. Each release has the real backlog, on a card
//! in memory.

use std::fs;

use anyhow::Result;
use bartizan_abi::card::{BACKLOG, SECTOR};
use bartizan_abi::identity::Identity;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::monitor::Release;
use bartizan_fakes::board::{Booted, Hardware};
use bartizan_fakes::device::{DeviceState, FINDING, Running, Simulated};
use bartizan_harness::proxy::{Proxy, eventually};
use zerocopy::FromZeros;

use crate::{DEFAULTS, assert_stands, entry};

/// The digest of the one program in the allow-list is all this byte.
const KNOWN: u8 = 5;
const UNKNOWN_PROGRAM: &str = "attestation failed: an earlier boot ran /bin/odd (sha256 0909";
const UNCLEAN: &str = "a new boot followed no clean shutdown, so";
const GAP: &str = "attestation failed: the card cannot show all the programs";

/// A proxy, and its one device `pump`.
struct Site {
    proxy: Proxy,
    identity: Identity,
    device: Running,
}

fn boot(identity: &Identity, mut card: Hardware) -> Result<Simulated> {
    let release = |_: &[u8]| Release {
        version: 1,
        ..Release::new_zeroed()
    };
    Simulated::of_release(identity, Booted::start(&mut card, [0; _], release)?)
}

fn card_of(state: &mut DeviceState) -> &mut Hardware {
    &mut state.release.as_mut().unwrap().hardware
}

/// Runs an unknown program after more known ones than the card holds.
fn flood(state: &mut DeviceState) {
    (0..1000).for_each(|number| state.measure(&format!("/{number:01000}"), KNOWN));
    state.measure("/bin/odd", 9);
}

/// Runs an unknown program after so many known ones that it takes several responses to reach it.
fn run_unknown(state: &mut DeviceState) {
    (0..300).for_each(|number| state.measure(&format!("/bin/{number}"), KNOWN));
    state.measure("/bin/odd", 9);
}

impl Site {
    /// One whose device has been admitted, and has these further `keys`.
    fn new(keys: &str) -> Result<Self> {
        Self::with(&format!("{DEFAULTS}allow = 'allow'\n"), keys)
    }

    fn with(defaults: &str, keys: &str) -> Result<Self> {
        let mut proxy = Proxy::new()?;
        let identity = proxy.provision("pump")?;
        let allowed = format!("{}  /known\n", hex::encode([KNOWN; 32]));
        fs::write(proxy.folder().join("allow"), allowed)?;
        proxy.configure(&format!("{defaults}{}{keys}", entry("pump")))?;
        proxy.start()?;
        let device = Running::connect(boot(&identity, Hardware::new(false))?, proxy.address)?;
        proxy.expect("pump: admitted")?;
        Ok(Self {
            proxy,
            identity,
            device,
        })
    }

    /// Has Linux withhold the link and do something `unseen`. Returns the card as the cut leaves it.
    fn cut(&mut self, unseen: impl FnOnce(&mut Simulated)) -> Result<Hardware> {
        self.device.hang_up();
        let mut device = self.device.lock();
        unseen(&mut device);
        device.state.store()?;
        Ok(card_of(&mut device.state).clone())
    }

    fn connect(&mut self, device: Simulated) -> Result<()> {
        self.device = Running::connect(device, self.proxy.address)?;
        Ok(())
    }

    fn power_on(&mut self, card: Hardware) -> Result<()> {
        self.connect(boot(&self.identity, card)?)
    }

    fn power_cycle(&mut self, unseen: impl FnOnce(&mut Simulated)) -> Result<()> {
        let card = self.cut(unseen)?;
        self.power_on(card)
    }

    /// A boot of `card` that the proxy never hears of.
    fn hide_boot(&self, card: Hardware, run: fn(&mut DeviceState)) -> Result<Hardware> {
        let mut state = boot(&self.identity, card)?.state;
        run(&mut state);
        state.store()?;
        Ok(card_of(&mut state).clone())
    }

    fn await_request(&self, is_it: impl Fn(&ManagementRequest) -> bool) -> Result<()> {
        eventually("a request", || {
            let has_come = self.device.lock().state.requests.iter().any(&is_it);
            Ok(has_come.then_some(()))
        })
    }

    fn shut_down(&mut self) -> Result<Hardware> {
        self.device.send(|device| {
            device.state.status.reference = false;
            device.tell(ManagementResponse::ShutdownNotice)
        })?;
        self.await_request(|it| *it == ManagementRequest::ShutdownStored)?;
        self.cut(|_| ())
    }

    /// Waits for the proxy to admit or quarantine the device, and returns which.
    fn verdict(&mut self) -> Result<String> {
        loop {
            let line = self.proxy.expect("pump: ")?;
            if line.contains("pump: admitted") || line.contains("pump: quarantined") {
                return Ok(line);
            }
        }
    }

    #[track_caller]
    fn assert_admitted(&mut self) {
        let verdict = self.verdict().unwrap();
        assert!(verdict.contains("pump: admitted"), "{verdict}");
    }

    /// It has not been admitted first.
    #[track_caller]
    fn assert_quarantined(&mut self, cause: &str) {
        let verdict = self.verdict().unwrap();
        assert!(
            verdict.contains(&format!("quarantined: {cause}")),
            "{verdict}"
        );
        assert_stands(&self.proxy, "pump", "quarantined", false);
    }

    /// A release ends the quarantine for good: the next cut does not bring it back.
    fn release_and_cut(&mut self) -> Result<()> {
        self.proxy.run("release pump")?;
        self.assert_admitted();
        self.await_request(|it| matches!(it, ManagementRequest::Judged(_)))?;
        self.power_cycle(|_| ())?;
        self.assert_admitted();
        Ok(())
    }
}

#[test]
fn a_healthy_device_needs_no_operator_even_if_the_proxy_lost_power_too() -> Result<()> {
    let mut site = Site::new("")?;
    site.power_cycle(|device| device.state.measure("/bin/a", KNOWN))?;
    site.proxy.expect("its card shows no unknown program")?;
    site.assert_admitted();

    let card = site.cut(|device| device.state.measure("refused /bin/odd", 9))?;
    site.proxy.start()?;
    site.power_on(card)?;
    site.assert_admitted();
    Ok(())
}

#[test]
fn a_finding_that_was_withheld_quarantines_until_a_release() -> Result<()> {
    let mut site = Site::new("")?;
    site.power_cycle(|device| drop(device.tamper()))?;
    site.assert_quarantined(FINDING);
    site.release_and_cut()
}

#[test]
fn an_unknown_program_that_was_withheld_quarantines_until_a_release() -> Result<()> {
    let mut site = Site::new("")?;
    site.power_cycle(|device| run_unknown(&mut device.state))?;
    site.assert_quarantined(UNKNOWN_PROGRAM);
    site.release_and_cut()
}

#[test]
fn a_gap_quarantines_until_a_release() -> Result<()> {
    let mut site = Site::new("")?;
    site.power_cycle(|device| flood(&mut device.state))?;
    site.assert_quarantined(UNCLEAN);
    site.release_and_cut()
}

#[test]
fn a_boot_that_linux_hides_after_a_clean_shutdown_is_judged_too() -> Result<()> {
    let runs: [(fn(&mut DeviceState), _); _] = [(run_unknown, UNKNOWN_PROGRAM), (flood, GAP)];
    for (run, cause) in runs {
        let mut site = Site::new("")?;
        let card = site.shut_down()?;
        site.power_on(site.hide_boot(card, run)?)?;
        site.assert_quarantined(cause);
        site.release_and_cut()?;
    }
    Ok(())
}

#[test]
fn a_busy_card_keeps_the_gate_shut_and_a_second_cut_hides_nothing() -> Result<()> {
    let mut site = Site::new("")?;
    let card = site.cut(|device| run_unknown(&mut device.state))?;
    let mut device = boot(&site.identity, card)?;
    card_of(&mut device.state).is_busy = true;
    site.connect(device)?;
    eventually("many requests", || {
        Ok((site.device.lock().state.requests.len() > 20).then_some(()))
    })?;
    let requests = site.device.lock().state.requests.clone();
    assert!(
        requests
            .iter()
            .all(|it| *it == ManagementRequest::Backlog(0))
    );
    assert_stands(&site.proxy, "pump", "waiting", false);

    site.power_cycle(|device| card_of(&mut device.state).is_busy = false)?;
    site.assert_quarantined(UNKNOWN_PROGRAM);
    Ok(())
}

#[test]
fn a_card_that_is_new_or_unreadable_accounts_for_nothing() -> Result<()> {
    let mut site = Site::new("")?;
    site.cut(|_| ())?;
    site.power_on(Hardware::new(false))?;
    site.assert_quarantined(UNCLEAN);
    site.release_and_cut()?;

    let mut card = site.cut(|device| device.state.measure("/bin/a", KNOWN))?;
    card.put(BACKLOG.start, &[0xFF; SECTOR]);
    site.power_on(card)?;
    site.assert_quarantined(GAP);
    Ok(())
}

#[test]
fn a_new_card_needs_no_operator_after_a_clean_shutdown() -> Result<()> {
    let mut site = Site::new("")?;
    site.shut_down()?;
    site.power_on(Hardware::new(false))?;
    site.assert_admitted();
    Ok(())
}

#[test]
fn a_cut_needs_an_operator_unless_both_boots_are_releases() -> Result<()> {
    let mut site = Site::new("")?;
    let card = site.cut(|_| ())?;
    site.connect(Simulated::boot(&site.identity, 1)?)?;
    site.assert_quarantined(UNCLEAN);
    site.proxy.run("release pump")?;
    site.assert_admitted();

    // The card is whole, but the last boot kept nothing on it.
    site.device.hang_up();
    site.power_on(card)?;
    site.assert_quarantined(UNCLEAN);
    Ok(())
}

#[test]
fn a_site_can_still_have_every_cut_wait_for_an_operator() -> Result<()> {
    let mut site = Site::new("new_boot = 'quarantine'")?;
    site.power_cycle(|_| ())?;
    site.assert_quarantined(UNCLEAN);
    Ok(())
}

#[test]
fn a_site_that_admits_any_boot_excuses_a_gap_but_no_unknown_program() -> Result<()> {
    let mut site = Site::new("new_boot = 'admit'")?;
    site.power_cycle(|device| flood(&mut device.state))?;
    site.assert_admitted();
    site.await_request(|it| matches!(it, ManagementRequest::Judged(_)))?;
    site.power_cycle(|device| run_unknown(&mut device.state))?;
    site.assert_quarantined(UNKNOWN_PROGRAM);
    Ok(())
}

#[test]
fn a_device_that_is_not_attested_keeps_only_its_verdict() -> Result<()> {
    let defaults = DEFAULTS.replace("reference = 'a.reference'", "attest = false");
    let mut site = Site::with(&defaults, "")?;
    site.await_request(|it| *it == ManagementRequest::Judged(u64::MAX))?;
    site.power_cycle(|device| flood(&mut device.state))?;
    site.assert_admitted();
    site.power_cycle(|device| drop(device.tamper()))?;
    site.assert_quarantined(FINDING);
    Ok(())
}
