//! Interrupts that follow a line: the two timers, which are real, and the PL011, which is emulated.

use core::time::Duration;

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::gic::State::{Active, Enabled, Pending};
use bartizan_guest::println;

use super::*;
use crate::check::{Checks, checks, ensure, wait_until};

pub const CHECKS: Checks = checks![
    a_timer_wakes_its_core_and_never_early,
    a_timer_comes_again_until_it_is_stopped,
    a_disabled_timer_shows_as_pending,
    a_timer_disabled_while_active_comes_again,
    a_timer_disabled_while_pending_waits,
    a_timer_cleared_while_active_comes_again,
    both_timers_arrive_by_priority,
    a_line_comes_again_until_it_falls,
    a_line_that_falls_first_never_arrives,
    a_high_line_cannot_be_cleared,
    a_line_disabled_while_active_comes_again,
    a_line_set_to_edge_arrives_once_for_each_rise,
    a_level_interrupt_pended_by_software_arrives_once,
];

/// Handles a timer's interrupt for the last time.
#[track_caller]
fn handle_and_stop(timer: Timer) -> Outcome {
    let interrupt = take(timer.intid())?;
    timer.stop();
    gic().end(interrupt);
    Ok(())
}

/// Runs `check` for each timer, enabled and already due, and expects one more interrupt from it.
fn with_each_timer_due(check: fn(u32) -> Outcome) -> Outcome {
    for timer in TIMERS {
        enable(timer.intid(), DEFAULT_PRIORITY);
        timer.fire_at(0);
        check(timer.intid())?;
        handle_and_stop(timer)?;
        is_in(timer.intid(), &[])?;
        nothing_waits()?;
    }
    Ok(())
}

fn a_timer_wakes_its_core_and_never_early() -> Outcome {
    for timer in TIMERS {
        enable(timer.intid(), DEFAULT_PRIORITY);
        for _ in 0..10 {
            let due = timer.fire_after(Duration::from_micros(500));
            aarch64_cpu::asm::wfi();
            handle_and_stop(timer)?;
            ensure(timer.now() >= due, "the timer was due")?;
        }
    }
    nothing_waits()
}

fn a_timer_comes_again_until_it_is_stopped() -> Outcome {
    with_each_timer_due(|intid| (0..5).try_for_each(|_| handle(intid)))
}

fn a_disabled_timer_shows_as_pending() -> Outcome {
    for timer in TIMERS {
        timer.fire_at(0);
        wait_until("the line to rise", || gic().is(Pending, timer.intid()))?;
        nothing_waits()?;
        timer.stop();
        wait_until("the line to fall", || !gic().is(Pending, timer.intid()))?;
        gic().set(Enabled, timer.intid());
        nothing_waits()?;
    }
    Ok(())
}

/// Bao had this fault (its bug 371).
pub fn disable_while_active(intid: u32) -> Outcome {
    let interrupt = take(intid)?;
    gic().clear(Enabled, intid);
    ensure(gic().is(Active, intid), "it is still active")?;
    gic().end(interrupt);
    nothing_waits()?;
    gic().set(Enabled, intid);
    Ok(())
}

fn a_timer_disabled_while_active_comes_again() -> Outcome {
    with_each_timer_due(disable_while_active)
}

fn a_timer_disabled_while_pending_waits() -> Outcome {
    with_each_timer_due(|intid| {
        wait_until_offered(intid)?;
        gic().clear(Enabled, intid);
        nothing_waits()?;
        gic().set(Enabled, intid);
        Ok(())
    })
}

fn a_timer_cleared_while_active_comes_again() -> Outcome {
    with_each_timer_due(|intid| {
        gic().set_eoi_mode(true);
        handle(intid)?;
        nothing_gets_through()?;
        gic().set_eoi_mode(false);
        gic().clear(Active, intid);
        Ok(())
    })
}

fn both_timers_arrive_by_priority() -> Outcome {
    for [first, second] in [TIMERS, [TIMERS[1], TIMERS[0]]] {
        enable(first.intid(), 0x20);
        enable(second.intid(), 0x40);
        for timer in [second, first] {
            timer.fire_at(0);
            wait_until_offered(timer.intid())?;
        }
        handle_and_stop(first)?;
        handle_and_stop(second)?;
    }
    nothing_waits()
}

/// Raises the PL011's transmit interrupt, which takes sending something, and returns its INTID.
pub fn raise_uart_line() -> u32 {
    let (uart, intid) = uart();
    gic().set_trigger(intid, Trigger::Level);
    println!("");
    while uart.read(pl011::RIS) & pl011::INT_TX == 0 {}
    set_uart_line(true);
    intid
}

fn set_uart_line(high: bool) {
    let mask = if high { pl011::INT_TX } else { 0 };
    uart().0.write(pl011::IMSC, mask);
}

fn a_line_comes_again_until_it_falls() -> Outcome {
    let intid = raise_uart_line();
    enable(intid, DEFAULT_PRIORITY);
    (0..5).try_for_each(|_| handle(intid))?;
    let interrupt = take(intid)?;
    same(uart().0.read(pl011::MIS), pl011::INT_TX)?;
    uart().0.write(pl011::ICR, pl011::INT_TX);
    same(uart().0.read(pl011::MIS), 0)?;
    is_in(intid, &[Active])?;
    gic().end(interrupt);
    nothing_waits()
}

fn a_line_that_falls_first_never_arrives() -> Outcome {
    let intid = raise_uart_line();
    enable(intid, DEFAULT_PRIORITY);
    is_in(intid, &[Pending])?;
    set_uart_line(false);
    is_in(intid, &[])?;
    nothing_waits()
}

fn a_high_line_cannot_be_cleared() -> Outcome {
    let intid = raise_uart_line();
    enable(intid, DEFAULT_PRIORITY);
    gic().clear(Pending, intid);
    is_in(intid, &[Pending])?;
    let interrupt = take(intid)?;
    is_in(intid, &[Pending, Active])?;
    gic().end(interrupt);
    Ok(())
}

fn a_line_disabled_while_active_comes_again() -> Outcome {
    let intid = raise_uart_line();
    enable(intid, DEFAULT_PRIORITY);
    disable_while_active(intid)?;
    handle(intid)
}

fn a_line_set_to_edge_arrives_once_for_each_rise() -> Outcome {
    let intid = raise_uart_line();
    set_uart_line(false);
    gic().set_trigger(intid, Trigger::Edge);
    enable(intid, DEFAULT_PRIORITY);
    let outcome = [true, false].into_iter().try_for_each(|stays_high| {
        set_uart_line(false);
        set_uart_line(true);
        set_uart_line(stays_high);
        handle(intid)?;
        nothing_waits()
    });
    gic().clear(Enabled, intid);
    gic().set_trigger(intid, Trigger::Level);
    outcome
}

fn a_level_interrupt_pended_by_software_arrives_once() -> Outcome {
    gic().set_trigger(SPI, Trigger::Level);
    raise(SPI, DEFAULT_PRIORITY);
    handle(SPI)?;
    is_in(SPI, &[])?;
    nothing_waits()
}
