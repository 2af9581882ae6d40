//! The interrupt of a real device, which a hypervisor has to forward. The guest must own the clock.

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::gic::State::{Active, Enabled, Pending};

use super::*;
use crate::check::{Checks, checks, wait_until};
use crate::clock::Clock;
use crate::helper::Helper;

pub const CHECKS: Checks = checks![
    a_device_interrupts_until_it_is_silenced,
    a_disabled_device_waits,
    software_can_pend_and_activate_a_real_interrupt,
    a_device_disabled_while_active_comes_again,
    a_device_interrupts_the_core_it_is_routed_to,
    a_device_outlives_the_core_that_it_was_pending_on,
];

fn ringing_clock() -> Clock {
    let clock = Clock::find().expect("the device tree has no PL031");
    enable(clock.intid, DEFAULT_PRIORITY);
    clock.ring();
    clock
}

#[track_caller]
fn handle_and_silence(clock: Clock) -> Outcome {
    let interrupt = take(clock.intid)?;
    clock.silence();
    gic().end(interrupt);
    nothing_waits()
}

#[track_caller]
fn wait_until_offered(clock: Clock) -> Outcome {
    wait_until("the clock", || gic().highest_pending() == Some(clock.intid))
}

/// Acknowledges the clock's interrupt and never ends it, for a reset to clean up.
pub fn leave_active() {
    start_afresh();
    assert!(take(ringing_clock().intid).is_ok());
}

fn a_device_interrupts_until_it_is_silenced() -> Outcome {
    let clock = ringing_clock();
    (0..3).try_for_each(|_| handle(clock.intid))?;
    handle_and_silence(clock)?;
    is_in(clock.intid, &[])
}

fn a_disabled_device_waits() -> Outcome {
    let clock = ringing_clock();
    wait_until_offered(clock)?;
    gic().clear(Enabled, clock.intid);
    nothing_waits()?;
    is_in(clock.intid, &[Pending])?;
    gic().set(Enabled, clock.intid);
    handle_and_silence(clock)
}

fn software_can_pend_and_activate_a_real_interrupt() -> Outcome {
    let clock = ringing_clock();
    handle_and_silence(clock)?;
    for intid in [clock.intid, Timer::Virtual.intid()] {
        gic().set(Pending, intid);
        enable(intid, DEFAULT_PRIORITY);
        handle(intid)?;
        nothing_waits()?;

        gic().set(Active, intid);
        gic().set(Pending, intid);
        is_in(intid, &[Pending, Active])?;
        nothing_waits()?;
        gic().clear(Active, intid);
        handle(intid)?;

        gic().set(Pending, intid);
        gic().clear(Pending, intid);
        is_in(intid, &[])?;
        nothing_waits()?;
    }
    Ok(())
}

fn a_device_disabled_while_active_comes_again() -> Outcome {
    let clock = ringing_clock();
    lines::disable_while_active(clock.intid)?;
    handle_and_silence(clock)
}

fn a_device_interrupts_the_core_it_is_routed_to() -> Outcome {
    let clock = ringing_clock();
    handle_and_silence(clock)?;
    for core in 1..4 {
        let mut helper = Helper::start(core);
        gic().route(clock.intid, core);
        clock.ring();
        nothing_waits()?;
        helper.run(|| handle_and_silence(clock))?;
    }
    Ok(())
}

pub fn a_ringing_device_follows_its_target() -> Outcome {
    let mut helper = Helper::start(1);
    let clock = ringing_clock();
    wait_until_offered(clock)?;
    gic().route(clock.intid, 1);
    nothing_waits()?;
    let interrupt = helper.run(|| take(clock.intid))?;
    gic().route(clock.intid, 0);
    nothing_waits()?;
    helper.run(|| gic().end(interrupt));
    handle_and_silence(clock)
}

fn a_device_outlives_the_core_that_it_was_pending_on() -> Outcome {
    let mut helper = Helper::start(1);
    let clock = ringing_clock();
    gic().route(clock.intid, 1);
    helper.run(|| wait_until_offered(clock))?;
    drop(helper);
    gic().route(clock.intid, 0);
    handle_and_silence(clock)
}
