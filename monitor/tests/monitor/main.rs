//! The runtime's promises, as the agent and the proxy see them.

mod card;
mod crashes;
mod journal;
mod loader;
mod management;
mod policy;
mod rig;
mod runs;
mod suspend;

use std::collections::HashSet;
use std::time::Duration;

use bartizan_abi::mailbox::{BaselineOutcome, ToMonitor};
use bartizan_abi::wire::{Finding, Report, Source};
use bartizan_monitor_runtime::{Exit, Job};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::rig::{FakePlatform, JOB, PERIOD, Rig, TIME_LIMIT, config, monitor};

const TAMPERED: Finding = Finding {
    source: Source::KERNEL_CODE,
    address: 0x6021_0123,
};
const BLOCKED: Finding = Finding {
    source: Source::DMA,
    address: 0x4020_0000,
};
const PROMPTLY: Duration = Duration::from_millis(15);

fn source(rig: &mut Rig) -> Option<Source> {
    rig.heartbeat().finding.map(|finding| finding.source)
}

fn count(rig: &Rig, wanted: Job) -> usize {
    let jobs = rig.platform.jobs.iter();
    jobs.filter(|(_, job)| *job == wanted).count()
}

fn checks(rig: &Rig) -> usize {
    rig.platform.jobs.len() - count(rig, Job::TakeBaseline)
}

