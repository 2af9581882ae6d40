//! A shut gate names what is really wrong, or nothing.

use std::time::Instant;

use bartizan_abi::wire::{Introduction, Status};
use bartizan_proxy::gate::{Event, Gate, State, Timing};

use crate::gate::{HEALTHY, SECOND, TIMING};

const SCHEDULED: Introduction = Introduction {
    scheduled: 1,
    ..Introduction::SOLE
};
const LATE_RUN: &str = "a scheduled run did not end within 10s";

/// A gate with a clock that counts seconds, and the log that the proxy would write.
struct Story {
    gate: Gate,
    from: Introduction,
    now: Instant,
    log: Vec<String>,
}

impl Story {
    fn new(from: Introduction, timeout: u32, attests: bool) -> Self {
        let timing = Timing {
            timeout: timeout * SECOND,
            run_timeout: 10 * SECOND,
            attest_every: attests.then_some(SECOND),
            ..TIMING
        };
        let gate = Gate::new(timing);
        let now = Instant::now();
        let log = Vec::new();
        Self {
            gate,
            from,
            now,
            log,
        }
    }

    fn note(&mut self, states: impl IntoIterator<Item = State>) {
        for state in states {
            self.log.push(match state {
                State::Admitted(_) => "admitted".into(),
                State::Waiting => self.gate.awaited().to_string(),
                State::Unreachable(lapse) => lapse.to_string(),
            });
        }
    }

    fn tell(&mut self, event: Event) {
        let states = self.gate.apply(event, self.now);
        self.note(states);
    }

    /// Lets time pass. The gate is looked at only when it has asked to be.
    fn silence(&mut self, seconds: u32) {
        let end = self.now + seconds * SECOND;
        while let Some(due) = self.gate.deadline(self.now).filter(|&due| due <= end) {
            self.now = due;
            let state = self.gate.expire(due);
            self.note(state);
        }
        self.now = end;
    }

    fn answer(&mut self, seconds: u32, status: Status) {
        for _ in 0..seconds {
            self.silence(1);
            let from = self.from;
            let asked = self.now;
            self.tell(Event::Reply {
                from,
                asked,
                status,
            });
        }
    }

    /// Answers, runs and is attested.
    fn work(&mut self) {
        self.answer(2, HEALTHY);
        let from = self.from;
        let asked = self.now;
        self.tell(Event::Run { from, asked });
        self.tell(Event::Attested(asked));
    }
}

#[test]
fn a_reboot_is_not_blamed_on_the_runs_that_it_missed() {
    let mut story = Story::new(SCHEDULED, 3, true);
    story.work();
    story.tell(Event::Left(SCHEDULED));
    story.silence(60);
    story.work();
    story.silence(60);
    story.work();
    let left = "the device has shut down";
    let silent = "no reply within 3s";
    assert_eq!(
        story.log,
        ["admitted", left, "admitted", silent, "admitted"]
    );
}

#[test]
fn silence_is_the_cause_even_if_another_lease_runs_out_first() {
    for (from, attests) in [(SCHEDULED, false), (Introduction::SOLE, true)] {
        let mut story = Story::new(from, 120, attests);
        story.work();
        story.silence(60);
        story.work();
        assert_eq!(story.log, ["admitted", "no reply within 5s", "admitted"]);
    }
}

#[test]
fn what_a_monitor_that_answers_leaves_undone_is_named() {
    let late_attestation = "an attestation did not end within 10s";
    for (from, late) in [
        (SCHEDULED, LATE_RUN),
        (Introduction::SOLE, late_attestation),
    ] {
        let mut story = Story::new(from, 3, late != LATE_RUN);
        story.answer(10, HEALTHY);
        assert!(story.log.is_empty());
        story.answer(2, HEALTHY);
        story.work();
        story.answer(12, HEALTHY);
        assert_eq!(story.log, [late, "admitted", late]);
    }
}

#[test]
fn the_first_check_after_a_release_has_as_long_as_any() {
    let unchecked = Status {
        check_age_ms: None,
        ..HEALTHY
    };
    let mut story = Story::new(Introduction::SOLE, 3, false);
    story.answer(11, unchecked);
    assert_eq!((story.gate.state(), story.log.len()), (State::Waiting, 0));
    story.answer(1, unchecked);
    story.work();
    let stale = "the last full check is older than 10s";
    assert_eq!(story.log, [stale, "admitted"]);
}

#[test]
fn a_cause_does_not_outlive_the_replies_that_showed_it() {
    let mut story = Story::new(Introduction::SOLE, 3, false);
    story.answer(1, Status::default());
    story.silence(3);
    let causes = ["the monitor has no reference", "no reply within 3s"];
    assert_eq!(story.log, causes);
}
