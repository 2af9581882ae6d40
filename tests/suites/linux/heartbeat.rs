//! Without good replies the gate is shut, whichever link in the chain is missing.

use anyhow::Context;
use bartizan_abi::wire;
use bartizan_harness::Result;
use bartizan_harness::machine::Trap;

use crate::device::{Device, LONG_TIMEOUTS, MONITOR_CORE, SHORT_TIMEOUTS};

/// Init is told of no monitor, so the steps are those of a user's own root file system.
#[test]
fn the_gate_is_shut_until_the_first_good_reply() -> Result<()> {
    let mut device = LONG_TIMEOUTS.start(|boot| {
        boot.interleaved().initramfs(|initramfs| {
            initramfs.monitors.clear();
            initramfs.carry = vec!["virtio_mmio".into(), "virtio_console".into()];
        })
    })?;
    device.expect_cut_off("waiting")?;

    let address = wire::DEVICE;
    let prefix = wire::PREFIX;
    device.run("modprobe -a virtio_mmio virtio_console")?;
    device.run(&format!(
        "ip address add {address}/{prefix} dev eth0 scope link"
    ))?;
    device.run("bartizan-agent relay &")?;
    let line = device.expect_cut_off("unreachable")?;
    assert!(line.contains("no reference"), "{line}");
    assert_eq!(device.escaped()?, []);

    device.run("kill $!; wait; bartizan-agent reference kernel")?;
    device.run("bartizan-agent relay kernel &")?;
    device.expect_admitted()
}

/// A boot is dear, and each of these but the last ends with the device admitted.
#[test]
#[ignore = "slow"]
fn the_gate_is_shut_for_as_long_as_any_link_is_missing() -> Result<()> {
    let mut device =
        SHORT_TIMEOUTS.admitted_with(|boot| boot.interleaved().qemu(["-no-shutdown"]))?;
    a_killed_proxy_passes_nothing_and_the_relay_finds_its_successor(&mut device)?;
    a_stopped_monitor_core_shuts_the_gate_until_it_runs_again(&mut device)?;
    a_killed_relay_shuts_the_gate_until_it_is_restarted_even_with_no_lease(&mut device)?;
    a_panic_of_the_hypervisor_leaves_the_gate_shut(&mut device)
}

fn a_panic_of_the_hypervisor_leaves_the_gate_shut(device: &mut Device) -> Result<()> {
    const INTERRUPT_VECTOR: u64 = 0x480;
    let mut paused = device.pause()?;
    let vector = paused.register(0, "VBAR_EL2")? + INTERRUPT_VECTOR;
    paused.run_until(&[Trap::Execute(vector)])?;
    let mut cores = 0..=MONITOR_CORE;
    let core = cores.find(|&core| paused.register(core, "pc").ok() == Some(vector));
    paused.set_register(core.context("no core is at EL2")?, "pc", 0)?;
    drop(paused);
    device.last_words()?;
    device.verdict("unreachable").map(drop)
}

fn a_killed_relay_shuts_the_gate_until_it_is_restarted_even_with_no_lease(
    device: &mut Device,
) -> Result<()> {
    device.kill_relay()?;
    device.expect_cut_off("unreachable")?;

    device.run("ip -4 address flush dev eth0 scope global; bartizan-agent relay &")?;
    device.verdict("admitted")?;
    // This has the DHCP client renew its lease.
    device.run("kill -USR2 $(pidof udhcpc); kill -USR1 $(pidof udhcpc)")?;
    device.assert_traffic_passes()
}

fn a_stopped_monitor_core_shuts_the_gate_until_it_runs_again(device: &mut Device) -> Result<()> {
    device.stop_core(MONITOR_CORE)?;
    device.expect_cut_off("unreachable")?;
    device.resume_core(MONITOR_CORE)?;
    device.expect_admitted()
}

fn a_killed_proxy_passes_nothing_and_the_relay_finds_its_successor(
    device: &mut Device,
) -> Result<()> {
    device.kill_proxy()?;
    device.assert_nothing_passes()?;
    device.replace_proxy()?;
    device.expect_admitted()
}
