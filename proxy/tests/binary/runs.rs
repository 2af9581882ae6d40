//! Scheduled runs, and devices with several monitors.

use bartizan_abi::wire::{Introduction, Nonce, Report, Request};

use crate::rig::{FOUND, HEALTHY, RELAXED, Rig, TAMPERED};
use crate::speaker::Speaker;

const SCHEDULED: Introduction = Introduction {
    scheduled: 1,
    ..Introduction::SOLE
};
const UNASKED: &str = "quarantined: bad reply: it does not answer what was asked";

/// Answers challenges until a START comes.
fn start(speaker: &mut Speaker) -> Nonce {
    loop {
        match Request::decode(&speaker.hear()) {
            Some(Request::Challenge(nonce)) => speaker.say(Report::Reply(nonce, HEALTHY)),
            Some(Request::Start(nonce)) => return nonce,
            other => panic!("{other:?}"),
        }
    }
}

fn run(speaker: &mut Speaker) -> Nonce {
    let nonce = start(speaker);
    speaker.say(Report::Started(nonce, HEALTHY));
    speaker.say(Report::End(nonce, HEALTHY));
    nonce
}

#[test]
fn heartbeats_alone_neither_open_the_gate_nor_keep_it_open() {
    let mut rig =
        Rig::start("--interval 1h --timeout 2h --max-check-age 1h --run-timeout 2s --log-runs");
    let mut speaker = Speaker::introduced(&rig, SCHEDULED);
    start(&mut speaker);
    rig.assert_shut();

    let mut speaker = Speaker::introduced(&rig, SCHEDULED);
    run(&mut speaker);
    rig.expect("admitted");
    assert!(rig.next_line().starts_with("a run of monitor 0 took "));
    let late = start(&mut speaker);
    speaker.say(Report::Started(late, HEALTHY));
    rig.expect("unreachable: a scheduled run did not end within 2s");
    rig.assert_shut();
    speaker.say(Report::End(late, TAMPERED));
    rig.expect(FOUND);
}

#[test]
fn a_run_needs_its_own_started_and_its_own_end() {
    type Answer = fn(Nonce, Nonce) -> Vec<Report>;
    let answers: [Answer; 4] = [
        |old, _| vec![Report::Started(old, HEALTHY)],
        |old, new| vec![Report::Started(new, HEALTHY), Report::End(old, HEALTHY)],
        |_, new| vec![Report::End(new, HEALTHY)],
        |_, new| vec![Report::Started(new, HEALTHY); 2],
    ];
    for answer in answers {
        let rig = Rig::start(&format!("{RELAXED} --run-timeout 1h"));
        let mut speaker = Speaker::introduced(&rig, SCHEDULED);
        let old = run(&mut speaker);
        rig.expect("admitted");
        let new = start(&mut speaker);
        answer(old, new)
            .into_iter()
            .for_each(|report| speaker.say(report));
        rig.expect(UNASKED);
    }
}

#[test]
fn every_monitor_has_to_vouch_and_any_can_cut() {
    let mut rig = Rig::start(RELAXED);
    let [mut first, mut second] = [0, 1].map(|index| {
        let count = 2;
        Speaker::introduced(
            &rig,
            Introduction {
                index,
                count,
                ..Introduction::SOLE
            },
        )
    });
    let nonce = first.challenge();
    first.say(Report::Reply(nonce, HEALTHY));
    let next = first.challenge();
    rig.assert_shut();

    let nonce = second.challenge();
    second.say(Report::Reply(nonce, HEALTHY));
    rig.expect("admitted");
    rig.assert_open();
    first.say(Report::Reply(next, TAMPERED));
    rig.expect(FOUND);
}
