//! Provisioning, rotating and revoking devices.

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;

use bartizan_abi::identity::Identity;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_keys::keyring::Keyring;
use bartizan_keys::proxy_key::{Error, Keys};
use bartizan_link::public_key;

use crate::rig::Folder;

/// The identity in `home`, which the entry beside it must fit.
fn identity(folder: &Folder, home: &str) -> Identity {
    let identity = Identity::decode(&folder.read(&format!("{home}/device.id"))).unwrap();
    let keys = Keys::load(&folder.path(home).join("proxy.key")).unwrap();
    assert_eq!(keys.device_public, public_key(&identity.device_secret));
    assert_eq!(identity.proxy_public, public_key(&keys.proxy_secret));
    identity
}

fn is_revoked(folder: &Folder, home: &str) -> bool {
    matches!(
        Keys::load(&folder.path(home).join("proxy.key")),
        Err(Error::Revoked)
    )
}

#[test]
fn each_device_has_its_own_keys_and_the_fleets() {
    let folder = Folder::new();
    let homes = folder.run("key provision keys gate pump.7")
        + &folder.run("key provision keys --count 2")
        + &folder.run("key provision keys --count 1")
        + &folder.run("key provision keys --count 1 --prefix SN");
    let names = "gate pump.7 device-00001 device-00002 device-00003 SN00001";
    assert_eq!(folder.listed("device", "name").join(" "), names);
    let fleet_key = Keyring::open(&folder.path("keys"))
        .unwrap()
        .fleet_key()
        .unwrap();
    let mut keys = BTreeSet::new();
    for identity in homes.lines().map(|home| identity(&folder, home)) {
        assert_eq!(identity.fleet_key, fleet_key);
        keys.extend([identity.device_secret, identity.proxy_public]);
    }
    assert_eq!(keys.len(), 12);
}

#[test]
fn development_identities_need_no_ring_and_stay_out_of_one() {
    let folder = Folder::new();
    assert_eq!(
        folder.run("key provision --development bench a"),
        "bench/a\n"
    );
    assert_eq!(
        identity(&folder, "bench/a").fleet_key,
        DEVELOPMENT_FLEET_KEY
    );
    folder.refuses("key provision --development bench b a", "a exists");
    assert!(!folder.path("bench/b").exists());
    folder.refuses("key provision --development keys a", "is a key ring");
    folder.refuses("key provision bench c", "is not a key ring");
}

#[test]
fn one_bad_name_changes_nothing() {
    let folder = Folder::new();
    folder.run("key provision keys gate");
    folder.write("keys/devices/stray/device.id", "precious");
    let before = folder.tree("");
    for (command, cause) in [
        ("provision keys new GATE", "GATE exists"),
        ("provision keys new stray", "stray exists"),
        ("provision keys new New", "named twice"),
        ("provision keys new ../../out", "is no name"),
        ("provision keys --count 2 --prefix a/", "is no name"),
        ("rotate keys --device gate gaet", "no device called"),
        ("revoke keys --device gate gaet", "no device called"),
    ] {
        folder.refuses(&format!("key {command}"), cause);
        assert!(folder.tree("") == before, "{command}");
    }
}

#[test]
fn the_proxy_refuses_a_revoked_or_replaced_entry_and_no_key_is_lost() {
    let folder = Folder::new();
    folder.run("key provision keys a b c moved");
    let files =
        |home| ["device.id", "proxy.key"].map(|file| folder.read(&format!("{home}/{file}")));
    let a = files("keys/devices/a");
    let b = files("keys/devices/b");
    fs::remove_dir_all(folder.path("keys/devices/moved")).unwrap();
    folder.run("key revoke keys --device a moved");
    folder.run("key revoke keys --device a");
    folder.run("key rotate keys --device b B");

    for (home, [identity, entry]) in [
        ("keys/devices/a", a),
        ("keys/devices/b/revoked-1", b.clone()),
    ] {
        assert!(is_revoked(&folder, home), "{home}");
        assert!(files(home)[0] == identity && files(home)[1].starts_with(&entry));
    }
    assert!(is_revoked(&folder, "keys/devices/moved"));
    assert_ne!(identity(&folder, "keys/devices/b").encode()[..], b[0]);
    identity(&folder, "keys/devices/c");
    let states = folder.listed("device", "state").join(" ");
    assert_eq!(states, "revoked revoked current revoked current");

    folder.refuses("key provision keys a", "exists");
    folder.run("key rotate keys --device a b");
    identity(&folder, "keys/devices/a");
    assert!(is_revoked(&folder, "keys/devices/a/revoked-1"));
    assert!(is_revoked(&folder, "keys/devices/b/revoked-2"));
}

#[test]
fn commands_at_once_each_get_their_own_devices() {
    let folder = Folder::new();
    let homes = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| folder.run("key provision keys --count 10")));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    assert_eq!(BTreeSet::from_iter(homes.lines()).len(), 40);
    assert_eq!(folder.listed("device", "name").len(), 40);
}

#[test]
fn a_command_that_is_killed_provisions_all_or_none() {
    for stage in [".bartizan-draft", ".bartizan-pending"] {
        let folder = Folder::new();
        folder.run("key provision keys first");
        let mut command = folder.command("key provision keys --count 120");
        let mut child = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while !folder.path("keys").join(stage).exists() && child.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        child.kill().unwrap();
        child.wait().unwrap();

        let names = folder.listed("device", "name");
        assert!([1, 121].contains(&names.len()), "{names:?}");
        assert_eq!(
            fs::read_dir(folder.path("keys/devices")).unwrap().count(),
            names.len()
        );
        for name in names {
            identity(&folder, &format!("keys/devices/{name}"));
        }
        folder.run("key provision keys last");
    }
}
