//! Peers without the device's key change nothing.

use std::io::Write;
use std::net::TcpStream;

use bartizan_abi::identity::Identity;
use bartizan_keys::proxy_key::Keys;
use bartizan_link::Initiator;

use crate::rig::*;

/// The device still has its session and its open gate, and the log has told of no change.
#[track_caller]
fn assert_undisturbed(mut rig: Rig, mut monitor: Monitor<TcpStream>) {
    monitor.beat(HEALTHY);
    rig.assert_open();
    monitor.beat(TAMPERED);
    rig.expect(FOUND);
}

#[test]
fn garbage_changes_nothing() {
    let (rig, monitor) = Rig::admitted();
    for garbage in [
        b"GET / HTTP/1.1\r\n".to_vec(),
        vec![0; 9],
        prefixed(b"x"),
        prefixed(&[7; 4080]),
    ] {
        let mut stranger = rig.connect();
        stranger.write_all(&garbage).unwrap();
        assert_eq!(until_closed(&mut stranger), b"");
    }
    assert_undisturbed(rig, monitor);
}

#[test]
fn a_recording_of_the_device_changes_nothing() {
    let (rig, monitor) = Rig::admitted();
    let mut stranger = rig.connect();
    stranger.write_all(&monitor.recording).unwrap();
    until_closed(&mut stranger);
    assert_eq!(
        rig.next_line(),
        "ignored a connection: a frame failed authentication"
    );
    assert_undisturbed(rig, monitor);
}

#[test]
fn another_device_of_the_same_proxy_gets_no_challenge() {
    let (rig, monitor) = Rig::admitted();
    let other = Identity {
        device_secret: [5; 32],
        ..rig.identity.clone()
    };
    let mut stranger = Monitor::greet(&other, rig.connect());
    assert_eq!(
        rig.next_line(),
        "ignored a connection: the peer's key is not this device's"
    );
    assert_eq!(until_closed(&mut stranger.stream), b"");
    assert_undisturbed(rig, monitor);
}

#[test]
fn mismatched_key_files_are_named_in_the_log_but_cannot_flood_it() {
    let rig = Rig::start(RELAXED);
    let (_, identity) = Keys::generate([0; _]).unwrap();
    let first = prefixed(
        Initiator::start(&identity, [9; 32], &mut [0; _])
            .unwrap()
            .1
            .bytes(),
    );
    for _ in 0..50 {
        let mut stranger = rig.connect();
        stranger.write_all(&first).unwrap();
        until_closed(&mut stranger);
    }
    rig.monitor().beat(HEALTHY);
    let lines = std::iter::repeat_with(|| rig.next_line()).take_while(|line| line != "admitted");
    let lines = Vec::from_iter(lines);
    assert_eq!(
        lines[0],
        "ignored a connection: the peer expects a proxy with another key"
    );
    assert!(lines.len() < 25, "{lines:?}");
}

#[test]
fn idle_connections_neither_displace_the_device_nor_keep_it_out() {
    let (rig, mut monitor) = Rig::admitted();
    let mut flood = Vec::from_iter((0..100).map(|_| rig.connect()));
    monitor.beat(HEALTHY);
    let monitor = rig.monitor();
    // The proxy has met the whole flood by now, and has room for only a part of it.
    flood[0].set_nonblocking(true).unwrap();
    until_closed(&mut flood[0]);
    assert_undisturbed(rig, monitor);
}
