//! The proxy's stored formats, as released proxies wrote them. A file in `samples` never changes.
//!
//! The keys, `proxy.toml` and `version-1` are of commit 9a1861d, whose proxy left most of its state
//! in a write-ahead log. In each database `pump` is quarantined for a finding, `fan` was running
//! and owes a shutdown notice, and `valve` has a release on its way. `events.json` is what that
//! proxy listed. In version 3 each device has also missed one change of its allow-list.
//! Versions 4 and 5 are that database as the later proxies carried it on. In version 5 `alice` has
//! given an order, and a webhook is behind. The tokens of `token.named` are throw-away, and
//! `tokens.json` lists them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bartizan_harness::proxy::Proxy;
use bartizan_keys::proxy_key::Keys;
use bartizan_workspace as workspace;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::storage::{assert_has_no_journal, database};
use crate::tokens::status_with;
use crate::webhooks::{take_post, webhook};
use crate::{DEFAULTS, assert_stands, entry};

const NAMES: [&str; 3] = ["pump", "fan", "valve"];

fn sample(name: &str) -> PathBuf {
    workspace::root()
        .join("tests/suites/fleet/samples")
        .join(name)
}

fn install(name: &str, destination: &Path) -> Result<()> {
    fs::copy(sample(name), destination)?;
    Ok(fs::set_permissions(
        destination,
        Permissions::from_mode(0o600),
    )?)
}

/// A proxy with the samples' keys, and these samples in its state folder.
fn proxy_with(files: &[(&str, &str)]) -> Result<Proxy> {
    let proxy = Proxy::new()?;
    for key in NAMES.map(|name| format!("{name}.key")) {
        install(&key, &proxy.folder().join(&key))?;
    }
    proxy.configure(&format!("{DEFAULTS}{}", NAMES.map(entry).concat()))?;
    fs::create_dir(proxy.folder().join("state"))?;
    for (name, destination) in files {
        install(name, &proxy.folder().join("state").join(destination))?;
    }
    Ok(proxy)
}

#[test]
fn a_key_file_of_version_1_is_read_whole() -> Result<()> {
    let text = fs::read_to_string(sample("pump.key"))?;
    let keys = Keys::decode(text.as_bytes())?;
    for (name, bytes) in [
        ("proxy_secret", &keys.proxy_secret[..]),
        ("device_public", &keys.device_public),
        ("quote_public", &keys.quote_public),
    ] {
        assert!(text.contains(&format!("{name} = \"{}\"", hex::encode(bytes))));
    }
    Ok(())
}

#[test]
fn a_file_of_version_1_with_every_key_passes_its_check() -> Result<()> {
    let proxy = proxy_with(&[])?;
    install("proxy.toml", &proxy.folder().join("proxy.toml"))?;
    let list = format!("{}  /bin/true\n", "ab".repeat(32));
    fs::write(proxy.folder().join("programs.sha256"), list)?;
    let devices = proxy.run("check proxy.toml")?;
    for line in [
        "fan: fan.device; not attested",
        "pump: eth1; attested against b",
        "valve: eth2, VLAN 102; attested against a, b",
    ] {
        assert!(devices.contains(line), "{devices}");
    }
    Ok(())
}

#[test]
fn a_database_of_each_version_opens_whole() -> Result<()> {
    let log = ("version-1/state.db-wal", "db-wal");
    for (version, files) in [
        (1, &[("version-1/state.db", "db"), log][..]),
        (2, &[("version-2/state.db", "db")]),
        (2, &[("version-2/backup.db", "db")]),
        (3, &[("version-3/state.db", "db")]),
        (4, &[("version-4/state.db", "db")]),
        (5, &[("version-5/state.db", "db")]),
        // Put in the place of a version 1, whose log stays behind.
        (2, &[("version-2/state.db", "db"), log]),
    ] {
        let mut proxy = proxy_with(files)?;
        let events = fs::read(sample(&format!("version-{version}/events.json")))?;
        let events: Vec<Value> = serde_json::from_slice(&events)?;
        // The second start is of what the first has migrated.
        for _ in 0..2 {
            proxy.start()?;
            let listed: Vec<Value> = serde_json::from_value(proxy.json("events")?)?;
            assert!(listed.starts_with(&events), "{listed:?}");
            assert_stands(&proxy, "pump", "quarantined", false);
            let pump = proxy.json("report pump")?;
            assert_eq!(pump["cause"], "kernel code changed, address 0x41234567");
            assert_eq!(pump["findings"][0]["cause"], pump["cause"]);
            assert_eq!(pump["overview"]["firmware"], "simulated");
            assert_eq!(
                proxy.json("status valve")?["cause"],
                "the device is being released"
            );
            assert!(proxy.stop(Signal::SIGTERM)?.success());
        }
        assert_has_no_journal(&proxy)?;
        let fan = "SELECT memory ->> '$.boots[0].owes_farewell' FROM devices WHERE name = 'fan'";
        let stored = rusqlite::Connection::open(database(&proxy))?;
        assert!(stored.query_row(fan, [], |row| row.get::<_, bool>(0))?);
        let lists = "SELECT count(*) FROM devices, json_each(memory, '$.lists'), lists
            WHERE name = 'fan' AND lists.id = value ->> 'id'";
        let lists: u32 = stored.query_row(lists, [], |row| row.get(0))?;
        assert_eq!(lists, if version >= 3 { 3 } else { 0 });
    }
    Ok(())
}

#[test]
fn a_database_of_version_5_says_where_the_webhook_goes_on() -> Result<()> {
    let mut proxy = proxy_with(&[("version-5/state.db", "db")])?;
    let (receiver, key) = webhook()?;
    proxy.configure(&format!("{key}{DEFAULTS}{}", NAMES.map(entry).concat()))?;
    proxy.start()?;
    assert_eq!(take_post(&receiver, 204)?["id"], 22);
    Ok(())
}

#[test]
fn a_file_of_named_tokens_of_version_1_is_read_whole() -> Result<()> {
    let mut proxy = proxy_with(&[])?;
    install("token.named", &proxy.folder().join("token.named"))?;
    proxy.start()?;
    let listed: Value = serde_json::from_slice(&fs::read(sample("tokens.json"))?)?;
    assert_eq!(proxy.json("token list")?, listed);
    let alice = "25718e06c038e6b92d67378d51da0da79e0dc5d0ef1e374f8bbbcc0f2e552bf8";
    let grafana = "7fd74d667b2820b2685c1fe716a38eca7bb603ae31347f54ba95bb132ac147d3";
    let bob = "58064537f0db3e6fe261f4159587bb96b13576dfc3dbaa86b412272b4b863f66";
    for (token, read, order) in [(alice, 200, 200), (grafana, 200, 403), (bob, 401, 401)] {
        assert_eq!(status_with(&proxy, token, "GET /metrics")?, read);
        assert_eq!(status_with(&proxy, token, "POST /api/v1/reload")?, order);
    }
    Ok(())
}

#[test]
fn either_half_of_a_version_1_database_is_no_fresh_start() -> Result<()> {
    for (file, cause) in [
        (("version-1/state.db", "db"), "it is empty"),
        (("version-1/state.db-wal", "db-wal"), "it is missing"),
    ] {
        let error = proxy_with(&[file])?.start().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
