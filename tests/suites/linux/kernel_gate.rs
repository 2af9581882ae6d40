//! A device's life behind the kernel gate: its card and the uplink are two ports of a Linux bridge.

use std::fs;
use std::path::Path;

use bartizan_abi::wire::Source;
use bartizan_attestation::AllowList;
use bartizan_emulator::qemu::Qemu;
use bartizan_harness::{Boot, Result, Turn, binary, namespace};
use bartizan_parts::Sources;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::device::{Device, LONG_TIMEOUTS, Setup};

/// The proxy judges programs, and the list has room for few.
const MEASUREMENT: &str = "[measurement]\nlist = '4KiB'\n";

fn prepare() -> Result<Turn> {
    Sources::default()
        .pack(&mut Boot::new(&(LONG_TIMEOUTS.linux() + &Setup::monitor())).system()?)?;
    Qemu::find(None)?;
    binary("bartizan-proxy", "bartizan-proxy")?;
    Ok(Turn::wait_interleaved())
}

fn operate(device: &mut Device, words: &str) -> Result<Value> {
    let (status, said) = device.operate("bartizan-proxy", &format!("{words} --json"))?;
    assert_eq!(status, Some(0), "{said}");
    Ok(serde_json::from_str(&said)?)
}

fn release_with_a_restart(device: &mut Device) -> Result<()> {
    operate(device, "release device --restart")?;
    device.expect("[hv] linux restarting")?;
    device.wait_for_shell()?;
    device.expect_proxy("cleared its verdict")?;
    device.expect_admitted()
}

/// Makes the proxy's list allow just this version of a script.
fn allow(list: &Path, version: u32) -> Result<()> {
    let digest = Sha256::digest(format!("#!/bin/true {version}\n")).into();
    Ok(fs::write(list, AllowList::line(&digest, b"/tmp/app"))?)
}

fn run_script(device: &mut Device, version: u32) -> Result<()> {
    let write = format!("echo '#!/bin/true {version}' >/tmp/app");
    device
        .run(&format!("{write} && chmod +x /tmp/app && /tmp/app"))
        .map(drop)
}

/// Waits for a quarantine that blames the script.
fn expect_blame(device: &mut Device) -> Result<()> {
    let line = device.expect_cut_off("quarantined")?;
    assert!(
        line.contains("attestation failed: entry") && line.contains("/tmp/app"),
        "{line}"
    );
    Ok(())
}

fn life() -> Result<()> {
    namespace::bridge(&[])?;
    for port in ["card", "uplink"] {
        namespace::ip(&format!(
            "tuntap add {port} mode tap; link set {port} master br0 up"
        ))?;
    }
    let folder = tempfile::tempdir()?;
    let [list, state] = ["allow", "state.db"].map(|name| folder.path().join(name));
    allow(&list, 1)?;
    let device = &mut LONG_TIMEOUTS.start(|boot| {
        let boot = boot.proxy([
            format!("--allow={}", list.display()),
            format!("--state={}", state.display()),
        ]);
        let boot = boot.tables(MEASUREMENT).interleaved().options(|options| {
            options.admin = true;
            options.network.bridge_ports = Some(["card", "uplink"].map(String::from));
        });
        boot.qemu(["-S"])
    })?;

    // A cold boot gets its lease behind a gate that stays shut.
    device.wait_for_proxy("waiting")?;
    operate(device, "quarantine device")?;
    drop(device.pause()?);
    device.expect_cut_off("quarantined")?;
    assert_eq!(device.escaped()?, []);
    operate(device, "release device")?;
    device.expect_proxy("cleared its verdict")?;
    device.expect_admitted()?;

    // A release does not hide what is still there.
    let address = device.unused_code()?;
    device.flip_bit(address, 0)?;
    device.expect_finding(Source::KERNEL_CODE, address)?;
    operate(device, "release device")?;
    device.expect_proxy("cleared its verdict")?;
    device.expect_proxy("quarantined: kernel code changed")?;
    device.run("echo last words")?;
    let report = operate(device, "report device")?;
    let overview = &report["overview"];
    let linux = &overview["domains"][0];
    assert!(
        overview["console"].to_string().contains("last words")
            && overview["firmware"] == env!("CARGO_PKG_VERSION"),
        "{report}"
    );
    assert_eq!(
        (
            &linux["name"],
            &linux["cores"],
            &report["monitors"][0]["payload"]
        ),
        (
            &json!("linux"),
            &json!([0, 1, 2]),
            &json!("kernel-integrity")
        )
    );
    device.flip_bit(address, 0)?;
    operate(device, "release device")?;
    device.expect_proxy("cleared its verdict")?;
    device.expect_admitted()?;

    // A program that ran under an earlier list is retired, and is not held against the device.
    run_script(device, 1)?;
    allow(&list, 2)?;
    device.restart_proxy()?;
    device.expect_proxy("retired 1 of the programs")?;
    device.expect_admitted()?;
    run_script(device, 2)?;
    let attest = format!(
        "attest --reference image.reference --allow {}",
        list.display()
    );
    let (status, said) = device.operate("bartizan", &attest)?;
    assert!(status == Some(0) && said.contains("was retired"), "{said}");

    run_script(device, 1)?;
    expect_blame(device)?;
    release_with_a_restart(device)?;
    assert_eq!(
        operate(device, "report device")?["overview"]["domains"][0]["reset_cause"],
        "an operator's release"
    );

    // The restart has forgiven its first run, and not its next.
    run_script(device, 3)?;
    expect_blame(device)?;

    device.run("d=/tmp/$(printf %0200d 0); mkdir -p $d/$d/$d/$d; cd $d/$d/$d/$d; for n in 1 2 3 4; do echo $n >$n; done")?;
    device.run("bartizan-agent measure 1 2 3 4")?;
    operate(device, "release device")?;
    device.expect_proxy("cleared its verdict")?;
    let line = device.expect_cut_off("quarantined")?;
    assert!(line.contains("the list has overflowed"), "{line}");
    Ok(())
}

#[test]
fn the_real_firmware_is_admitted_cut_and_released_behind_the_kernel_gate() -> Result<()> {
    namespace::test(prepare, life)
}
