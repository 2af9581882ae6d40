//! Frames through the gate, and heartbeats over the device's own link.

use std::io::{Read, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use bartizan_abi::wire::{DEVICE, PROXY, Status};
use bartizan_proxy::dataplane::filter::PROXY_MAC;
use smoltcp::wire::{Ipv4Packet, TcpPacket};

use crate::card::Card;
use crate::frames::*;
use crate::rig::*;

#[test]
fn heartbeats_need_no_lease_and_never_reach_the_uplink() {
    let mut rig = Rig::start(RELAXED);
    let mut monitor = Monitor::greet(&rig.identity, Card::connect(&rig.device, 40_000));
    monitor.beat(HEALTHY);
    rig.expect("admitted");
    monitor.beat(HEALTHY);
    rig.device.send(&traffic(b"first"));
    assert_eq!(rig.uplink.receive(), traffic(b"first"));

    let mut restarted = Monitor::greet(&rig.identity, Card::connect(&rig.device, 40_001));
    restarted.beat(TAMPERED);
    rig.expect(FOUND);
    restarted.beat(TAMPERED);
}

fn syn(from_port: u16) -> Vec<u8> {
    let ip = [
        &[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0][..],
        &DEVICE.octets(),
        &PROXY.ip().octets(),
    ];
    let mut ip = Ipv4Packet::new_unchecked([&ip.concat()[..], &[0; 20]].concat());
    ip.fill_checksum();
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_src_port(from_port);
    tcp.set_dst_port(PROXY.port());
    tcp.set_header_len(20);
    tcp.set_syn(true);
    tcp.fill_checksum(&DEVICE.into(), &(*PROXY.ip()).into());
    [&PROXY_MAC.0, &ethernet(DEVICE_MAC, IPV4, ip.as_ref())[6..]].concat()
}

#[test]
fn the_heartbeat_port_outlives_half_open_connections_and_damaged_segments() {
    let rig = Rig::start(RELAXED);
    let mut device = Port(rig.device.0.try_clone().unwrap());
    let mut monitor = Monitor::greet(&rig.identity, Card::connect(&device, 40_000));
    for port in 1..300 {
        let mut damaged = syn(port);
        damaged[12 + usize::from(port) % 42] ^= 1 << (port % 8);
        device.send(&syn(port));
        device.send(&damaged);
    }
    monitor.beat(HEALTHY);
    rig.expect("admitted");

    let mut stranger = Card::connect(&device, 40_001);
    stranger.write_all(&[0xFF; 8]).unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    Monitor::greet(&rig.identity, Card::connect(&device, 40_002)).beat(TAMPERED);
    rig.expect(FOUND);
}

#[test]
fn a_failed_handshake_on_its_own_link_is_shown_for_a_device_that_never_connected() {
    let rig = Rig::start(&format!("{RELAXED} --admin 127.0.0.1:0 --token-file token"));
    let mut stranger = Card::connect(&rig.device, 40_000);
    stranger.write_all(&[0xFF; 8]).unwrap();
    assert!(rig.next_line().starts_with("ignored a connection"));
    let status = rig.operate("status");
    let cause = "has never connected; a handshake on its port failed: ";
    assert!(status.contains(cause), "{status}");
}

#[test]
fn an_open_gate_keeps_frames_whole_and_in_order() {
    let (mut rig, _monitor) = Rig::admitted();
    let frames = Vec::from_iter((0..200).map(|n| traffic(&vec![n as u8; n * 45])));
    frames.iter().for_each(|frame| rig.device.send(frame));
    frames
        .iter()
        .for_each(|frame| assert_eq!(&rig.uplink.receive(), frame));
}

#[test]
fn a_stalled_uplink_delays_no_heartbeat_and_its_queue_dies_with_the_gate() {
    let mut rig = Rig::start(RELAXED);
    let mut monitor = Monitor::greet(&rig.identity, Card::connect(&rig.device, 40_000));
    monitor.beat(HEALTHY);
    rig.expect("admitted");
    for _ in 0..5000 {
        rig.device.send(&traffic(&[1; 1400]));
    }
    monitor.beat(Status::default());
    rig.expect("unreachable: the monitor has no reference");
    monitor.beat(HEALTHY);
    rig.expect("admitted");

    // A marker is lost while the queue is full, so it is repeated.
    let marker = traffic(b"marker");
    let deadline = Instant::now() + TIMEOUT;
    let arrivals = std::iter::repeat_with(|| {
        assert!(Instant::now() < deadline, "the marker never arrives");
        rig.device.send(&marker);
        rig.uplink.receive_within(Duration::from_millis(50))
    });
    let early = arrivals
        .flatten()
        .take_while(|frame| *frame != marker)
        .count();
    assert!(
        early <= 4,
        "{early} frames left, which is more than the socket's buffer holds"
    );
}

#[test]
fn a_frozen_proxy_passes_nothing_when_it_wakes() {
    let signal = |rig: &Rig, name| {
        let script = format!("kill -{name} {}", rig.process.0.id());
        assert!(
            Command::new("sh")
                .args(["-c", &script])
                .status()
                .unwrap()
                .success()
        );
    };
    let mut rig = Rig::start("--interval 50ms");
    let mut monitor = rig.monitor();
    assert_eq!(rig.beat_until_logged(&mut monitor), "admitted");
    let reply = monitor.prepare(HEALTHY);
    signal(&rig, "STOP");

    // A second proxy, admitted later, shows when the first one's lease must have run out.
    let clock = Rig::start("--interval 50ms");
    assert_eq!(clock.beat_until_logged(&mut clock.monitor()), "admitted");
    clock.expect("unreachable: no reply within 3s");

    monitor.send(&reply);
    rig.device.send(&traffic(b"sent to a frozen proxy"));
    signal(&rig, "CONT");
    rig.expect("unreachable: no reply within 3s");
    rig.assert_shut();
}

#[test]
fn a_new_qemu_finds_the_gate_as_the_old_one_left_it() {
    let (mut rig, mut monitor) = Rig::admitted();
    rig.device.0.write_all(&u32::MAX.to_be_bytes()).unwrap();
    assert_eq!(
        rig.device.0.read(&mut [0]).unwrap(),
        0,
        "a stream out of step is dropped"
    );
    rig.restart_qemu();
    rig.assert_open();
    monitor.beat(TAMPERED);
    rig.expect(FOUND);
    rig.restart_qemu();
    rig.assert_shut();
}
