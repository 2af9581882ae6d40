//! A device's life behind the kernel gate: its card and the uplink are two ports of a Linux bridge.

use bartizan_abi::wire::Source;
use bartizan_emulator::qemu::Qemu;
use bartizan_harness::{Boot, Result, Turn, binary, namespace};
use bartizan_parts::Sources;
use serde_json::{Value, json};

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

fn life() -> Result<()> {
    namespace::bridge(&[])?;
    for port in ["card", "uplink"] {
        namespace::ip(&format!(
            "tuntap add {port} mode tap; link set {port} master br0 up"
        ))?;
    }
    let device = &mut LONG_TIMEOUTS.start(|boot| {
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

    device.run("echo '#!/bin/true' >/tmp/odd && chmod +x /tmp/odd && /tmp/odd")?;
    let line = device.expect_cut_off("quarantined")?;
    assert!(
        line.contains("attestation failed: entry") && line.contains("/tmp/odd"),
        "{line}"
    );
    release_with_a_restart(device)?;
    assert_eq!(
        operate(device, "report device")?["overview"]["domains"][0]["reset_cause"],
        "an operator's release"
    );

    device.run("d=/tmp/$(printf %0200d 0); mkdir -p $d/$d/$d/$d; cd $d/$d/$d/$d; for n in 1 2 3 4; do echo $n >$n; done")?;
    device.kill_relay()?;
    device.run("bartizan-agent measure 1 2 3 4; bartizan-agent relay &")?;
    let line = device.expect_cut_off("quarantined")?;
    assert!(line.contains("the list has overflowed"), "{line}");
    Ok(())
}

#[test]
fn the_real_firmware_is_admitted_cut_and_released_behind_the_kernel_gate() -> Result<()> {
    namespace::test(prepare, life)
}
