//! A scheduled monitor's runs: the proxy's, and its own.

use std::collections::HashSet;
use std::time::Duration;

use bartizan_abi::mailbox::BaselineOutcome;
use bartizan_abi::monitor::flag;
use bartizan_abi::wire::{Report, Request};
use bartizan_monitor_runtime::{Exit, Job};

use crate::TAMPERED;
use crate::rig::{JOB, PERIOD, Rig, config};

fn scheduled(period: Duration, seed: u8) -> Rig {
    let mut config = config();
    config.introduction.scheduled = 1;
    config.seed[0] = seed;
    config.period_ms = period.as_millis() as u64;
    let mut rig = Rig::configured(config);
    assert_eq!(rig.request_baseline(), BaselineOutcome::Taken);
    rig
}

fn start(rig: &mut Rig, nonce: u8) {
    rig.ask(Request::Start([nonce; 32]));
    assert!(matches!(rig.next_report(), Report::Started(echo, _) if echo == [nonce; 32]));
}

#[test]
fn a_run_ends_with_a_check_that_began_after_its_start() {
    let mut rig = scheduled(PERIOD, 0);
    rig.run_into_job();
    let jobs = rig.platform.jobs.len();
    start(&mut rig, 1);
    assert!(matches!(rig.next_report(), Report::End([1, ..], status) if status.finding.is_none()));
    assert_eq!(rig.platform.jobs.len(), jobs + 1);
}

#[test]
fn the_end_carries_what_the_run_found() {
    let mut rig = scheduled(Duration::from_secs(3600), 0);
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    start(&mut rig, 1);
    assert!(matches!(rig.next_report(), Report::Alert(_)));
    assert!(
        matches!(rig.next_report(), Report::End(_, status) if status.finding == Some(TAMPERED))
    );
}

#[test]
fn a_new_session_hears_nothing_of_the_last_ones_run() {
    let mut rig = scheduled(Duration::from_secs(3600), 0);
    start(&mut rig, 1);
    rig.connect();
    rig.run_for(4 * JOB);
    assert!(rig.platform.sent.is_empty());
}

#[test]
fn its_own_runs_come_at_times_and_in_orders_that_only_the_seed_tells() {
    let mut gaps = HashSet::new();
    let mut shuffles = HashSet::new();
    for seed in [0, 1] {
        let mut rig = scheduled(PERIOD, seed);
        rig.run_until(|platform| platform.jobs.len() == 21);
        for pair in rig.platform.jobs.windows(2) {
            gaps.insert(pair[1].0 - pair[0].0 - JOB);
            shuffles.extend(if let Job::Check(key @ 1..) = pair[1].1 {
                Some(key)
            } else {
                None
            });
        }
    }
    assert_eq!((gaps.len(), shuffles.len()), (40, 40));
    let least = *gaps.iter().min().unwrap();
    let most = *gaps.iter().max().unwrap();
    assert!(least < PERIOD / 4 && (3 * PERIOD / 2..=2 * PERIOD).contains(&most));
}

#[test]
fn the_proxys_runs_do_not_put_its_own_off() {
    let [mut alone, mut hurried] = [0; 2].map(|seed| scheduled(20 * PERIOD, seed));
    alone.run_into_job();
    let due = alone.platform.jobs[1].0;
    start(&mut hurried, 1);
    hurried.next_report();
    assert!(hurried.platform.now < due);
    hurried.run_into_job();
    assert_eq!(hurried.platform.jobs[2].0, due);
}

#[test]
fn a_domain_with_no_agent_gets_its_baseline_unasked_and_the_agent_has_no_say() {
    let mut config = config();
    config.flags = flag::REFERENCE_UNASKED;
    let mut rig = Rig::configured(config);
    rig.run_for(2 * JOB);
    assert_eq!(
        [0; 2].map(|_| rig.request_baseline()),
        [BaselineOutcome::Taken; 2]
    );
    let status = rig.heartbeat();
    assert_eq!(
        (status.reference, status.finding, rig.platform.jobs.len()),
        (true, None, 1)
    );
}

#[test]
fn a_run_of_its_own_has_begun_before_the_mailbox_shows_that_it_is_awake() {
    let mut alone = scheduled(PERIOD, 0);
    alone.run_into_job();
    let due = alone.platform.jobs[1].0;

    let mut rig = scheduled(PERIOD, 0);
    rig.run_until(|platform| platform.now >= due);
    rig.platform.flood = Some(vec![0]);
    rig.run_into_job();
    assert_eq!(rig.platform.jobs[1].0, due);
}
