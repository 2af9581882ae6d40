//! The database, under `kill -9` and on a full disk.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bartizan::command;
use bartizan_tests::namespace;
use bartizan_tests::proxy::{Proxy, eventually};
use bartizan_tests::simulator::Simulated;
use serde_json::Value;

use crate::administration::{take_post, webhook};
use crate::{DEFAULTS, admitted, assert_stands, entry};

#[test]
fn a_kill_at_any_moment_loses_no_logged_event_and_frees_no_device() -> Result<()> {
    let (mut proxy, mut random) = (Proxy::new()?, fastrand::Rng::with_seed(10));
    let names = Vec::from_iter((0..12).map(|number| format!("d{number}")));
    let identities = Vec::from_iter(names.iter().map(|name| proxy.provision(name).unwrap()));
    proxy.configure(&format!(
        "log = 'json'\n{DEFAULTS}{}",
        String::from_iter(names.iter().map(|name| entry(name)))
    ))?;
    for identity in &identities {
        proxy.start()?;
        let device = proxy.boot(identity)?;
        proxy.expect("admitted")?;
        device.send(Simulated::tamper)?;
        // However slow the host is, one finding is logged.
        match std::ptr::eq(identity, &identities[0]) {
            true => drop(proxy.expect("quarantined")?),
            false => std::thread::sleep(Duration::from_micros(1 << random.u32(6..17))),
        }
        proxy.kill();
    }

    let logged = Vec::from_iter(
        proxy
            .log()
            .iter()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    proxy.start()?;
    let stored = proxy.json("events --limit=10000")?;
    let stored = BTreeSet::from_iter(stored.as_array().unwrap().iter().map(Value::to_string));
    let about_devices = Vec::from_iter(logged.iter().filter(|event| event["device"].is_string()));
    assert!(
        about_devices
            .iter()
            .any(|event| event["kind"] == "quarantined")
    );
    assert!(
        about_devices
            .iter()
            .all(|event| stored.contains(&event.to_string()))
    );
    // One whose finding was never stored has hidden it by cutting the power, and gains nothing.
    for (name, identity) in names.iter().zip(&identities) {
        let _device = proxy.boot(identity)?;
        eventually("a heartbeat", || {
            Ok((proxy.json(&format!("status {name}"))?["heartbeats"] != 0).then_some(()))
        })?;
        assert_stands(&proxy, name, "quarantined", false);
    }
    Ok(())
}

#[test]
fn only_the_latest_events_are_kept() -> Result<()> {
    let (proxy, _, _device) = admitted("retention = 100\n", "")?;
    let header = proxy.bearer()?;
    for _ in 0..110 {
        assert_eq!(
            proxy
                .http("POST /api/v1/devices/pump/quarantine", &header)?
                .0,
            200
        );
    }
    assert_eq!(
        proxy.json("events --limit=1000")?.as_array().map(Vec::len),
        Some(100)
    );
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

fn on_a_full_disk() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let (disk, names) = (proxy.folder().join("state"), ["pump", "fan", "valve"]);
    fs::create_dir(&disk)?;
    command::output(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=1m", "none"])
            .arg(&disk),
    )?;
    let [pump, fan, valve] = names.map(|name| proxy.provision(name).unwrap());
    let (hook, key) = webhook()?;
    proxy.configure(&format!("{key}{DEFAULTS}{}", names.map(entry).concat()))?;
    proxy.start()?;
    let (_pump, fan) = (
        proxy.boot(&pump)?,
        proxy
            .expect("pump: admitted")
            .and_then(|_| proxy.boot(&fan))?,
    );
    proxy.expect("fan: admitted")?;

    assert!(fs::write(disk.join("filler"), [0; 1 << 20]).is_err());
    fan.send(Simulated::tamper)?;
    proxy.expect("the database cannot be written, so no gate will open")?;
    let is_alarm = |post: Value| post.to_string().contains("cannot be written");
    while !is_alarm(take_post(&hook, 204)?) {}
    let _valve = proxy.boot(&valve)?;
    proxy.expect("valve: not stored yet: admitted")?;
    assert_stands(&proxy, "valve", "admitted", false);
    assert_stands(&proxy, "fan", "quarantined", false);
    assert_stands(&proxy, "pump", "admitted", true);
    assert!(
        proxy
            .run("release fan")
            .unwrap_err()
            .to_string()
            .contains("nothing was done")
    );
    assert!(
        proxy
            .http("GET /metrics", &proxy.bearer()?)?
            .1
            .contains("bartizan_storage_failing 1")
    );

    fs::remove_file(disk.join("filler"))?;
    proxy.expect("the database can be written again")?;
    assert_stands(&proxy, "valve", "admitted", true);
    proxy.start()?;
    assert_stands(&proxy, "fan", "quarantined", false);
    proxy.kill();
    command::output(Command::new("umount").arg(disk)).map(drop)
}

#[test]
fn a_full_disk_is_reported_and_opens_no_gate() -> Result<()> {
    namespace::test(Proxy::new, on_a_full_disk)
}
