//! `enrol`, which adds many devices to a proxy's file in one command.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_fakes::device;
use bartizan_harness::proxy::Proxy;
use bartizan_keys::proxy_key::Keys;

use crate::DEFAULTS;
use crate::selections::chosen;
use crate::storage::listing;

/// Makes the folder `made/NAME`, as `bartizan key provision` does.
fn provision(proxy: &Proxy, name: &str) -> Result<Identity> {
    let folder = proxy.folder().join("made").join(name);
    fs::create_dir_all(&folder)?;
    device::provision(&folder.join("proxy.key"))
}

fn file(proxy: &Proxy) -> Result<String> {
    Ok(fs::read_to_string(proxy.folder().join("proxy.toml"))?)
}

#[test]
fn five_hundred_devices_are_enrolled_by_one_command() -> Result<()> {
    let mut proxy = Proxy::new()?;
    proxy.configure(&format!("{DEFAULTS}# A comment, with no end to its line"))?;
    proxy.start()?;
    let before = file(&proxy)?;
    let names = Vec::from_iter((0..500).map(|number| format!("pump-{number:03}")));
    let identities = Vec::from_iter(names.iter().map(|name| provision(&proxy, name).unwrap()));
    let enrol = format!(
        "enrol proxy.toml --gate=none --group=east --label=site=leeds made/{}",
        names.join(" made/")
    );
    assert!(proxy.run(&enrol)?.starts_with("500 enrolled"));
    let after = file(&proxy)?;
    assert!(after.starts_with(&before));
    let copy = proxy.folder().join("keys/pump-499.key");
    assert_eq!(copy.metadata()?.permissions().mode() & 0o777, 0o640);

    assert!(proxy.run(&enrol)?.contains("500 left as they were"));
    assert_eq!(file(&proxy)?, after);

    fs::remove_dir_all(proxy.folder().join("made"))?;
    proxy.run("reload")?;
    assert_eq!(chosen(&proxy, "--group=east --label=site=leeds")?, names);
    assert_eq!(chosen(&proxy, &names.join(" "))?, names);
    let _device = proxy.boot(&identities[499])?;
    proxy.expect("pump-499: admitted")?;
    assert_eq!(
        proxy.json(&format!("quarantine {}", names.join(" ")))?["done"],
        serde_json::json!(names)
    );
    Ok(())
}

#[test]
fn each_device_on_a_trunk_gets_the_next_free_vlan() -> Result<()> {
    let proxy = Proxy::new()?;
    proxy.configure(DEFAULTS)?;
    for name in ["a", "b", "c"] {
        provision(&proxy, name)?;
    }
    proxy.run("enrol proxy.toml --port=trunk --first-vlan=101 made/a")?;
    proxy.run("enrol proxy.toml --port=trunk --first-vlan=100 made/b made/c/proxy.key")?;
    let devices = proxy.run("check proxy.toml")?;
    for line in [
        "a: trunk, VLAN 101",
        "b: trunk, VLAN 100",
        "c: trunk, VLAN 102",
    ] {
        assert!(devices.contains(line), "{devices}");
    }
    Ok(())
}

#[test]
fn an_enrolment_with_one_mistake_changes_nothing() -> Result<()> {
    let proxy = Proxy::new()?;
    let folder = proxy.folder();
    proxy.configure(DEFAULTS)?;
    for name in ["pump", "fan", "valve"] {
        provision(&proxy, name)?;
    }
    proxy.run("enrol proxy.toml --gate=none made/pump")?;
    let before = file(&proxy)?;
    fs::copy(folder.join("made/pump/proxy.key"), folder.join("twin.key"))?;
    proxy.provision("pump")?;
    for (words, cause) in [
        ("--gate=none made/absent", "cannot enrol made/absent"),
        ("--gate=none a.reference", "cannot enrol a.reference"),
        ("--gate=none made/fan", "fan is named twice"),
        ("--gate=none twin.key", "have the same key"),
        ("--gate=none pump.key", "pass --replace"),
        ("made/valve", "fan has no tunnel"),
        ("--port=eth1 made/valve", "have the same port"),
        ("--port=eth1 --first-vlan=4094 made/valve", "too few VLANs"),
    ] {
        let error = proxy.run(&format!("enrol proxy.toml made/fan {words}"));
        let error = error.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(file(&proxy)?, before);
        assert_eq!(listing(&folder.join("keys"))?, ["pump.key"]);
    }

    proxy.run("enrol proxy.toml --replace pump.key")?;
    assert_eq!(
        fs::read(folder.join("keys/pump.key"))?,
        fs::read(folder.join("pump.key"))?
    );
    assert_eq!(file(&proxy)?, before);
    Ok(())
}

#[test]
fn an_old_copy_of_a_revoked_key_is_refused_under_any_name() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let folder = proxy.folder().to_owned();
    proxy.configure(DEFAULTS)?;
    provision(&proxy, "pump")?;
    proxy.run("enrol proxy.toml --gate=none made/pump")?;
    let original = folder.join("made/pump/proxy.key");
    for copy in ["pump.key", "twin.key"] {
        fs::copy(&original, folder.join(copy))?;
    }
    fs::write(&original, Keys::revoke(&fs::read(&original)?, "2027-01-01"))?;
    assert!(
        proxy
            .run("enrol proxy.toml made/pump")?
            .contains("(1 revoked)")
    );
    for words in ["--replace pump.key", "--gate=none twin.key"] {
        let error = proxy.run(&format!("enrol proxy.toml {words}")).unwrap_err();
        assert!(error.to_string().contains("which is revoked"), "{error}");
    }

    let by_hand = file(&proxy)? + "[device.twin]\nkeys = 'twin.key'\ngate = 'none'\n";
    fs::write(folder.join("proxy.toml"), by_hand)?;
    proxy.start()?;
    assert_eq!(chosen(&proxy, "--state=disabled")?, ["pump", "twin"]);
    Ok(())
}
