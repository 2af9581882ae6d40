//! Checks that the interrupt controller keeps to the GIC architecture, and the steps they share.
//!
//! Most run with interrupts masked and poll the CPU interface, so that they read from top to
//! bottom. They need four cores.

pub mod device;
pub mod lines;
pub mod nesting;
pub mod priority;
pub mod routing;
pub mod sgi;
pub mod state;
pub mod storm;

use core::ops::Range;

use bartizan_guest::console::pl011;
use bartizan_guest::gic::register::gicd;
use bartizan_guest::gic::{FIRST_SPI, Gic, Interrupt, State, Targets, Trigger, Version};
use bartizan_guest::mmio::Registers;
use bartizan_guest::timer::Timer;
use bartizan_guest::{exception, machine};

use crate::check::{Outcome, same, wait_for, wait_until};

/// SPIs that no device drives.
pub const SPIS: Range<u32> = 40..64;
pub const SPI: u32 = SPIS.start;
pub const TIMERS: [Timer; 2] = [Timer::Virtual, Timer::Physical];

/// The least urgent priority that four bits can give and a mask can let through.
const LEAST_URGENT: u8 = 0xE0;
/// The running priority when no interrupt is being handled.
const IDLE: u8 = 0xFF;
/// The SGI that [`nothing_waits`] sends.
const MARKER: u32 = 15;

pub fn gic() -> Gic {
    machine().gic
}

pub fn is_v2() -> bool {
    matches!(gic().version, Version::V2 { .. })
}

/// The PL011 and its interrupt.
pub fn uart() -> (Registers, u32) {
    let uart = machine().uart.zip(machine().uart_intid);
    uart.expect("the device tree has no PL011")
}

/// Undoes whatever the last check left behind.
pub fn start_afresh() {
    exception::mask();
    uart().0.write(pl011::IMSC, 0);
    gic().init_distributor();
    SPIS.for_each(|intid| gic().set_trigger(intid, Trigger::Edge));
    start_core_afresh();
}

pub fn start_core_afresh() {
    stop_timers();
    gic().init_core();
    if is_v2() {
        for word in (0..16).step_by(4) {
            gic().distributor.write(gicd::CPENDSGIR + word, u32::MAX);
        }
    }
}

pub fn stop_timers() {
    TIMERS.into_iter().for_each(Timer::stop);
}

pub fn enable(intid: u32, priority: u8) {
    gic().set_priority(intid, priority);
    gic().set(State::Enabled, intid);
}

/// Enables an SGI or SPI and makes it pending on this core.
pub fn raise(intid: u32, priority: u8) {
    enable(intid, priority);
    pend(intid);
}

pub fn pend(intid: u32) {
    if intid < FIRST_SPI {
        gic().send_sgi(intid, Targets::Myself);
    } else {
        gic().set(State::Pending, intid);
    }
}

/// Waits until `intid` is the next interrupt to take.
#[track_caller]
fn wait_until_offered(intid: u32) -> Outcome {
    wait_until("an offer", || gic().highest_pending() == Some(intid))
}

/// Acknowledges the next interrupt.
#[track_caller]
pub fn next() -> Outcome<Interrupt> {
    wait_for("an interrupt", || gic().acknowledge())
}

/// Acknowledges the next interrupt, which must be `intid`.
#[track_caller]
pub fn take(intid: u32) -> Outcome<Interrupt> {
    let interrupt = next()?;
    same(interrupt.intid(), intid)?;
    Ok(interrupt)
}

/// Takes `intid` and ends it.
#[track_caller]
pub fn handle(intid: u32) -> Outcome {
    gic().end(take(intid)?);
    Ok(())
}

/// Shows that this core has nothing to take: an interrupt that is raised later, and is less urgent
/// than any other, arrives first.
#[track_caller]
pub fn nothing_waits() -> Outcome {
    raise(MARKER, LEAST_URGENT);
    handle(MARKER)
}

/// Like [`nothing_waits`], for when the marker would be held back too.
#[track_caller]
fn nothing_gets_through() -> Outcome {
    let arrival = (0..100).find_map(|_| gic().acknowledge());
    same(arrival.map(Interrupt::intid), None)
}

/// Checks whether `intid` is pending and whether it is active.
#[track_caller]
fn is_in(intid: u32, states: &[State]) -> Outcome {
    let found = [State::Pending, State::Active].map(|state| (state, gic().is(state, intid)));
    let expected = found.map(|(state, _)| (state, states.contains(&state)));
    same((intid, found), (intid, expected))
}
