//! A kernel that is changed, or that tries to have a change accepted, is cut off.

use std::io::{ErrorKind, Read, Write};

use anyhow::Context;
use bartizan_abi::wire::Source;
use bartizan_tests::Result;

use crate::device::PATIENT;

#[test]
fn a_bit_flipped_in_code_cuts_even_an_open_connection_both_ways() -> Result<()> {
    let mut device = PATIENT.admitted()?;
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
fn a_bit_flipped_in_the_system_call_table_is_not_forgiven_when_it_is_put_back() -> Result<()> {
    let mut device = PATIENT.admitted()?;
    let address = device.unused_table_entry()?;
    device.flip_bit(address, 7)?;
    device.expect_finding(Source::KERNEL_DATA, address)?;

    device.flip_bit(address, 7)?;
    device.replace_proxy()?;
    device.expect_finding(Source::KERNEL_DATA, address)
}

#[test]
fn a_second_request_for_a_reference_is_refused_and_quarantines() -> Result<()> {
    let mut device = PATIENT.admitted()?;
    device.kill_relay()?;
    let request = device.shell("bartizan-agent reference")?;
    assert_eq!(request.status, 1);
    assert!(request.text.contains("refused"), "{request:?}");
    device.run("bartizan-agent relay &")?;
    device.expect_finding(Source::SECOND_REFERENCE, 0)
}
