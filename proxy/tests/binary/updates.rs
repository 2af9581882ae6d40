//! Payloads that the proxy offers.

use std::fs;

use bartizan_abi::payload::{Manifest, Name, Outcome};
use bartizan_abi::signed::{FORMAT, Header, MAGIC, purpose};
use bartizan_abi::wire::{Introduction, Report, Request, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::rig::{HEALTHY, RELAXED, Rig};
use crate::speaker::Speaker;

const NAME: Name = *b"guard\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
const MONITOR: Introduction = Introduction {
    monitor: NAME,
    payload: NAME,
    ..Introduction::SOLE
};

/// Puts in place a file of several pieces. The proxy reads no further than its manifest.
fn offer(rig: &Rig, version: u64) -> Vec<u8> {
    let header = Header {
        magic: MAGIC,
        format: FORMAT.into(),
        purpose: purpose::PAYLOAD.into(),
        version: version.into(),
        signer: [0; _],
    };
    let manifest = Manifest {
        name: NAME,
        ..Manifest::new_zeroed()
    };
    let file = [
        header.as_bytes(),
        manifest.as_bytes(),
        &[version as u8; 9000],
    ]
    .concat();
    let [draft, path] = ["draft", "update"].map(|name| rig.folder.path().join(name));
    fs::write(&draft, &file).unwrap();
    fs::rename(draft, path).unwrap();
    file
}

/// Answers as a monitor that runs `version` until a whole file has come, and returns that.
fn download(speaker: &mut Speaker, version: u64, outcome: Outcome) -> Vec<u8> {
    let status = Status {
        payload_version: version,
        ..HEALTHY
    };
    let mut file = Vec::new();
    loop {
        match Request::decode(&speaker.hear()) {
            Some(Request::Challenge(nonce)) => speaker.say(Report::Reply(nonce, status)),
            Some(Request::Payload(piece)) => {
                assert_eq!(piece.offset as usize, file.len());
                file.extend(piece.bytes);
                if file.len() == piece.total as usize {
                    speaker.say(Report::Payload(outcome, status));
                    return file;
                }
                speaker.say(Report::Payload(Outcome::MORE, status));
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_file_is_sent_once_each_time_that_it_changes_and_a_refusal_shuts_nothing() {
    let mut rig = Rig::start(&format!("{RELAXED} --payload update"));
    rig.expect("no payload is at update yet");
    let mut speaker = Speaker::introduced(&rig, MONITOR);
    let file = offer(&rig, 2);
    assert_eq!(download(&mut speaker, 1, Outcome::ALTERED), file);
    rig.expect("admitted");
    rig.expect("offering guard version 2");
    rig.expect("monitor guard refused guard version 2: it has been altered since it was signed");
    for _ in 0..3 {
        let nonce = speaker.challenge();
        speaker.say(Report::Reply(nonce, HEALTHY));
    }
    rig.assert_open();

    let file = offer(&rig, 3);
    assert_eq!(download(&mut speaker, 1, Outcome::LOADED), file);
    rig.expect("offering guard version 3");
    rig.expect("monitor guard runs guard version 3");

    offer(&rig, 4);
    while let Some(Request::Challenge(nonce)) = Request::decode(&speaker.hear()) {
        speaker.say(Report::Reply(nonce, HEALTHY));
    }
    drop(speaker);
    rig.expect("offering guard version 4");
    rig.expect("monitor guard was cut off while it got guard version 4");
}

#[test]
fn a_device_that_boots_with_too_old_a_payload_is_shut_out_until_it_has_a_newer_one() {
    let mut rig = Rig::start(&format!("{RELAXED} --min-payload-version guard=2"));
    let mut speaker = Speaker::introduced(&rig, MONITOR);
    let nonce = speaker.challenge();
    speaker.say(Report::Reply(nonce, HEALTHY));
    rig.expect("unreachable: the payload is older than version 2");
    rig.assert_shut();
    let nonce = speaker.challenge();
    speaker.say(Report::Reply(
        nonce,
        Status {
            payload_version: 2,
            ..HEALTHY
        },
    ));
    rig.expect("admitted");
}
