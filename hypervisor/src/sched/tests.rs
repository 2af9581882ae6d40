use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::operation;
use bartizan_abi::image::flag;
use bartizan_abi::machine::RAM;

use super::*;
use crate::domain::Signal;
use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{Rig, id, request};
use crate::ids::GuestAddr;
use crate::platform::pl011;
use crate::vgic::Intid;

const CPU_ON: u32 = 0xC400_0003;
const SERVICE: usize = 2;
const ROVER: usize = 4;

fn timer(core: usize) -> u64 {
    hardware(|hardware| hardware.timers[core])
}

/// Lets time pass until a core's timer fires, and has it take that.
fn fire(rig: &mut Rig, core: usize) {
    assert_ne!(timer(core), NEVER);
    hardware(|hardware| hardware.ticks = hardware.ticks.max(hardware.timers[core]));
    rig.core(core).interrupt(EL2_TIMER.0.into());
}

/// With a scheduled monitor that has been loaded on core 1, and has begun its first slice on core 0.
fn with_rover() -> (Rig, Work<Fake>) {
    let mut rig = Rig::with(&[], |domains| add_twin(domains, EYES));
    let base = rig.begin(0);
    rig.core(SERVICE).start();
    fire(&mut rig, SERVICE);
    rig.turn(1);
    rig.take_interrupts(0);
    assert_eq!(rig.core(0).carry_on(), Err(Leave::Evicted));
    rig.evict(0, base);
    take_events();
    let slice = rig.begin(0);
    assert_eq!(slice.domain.id, id(ROVER));
    (rig, slice)
}

#[test]
fn two_virtual_cores_that_are_left_with_one_core_alternate_by_slices() {
    // The base takes the paged guest's core, so that it has two to lend.
    let mut rig = Rig::with(&[], |domains| {
        domains.truncate(PAGED);
        domains[BASE].cores.push(3).unwrap();
    });
    let ask = |rig: &Rig, operation, core| {
        rig.request(BASE, request(operation, SANDBOX, core), &[])
            .unwrap()
    };
    ask(&rig, operation::LEND, 1);
    ask(&rig, operation::LEND, 3);
    rig.turn(1);
    rig.core(1).start();
    let mut work = rig.begin(1);
    assert_eq!(timer(1), NEVER, "it has the core to itself");
    rig.call(SANDBOX, CPU_ON, &[1, RAM, 0]).unwrap();
    ask(&rig, operation::RECLAIM, 3);
    rig.take_interrupts(1);
    for turn in 0..4 {
        assert_eq!(work.item, WorkItem::Run(crate::testing::vcpu(turn % 2)));
        assert_eq!(timer(1), (turn as u64 + 1) * SLICE);
        assert_eq!(rig.core(1).carry_on(), Ok(()));
        fire(&mut rig, 1);
        assert_eq!(rig.core(1).carry_on(), Err(Leave::Evicted));
        rig.evict(1, work);
        work = rig.begin(1);
    }
}

#[test]
fn a_monitors_slice_masks_the_bases_interrupts_and_ends_on_time() {
    let (mut rig, slice) = with_rover();
    assert_eq!(take_events(), [Event::PriorityMask(Priority::Own)]);
    assert_eq!(timer(0), Fake::ticks() + SLICE);
    doorbell::notify_monitors(rig.caller(BASE));
    assert!(
        !slice.domain.signals.are_waiting(),
        "its doorbell is held back"
    );

    fire(&mut rig, 0);
    assert_eq!(rig.core(0).carry_on(), Err(Leave::Evicted));
    take_events();
    rig.evict(0, slice);
    assert_eq!(
        take_events(),
        [Event::PriorityMask(Priority::Guest), Event::Kick(1)]
    );
    assert!(rig.domain(ROVER).signals.are_waiting());
    assert_eq!(rig.begin(0).domain.id, id(BASE));
    assert_eq!(rig.begin(1).domain.id, id(ROVER));
}

#[test]
fn a_sleeping_monitor_is_woken_by_its_deadline_or_by_its_doorbell() {
    for rings in [false, true] {
        let (mut rig, slice) = with_rover();
        slice.domain.signals.clear();
        assert_eq!(
            rig.core(0).sleep_monitor(slice.domain, 1_000_000),
            Err(Leave::Evicted)
        );
        rig.evict(0, slice);
        assert_eq!(timer(0), 1_000_000);
        if rings {
            doorbell::notify_monitors(rig.caller(BASE));
            rig.take_interrupts(0);
        } else {
            fire(&mut rig, 0);
        }
        assert_eq!(timer(0), NEVER);
        assert_eq!(rig.begin(1).domain.id, id(ROVER));
    }
}

