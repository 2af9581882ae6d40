//! Signed policies, from the host's tools through Linux and the real monitor to the proxy's log.

use bartizan_abi::signed::purpose;
use bartizan_harness::{Boot, Machine, Result};
use bartizan_initramfs::{File, RELAY_PID_PATH};
use bartizan_keys::lifecycle;
use bartizan_keys::signing::SecretKey;
use bartizan_pack::Policy;

use crate::rig::denial;

const SAMPLE: &str = include_str!("../../../havc/policies/sandbox.te");
const DOOR: &str = "class door class door { decide open shut }
    allow base_t hypervisor_t:door decide; allow trusted_t payload_t:door open;";
const CHANNEL: &str = "/dev/bartizan/channel.sandbox";
const CONSOLE: &str = "/dev/bartizan/console.sandbox";

fn system(ring: &std::path::Path) -> String {
    format!(
        r#"
        [domain.linux]
        role = "base"
        kernel = "debian:6.1"
        memory = "256MiB"
        cores = [0, 1]
        [domain.sandbox]
        kernel = "sample:sandbox"
        memory = "8MiB"
        [channel.sandbox]
        between = ["linux", "sandbox"]
        [monitor.kernel]
        payload = "kernel-integrity"
        watch = "linux"
        core = 3
        period = "2s"

        [keys]
        ring = {ring:?}
        release = true
        [policy]
        file = "sample:sandbox"
        key = "current"
        version = 10
        quarantine = ["linux"]
        [policy.types]
        domain = {{ linux = "base_t", sandbox = "untrusted_t", kernel = "monitor_t" }}
        channel.sandbox = "untrusted_channel_t"
        device.pci = "base_device_t"
        payload.kernel = "payload_t"
        "#
    )
}

fn files(key: &SecretKey) -> Result<Vec<File>> {
    let sign = |key: &SecretKey, version, text: &str| -> Result<Vec<u8>> {
        Ok(key.sign(
            purpose::POLICY,
            version,
            Policy::parse(text, "test")?.bytes(),
        ))
    };
    // Enough types that the file takes many datagrams.
    let large = String::from_iter((0..2000).map(|index| format!("type filler{index}_t;")));
    let strict = SAMPLE
        .replace(
            "allow { base_t untrusted_t } untrusted_channel_t",
            "allow untrusted_t untrusted_channel_t",
        )
        .replace("allow base_t any_sandbox:console use;", "");
    let mut altered = sign(key, 11, &strict)?;
    altered[100] ^= 1;
    let files = [
        ("old", sign(key, 10, &strict)?),
        ("altered", altered),
        ("foreign", sign(&SecretKey::new(&[7; _]), 11, &strict)?),
        ("partial", sign(key, 11, "type hypervisor_t;")?),
        ("junk", key.sign(purpose::POLICY, 11, b"junk")),
        ("text", SAMPLE.into()),
        ("strict", sign(key, 11, &strict)?),
        ("door", sign(key, 12, &[SAMPLE, DOOR, &large].concat())?),
        (
            "no-restart",
            sign(key, 13, &SAMPLE.replace("{ start restart }", "start"))?,
        ),
        ("last", sign(key, 14, SAMPLE)?),
    ];
    Ok(files
        .map(|(name, bytes)| File::data(format!("/{name}"), bytes))
        .into())
}

fn refused(machine: &mut Machine, command: &str, cause: &str) -> Result<()> {
    let output = machine.shell(&format!("bartizan-agent {command}"))?;
    assert!(
        output.status != 0 && output.text.contains(cause),
        "{command}: {}",
        output.text
    );
    Ok(())
}

fn load(machine: &mut Machine, name: &str, version: u64) -> Result<()> {
    let said = machine.run(&format!("bartizan-agent policy load /{name}"))?;
    assert!(
        said.contains(&format!("loaded version {version}")),
        "{said}"
    );
    Ok(())
}

#[test]
fn signed_policies_govern_a_running_system_and_denials_reach_the_proxy() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let ring = lifecycle::create(folder.path())?;
    let files = files(&ring.secret_key("current")?)?;
    let machine = &mut Boot::new(&system(&ring.folder))
        .long_timeouts()
        .initramfs(move |initramfs| initramfs.files.extend(files.clone()))
        .start()?;
    machine.wait_for_proxy("admitted")?;
    machine.wait_for_shell()?;
    machine.run("bartizan-agent domain start sandbox")?;

    for (name, cause) in [
        ("old", "not above"),
        ("altered", "altered or cut short"),
        ("foreign", "another key"),
        ("partial", "lacks a type"),
        ("junk", "malformed"),
        ("text", "not a signed policy"),
    ] {
        refused(machine, &format!("policy load /{name}"), cause)?;
    }
    assert!(
        machine
            .run("bartizan-agent policy status")?
            .contains("version 10,")
    );
    assert!(
        machine
            .run(&format!("echo echo first > {CHANNEL}; head -n 1 {CHANNEL}"))?
            .contains("first")
    );

    // What is sent while the channel and the console are revoked waits until they are allowed again.
    machine.run(&format!("cat {CHANNEL} > /heard &  true"))?;
    load(machine, "strict", 11)?;
    machine.run(&format!(
        "echo echo sent > {CHANNEL}; (echo echo typed > {CONSOLE} &)"
    ))?;
    machine.wait_for_proxy(&denial("base_t untrusted_channel_t:channel use"))?;
    machine.wait_for_proxy(&denial("base_t untrusted_t:console use"))?;
    assert_eq!(
        machine
            .run("wc -c < /heard")?
            .lines()
            .find(|l| !l.starts_with('[')),
        Some("0")
    );
    assert!(!machine.console().contains("[sandbox] typed"));
    refused(
        machine,
        "policy query trusted_t payload_t door open",
        "denies",
    )?;
    load(machine, "door", 12)?;
    machine.run("until grep -q sent /heard; do sleep 0.1; done")?;
    machine.wait_for("[sandbox] typed")?;

    assert!(
        machine
            .run("bartizan-agent policy query trusted_t payload_t door open")?
            .contains("allowed")
    );
    assert_eq!(
        machine
            .shell("bartizan-agent policy query trusted_t payload_t door shut")?
            .status,
        3
    );
    machine.wait_for_proxy(&denial("trusted_t payload_t:door shut"))?;
    refused(machine, "policy load /strict", "not above")?;
    assert!(!machine.proxy_log().contains("quarantined"));

    // The system file makes a request of Linux's that is refused a finding.
    load(machine, "no-restart", 13)?;
    refused(machine, "domain restart sandbox", "denies")?;
    machine.wait_for_proxy("quarantined: the policy denied an action")?;

    machine.run(&format!(
        "kill $(cat {RELAY_PID_PATH}); until bartizan-agent policy load /last; do :; done"
    ))?;
    assert!(
        machine
            .run("bartizan-agent policy status")?
            .contains("version 14,")
    );
    Ok(())
}
