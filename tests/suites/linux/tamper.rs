//! A kernel that is changed, or that tries to have a change accepted, is cut off.

use std::io::{ErrorKind, Read, Write};

use anyhow::Context;
use bartizan_abi::wire::Source;
use bartizan_harness::{Boot, Result};

use crate::device::{GICV3, LONG_TIMEOUTS, Setup};

#[test]
#[ignore = "slow"]
fn a_bit_flipped_in_code_cuts_even_an_open_connection_on_gicv2() -> Result<()> {
    a_flip_in_code_cuts_both_ways(LONG_TIMEOUTS, "cortex-a72")
}

#[test]
fn a_bit_flipped_in_code_cuts_even_an_open_connection_on_gicv3() -> Result<()> {
    a_flip_in_code_cuts_both_ways(GICV3, "cortex-a53")
}

fn a_flip_in_code_cuts_both_ways(setup: Setup, cpu: &str) -> Result<()> {
    let mut device = setup.admitted_with(|boot| boot.interleaved().cpu(cpu))?;
    let netcat = device.netcat()?;
    device.run(&format!("mkfifo /tmp/out; {netcat} <>/tmp/out >/tmp/in &"))?;
    let mut stream = device.accept()?;
    stream.write_all(b"before")?;
    device.run("printf before >/tmp/out; until grep -q before /tmp/in; do usleep 10000; done")?;
    let mut received = [0; 6];
    stream.read_exact(&mut received)?;
    assert_eq!(&received, b"before");

    let address = device.unused_code()?;
    device.flip_bit(address, 5)?;
    device.expect_finding(Source::KERNEL_CODE, address)?;

    stream.write_all(b"inbound")?;
    device.run("printf outbound >/tmp/out")?;
    let network = device.session().network().context("no network")?.clone();
    device.wait_until("the inbound data to reach the gate", |_| {
        let mut packets = network.captured().ok()?.into_iter();
        packets.find(|packet| packet.bytes.ends_with(b"inbound"))
    })?;
    device.assert_nothing_passes()?;
    assert_eq!(device.run("cat /tmp/in")?, "before");
    stream.set_nonblocking(true)?;
    let leaked = stream.read(&mut received).map_err(|error| error.kind());
    assert_eq!(leaked, Err(ErrorKind::WouldBlock));
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_bit_flipped_in_the_system_call_table_is_not_forgiven_when_it_is_put_back() -> Result<()> {
    let mut device = LONG_TIMEOUTS.admitted_with(Boot::interleaved)?;
    let address = device.unused_table_entry()?;
    device.flip_bit(address, 7)?;
    device.expect_finding(Source::KERNEL_DATA, address)?;

    device.flip_bit(address, 7)?;
    device.replace_proxy()?;
    device.expect_finding(Source::KERNEL_DATA, address)
}

#[test]
#[ignore = "slow"]
fn a_second_request_for_a_reference_is_refused_and_quarantines() -> Result<()> {
    let mut device = LONG_TIMEOUTS.admitted_with(Boot::interleaved)?;
    device.kill_relay()?;
    let request = device.shell("bartizan-agent reference")?;
    assert_eq!(request.status, 1);
    assert!(request.text.contains("refused"), "{request:?}");
    device.run("bartizan-agent relay &")?;
    device.expect_finding(Source::SECOND_REFERENCE, 0)
}

/// The DMA is real: root drives QEMU's `edu` device through `/dev/mem`.
#[test]
fn dma_aimed_at_the_monitor_is_blocked_and_quarantines() -> Result<()> {
    const FUNCTION: &str = "/sys/bus/pci/devices/0000:00:05.0";
    /// The device's own buffer, which starts out zero.
    const BUFFER: u64 = 0x4_0000;
    const RUN_TOWARDS_RAM: u64 = 0b11;
    const LENGTH: usize = 4;

    let edu = ["-device", "edu,addr=5,dma_mask=0xffffffffff"];
    let mut device = LONG_TIMEOUTS.admitted_with(|boot| boot.interleaved().qemu(edu))?;
    let entry = device
        .image()
        .contents("kernel")
        .context("no monitor")?
        .entry;
    let monitor = device.system().layout().domain("kernel");
    let victim = (monitor.and_then(|monitor| monitor.physical(entry))).context("no entry")?;
    let before = device.read_memory(victim, LENGTH)?;
    assert_ne!(before, [0; LENGTH]);

    // Bits 1 and 2 of the command register let the device decode addresses and master the bus.
    device.run(&format!(
        r"cd {FUNCTION} && echo 1 >enable && printf '\6' | dd of=config bs=1 seek=4 conv=notrunc"
    ))?;
    let registers = device.run("head -c 18 resource")?;
    let source = 0x80;
    let destination = 0x88;
    let count = 0x90;
    let command = 0x98;
    for (offset, value) in [
        (source, BUFFER),
        (destination, victim),
        (count, LENGTH as u64),
        (command, RUN_TOWARDS_RAM),
    ] {
        device.run(&format!("devmem $(({registers} + {offset})) 64 {value}"))?;
    }
    device.expect_finding(Source::DMA, victim)?;
    assert_eq!(device.read_memory(victim, LENGTH)?, before);
    Ok(())
}
