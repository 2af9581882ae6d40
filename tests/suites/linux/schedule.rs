//! A monitor with no core of its own, whose runs the proxy asks for through Linux.

use bartizan_abi::wire::Source;
use bartizan_harness::{Boot, Result};

use crate::device::{Device, LONG_TIMEOUTS, Setup};
use crate::hostile_relay::infiltrated;

/// Takes the core that Linux leaves free, so that the monitor has to borrow.
const RTOS: &str = "[domain.rtos]\nkernel = 'sample:rtos'\nmemory = '4MiB'\ncores = [3]\n";

#[test]
#[ignore = "slow"]
fn only_the_proxys_runs_are_needed_to_catch_tampering_on_the_raspberry_pi() -> Result<()> {
    let setup = Setup {
        board: "raspi4",
        schedule: Some("every = '200ms'\nperiod = '60min'"),
        ..LONG_TIMEOUTS
    };
    let mut device = setup.admitted_with(|boot| boot.tables(RTOS).proxy(["--run-timeout=120s"]))?;
    let address = device.unused_table_entry()?;
    device.flip_bit(address, 2)?;
    device.expect_finding(Source::KERNEL_DATA, address)
}

#[test]
#[ignore = "slow"]
fn a_relay_can_neither_drop_nor_replay_nor_clean_up_before_a_run() -> Result<()> {
    let setup = Setup {
        schedule: Some("every = '300ms'\nperiod = '1s'"),
        timeout: 7200,
        ..LONG_TIMEOUTS
    };
    let flags = ["--interval=1h", "--run-timeout=6s"];
    let mut device = infiltrated(setup, |boot: Boot| {
        boot.interleaved().tables(RTOS).proxy(flags)
    })?;
    let late = "unreachable: a scheduled run did not end";
    let gap = "altered, replayed or dropped";
    for (trick, cause) in [
        ("drop-start", late),
        ("drop-started", gap),
        ("drop-end", late),
        ("replay-start", "replayed on its way to the monitor"),
        ("replay-started", gap),
        ("replay-end", gap),
    ] {
        device.run(&format!(
            "touch /tmp/{trick}; until [ -e /tmp/{trick}.played ]; do usleep 20000; done"
        ))?;
        let line = device.verdict(if cause == late {
            "unreachable"
        } else {
            "quarantined"
        })?;
        assert!(line.contains(cause), "{trick}: {line}");
        if trick.ends_with("start") {
            device.assert_nothing_passes()?;
        }
        device.run(&format!("rm /tmp/{trick}"))?;
        device.replace_proxy()?;
        device.verdict("admitted")?;
    }
    tamper_only_between_runs(&mut device)
}

/// The kernel is sound from before each START is passed on until after its END.
fn tamper_only_between_runs(device: &mut Device) -> Result<()> {
    let address = device.unused_code()?;
    let count = |console: &str, line: &str| console.matches(line).count();
    device.run("touch /tmp/hold-start")?;
    device.wait_for("holding START")?;
    for _ in 0..100 {
        let [ends, starts] =
            ["passing END", "holding START"].map(|line| count(device.console(), line));
        let is_found = |console: &str| console.contains("[kernel] finding");
        device.run("touch /tmp/go")?;
        device.wait_until("END", |t| {
            (count(t.console(), "passing END") > ends || is_found(t.console())).then_some(())
        })?;
        device.flip_bit(address, 4)?;
        device.wait_until("START", |t| {
            (count(t.console(), "holding START") > starts || is_found(t.console())).then_some(())
        })?;
        device.flip_bit(address, 4)?;
        if is_found(device.console()) {
            return device.expect_finding(Source::KERNEL_CODE, address);
        }
    }
    panic!("no run of the monitor's own found it");
}
