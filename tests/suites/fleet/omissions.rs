//! The proxy names the checks that a device does without, from what it has verified.

use std::fs;

use anyhow::Result;
use bartizan_abi::management::ManagementRequest;
use bartizan_attestation::Omission;
use bartizan_fakes::device::{Running, Simulated, reference};
use bartizan_harness::proxy::{Proxy, eventually};
use bartizan_workspace as workspace;
use serde_json::{Value, json};

use crate::{DEFAULTS, admitted, entry};

const LINE: &str = "pump: checks omitted: ";

fn omitted(proxy: &Proxy) -> Result<Value> {
    Ok(proxy.json("status pump")?["omitted"].take())
}

/// What each of the log's lines on omitted checks has said.
fn announced(proxy: &Proxy) -> Vec<String> {
    let log = proxy.log();
    let lists = log.iter().filter_map(|line| line.strip_prefix(LINE));
    lists.map(str::to_owned).collect()
}

/// Waits until the proxy has begun three more attestations, and so has finished two.
fn wait_for_attestations(device: &Running) -> Result<()> {
    device.lock().state.requests.clear();
    eventually("attestations", || {
        let device = device.lock();
        let requests = device.state.requests.iter();
        let quotes = requests.filter(|request| matches!(request, ManagementRequest::Quote(_)));
        Ok((quotes.count() >= 3).then_some(()))
    })
}

#[test]
fn those_of_the_attested_release_and_of_the_entry_are_shown_everywhere() -> Result<()> {
    const LIST: &str = "gate, clean-shutdown, allow-list, kprobes";
    let mut proxy = Proxy::new()?;
    let identity = proxy.provision("pump")?;
    for (file, kernel, omission) in [
        ("a.reference", 1, Omission::Processes),
        ("b.reference", 2, Omission::Kprobes),
    ] {
        let mut release = reference(kernel);
        release.omitted = Some(omission.into());
        fs::write(proxy.folder().join(file), release.encode())?;
    }
    let keys = "reference = ['a.reference', 'b.reference']\nreport_only = true\nnew_boot = 'admit'";
    proxy.configure(&format!("{DEFAULTS}{}{keys}", entry("pump")))?;
    let checked = proxy.run("check proxy.toml")?;
    let of_either = "checks omitted: gate, clean-shutdown, allow-list, processes, kprobes";
    assert!(checked.contains(of_either), "{checked}");
    proxy.start()?;
    let unattested = json!(["gate", "clean-shutdown", "others-unknown"]);
    assert_eq!(omitted(&proxy)?, unattested);

    let device = Running::connect(Simulated::boot(&identity, 2)?, proxy.address)?;
    assert_eq!(proxy.expect(LINE)?, format!("{LINE}{LIST}"));
    proxy.expect("pump: admitted")?;
    assert_eq!(omitted(&proxy)?, json!(Vec::from_iter(LIST.split(", "))));
    let meaning = Omission::Kprobes.meaning();
    for (shown, text) in [
        (proxy.run("status")?, LIST),
        (proxy.run("status pump")?, meaning),
        (proxy.run("report pump")?, meaning),
        (proxy.http("GET /", &proxy.bearer()?)?.1, LIST),
        (
            proxy.http("GET /devices/pump", &proxy.bearer()?)?.1,
            meaning,
        ),
    ] {
        assert!(shown.contains(text), "{shown}");
    }

    // A list that fails attestation vouches for no release.
    drop(device);
    let _device = Running::connect(Simulated::boot(&identity, 3)?, proxy.address)?;
    proxy.expect("attestation failed")?;
    assert_eq!(omitted(&proxy)?, unattested);
    Ok(())
}

#[test]
fn the_log_repeats_them_only_for_a_change_a_release_or_a_boot() -> Result<()> {
    let (mut proxy, identity, mut device) = admitted("", "attest_every = '50ms'")?;
    wait_for_attestations(&device)?;
    device.reconnect(proxy.address)?;
    proxy.run("reload")?;
    wait_for_attestations(&device)?;

    let list = format!("{}  /a\n", "05".repeat(32));
    fs::write(proxy.folder().join("allow"), list)?;
    let judged = format!("{DEFAULTS}{}allow = 'allow'\n", entry("pump"));
    proxy.configure(&judged)?;
    proxy.run("reload")?;
    proxy.expect("checks omitted: none")?;
    assert_eq!(omitted(&proxy)?, json!([]));

    proxy.run("release pump --restart")?;
    proxy.expect("pump: admitted")?;
    proxy.configure(&format!("{judged}new_boot = 'admit'"))?;
    proxy.run("reload")?;
    proxy.expect("checks omitted: clean-shutdown")?;
    drop(device);
    let _device = proxy.boot(&identity)?;
    proxy.expect("pump: admitted")?;
    assert_eq!(
        announced(&proxy),
        [
            "allow-list",
            "none",
            "none",
            "clean-shutdown",
            "clean-shutdown"
        ]
    );
    Ok(())
}

#[test]
fn the_proxy_says_that_it_does_not_know_those_of_an_old_or_unattested_release() -> Result<()> {
    let old = workspace::root().join("host/attestation/samples/version-1.reference");
    for (keys, list) in [
        (
            format!("reference = {old:?}"),
            "excluded-paths, others-unknown",
        ),
        ("attest = false".into(), "attestation, others-unknown"),
    ] {
        let (proxy, _, _device) = admitted("", &keys)?;
        assert_eq!(announced(&proxy), [list]);
        assert!(proxy.run("status")?.contains(list));
    }
    Ok(())
}
