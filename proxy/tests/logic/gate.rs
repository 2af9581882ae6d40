//! The gate against its rules, stated over the whole history of events.

use std::time::{Duration, Instant};

use bartizan_abi::detail::Detail;
use bartizan_abi::wire::{Introduction, Status};
use bartizan_proxy::gate::{Event, Gate, Lapse, State, Timing};
use proptest::prelude::*;

pub const SECOND: Duration = Duration::from_secs(1);
pub const TIMING: Timing = Timing {
    interval: SECOND,
    timeout: Duration::from_secs(3),
    max_check_age: Duration::from_secs(10),
    run_timeout: Duration::from_secs(2),
    attest_every: None,
};
pub const HEALTHY: Status = Status {
    finding: None,
    detail: Detail::NONE,
    reference: true,
    check_age_ms: Some(0),
    generation: 1,
    payload_version: 1,
};

/// Half-seconds, so that events often fall exactly on a limit.
fn ticks(most: u32) -> impl Strategy<Value = Duration> {
    (0..=most).prop_map(|count| SECOND / 2 * count)
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most steps are replies")]
enum Step {
    Wait(Duration),
    /// A reply that took this long.
    Reply(Duration, Status),
    Expire,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let status = (
        prop::bool::weighted(0.9),
        prop::option::weighted(0.9, ticks(22)),
    )
        .prop_map(|(reference, age)| Status {
            reference,
            check_age_ms: age.map(|age| age.as_millis() as u32),
            ..HEALTHY
        });
    let step = prop_oneof![
        15 => ticks(7).prop_map(Step::Wait),
        30 => (ticks(7), status).prop_map(|(delay, status)| Step::Reply(delay, status)),
        5 => Just(Step::Expire),
    ];
    prop::collection::vec(step, 0..50)
}

/// Takes one step, and returns what the gate reported.
fn take(step: &Step, gate: &mut Gate, now: &mut Instant) -> Vec<State> {
    let asked = *now;
    match *step {
        Step::Wait(time) => {
            *now += time;
            Vec::new()
        }
        Step::Reply(delay, status) => {
            *now += delay;
            gate.apply(
                Event::Reply {
                    from: Introduction::SOLE,
                    asked,
                    status,
                },
                *now,
            )
            .collect()
        }
        Step::Expire => gate.expire(*now).into_iter().collect(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn it_is_open_exactly_while_the_last_reply_is_good_and_recent(steps in steps()) {
        let mut gate = Gate::new(TIMING);
        let mut now = Instant::now();
        let mut vouched = None;
        prop_assert_eq!(gate.lease(now), None);
        for step in &steps {
            if let Step::Reply(delay, status) = *step {
                let fresh = |age| u128::from(age) + delay.as_millis() <= 10_000;
                vouched = (status.reference && status.check_age_ms.is_some_and(fresh)).then_some(now);
            }
            take(step, &mut gate, &mut now);
            let end = vouched.map(|asked| asked + TIMING.timeout);
            prop_assert_eq!(gate.lease(now), end.filter(|&end| now < end));
        }
    }

    #[test]
    fn each_change_is_reported_once(steps in steps()) {
        let mut gate = Gate::new(TIMING);
        let mut now = Instant::now();
        let name = |state: &State| match state {
            State::Admitted(_) => "admitted".to_owned(),
            other => format!("{other:?}"),
        };
        let mut log = vec![name(&State::Waiting)];
        for step in &steps {
            log.extend(take(step, &mut gate, &mut now).iter().map(name));
            prop_assert_eq!(log.last(), Some(&name(&gate.state())));
        }
        prop_assert!(log.windows(2).all(|pair| pair[0] != pair[1]));
    }
}

#[test]
fn a_lease_that_ran_out_unnoticed_is_still_a_cut() {
    let mut gate = Gate::new(TIMING);
    let start = Instant::now();
    let reply = |asked| Event::Reply {
        from: Introduction::SOLE,
        asked,
        status: HEALTHY,
    };
    assert_eq!(gate.apply(reply(start), start).count(), 1);
    let later = start + 5 * SECOND;
    assert_eq!(
        Vec::from_iter(gate.apply(reply(later), later)),
        [
            State::Unreachable(Lapse::Silence(TIMING.timeout)),
            State::Admitted(later + TIMING.timeout)
        ]
    );
}

#[test]
fn a_run_holds_the_gate_until_the_next_is_overdue_and_a_late_one_holds_nothing() {
    let mut gate = Gate::new(TIMING);
    let start = Instant::now();
    let from = Introduction {
        scheduled: 1,
        every_ms: 5000.into(),
        ..Introduction::SOLE
    };
    let mut is_open_at = |second, run: Option<u32>| {
        let now = start + second * SECOND;
        let status = HEALTHY;
        gate.apply(
            Event::Reply {
                from,
                asked: now,
                status,
            },
            now,
        )
        .count();
        if let Some(asked) = run.map(|second| start + second * SECOND) {
            gate.apply(Event::Run { from, asked }, now).count();
        }
        gate.lease(now).is_some()
    };
    assert!(!is_open_at(0, None));
    assert!(is_open_at(1, Some(0)));
    assert!(is_open_at(7, None));
    assert!(!is_open_at(8, None));
    assert!(!is_open_at(9, Some(6)));
    assert!(is_open_at(15, Some(14)));
}

#[test]
fn every_admission_takes_an_attestation_and_an_old_one_runs_out() {
    let timing = Timing {
        attest_every: Some(4 * SECOND),
        ..TIMING
    };
    let mut gate = Gate::new(timing);
    let start = Instant::now();
    let mut is_open_at = |second, attests: bool| {
        let from = Introduction::SOLE;
        let now = start + second * SECOND;
        let status = HEALTHY;
        let reply = Event::Reply {
            from,
            asked: now,
            status,
        };
        for event in [reply]
            .into_iter()
            .chain(attests.then_some(Event::Attested(now)))
        {
            gate.apply(event, now).count();
        }
        gate.lease(now).is_some()
    };
    let steps = [
        (0, false),
        (1, true),
        (3, false),
        (5, false),
        (7, false),
        (8, false),
        (9, true),
        (13, false),
        (14, true),
    ];
    let open = steps.map(|(second, attests)| is_open_at(second, attests));
    assert_eq!(
        open,
        [false, true, true, true, true, false, true, false, true]
    );
}
