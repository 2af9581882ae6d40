//! More interrupts active at once than a hypervisor has list registers for.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bartizan_guest::gic::State::{Active, Pending};
use heapless::Vec;

use super::*;
use crate::check::{Checks, checks, wait_until};

pub const CHECKS: Checks = checks![
    every_level_nests_and_unwinds,
    every_level_nests_through_the_vectors,
    a_less_urgent_interrupt_arrives_after_any_depth_of_nesting,
    a_timer_buried_by_nesting_fires_again,
    an_interrupt_raised_again_while_buried_comes_again,
    with_eoimode1_an_end_leaves_the_interrupt_active,
    with_eoimode1_many_deactivate_in_any_order,
    with_eoimode1_a_timer_among_many_fires_again,
];

/// How many priorities lie between 0 and [`LEAST_URGENT`], less one for an interrupt beneath.
const DEPTH: u32 = 13;

type Stack = Vec<Interrupt, 32>;

fn priority_at(depth: u32) -> u8 {
    (DEPTH - 1 - depth) as u8 * 0x10
}

/// Acknowledges `depth` interrupts from `first` on, each preempting the one before.
#[track_caller]
fn nest(first: u32, depth: u32) -> Outcome<Stack> {
    let mut stack = Stack::new();
    for level in 0..depth {
        raise(first + level, priority_at(level));
        stack.extend([take(first + level)?]);
    }
    Ok(stack)
}

fn unwind(stack: Stack) {
    stack.iter().rev().for_each(|&it| gic().end(it));
}

fn every_level_nests_and_unwinds() -> Outcome {
    for first in [SPI, 0, SPI] {
        let mut stack = nest(first, DEPTH)?;
        while let Some(&top) = stack.last() {
            same(gic().running_priority(), priority_at(top.intid() - first))?;
            stack
                .iter()
                .try_for_each(|it| is_in(it.intid(), &[Active]))?;
            gic().end(top);
            is_in(top.intid(), &[])?;
            stack.pop();
        }
        same(gic().running_priority(), IDLE)?;
    }
    nothing_waits()
}

fn every_level_nests_through_the_vectors() -> Outcome {
    static ENTERED: AtomicU32 = AtomicU32::new(0);
    static LEFT: AtomicU32 = AtomicU32::new(0);
    ENTERED.store(0, SeqCst);
    LEFT.store(0, SeqCst);

    exception::set_interrupt_handler(|| {
        let Some(interrupt) = gic().acknowledge() else {
            return;
        };
        let depth = ENTERED.fetch_add(1, SeqCst);
        assert_eq!(interrupt.intid(), SPI + depth);
        if depth + 1 < DEPTH {
            exception::unmask();
            pend(SPI + depth + 1);
            let _ = wait_until("preemption", || LEFT.load(SeqCst) == DEPTH - 1 - depth);
            exception::mask();
        }
        gic().end(interrupt);
        LEFT.fetch_add(1, SeqCst);
    });
    (0..DEPTH).for_each(|depth| enable(SPI + depth, priority_at(depth)));
    pend(SPI);
    exception::unmask();
    wait_until("every handler to return", || LEFT.load(SeqCst) == DEPTH)?;
    exception::mask();
    SPIS.into_iter().try_for_each(|intid| is_in(intid, &[]))
}

/// Bao had this fault (its bug 398).
fn a_less_urgent_interrupt_arrives_after_any_depth_of_nesting() -> Outcome {
    let latecomer = SPIS.end - 1;
    for depth in 1..=DEPTH {
        let stack = nest(SPI, depth)?;
        raise(latecomer, 0xD0);
        nothing_gets_through()?;
        unwind(stack);
        handle(latecomer)?;
        nothing_waits()?;
    }
    Ok(())
}

fn a_timer_buried_by_nesting_fires_again() -> Outcome {
    for timer in TIMERS {
        enable(timer.intid(), 0xD0);
        timer.fire_at(0);
        for _ in 0..2 {
            let buried = take(timer.intid())?;
            unwind(nest(SPI, DEPTH)?);
            gic().end(buried);
        }
        let last = take(timer.intid())?;
        timer.stop();
        gic().end(last);
    }
    nothing_waits()
}

fn an_interrupt_raised_again_while_buried_comes_again() -> Outcome {
    for first in [SPI, 0] {
        let stack = nest(first, DEPTH)?;
        (first..first + DEPTH).for_each(pend);
        for &interrupt in stack.iter().rev() {
            nothing_gets_through()?;
            gic().end(interrupt);
            handle(interrupt.intid())?;
        }
    }
    nothing_waits()
}

fn with_eoimode1_an_end_leaves_the_interrupt_active() -> Outcome {
    gic().set_eoi_mode(true);
    for intid in [SPI, 3] {
        raise(intid, 0x80);
        let interrupt = take(intid)?;
        gic().end(interrupt);
        same(gic().running_priority(), IDLE)?;
        pend(intid);
        is_in(intid, &[Pending, Active])?;
        nothing_gets_through()?;
        gic().deactivate(interrupt);
        handle(intid)?;
        gic().deactivate(interrupt);
        is_in(intid, &[])?;
    }
    Ok(())
}

/// Takes and ends every SPI, which with a split end leaves all of them active.
fn leave_all_active() -> Outcome<Stack> {
    let mut active = Stack::new();
    for intid in SPIS {
        raise(intid, 0x80);
        let interrupt = take(intid)?;
        gic().end(interrupt);
        active.extend([interrupt]);
    }
    Ok(active)
}

fn with_eoimode1_many_deactivate_in_any_order() -> Outcome {
    gic().set_eoi_mode(true);
    let mut active = leave_all_active()?;
    while !active.is_empty() {
        let interrupt = active.swap_remove(active.len() / 3);
        gic().deactivate(interrupt);
        is_in(interrupt.intid(), &[])?;
        active
            .iter()
            .try_for_each(|it| is_in(it.intid(), &[Active]))?;
    }
    Ok(())
}

fn with_eoimode1_a_timer_among_many_fires_again() -> Outcome {
    let timer = Timer::Virtual;
    gic().set_eoi_mode(true);
    enable(timer.intid(), 0x80);
    timer.fire_at(0);
    let interrupt = take(timer.intid())?;
    gic().end(interrupt);
    leave_all_active()?;
    nothing_gets_through()?;
    gic().deactivate(interrupt);
    handle(timer.intid())
}
