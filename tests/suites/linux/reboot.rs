//! A reboot restarts Linux alone, from a clean copy, and wipes no slate but Linux's own.

use bartizan_abi::wire::Source;
use bartizan_harness::{Boot, Result};

use crate::device::{Device, LONG_TIMEOUTS, SHORT_TIMEOUTS};

/// Reboots, and returns at the new Linux's prompt.
fn reboot(device: &mut Device) -> Result<()> {
    device.run("touch /tmp/old-boot")?;
    device.launch("reboot")?;
    device.expect("[hv] linux restarting")?;
    device.wait_for_shell()?;
    device.run("[ ! -e /tmp/old-boot ]").map(drop)
}

/// Where this boot's kernel lies in virtual memory.
fn kernel_address(device: &mut Device) -> Result<u64> {
    let address = device.run("head -c 16 /proc/kallsyms")?;
    Ok(u64::from_str_radix(&address, 16)?)
}

#[test]
fn a_rebooted_linux_moves_gets_a_new_reference_and_is_admitted_again() -> Result<()> {
    let mut device = SHORT_TIMEOUTS.admitted()?;
    let first = kernel_address(&mut device)?;
    // With the gate shut first, only a reply about the new boot can open it.
    device.kill_relay()?;
    device.verdict("unreachable")?;
    reboot(&mut device)?;
    device.expect_admitted()?;
    assert_ne!(kernel_address(&mut device)?, first, "KASLR");
    assert_eq!(device.run("nproc")?, "3");
    assert_eq!(device.console().matches("[hv] kernel started").count(), 1);

    // KASLR has changed the whole table, so the old reference would name another address.
    let address = device.unused_table_entry()?;
    device.flip_bit(address, 3)?;
    device.expect_finding(Source::KERNEL_DATA, address)
}

#[test]
#[ignore = "slow"]
fn a_quarantine_survives_a_reboot_and_a_new_proxy() -> Result<()> {
    let mut device = LONG_TIMEOUTS
        .admitted_with(|boot: Boot| boot.interleaved().options(|options| options.admin = true))?;
    let address = device.unused_code()?;
    let sound = device.read_memory(address, 1)?;
    device.flip_bit(address, 1)?;
    device.expect_finding(Source::KERNEL_CODE, address)?;

    reboot(&mut device)?;
    assert_eq!(device.read_memory(address, 1)?, sound, "a clean copy");
    device.assert_nothing_passes()?;
    device.replace_proxy()?;
    device.expect_finding(Source::KERNEL_CODE, address)?;

    // Only a release ends it, and the wait for the fresh check is no lapse.
    let from = device.proxy_log().len();
    device.operate("bartizan-proxy", "release device")?;
    device.wait_for_proxy("cleared its verdict")?;
    device.expect_admitted()?;
    assert!(!device.proxy_log()[from..].contains("unreachable"));
    Ok(())
}