#[test]
fn it_refuses_to_start_without_identity_or_entropy() {
    let mut nameless = config();
    let mut unseeded = config();
    nameless.identity.fill(0);
    unseeded.seed.fill(0);
    for (mut config, why) in [(nameless, "identity"), (unseeded, "entropy")] {
        let refusal = monitor(&mut config, &mut FakePlatform::default())
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[test]
fn no_secret_stays_in_the_configuration() {
    let mut config = config();
    monitor(&mut config, &mut FakePlatform::default()).unwrap();
    assert_eq!((config.seed, config.identity), ([0; _], [0; _]));
}

#[test]
fn nothing_is_vouched_for_until_the_baseline_is_whole() {
    let mut rig = Rig::booted();
    rig.run_for(4 * PERIOD);
    assert_eq!(rig.platform.jobs, []);
    rig.post(ToMonitor::TakeBaseline(1));
    rig.run_into_job();
    let status = rig.heartbeat();
    assert_eq!((status.reference, status.check_age_ms), (false, None));
}

/// The pause before each of the first 100 checks of a dedicated monitor, and each one's shuffle.
fn pauses_and_shuffles(seed: u8) -> (Vec<Duration>, Vec<u64>) {
    let mut config = config();
    config.seed[0] = seed;
    let mut rig = Rig::configured(config);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    rig.run_until(|platform| platform.jobs.len() == 101);
    let pairs = rig.platform.jobs.windows(2);
    let (pauses, shuffles): (Vec<_>, _) = pairs
        .map(|pair| match pair[1] {
            (began, Job::Check(shuffle)) => (began - pair[0].0 - JOB, shuffle),
            (_, Job::TakeBaseline) => panic!("a second baseline"),
        })
        .unzip();
    assert!(rig.platform.asleep >= pauses.iter().sum());
    let status = rig.heartbeat();
    assert_eq!((status.reference, status.finding), (true, None));
    (pauses, shuffles)
}

#[test]
fn a_check_and_its_pause_fit_in_the_period_and_no_part_of_the_pause_is_safe() {
    let longest = PERIOD - JOB.min(PERIOD / 2);
    let (pauses, _) = pauses_and_shuffles(0);
    assert!(pauses.iter().all(|&pause| pause <= longest), "{pauses:?}");
    for tenth in 0..10 {
        let part = longest * tenth / 10..longest * (tenth + 1) / 10;
        assert!(pauses.iter().any(|pause| part.contains(pause)), "{part:?}");
    }
    assert_ne!(pauses, pauses_and_shuffles(1).0);
}

#[test]
fn no_order_is_rising_or_comes_again_in_this_boot_or_another() {
    let shuffles = [0, 1].map(|seed| pauses_and_shuffles(seed).1).concat();
    assert!(!shuffles.contains(&0));
    assert_eq!(HashSet::<u64>::from_iter(shuffles).len(), 200);
}

#[test]
fn the_age_runs_from_the_start_of_the_last_whole_check() {
    let mut rig = Rig::watching();
    rig.run_until(|platform| platform.jobs.len() == 3);
    let expected = (rig.platform.now - rig.platform.jobs[1].0).as_millis() as u32;
    let age = rig.heartbeat().check_age_ms.unwrap();
    assert!((expected..=expected + 1).contains(&age), "{age} ms");
}

#[test]
fn a_hung_payload_delays_no_heartbeat_and_goes_from_stale_to_a_finding() {
    let mut rig = Rig::watching();
    rig.run_into_job();
    rig.platform.work = Duration::MAX;
    rig.run_for(Duration::from_secs(20));
    let asked = rig.platform.now;
    assert!(rig.heartbeat().check_age_ms > Some(20_000));
    assert!(rig.platform.now - asked < PROMPTLY);

    rig.run_until(|platform| platform.is_erased);
    assert!(rig.platform.now > TIME_LIMIT);
    assert_eq!(source(&mut rig), Some(Source::HUNG));
}

#[test]
fn a_finding_is_sent_at_once_and_then_in_every_reply() {
    let mut rig = Rig::watching();
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    assert!(matches!(rig.next_report(), Report::Alert(status) if status.finding == Some(TAMPERED)));
    rig.platform.alarms.push_back(BLOCKED);
    for _ in 0..3 {
        rig.run_for(2 * PERIOD);
        assert_eq!(rig.heartbeat().finding, Some(TAMPERED));
    }
}

#[test]
fn a_finding_outlives_a_reset() {
    let mut rig = Rig::watching();
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    rig.next_report();
    rig.reboot();
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    assert_eq!(rig.heartbeat().finding, Some(TAMPERED));
}

#[test]
fn a_second_request_is_refused_and_latched() {
    let mut rig = Rig::watching();
    assert_eq!(rig.request_baseline(), BaselineOutcome::Refused);
    rig.run_for(2 * PERIOD);
    assert_eq!(source(&mut rig), Some(Source::SECOND_REFERENCE));
    assert_eq!(count(&rig, Job::TakeBaseline), 1);
}

#[test]
fn a_request_while_the_first_is_in_hand_is_a_second_request() {
    let mut rig = Rig::booted();
    rig.post(ToMonitor::TakeBaseline(1));
    rig.run_into_job();
    assert_eq!(rig.request_baseline(), BaselineOutcome::Refused);
    assert_eq!(source(&mut rig), Some(Source::SECOND_REFERENCE));
}

#[test]
fn a_baseline_that_fails_cannot_be_tried_again() {
    let mut rig = Rig::booted();
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    assert_eq!(rig.request_baseline(), BaselineOutcome::Failed);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Refused);
    let status = rig.heartbeat();
    assert_eq!((status.reference, status.finding), (false, Some(TAMPERED)));
}

#[test]
fn a_reset_withdraws_the_baseline_and_allows_a_new_one() {
    let mut rig = Rig::watching();
    rig.reboot();
    rig.run_for(2 * PERIOD);
    assert!(!rig.heartbeat().reference);
    assert_eq!(checks(&rig), 0);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    let status = rig.heartbeat();
    assert_eq!((status.reference, status.finding), (true, None));
}

#[test]
fn an_enforcing_monitor_vouches_only_for_a_boot_whose_code_is_protected() {
    let mut config = config();
    config.flags = bartizan_abi::monitor::flag::ENFORCE;
    let mut rig = Rig::configured(config);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    rig.reboot();
    rig.platform.refusal = Some(Err(bartizan_abi::call::Error::Denied));
    assert_eq!(rig.request_baseline(), BaselineOutcome::Failed);
    assert!(!rig.heartbeat().reference);
    assert_eq!(rig.platform.enforced, [1, 3]);
}

#[test]
fn a_domain_that_is_not_running_gets_no_baseline() {
    let mut rig = Rig::booted();
    rig.platform.generation += 1;
    assert_eq!(rig.request_baseline(), BaselineOutcome::Failed);
    assert_eq!(rig.platform.jobs, []);
}

#[test]
fn what_is_read_during_a_reset_is_no_finding() {
    for generation in [2, 3] {
        let mut rig = Rig::watching();
        rig.platform.reset_under_payload = Some(generation);
        rig.platform.exits.push_back(Exit::Found(TAMPERED));
        rig.run_until(|platform| platform.exits.is_empty());
        rig.reboot();
        assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
        assert_eq!(source(&mut rig), None);
    }
}

#[test]
fn a_baseline_that_spans_a_reset_is_taken_again() {
    let mut rig = Rig::booted();
    rig.post(ToMonitor::TakeBaseline(1));
    rig.run_into_job();
    rig.platform.generation += 2;
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    assert_eq!(count(&rig, Job::TakeBaseline), 2);
}

#[test]
fn an_alarm_is_a_finding_even_from_a_boot_that_is_over() {
    let mut rig = Rig::watching();
    rig.platform.alarms.extend([BLOCKED; 3]);
    rig.reboot();
    assert_eq!(rig.heartbeat().finding, Some(BLOCKED));
}

#[test]
fn a_payload_that_fails_is_a_finding_and_never_runs_again() {
    let mut rig = Rig::booted();
    rig.platform.exits.extend([Exit::Failed, Exit::Finished]);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Failed);
    rig.reboot();
    assert_eq!(rig.request_baseline(), BaselineOutcome::Failed);
    assert_eq!(source(&mut rig), Some(Source::PAYLOAD));
    assert_eq!(rig.platform.exits, [Exit::Finished]);
}

