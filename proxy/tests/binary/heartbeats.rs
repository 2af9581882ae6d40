//! What the device and its relay can do to the gate.

use std::io::Write;
use std::net::{Shutdown, TcpStream};

use bartizan_abi::wire::{Report, Status};

use crate::rig::*;
use crate::speaker::Speaker;

const FORGED: &str = "quarantined: bad reply: a frame was altered, replayed or dropped";
const MALFORMED: &str = "quarantined: bad reply: a frame is malformed";

/// Has an admitted device `offend`, and checks that the gate shuts for good with `line`.
#[track_caller]
fn assert_latches(line: &str, offend: impl FnOnce(&mut Monitor<TcpStream>)) {
    let (mut rig, mut monitor) = Rig::admitted();
    rig.assert_open();
    offend(&mut monitor);
    rig.expect(line);
    rig.assert_shut();

    let mut rebooted = rig.monitor();
    // The second challenge shows that the first reply has been judged.
    rebooted.beat(HEALTHY);
    rebooted.beat(HEALTHY);
    rig.assert_shut();
}

#[test]
fn the_gate_starts_shut_and_a_handshake_alone_does_not_open_it() {
    let mut rig = Rig::start(RELAXED);
    rig.assert_shut();
    let mut monitor = rig.monitor();
    let reply = monitor.prepare(HEALTHY);
    rig.assert_shut();
    monitor.send(&reply);
    rig.expect("admitted");
    rig.assert_open();
}

#[test]
fn a_finding_latches() {
    assert_latches(FOUND, |monitor| monitor.beat(TAMPERED));
}

#[test]
fn an_alert_latches_without_a_challenge() {
    assert_latches(FOUND, |monitor| {
        let alert = monitor.alert(TAMPERED);
        monitor.send(&alert);
    });
}

#[test]
fn an_altered_reply_latches() {
    assert_latches(FORGED, |monitor| {
        let mut reply = monitor.prepare(TAMPERED);
        // The verdict's bit, which makes the reply read as clean to a cipher without a tag.
        reply[33] ^= 1;
        monitor.send(&reply);
    });
}

#[test]
fn a_replayed_reply_latches() {
    assert_latches(FORGED, |monitor| {
        let good = monitor.prepare(HEALTHY);
        monitor.send(&good);
        monitor.prepare(TAMPERED);
        monitor.send(&good);
    });
}

#[test]
fn a_dropped_alert_latches() {
    assert_latches(FORGED, |monitor| {
        monitor.alert(TAMPERED);
        monitor.beat(TAMPERED);
    });
}

#[test]
fn an_altered_challenge_latches() {
    let line =
        "quarantined: bad reply: a challenge was altered or replayed on its way to the monitor";
    assert_latches(line, |monitor| {
        let mut challenge = receive(&mut monitor.stream);
        challenge[5] ^= 1;
        let rejection = monitor.answer(&challenge, HEALTHY);
        monitor.send(&rejection);
    });
}

#[test]
fn an_impossible_length_latches() {
    assert_latches(MALFORMED, |monitor| {
        monitor.stream.write_all(&[0xFF; 2]).unwrap()
    });
}

#[test]
fn a_missing_reference_or_a_stale_check_shuts_the_gate_only_while_it_lasts() {
    let stale = "unreachable: the last full check is older than 3600s";
    let (mut rig, mut monitor) = Rig::admitted();
    for (status, line) in [
        (
            Status {
                reference: false,
                ..HEALTHY
            },
            "unreachable: the monitor has no reference",
        ),
        (
            Status {
                check_age_ms: Some(3_600_001),
                ..HEALTHY
            },
            stale,
        ),
        (
            Status {
                check_age_ms: None,
                ..HEALTHY
            },
            "waiting: the monitor has yet to check afresh",
        ),
    ] {
        monitor.beat(status);
        rig.expect(line);
        rig.assert_shut();
        monitor.beat(HEALTHY);
        rig.expect("admitted");
        rig.assert_open();
    }
}

#[test]
fn a_relay_that_dies_in_mid_frame_is_silence_and_not_a_finding() {
    let mut rig = Rig::start("--interval 50ms");
    let mut monitor = rig.monitor();
    assert_eq!(rig.beat_until_logged(&mut monitor), "admitted");
    let reply = prefixed(&monitor.prepare(HEALTHY));
    monitor.stream.write_all(&reply[..20]).unwrap();
    monitor.stream.shutdown(Shutdown::Both).unwrap();
    rig.expect("unreachable: no reply within 3s");
    rig.assert_shut();
    assert_eq!(rig.beat_until_logged(&mut rig.monitor()), "admitted");
}

#[test]
fn a_new_session_takes_over_from_a_dead_one_without_a_cut() {
    let (mut rig, mut old) = Rig::admitted();
    let mut new = rig.monitor();
    new.beat(HEALTHY);
    until_closed(&mut old.stream);
    rig.assert_open();
    new.beat(TAMPERED);
    rig.expect(FOUND);
}

#[test]
fn each_challenge_is_fresh_and_needs_its_own_answer() {
    let rig = Rig::start(RELAXED);
    let mut speaker = Speaker::new(&rig);
    let first = speaker.challenge();
    speaker.say(Report::Reply(first, HEALTHY));
    rig.expect("admitted");
    assert_ne!(speaker.challenge(), first);
    speaker.say(Report::Reply(first, HEALTHY));
    assert_eq!(
        rig.next_line(),
        "ignored a message from device, and hung up: a reply does not have the nonce of the open challenge"
    );
    rig.expect("quarantined: bad reply: it does not answer what was asked");
}

#[test]
fn reports_that_answer_no_challenge_neither_open_nor_quarantine_unless_cut_short() {
    let rig = Rig::start(RELAXED);
    let mut speaker = Speaker::new(&rig);
    speaker.say(Report::Alert(HEALTHY));
    speaker.say(Report::Unknown(99));
    let nonce = speaker.challenge();
    speaker.say(Report::Reply(nonce, Status::default()));
    rig.expect("unreachable: the monitor has no reference");
    speaker.say_bytes(&Report::Alert(HEALTHY).encode(&mut [0; _])[..9]);
    rig.expect(MALFORMED);
}
