//! Quotes, releases and shutdown notices.

use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::monitor::flag;
use bartizan_abi::wire::{Finding, Report, Request, Source};
use bartizan_monitor_runtime::Exit;

use crate::rig::{JOB, Rig, config};

const TAMPERED: Finding = Finding::new(Source::KERNEL_CODE, 0x1000);

#[track_caller]
fn expect(rig: &mut Rig, answer: ManagementResponse) {
    assert_eq!(
        ManagementResponse::decode(&rig.next_message()),
        Some(answer)
    );
}

fn alarm(rig: &mut Rig, finding: Finding) {
    rig.platform.alarms.push_back(finding);
    assert!(matches!(rig.next_report(), Report::Alert(_)));
}

#[test]
fn a_release_clears_the_verdict_once_and_vouches_only_after_a_fresh_check() {
    let mut rig = Rig::watching();
    let release = Request::Management(ManagementRequest::Release {
        id: 1,
        restart: false,
    });
    alarm(&mut rig, TAMPERED);
    rig.ask(release);
    expect(&mut rig, ManagementResponse::Released(0));
    let status = rig.heartbeat();
    assert_eq!((status.finding, status.check_age_ms), (None, None));
    rig.run_for(2 * JOB);
    assert!(rig.heartbeat().check_age_ms.is_some());

    alarm(&mut rig, TAMPERED);
    rig.ask(release);
    expect(&mut rig, ManagementResponse::Released(0));
    assert_eq!(rig.heartbeat().finding, Some(TAMPERED));
    assert_eq!(rig.platform.releases, [false]);
    assert_eq!(rig.platform.relistings, [false; 0]);
}

#[test]
fn a_restart_and_the_first_request_for_each_path_have_everything_listed_anew() {
    let mut rig = Rig::watching();
    rig.ask(Request::Management(ManagementRequest::Retire([7; _])));
    expect(&mut rig, ManagementResponse::Retired);
    assert_eq!(rig.platform.measured, [[7; 32]]);
    for _ in 0..2 {
        rig.ask(Request::Management(ManagementRequest::ListEachPath));
        expect(&mut rig, ManagementResponse::ListsEachPath);
        rig.ask(Request::Management(ManagementRequest::Release {
            id: 1,
            restart: true,
        }));
        expect(&mut rig, ManagementResponse::Released(1));
    }
    assert_eq!(rig.platform.relistings, [true, false]);
}

#[test]
fn a_shutdown_notice_is_answered_after_a_last_check_and_the_proxys_word() {
    let mut rig = Rig::watching();
    let jobs = rig.platform.jobs.len();
    rig.post(ToMonitor::ShuttingDown(5));
    expect(&mut rig, ManagementResponse::ShutdownNotice);
    assert_eq!(
        (rig.platform.jobs.len(), rig.platform.work.is_zero()),
        (jobs + 1, true)
    );
    rig.platform
        .alarms
        .push_back(Finding::new(Source::MEASURER, rig.platform.generation));
    let status = rig.heartbeat();
    assert_eq!((status.reference, status.finding), (false, None));

    rig.ask(Request::Management(ManagementRequest::ShutdownStored));
    expect(&mut rig, ManagementResponse::ShutdownStored);
    assert_eq!(
        ToAgent::decode(&rig.next_datagram()),
        Some(ToAgent::ShutdownStored(5, true))
    );

    rig.reboot();
    let generation = rig.platform.generation;
    alarm(&mut rig, Finding::new(Source::MEASURER, generation));
}

#[test]
fn a_shutdown_notice_cannot_hide_what_the_last_check_finds() {
    let mut rig = Rig::watching();
    rig.platform.exits.push_back(Exit::Found(TAMPERED));
    rig.post(ToMonitor::ShuttingDown(5));
    assert!(matches!(rig.next_report(), Report::Alert(_)));
    assert_eq!(
        ToAgent::decode(&rig.next_datagram()),
        Some(ToAgent::ShutdownStored(5, false))
    );
    rig.run_for(4 * JOB);
    assert!(rig.platform.sent.is_empty());
}

#[test]
fn the_proxy_is_told_once_of_entries_that_its_quote_lacks() {
    let mut rig = Rig::watching();
    rig.ask(Request::Management(ManagementRequest::Quote([1; _])));
    assert!(matches!(
        ManagementResponse::decode(&rig.next_message()),
        Some(ManagementResponse::Quote(..))
    ));
    rig.heartbeat();
    rig.run_for(JOB);
    assert!(rig.platform.sent.is_empty());
    rig.platform.measured.push([2; _]);
    rig.heartbeat();
    expect(&mut rig, ManagementResponse::ListGrew);
    rig.heartbeat();
    rig.run_for(JOB);
    assert!(rig.platform.sent.is_empty());
}

#[test]
fn a_release_does_not_revive_a_dead_payload() {
    let mut rig = Rig::watching();
    rig.platform.exits.push_back(Exit::Failed);
    assert!(matches!(rig.next_report(), Report::Alert(_)));
    rig.ask(Request::Management(ManagementRequest::Release {
        id: 1,
        restart: false,
    }));
    expect(&mut rig, ManagementResponse::Released(0));
    assert_eq!(
        rig.heartbeat().finding,
        Some(Finding::new(Source::PAYLOAD, 0))
    );
}

#[test]
fn a_monitor_of_another_domain_vouches_again_once_its_relay_has_rebooted() {
    let mut config = config();
    config.flags |= flag::REFERENCE_UNASKED;
    let mut rig = Rig::configured(config);
    rig.post(ToMonitor::ShuttingDown(5));
    expect(&mut rig, ManagementResponse::ShutdownNotice);
    assert!(!rig.heartbeat().reference);
    rig.request_baseline();
    assert!(rig.heartbeat().reference);
}
