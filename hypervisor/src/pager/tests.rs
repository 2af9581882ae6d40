use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::{operation, state};
use zerocopy::FromBytes;

use super::*;
use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{Rig, request};

const SYSTEM_RESET: u32 = 0x8400_0009;
const TAMPERED: WorkerExit = WorkerExit::Ready(0);

fn mapping(rig: &Rig, address: u64) -> Option<(PhysAddr, Attributes)> {
    rig.domain(PAGED).stage2.lock().lookup(address)
}

fn script_worker(exits: impl IntoIterator<Item = WorkerExit>) {
    hardware(|hardware| hardware.worker_exits = exits.into_iter().collect());
}

#[test]
fn a_page_is_mapped_only_after_the_worker_and_the_cache_maintenance() {
    let mut rig = Rig::new();
    assert_eq!(mapping(&rig, RAM), None);
    rig.run(3, [load(RAM)]);
    let (PhysAddr(at), attributes) = mapping(&rig, RAM).unwrap();
    assert_eq!(
        attributes,
        Attributes::GUEST_CODE,
        "it is clean, so a write has to show"
    );
    let frame = (at - rig.domain(PAGED).config.local().pool.start) / PAGE;
    let job = Event::Worker(vec![frame, worker::NO_PAGE, 0]);
    assert_eq!(take_events(), [job, Event::InvalidateIcache]);
}

#[test]
fn a_job_that_is_interrupted_goes_on_at_the_next_fault_and_counts_once() {
    let mut rig = Rig::new();
    script_worker([WorkerExit::Preempted, WorkerExit::Interrupt(1023)]);
    rig.run(
        3,
        [
            load(RAM),
            load(RAM + PAGE),
            load(RAM + PAGE),
            refused_store(RAM, 0),
        ],
    );
    assert_eq!(mapping(&rig, RAM).unwrap().1, Attributes::GUEST_RAM);
    assert_eq!(mapping(&rig, RAM + PAGE), None);
    let data = rig
        .request(BASE, request(operation::PAGING, PAGED, 0), &[])
        .unwrap();
    let statistics = Statistics::read_from_bytes(&data).unwrap();
    assert_eq!((statistics.faults, statistics.minor_faults), (1, 1));
}

#[test]
fn a_changed_page_is_never_mapped_and_is_a_finding_unlike_a_failed_worker() {
    for (exit, cause, findings) in [
        (
            TAMPERED,
            "page changed in the store",
            &[(AlarmSource::Pager, RAM)][..],
        ),
        (WorkerExit::Failed, "the pager's worker failed", &[]),
    ] {
        let mut rig = Rig::new();
        script_worker([exit]);
        assert!(rig.run(3, [load(RAM + 8)]).is_empty());
        assert_eq!(mapping(&rig, RAM), None);
        assert!(rig.console().contains(&format!(
            "fault in paged on core 0: {cause}, address 0x40000000,"
        )));
        assert_eq!(rig.alarms(), findings);
        assert_eq!(rig.state(PAGED), state::FAULTED);
    }
}

#[test]
fn each_boot_has_a_new_key_and_no_page_of_the_last() {
    let mut rig = Rig::new();
    let keys = [0; 2].map(|_| {
        rig.run(3, [store(RAM + PAGE, 1), hvc(SYSTEM_RESET, &[])]);
        assert!(mapping(&rig, RAM + PAGE).is_some());
        take_events();
        rig.turn(3);
        assert_eq!(mapping(&rig, RAM + PAGE), None);
        take_events()
            .into_iter()
            .find(|event| matches!(event, Event::Worker(start) if start.len() == 5))
    });
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn a_domain_whose_worker_cannot_load_it_stays_stopped_even_if_it_restarts_on_faults() {
    let mut rig = Rig::with(&[], |domains| domains[PAGED].supervision.max_restarts = 5);
    rig.run(3, [hvc(SYSTEM_RESET, &[])]);
    script_worker([WorkerExit::Failed]);
    rig.turn(3);
    let expected = "[hv] paged restarting\n[hv] cannot load paged: the pager's worker failed\n[hv] paged stopped\n";
    assert_eq!(rig.console(), expected);
    take_events();
    rig.turn(3);
    assert_eq!(take_events(), [Event::Sleep]);
}
