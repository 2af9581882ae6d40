mod supervision;

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call;
use bartizan_abi::control::{operation, state};
use bartizan_abi::machine::RAM;
use bartizan_domain_scaler::Halt;

use super::*;
use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig, request};
use crate::platform::syndrome::Syndrome;

const CPU_ON: u32 = 0xC400_0003;
const SYSTEM_OFF: u32 = 0x8400_0008;
const SYSTEM_RESET: u32 = 0x8400_0009;

#[test]
fn a_restart_stops_dma_before_it_touches_ram_and_leaves_only_the_image() {
    let mut rig = Rig::new();
    rig.write(BASE, RAM, b"tampered");
    rig.write(BASE, BUFFER, b"left over");
    rig.run(0, [hvc(SYSTEM_RESET, &[])]);
    assert_eq!(
        rig.domain(BASE).last_reset.load(Relaxed),
        control::reset::REQUESTED
    );
    take_events();
    rig.turn(0);

    assert_eq!(take_events()[0], Event::StopBusMasters(0b101));
    let mut fresh = PROGRAM.to_vec();
    fresh.resize(MEMORY as usize, 0);
    assert!(rig.read(BASE, RAM, MEMORY) == fresh);
    assert_eq!(rig.console(), "[hv] base restarting\n[hv] base started\n");
    assert_eq!(rig.call(EYES, call::WATCH_GENERATION, &[]), Ok(3));
}

#[test]
fn a_bus_error_from_stopping_dma_is_not_blamed_on_the_next_boot() {
    let mut rig = Rig::new();
    rig.run(0, [hvc(SYSTEM_RESET, &[])]);
    hardware(|hardware| hardware.system_error = Some(Syndrome(0xBF00_0002)));
    rig.turn(0);
    rig.run(0, []);
    assert_eq!(
        rig.console(),
        "[hv] bus error in a reset, syndrome 0xbf000002\n[hv] base restarting\n[hv] base started\n"
    );
    assert!(rig.alarms().is_empty());
}

#[test]
fn nothing_is_reset_until_the_domains_last_core_has_left() {
    let mut rig = Rig::new();
    rig.call(BASE, CPU_ON, &[1, RAM, 0]).unwrap();
    let second = rig.begin(1);
    rig.write(BASE, BUFFER, b"in use");
    rig.run(0, [load(0)]);
    rig.turn(0);
    assert_eq!(rig.read(BASE, BUFFER, 6), b"in use");

    rig.take_interrupts(1);
    assert!(rig.core(1).carry_on().is_err());
    rig.evict(1, second);
    rig.turn(1);
    assert_eq!(rig.read(BASE, BUFFER, 6), [0; 6]);
    assert_eq!(
        rig.domain(BASE).last_reset.load(Relaxed),
        control::reset::FAULT
    );
}

#[test]
fn a_monitor_never_restarts() {
    for step in [hvc(SYSTEM_RESET, &[]), load(0)] {
        let mut rig = Rig::with(&[], |domains| domains[EYES].supervision.max_restarts = 5);
        rig.run(2, [step]);
        rig.turn(2);
        assert!(rig.console().ends_with("[hv] eyes stopped\n"));
        assert_eq!(rig.state(EYES), state::FAULTED);
        assert!(!rig.hv.service.is_ending());
    }
}

#[test]
fn the_run_ends_when_the_base_powers_off_or_the_last_guest_has_stopped() {
    let off = || hvc(SYSTEM_OFF, &[]);
    for (halts, endings) in [
        (vec![(0, off())], vec![true]),
        (vec![(3, off()), (0, load(0))], vec![false, true]),
        (vec![(0, load(0)), (3, load(0))], vec![false, true]),
    ] {
        let mut rig = Rig::with(&[], |domains| domains[BASE].supervision.max_restarts = 0);
        let ended = halts.into_iter().map(|(core, step)| {
            rig.run(core, [step]);
            rig.turn(core);
            rig.hv.service.is_ending()
        });
        assert_eq!(Vec::from_iter(ended), endings);
    }
}

#[test]
fn a_load_that_loses_its_core_is_begun_anew() {
    let mut rig = Rig::new();
    let ask = |rig: &Rig, operation| {
        rig.request(BASE, request(operation, SANDBOX, 1), &[])
            .unwrap()
    };
    ask(&rig, operation::LEND);
    let work = rig.begin(1);
    ask(&rig, operation::RECLAIM);
    let outcome = finish_halt(rig.core(1), work.domain, Halt::Boot);
    drop(rig.core(1).end_work(work, outcome));
    assert_eq!(rig.state(SANDBOX), state::FRESH);
    assert_eq!(rig.console(), "");

    ask(&rig, operation::LEND);
    rig.turn(1);
    assert_eq!(rig.console(), "[hv] sandbox started\n");
    assert_eq!(rig.read(SANDBOX, RAM, 8), PROGRAM);
}
