//! What gets through the kernel gate while it is shut, and what that can do to the bridge.

use std::process::Command;

use anyhow::Result;
use bartizan_fakes::wire::{End, arp, ethernet, ipv4, tagged};
use bartizan_harness::namespace;
use bartizan_harness::proxy::Proxy;
use bartizan_process::command;

use crate::DEFAULTS;
use crate::gates::{DEVICE, EXCEPTIONS, MARKER, PROBE, Way, between, count, marker};

/// The last byte of the device's Ethernet address.
const SENDER: u8 = 0x42;
const MAC: [u8; 6] = [2, 0, 0, 0, 0, SENDER];
const OFFERED: [u8; 4] = [10, 0, 0, 55];
const BOOTP_AT: usize = 42;

fn datagram(way: Way, payload: &[u8]) -> Vec<u8> {
    let (sender, from, to) = match way {
        Way::Out => (SENDER, ([0; 4], 68), ([255; 4], 67)),
        Way::In => (1, ([10, 0, 0, 1], 67), ([255; 4], 68)),
    };
    ethernet(sender, 0x0800, &ipv4(17, from, to, payload))
}

/// A Discover or an Offer, which ends in a host name that no lease needs.
fn dhcp(way: Way, transaction: u8) -> Vec<u8> {
    let kind = 1 + way as u8;
    let mut message = vec![0; 236];
    message[..8].copy_from_slice(&[kind, 1, 6, 0, 0, 0, 0, transaction]);
    message[16..20].copy_from_slice(&OFFERED);
    message[28..34].copy_from_slice(&MAC);
    message.extend([99, 130, 83, 99, 53, 1, kind, 12, PROBE.len() as u8]);
    message.extend(PROBE);
    datagram(way, &message)
}

/// The next frame that is DHCP, or poses as such.
fn next_dhcp(end: &mut End) -> Result<Vec<u8>> {
    loop {
        let frame = end.receive()?;
        if matches!(frame.get(34..38), Some([0, 68, 0, 67] | [0, 67, 0, 68])) {
            return Ok(frame);
        }
    }
}

fn has_probe(frame: &[u8]) -> bool {
    frame.windows(PROBE.len()).any(|window| window == PROBE)
}

fn check(port: &str, tag: impl Fn(Vec<u8>) -> Vec<u8>) -> Result<()> {
    let mut device = End::interface(&format!("{port}-end"))?;
    let mut uplink = End::interface("uplink-end")?;

    device.send(&tag(datagram(Way::Out, PROBE)))?;
    device.send(&tag(dhcp(Way::Out, 7)))?;
    let request = next_dhcp(&mut uplink)?;
    assert!(!has_probe(&request), "{request:x?}");
    assert_eq!(request[BOOTP_AT + 7], 7);
    assert_eq!(request[BOOTP_AT + 28..][..6], MAC);

    uplink.send(&tag(datagram(
        Way::In,
        &[&[0, 0, 0, 0, 0, 0, 0, 7], PROBE].concat(),
    )))?;
    uplink.send(&tag(dhcp(Way::In, 8)))?;
    uplink.send(&tag(dhcp(Way::In, 7)))?;
    let reply = next_dhcp(&mut device)?;
    assert!(!has_probe(&reply), "{reply:x?}");
    assert_eq!(reply[BOOTP_AT + 7], 7);
    assert_eq!(reply[BOOTP_AT + 16..][..4], OFFERED);

    // An exception crosses, and is answered at the device's own address, and at no other.
    let readdress = |frame: Vec<u8>, at: usize, mac: [u8; 6]| {
        tag([&frame[..at], &mac, &frame[at + 6..]].concat())
    };
    let who_has = ethernet(
        SENDER,
        0x0806,
        &[&arp(SENDER, DEVICE, MARKER.0), PROBE].concat(),
    );
    let out = [
        tag(who_has),
        readdress(between(17, MARKER, Way::Out, PROBE), 6, MAC),
    ];
    let markers = |round| readdress(marker(Way::Out, round), 6, MAC);
    assert_eq!(count(&mut device, &mut uplink, &out, markers)?, 2);
    for (mac, crossing) in [(MAC, 1), ([2, 0, 0, 0, 0, 0x43], 0)] {
        let answer = readdress(between(17, MARKER, Way::In, PROBE), 0, mac);
        let markers = |round| tag(marker(Way::In, round));
        assert_eq!(
            count(&mut uplink, &mut device, &[answer], markers)?,
            crossing
        );
    }

    let learnt = command::output(Command::new("bridge").args(["fdb", "show", "dynamic"]))?;
    assert!(learnt.contains("02:00:00:00:00:01 dev uplink"), "{learnt}");
    assert!(!learnt.contains("02:00:00:00:00:42"), "{learnt}");
    Ok(())
}

#[test]
fn dhcp_is_rewritten_and_the_bridge_learns_no_address() -> Result<()> {
    namespace::test(Proxy::new, || {
        namespace::bridge(&["whole", "trunk", "uplink"])?;
        let mut proxy = Proxy::new()?;
        proxy.provision("a")?;
        proxy.provision("b")?;
        proxy.configure(&format!(
            "{DEFAULTS}{EXCEPTIONS}[device.a]\nkeys = 'a.key'\nport = 'whole'\n\
             [device.b]\nkeys = 'b.key'\nport = 'trunk'\nvlan = 9\n"
        ))?;
        proxy.start()?;
        proxy.expect("b: waiting")?;
        check("whole", |frame| frame)?;
        check("trunk", |frame| tagged(&frame, 9))
    })
}