#[test]
fn a_full_mailbox_loses_no_reply_and_stops_no_check() {
    let mut rig = Rig::watching();
    rig.platform.mailbox_full = true;
    rig.challenge(1);
    rig.challenge(2);
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    rig.run_until(|platform| platform.jobs.len() == 4);
    rig.platform.mailbox_full = false;
    assert!(matches!(rig.next_report(), Report::Reply([1, ..], _)));
    assert!(matches!(rig.next_report(), Report::Alert(_)));
    assert!(
        matches!(rig.next_report(), Report::Reply([2, ..], status) if status.finding.is_some())
    );
}

#[test]
fn a_flood_neither_stops_checks_nor_fills_the_console() {
    let requests = ToMonitor::TakeBaseline(1).encode(&mut [0; _]).to_vec();
    for flood in [vec![], vec![0xFF; 4096], vec![1; 4097], requests] {
        let mut rig = Rig::watching();
        rig.platform.flood = Some(flood);
        rig.run_for(4 * (PERIOD + 2 * JOB));
        assert!(checks(&rig) >= 4);
        assert!(rig.platform.log.len() <= 2, "{:?}", rig.platform.log);
    }
}

/// Datagrams that mostly have a sound header, so that they get past the first check.
fn garbage() -> impl Strategy<Value = Vec<u8>> {
    // Kinds 1 and 5 need no body, and mean something.
    let framed = (
        proptest::sample::select(&[2, 3, 4, 6][..]),
        0..2u8,
        vec(any::<u8>(), 0..200),
    )
        .prop_map(|(kind, tag, body)| [vec![1, kind, 0, 0, tag, 0, 0, 0], body].concat());
    prop_oneof![4 => framed, 1 => vec(2..=u8::MAX, 0..5000)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn garbage_changes_nothing(datagrams in vec(garbage(), 1..12)) {
        let mut rig = Rig::watching();
        rig.platform.inbox.extend(datagrams);
        rig.run_until(|platform| platform.inbox.is_empty());
        rig.platform.sent.clear();
        rig.connect();
        let status = rig.heartbeat();
        prop_assert_eq!((status.reference, status.finding), (true, None));
        prop_assert_eq!(rig.platform.log.len(), 1);
    }
}