#[test]
fn a_monitor_whose_doorbell_has_rung_does_not_go_to_sleep() {
    let (mut rig, slice) = with_rover();
    doorbell::notify_monitors(rig.caller(BASE));
    assert_eq!(rig.core(0).sleep_monitor(slice.domain, 1_000_000), Ok(()));
}

#[test]
fn a_monitor_that_may_not_borrow_gets_no_core_and_asks_again() {
    let mut rig = Rig::with(&["core borrow"], |domains| add_twin(domains, EYES));
    rig.core(SERVICE).start();
    fire(&mut rig, SERVICE);
    assert!(!take_events().contains(&Event::PriorityMask(Priority::Own)));
    assert_eq!(rig.begin(0).domain.id, id(BASE));
    rig.turn(1);
    assert_eq!(take_events(), [Event::Sleep]);
    assert_eq!(rig.core(SERVICE).monitors.next_due(), Fake::ticks() + 1000);
    let words = ["denied", "borrow", "eyes_t", "base_t"];
    let is_denial = |line: &str| words.iter().all(|word| line.contains(word));
    let sent = String::from_utf8(hardware(|hardware| hardware.sent.clone())).unwrap();
    assert!((sent + &rig.console()).lines().any(is_denial));
}

#[test]
fn a_free_core_needs_no_permission_to_borrow() {
    let mut rig = Rig::with(&["core borrow"], |domains| {
        // A second sandbox takes the paged guest's place, and leaves its core free.
        domains.truncate(PAGED);
        add_twin(domains, SANDBOX);
        add_twin(domains, EYES);
    });
    rig.core(SERVICE).start();
    fire(&mut rig, SERVICE);
    assert_eq!(rig.begin(3).domain.id, id(ROVER));
}

#[test]
fn signals_that_have_had_their_share_are_held_back_until_the_timer() {
    let mut rig = Rig::new();
    let base = rig.begin(0).domain;
    hardware(|hardware| hardware.ticks = 500);
    rig.core(0).charge_signals(base, 0);
    base.signal(Signal::Uart);
    assert!(!base.signals.are_waiting());
    fire(&mut rig, 0);
    assert!(base.signals.are_waiting());
    assert_eq!(timer(0), NEVER);
}

#[test]
fn an_interrupt_that_is_not_the_cores_domains_is_sent_round_again() {
    let mut rig = Rig::with(&[], |domains| domains[PAGED].interrupts[0] = 1 << 40);
    rig.begin(0);
    rig.core(0).interrupt(40);
    assert_eq!(take_events(), [Event::Pend(Intid(40))]);
}

#[test]
fn the_watchdog_is_fed_only_while_every_core_answers() {
    let mut rig = Rig::new();
    rig.core(SERVICE).start();
    let mut is_fed_after = |answering: &[usize]| {
        answering.iter().for_each(|&core| rig.take_interrupts(core));
        take_events();
        hardware(|hardware| hardware.ticks += 3_000_000);
        fire(&mut rig, SERVICE);
        take_events().contains(&Event::FeedWatchdog)
    };
    assert!(is_fed_after(&[0, 1, 2, 3]));
    assert!(!is_fed_after(&[0, 2, 3]));
    assert!(is_fed_after(&[0, 1, 2, 3]));
}

#[test]
fn the_service_core_carries_the_console_both_ways() {
    let mut rig = Rig::new();
    rig.core(SERVICE).start();
    rig.domain(PAGED).log(format_args!("news"));
    rig.take_interrupts(SERVICE);
    assert_eq!(hardware(|hardware| hardware.sent.clone()), b"[hv] news\r\n");

    hardware(|hardware| hardware.typed.push_back(b'x'));
    rig.core(SERVICE).interrupt(SERIAL_INTID.0.into());
    let received = [BASE, PAGED].map(|domain| rig.domain(domain).uart.lock().read(pl011::DR));
    assert_eq!(received, [b'x'.into(), 0]);
}

#[test]
fn blocked_dma_is_a_finding_against_the_devices_owner() {
    let mut rig = Rig::with(&[], |domains| {
        domains[BASE].flags |= flag::OWNS_SMMU_STREAMS
    });
    rig.core(SERVICE).start();
    hardware(|hardware| hardware.blocked_dma = Some((8, GuestAddr(0x1234))));
    rig.core(SERVICE).interrupt(SMMU_INTID.0.into());
    assert_eq!(rig.alarms(), [(AlarmSource::Dma, 0x1234)]);
    assert_eq!(
        rig.console(),
        "[hv] blocked DMA of base: stream 0x8, address 0x1234\n"
    );
}
