//! Groups and labels, and the commands that take many devices at once.

use anyhow::Result;
use bartizan_harness::proxy::Proxy;
use serde_json::{Value, json};

use crate::{DEFAULTS, assert_stands, entry};

/// Two pumps and a fan in the east, a pump in the west, and a valve whose key file is missing.
fn sites() -> Result<Proxy> {
    let mut proxy = Proxy::new()?;
    let mut text = format!(
        "{DEFAULTS}[group.east]\nlabels = {{ site = 'leeds', kind = 'pump' }}\n[group.west]\n{}group = 'west'\n",
        entry("valve")
    );
    for (name, keys) in [
        ("pump-1", "group = 'east'"),
        ("pump-2", "group = 'east'"),
        ("fan", "group = 'east'\nlabels.kind = 'fan'"),
        ("pump-3", "group = 'west'\nlabels.kind = 'pump'"),
    ] {
        proxy.provision(name)?;
        text += &format!("{}{keys}\n", entry(name));
    }
    proxy.configure(&text)?;
    proxy.start()?;
    Ok(proxy)
}

/// The devices that `status` lists for these `words`.
pub fn chosen(proxy: &Proxy, words: &str) -> Result<Vec<String>> {
    let status = proxy.json(&format!("status {words}"))?;
    let devices = status["devices"].as_array().into_iter().flatten();
    Ok(devices
        .filter_map(|it| Some(it["name"].as_str()?.to_owned()))
        .collect())
}

#[test]
fn status_lists_the_devices_that_meet_every_condition() -> Result<()> {
    let proxy = sites()?;
    proxy.run("quarantine pump-2 --reason=Stolen")?;
    for (words, names) in [
        ("pump-3 fan fan", "fan pump-3"),
        ("--group=east", "fan pump-1 pump-2"),
        ("--group=west", "pump-3 valve"),
        ("--label=kind=pump", "pump-1 pump-2 pump-3"),
        ("--label=kind=pump --label=site=leeds", "pump-1 pump-2"),
        ("--group=east --state=waiting", "fan pump-1"),
        ("--state=disabled", "valve"),
        ("--search=stolen", "pump-2"),
        ("fan --state=quarantined", ""),
    ] {
        assert_eq!(chosen(&proxy, words)?.join(" "), names, "{words}");
    }
    assert_eq!(
        proxy.json("status fan")?["labels"],
        json!({"kind": "fan", "site": "leeds"})
    );
    assert!(
        proxy
            .run("status fan")?
            .contains("east   kind=fan, site=leeds")
    );

    let get = |path| proxy.http(&format!("GET {path}"), &proxy.bearer()?);
    let page: Value = serde_json::from_str(&get("/api/v1/devices?group=east&offset=1&limit=1")?.1)?;
    assert!(page["devices"][0]["name"] == "pump-1" && page["devices"][1].is_null());
    let info =
        r#"{device="fan",gate="sockets",group="east",label_kind="fan",label_site="leeds"} 1"#;
    assert!(get("/metrics")?.1.contains(info));
    Ok(())
}

#[test]
fn an_order_reaches_the_chosen_devices_and_no_other() -> Result<()> {
    let proxy = sites()?;
    for (words, done, skipped, quarantined) in [
        ("quarantine fan pump-3", "fan pump-3", 0, "fan pump-3"),
        ("release --group=east --restart", "fan", 2, "pump-3"),
        (
            "quarantine --label=kind=pump --group=east",
            "pump-1 pump-2",
            0,
            "pump-1 pump-2 pump-3",
        ),
        ("release --state=quarantined", "pump-1 pump-2 pump-3", 0, ""),
        ("maintenance --group=west --for=1h", "pump-3", 1, ""),
        ("maintenance --all --end", "pump-3", 4, ""),
        (
            "quarantine --all",
            "fan pump-1 pump-2 pump-3",
            1,
            "fan pump-1 pump-2 pump-3",
        ),
    ] {
        let done = Vec::from_iter(done.split(' '));
        let outcome = json!({"done": done, "skipped": skipped, "refused": []});
        assert_eq!(proxy.json(words)?, outcome, "{words}");
        assert_eq!(
            chosen(&proxy, "--state=quarantined")?.join(" "),
            quarantined,
            "{words}"
        );
    }
    Ok(())
}

#[test]
fn a_slip_in_a_selection_changes_nothing() -> Result<()> {
    let proxy = sites()?;
    for (words, cause) in [
        ("--reason=none", "name the devices"),
        ("fan pmup-1", "there is no device \"pmup-1\""),
        ("--group=north", "no device is in the group"),
        ("--group=", "no device is in the group"),
        ("--label=site=york", "no device has the label"),
        ("--label=site", "write a label like"),
        ("--search=", "the search is empty"),
        ("--all fan", "cannot be used with"),
    ] {
        let error = proxy
            .run(&format!("quarantine {words}"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(
        proxy
            .http("POST /api/v1/orders/quarantine", &proxy.bearer()?)?
            .0,
        400
    );
    assert_eq!(chosen(&proxy, "--state=quarantined")?, [""; 0]);
    Ok(())
}

#[test]
fn a_named_device_that_refuses_an_order_fails_the_command_and_holds_up_no_other() -> Result<()> {
    let proxy = sites()?;
    let error = proxy.run("quarantine valve fan").unwrap_err().to_string();
    assert!(error.contains("1 of the devices did not take"), "{error}");
    assert_stands(&proxy, "fan", "quarantined", false);
    Ok(())
}

#[test]
fn maintenance_for_many_opens_no_quarantined_gate_unless_that_is_meant() -> Result<()> {
    let proxy = sites()?;
    proxy.run("quarantine fan --reason=Stolen")?;
    assert!(proxy.run("maintenance --group=east --for=1h").is_err());
    assert_stands(&proxy, "fan", "quarantined", false);
    assert_stands(&proxy, "pump-1", "waiting", true);
    proxy.run("maintenance --group=east --state=quarantined --for=1h")?;
    assert_stands(&proxy, "fan", "quarantined", true);
    Ok(())
}
