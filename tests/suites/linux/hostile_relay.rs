//! A relay can have its device cut off, but cannot keep it on the network.
//!
//! The tricks are those of the `hostile-relay` program, which sits in the guest between the real
//! relay and the proxy.

use std::fs;

use bartizan_abi::wire::Source;
use bartizan_harness::{Boot, Result, binary};
use bartizan_initramfs::File;

use crate::device::{Device, LONG_TIMEOUTS, SHORT_TIMEOUTS, Setup};

/// Boots a device that a fresh proxy has admitted through the hostile relay, honest so far.
pub fn infiltrated(setup: Setup, change: impl FnOnce(Boot) -> Boot) -> Result<Device> {
    const ADDRESS: &str = "127.0.0.1:7000";
    let program = fs::read(binary("bartizan-hostile-relay", "hostile-relay")?)?;
    let program = File::program("/bin/hostile-relay", program);
    let mut device = setup.start(|boot| {
        // It tells messages apart by their order and length, which quotes would upset.
        let boot = change(boot).options(|options| options.unattested = true);
        boot.initramfs(move |ramfs| ramfs.files.push(program.clone()))
    })?;
    device.kill_relay()?;
    device.replace_proxy()?;
    device.run(&format!("hostile-relay {ADDRESS} /tmp &"))?;
    device.run(&format!("bartizan-agent relay --proxy {ADDRESS} &"))?;
    device.expect_admitted()?;
    Ok(device)
}

#[test]
fn a_relay_that_alters_or_replays_is_quarantined() -> Result<()> {
    let mut device = infiltrated(LONG_TIMEOUTS, Boot::interleaved)?;
    for (trick, cause) in [
        ("alter-reply", "a frame was altered, replayed or dropped"),
        ("replay-reply", "a frame was altered, replayed or dropped"),
        ("alter-challenge", "a challenge was altered"),
    ] {
        // The kernel is sound, so only the proxy remembers the last trick.
        if device.proxy_log().contains("quarantined") {
            device.replace_proxy()?;
            device.expect_admitted()?;
        }
        device.run(&format!("touch /tmp/{trick}"))?;
        let line = device.verdict("quarantined")?;
        assert!(line.contains(cause), "{trick}: {line}");
        device.run(&format!("rm /tmp/{trick}.played /tmp/{trick}"))?;
        device.assert_nothing_passes()?;
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_relay_that_drops_only_the_bad_news_is_cut_off() -> Result<()> {
    let mut device = infiltrated(SHORT_TIMEOUTS, Boot::interleaved)?;
    // Hanging up at each alert leaves no gap to notice, and no reply that would renew the gate.
    device.run("touch /tmp/redial-at-alerts")?;
    let address = device.unused_code()?;
    device.flip_bit(address, 0)?;
    device.run("until [ -e /tmp/redial-at-alerts.played ]; do usleep 50000; done")?;
    device.expect_cut_off("unreachable")?;

    // Passing the replies on without the alert shows the gap.
    device.run("touch /tmp/drop-alerts; rm /tmp/redial-at-alerts")?;
    let line = device.expect_cut_off("quarantined")?;
    assert!(line.contains("dropped"), "{line}");
    device.run("rm /tmp/drop-alerts.played /tmp/drop-alerts")?;

    // The news was there all along.
    device.replace_proxy()?;
    device.expect_finding(Source::KERNEL_CODE, address)
}
