//! The interrupt of a real device, which a hypervisor has to forward. The guest must own the clock.

use core::time::Duration;

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::gic::State::{Active, Enabled, Pending};
use bartizan_guest::timer;

use super::*;
use crate::check::{Checks, checks, wait_until};
use crate::clock::Clock;
use crate::helper::Helper;

pub const CHECKS: Checks = checks![
    a_device_interrupts_until_it_is_silenced,
    a_disabled_device_waits,
    software_can_pend_and_activate_a_real_interrupt,
    what_software_pends_waits_while_disabled_or_active,
    what_software_pends_stays_for_as_long_as_it_waits,
    what_software_pended_once_follows_its_line_again,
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

/// A shared and a private level-triggered interrupt, both enabled and with their lines low.
fn quiet_interrupts() -> Outcome<[u32; 2]> {
    let clock = ringing_clock();
    handle_and_silence(clock)?;
    enable(Timer::Virtual.intid(), DEFAULT_PRIORITY);
    Ok([clock.intid, Timer::Virtual.intid()])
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
    wait_until_offered(clock.intid)?;
    gic().clear(Enabled, clock.intid);
    nothing_waits()?;
    is_in(clock.intid, &[Pending])?;
    gic().set(Enabled, clock.intid);
    handle_and_silence(clock)
}

fn software_can_pend_and_activate_a_real_interrupt() -> Outcome {
    for intid in quiet_interrupts()? {
        gic().clear(Enabled, intid);
        gic().set(Pending, intid);
        gic().set(Enabled, intid);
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

fn what_software_pends_waits_while_disabled_or_active() -> Outcome {
    for intid in quiet_interrupts()? {
        gic().set(Pending, intid);
        wait_until_offered(intid)?;
        gic().clear(Enabled, intid);
        is_in(intid, &[Pending])?;
        gic().set(Enabled, intid);
        wait_until_offered(intid)?;
        gic().set(Active, intid);
        is_in(intid, &[Pending, Active])?;
        gic().clear(Active, intid);
        handle(intid)?;
        nothing_waits()?;
    }
    Ok(())
}

/// Long enough for a stressed hypervisor to move this core several times.
fn what_software_pends_stays_for_as_long_as_it_waits() -> Outcome {
    for intid in quiet_interrupts()? {
        gic().set(Active, intid);
        gic().set(Pending, intid);
        let end = Timer::Virtual.now() + timer::counts(Duration::from_millis(100));
        wait_until("time to pass", || Timer::Virtual.now() > end)?;
        gic().clear(Active, intid);
        handle(intid)?;
        nothing_waits()?;
    }
    Ok(())
}

fn what_software_pended_once_follows_its_line_again() -> Outcome {
    let [_, intid] = quiet_interrupts()?;
    gic().set(Pending, intid);
    handle(intid)?;
    Timer::Virtual.fire_at(0);
    wait_until_offered(intid)?;
    gic().clear(Enabled, intid);
    Timer::Virtual.stop();
    wait_until("the line to fall", || !gic().is(Pending, intid))?;
    gic().set(Enabled, intid);
    nothing_waits()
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
    wait_until_offered(clock.intid)?;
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
    helper.run(|| wait_until_offered(clock.intid))?;
    drop(helper);
    gic().route(clock.intid, 0);
    handle_and_silence(clock)
}
