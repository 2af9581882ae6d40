//! Devices beyond the proxy's own ports: their stored files, and the times that their entries come to.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_abi::route::kind;
use bartizan_fakes::device::Simulated;
use bartizan_keys::devices::{self, Names};
use bartizan_keys::proxy_key::Keys;
use bartizan_keys::tunnel::Way;
use bartizan_link::public_key;
use bartizan_process::command;
use bartizan_proxy::config::Config;
use tempfile::TempDir;

use crate::admitted;

/// A folder with the sample `ring`, whose device `far` has a tunnel and whose `direct` has none.
fn sample() -> Result<TempDir> {
    let folder = TempDir::new()?;
    let archive = bartizan_workspace::root()
        .join("tests/suites/fleet/samples/routes-with-throw-away-keys.tar.xz");
    let mut tar = Command::new("tar");
    tar.current_dir(&folder).args(["--no-same-owner", "-xf"]);
    command::output(tar.arg(archive)).map(|_| folder)
}

fn identity(home: &Path) -> Result<Identity> {
    Ok(Identity::decode(&fs::read(home.join("device.id"))?)?)
}

#[test]
fn a_stored_ring_with_a_tunnel_opens_whole_and_grows() -> Result<()> {
    let folder = sample()?;
    let ring = folder.path().join("ring");
    let direct = identity(&ring.join("devices/direct"))?.route;
    assert_eq!(direct.kind, kind::DIRECT);
    assert_eq!(direct.endpoint(), ("gate.example.com", 7465));

    let far = identity(&ring.join("devices/far"))?.route;
    let peer = Keys::load(&ring.join("devices/far/proxy.key"))?
        .peer
        .unwrap();
    assert_eq!(far.endpoint(), ("gate.example.com", 51820));
    assert_eq!(far.networks()[2].parts(), ("192.0.2.0".parse()?, 24));
    assert_eq!(far.addresses(), ("10.66.0.2".parse()?, peer.address));
    assert_eq!(
        [peer.host, peer.public],
        [far.peer, public_key(&far.secret)]
    );

    let names = Names::Given(vec!["next".into()]);
    let next = identity(&devices::provision(&ring, names, &Way::Tunnel("wg0".into()))?[0])?.route;
    assert_eq!(next.addresses().0.to_string(), "10.66.0.3");
    assert!(next.peer == far.peer && next.networks() == far.networks());
    Ok(())
}

#[test]
fn the_nearest_table_decides_between_a_profile_and_a_time() -> Result<()> {
    let folder = sample()?;
    let path = folder.path().join("proxy.toml");
    for (defaults, own, seconds) in [
        ("", "", [5, 30]),
        ("timeout = '9s'", "", [5, 9]),
        ("timeout = '3s'", "profile = 'metered'", [60, 180]),
        ("profile = 'metered'", "timeout = '70s'", [60, 70]),
        ("", "profile = 'metered'\ninterval = '90s'", [90, 180]),
    ] {
        let text = format!(
            "version = 1\nstate = 'db'\n[defaults]\nattest = false\n{defaults}\n\
             [device.far]\nkeys = 'ring/devices/far/proxy.key'\ntunnel = 'wg0'\n{own}"
        );
        fs::write(&path, text)?;
        let config = Config::load(&path)?;
        config.require_sound_entries()?;
        let timing = config.devices[0].timing;
        let found = [timing.interval, timing.timeout].map(|time| time.as_secs());
        assert_eq!(found, seconds, "{defaults}; {own}");
    }
    Ok(())
}

#[test]
fn a_released_device_does_not_wait_out_a_long_interval() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "interval = '30m'")?;
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    proxy.run("release pump")?;
    proxy.expect("admitted").map(drop)
}
