//! Which core an interrupt belongs to, and what other cores can see of it and do to it.

use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::gic::State::{Active, Enabled, Pending};
use bartizan_guest::gic::register::gicr;

use super::device::a_ringing_device_follows_its_target;
use super::*;
use crate::check::{Checks, checks, ensure, wait_until};
use crate::helper::Helper;
use crate::random::Random;

pub const CHECKS: Checks = checks![
    an_spi_goes_to_its_target_alone,
    targets_read_back,
    a_raised_line_follows_its_target,
    another_core_sees_and_withdraws_an_spi,
    private_interrupts_are_private,
    a_core_configures_exactly_the_redistributor_it_names,
];

/// QEMU's own GICv2 keeps an SPI pending or active for each core apart, so it fails these.
pub const MIGRATION_CHECKS: Checks = checks![
    an_spi_with_two_targets_arrives_once,
    a_pending_spi_follows_its_target,
    an_active_spi_moves_only_once_it_ends,
    an_spi_can_be_deactivated_by_another_core,
    an_spi_that_keeps_moving_arrives_exactly_once,
    a_ringing_device_follows_its_target,
];

fn an_spi_goes_to_its_target_alone() -> Outcome {
    enable(SPI, DEFAULT_PRIORITY);
    for core in 1..4 {
        let mut helper = Helper::start(core);
        gic().route(SPI, core);
        pend(SPI);
        nothing_waits()?;
        helper.run(|| handle(SPI))?;
        gic().route(SPI, 0);
        helper.run(|| {
            pend(SPI);
            nothing_waits()
        })?;
        handle(SPI)?;
    }
    Ok(())
}

fn targets_read_back() -> Outcome {
    let distributor = gic().distributor;
    (0..4).for_each(|core| gic().route(SPI + core, 3 - core as usize));
    if !is_v2() {
        let router = |intid| distributor.at(gicd::IROUTER + 8 * intid as usize);
        same(
            [0, 1, 2, 3].map(|n| router(SPI + n).read64(0)),
            [3, 2, 1, 0],
        )?;
        router(SPI).write(0, 2);
        return same((router(SPI).read(0), router(SPI).read(4)), (2, 0));
    }
    let targets = distributor.at(gicd::ITARGETSR + SPI as usize);
    same(targets.read(0), 0x0102_0408)?;
    targets.write(0, 0x0804_0201);
    same([0, 1, 2, 3].map(|byte| targets.read8(byte)), [1, 2, 4, 8])?;

    let own_interface = move || {
        distributor.write(gicd::ITARGETSR, 0);
        distributor.read(gicd::ITARGETSR)
    };
    same(own_interface(), 0x0101_0101)?;
    same(Helper::start(2).run(own_interface), 0x0404_0404)
}

/// Only GICv2 has to offer this.
fn an_spi_with_two_targets_arrives_once() -> Outcome {
    let mut helper = Helper::start(1);
    if is_v2() {
        let targets = gicd::ITARGETSR + SPI as usize;
        gic().distributor.write8(targets, 0b11);
    }
    raise(SPI, DEFAULT_PRIORITY);
    let handle_any = || gic().acknowledge().inspect(|&it| gic().end(it));
    let interrupt = wait_for("the SPI", || helper.run(handle_any).or_else(handle_any))?;
    same(interrupt.intid(), SPI)?;
    helper.run(nothing_waits)?;
    nothing_waits()
}

fn a_raised_line_follows_its_target() -> Outcome {
    let mut helper = Helper::start(1);
    let intid = lines::raise_uart_line();
    enable(intid, DEFAULT_PRIORITY);
    gic().route(intid, 1);
    nothing_waits()?;
    helper.run(|| handle(intid))?;
    gic().route(intid, 0);
    helper.run(nothing_waits)?;
    handle(intid)
}

fn another_core_sees_and_withdraws_an_spi() -> Outcome {
    let mut helper = Helper::start(1);
    raise(SPI, DEFAULT_PRIORITY);
    let interrupt = take(SPI)?;
    helper.run(|| is_in(SPI, &[Active]))?;
    gic().end(interrupt);
    helper.run(|| is_in(SPI, &[]))?;

    for state in [Pending, Enabled] {
        pend(SPI);
        helper.run(|| is_in(SPI, &[Pending]))?;
        helper.run(|| gic().clear(state, SPI));
        nothing_waits()?;
    }
    helper.run(|| gic().set(Enabled, SPI));
    handle(SPI)
}

