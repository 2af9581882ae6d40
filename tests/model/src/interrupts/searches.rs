//! The scenarios, and how deeply each is searched.

use bartizan_hypervisor::vgic::Change::{Activate, Disable, Enable, Pend, Unpend};

use super::Request::{self, *};
use super::*;
use crate::gic::Fault;
use crate::search::search;

/// The interrupts of two emulated devices, in the bank of [`DEVICE`].
const EMULATED: Intid = Intid(48);
const DOORBELL: Intid = Intid(49);

/// All that can be asked about one interrupt.
fn everything(intid: Intid) -> Vec<Request> {
    let changes = [Enable, Disable, Pend, Unpend, Activate, Change::Deactivate];
    let mut requests = Vec::from(changes.map(|change| Write(change, intid)));
    requests.extend([Read(Pend, intid), Read(Activate, intid)]);
    requests.extend([Priority(intid, 0x40), Forward(false), Forward(true)]);
    if intid.bank() != 0 {
        requests.extend([Target(intid, 0), Target(intid, 1)]);
    }
    requests
}

fn alone(intid: Intid, is_edge: bool, lines: &'static [Intid], more: &[Request]) -> Scenario {
    let requests = [&everything(intid), more].concat();
    Scenario {
        slots: 2,
        interrupts: vec![Interrupt::new(intid, is_edge, 0x80)],
        lines,
        requests: [requests.clone(), requests],
        ..Scenario::default()
    }
}

fn level_device() -> Scenario {
    alone(DEVICE, false, &[DEVICE], &[])
}

fn edge_device() -> Scenario {
    alone(DEVICE, true, &[DEVICE], &[])
}

fn timer() -> Scenario {
    alone(TIMER, false, &[TIMER], &[])
}

fn emulated_device() -> Scenario {
    let drives = [Drive(EMULATED, true), Drive(EMULATED, false)];
    alone(EMULATED, false, &[], &drives)
}

/// GICv2's set and clear registers do not pend an SGI.
fn sgi() -> Scenario {
    let mut scenario = alone(SGI, true, &[], &[Send]);
    for requests in &mut scenario.requests {
        requests.retain(|it| !matches!(it, Write(Pend | Unpend, _)));
    }
    scenario
}

fn split_ends() -> Scenario {
    Scenario {
        ends_are_split: true,
        ..alone(DEVICE, false, &[DEVICE], &[Deactivate(DEVICE)])
    }
}

/// Four interrupts for two list registers.
fn crowd() -> Scenario {
    Scenario {
        slots: 2,
        interrupts: vec![
            Interrupt::new(SGI, true, 0x20),
            Interrupt::new(TIMER, false, 0x40),
            Interrupt::new(DOORBELL, true, 0x60),
            Interrupt::new(DEVICE, false, 0x80),
        ],
        lines: &[TIMER, DEVICE],
        requests: [
            vec![Send, Pulse(DOORBELL), Target(DEVICE, 0)],
            vec![Send, Write(Pend, DOORBELL), Priority(DEVICE, 0x10)],
        ],
        ..Scenario::default()
    }
}

/// Searches a scenario to a depth in the tests, and one step deeper in the soak.
macro_rules! searches {
    ($($scenario:ident: $depth:expr;)*) => {$(
        mod $scenario {
            #[test]
            fn loses_and_doubles_no_interrupt() {
                super::check(super::$scenario(), $depth);
            }

            #[test]
            #[ignore = "a soak"]
            fn loses_and_doubles_no_interrupt_at_depth() {
                super::check(super::$scenario(), $depth + 1);
            }
        }
    )*};
}

searches! {
    level_device: 2;
    edge_device: 1;
    timer: 2;
    emulated_device: 3;
    sgi: 3;
    split_ends: 2;
    crowd: 1;
}

fn check(scenario: Scenario, depth: usize) {
    let start = Delivery::new(Scenario {
        intrusions: 1,
        ..scenario
    });
    println!("depth {depth}: {:?}", search(&start, depth));
}

fn check_with(fault: Fault, scenario: Scenario) {
    let start = Delivery::new(scenario);
    start.machine.outside.hardware.borrow_mut().fault = Some(fault);
    search(&start, 2);
}

#[test]
#[should_panic = "the exits never end"]
fn the_search_notices_a_recall_that_is_never_answered() {
    let requests = [vec![Forward(false)], vec![]];
    let scenario = Scenario {
        requests,
        ..timer()
    };
    check_with(Fault::LosesSgis, scenario);
}

#[test]
#[should_panic = "the device interrupts another domain"]
fn the_search_notices_a_link_that_outlives_its_core() {
    let requests = [vec![Write(Unpend, DEVICE)], vec![]];
    let scenario = Scenario {
        requests,
        ..edge_device()
    };
    check_with(Fault::HidesActive, scenario);
}

#[test]
#[should_panic = "it is not offered"]
fn the_search_notices_an_end_that_is_forgotten() {
    check_with(Fault::HidesEnds, crowd());
}