fn private_interrupts_are_private() -> Outcome {
    let mut helper = Helper::start(1);
    for timer in TIMERS {
        let intid = timer.intid();
        helper.run(|| enable(intid, 0x30));
        same(gic().is(Enabled, intid), false)?;
        same(gic().priority(intid), DEFAULT_PRIORITY)?;
        enable(intid, 0x50);
        helper.run(|| {
            timer.fire_at(0);
            handle(intid)
        })?;
        is_in(intid, &[])?;
        nothing_waits()?;
        helper.run(|| gic().clear(Enabled, intid));
        same(gic().is(Enabled, intid), true)?;
    }
    Ok(())
}

/// Bao had this fault (its bug 394). With GICv2 a core can name only its own, which it does through the helper.
fn a_core_configures_exactly_the_redistributor_it_names() -> Outcome {
    let timer = Timer::Virtual;
    let intid = Timer::Virtual.intid();
    let mut named = Helper::start(1);
    let mut bystander = Helper::start(2);
    let write = |helper: &mut Helper, offset| match gic().redistributor(helper.core) {
        Some(theirs) => theirs.write(gicr::SGI_FRAME + offset, 1 << intid),
        None => helper.run(|| gic().distributor.write(offset, 1 << intid)),
    };
    let is_enabled = || gic().is(Enabled, intid);
    timer.fire_at(0);
    named.run(|| timer.fire_at(0));

    write(&mut named, gicd::ISENABLER);
    let enabled = [
        is_enabled(),
        named.run(is_enabled),
        bystander.run(is_enabled),
    ];
    same(enabled, [false, true, false])?;
    named.run(|| handle(intid))?;
    nothing_waits()?;

    gic().set(Enabled, intid);
    write(&mut named, gicd::ICENABLER);
    named.run(nothing_waits)?;
    handle(intid)
}

fn a_pending_spi_follows_its_target() -> Outcome {
    let mut helper = Helper::start(1);
    raise(SPI, DEFAULT_PRIORITY);
    gic().route(SPI, 1);
    nothing_waits()?;
    helper.run(|| handle(SPI))?;

    pend(SPI);
    gic().route(SPI, 0);
    helper.run(nothing_waits)?;
    handle(SPI)
}

fn an_active_spi_moves_only_once_it_ends() -> Outcome {
    let mut helper = Helper::start(1);
    raise(SPI, DEFAULT_PRIORITY);
    let interrupt = take(SPI)?;
    gic().route(SPI, 1);
    pend(SPI);
    helper.run(nothing_waits)?;
    gic().end(interrupt);
    helper.run(|| handle(SPI))?;
    nothing_waits()
}

fn an_spi_can_be_deactivated_by_another_core() -> Outcome {
    let mut helper = Helper::start(1);
    helper.run(|| gic().set_eoi_mode(true));
    gic().set_eoi_mode(true);
    raise(SPI, DEFAULT_PRIORITY);
    let interrupt = take(SPI)?;
    gic().end(interrupt);
    helper.run(|| gic().deactivate(interrupt));
    wait_until("the deactivation", || !gic().is(Active, SPI))?;
    pend(SPI);
    handle(SPI)
}

fn an_spi_that_keeps_moving_arrives_exactly_once() -> Outcome {
    const ROUNDS: u32 = 100;
    let arrivals = AtomicU32::new(0);
    let finished = AtomicBool::new(false);
    let poll = || {
        if let Some(interrupt) = gic().acknowledge() {
            gic().end(interrupt);
            arrivals.fetch_add(1, SeqCst);
        }
    };
    let keep_polling = || {
        while !finished.load(SeqCst) {
            poll();
        }
    };
    let mut random = Random::new(2);
    let mut round = |number| {
        pend(SPI);
        (0..random.below(4)).for_each(|_| gic().route(SPI, random.below(2)));
        wait_until("the SPI", || {
            poll();
            arrivals.load(SeqCst) >= number
        })?;
        ensure(arrivals.load(SeqCst) == number, "it arrives once")
    };
    enable(SPI, DEFAULT_PRIORITY);
    let mut helper = Helper::start(1);
    let ((), outcome) = helper.beside(keep_polling, || {
        let outcome = (1..=ROUNDS).try_for_each(&mut round);
        finished.store(true, SeqCst);
        outcome
    });
    outcome?;
    helper.run(nothing_waits)?;
    nothing_waits()
}
