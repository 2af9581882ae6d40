//! The order in which pending interrupts arrive, and which of them may preempt.

use bartizan_guest::gic::State::Pending;

use super::*;
use crate::check::{Checks, checks, ensure};
use crate::random::Random;

pub const CHECKS: Checks = checks![
    the_top_four_bits_read_back,
    the_mask_holds_back_all_but_the_more_urgent,
    only_a_more_urgent_interrupt_preempts,
    the_binary_point_groups_priorities,
    more_than_the_list_registers_hold_arrive_in_order,
    an_urgent_latecomer_overtakes_a_full_queue,
    an_urgent_interrupt_passes_a_queue_that_is_masked,
    a_priority_changed_while_pending_takes_effect,
];

fn the_top_four_bits_read_back() -> Outcome {
    for intid in [0, Timer::Virtual.intid(), uart().1, SPI] {
        for priority in (0..=0xF0).step_by(0x10) {
            gic().set_priority(intid, priority);
            same((intid, gic().priority(intid) & 0xF0), (intid, priority))?;
        }
    }
    Ok(())
}

fn the_mask_holds_back_all_but_the_more_urgent() -> Outcome {
    for mask in (0x10..LEAST_URGENT).step_by(0x10) {
        gic().set_priority_mask(mask);
        raise(SPI, mask);
        raise(SPI + 1, mask - 0x10);
        handle(SPI + 1)?;
        nothing_gets_through()?;
        gic().set_priority_mask(mask + 0x10);
        handle(SPI)?;
    }
    Ok(())
}

fn only_a_more_urgent_interrupt_preempts() -> Outcome {
    same(gic().running_priority(), IDLE)?;
    raise(SPI, 0x80);
    let outer = take(SPI)?;
    raise(SPI + 1, 0x90);
    raise(SPI + 2, 0x80);
    nothing_gets_through()?;
    raise(SPI + 3, 0x70);
    let inner = take(SPI + 3)?;
    same(gic().running_priority(), 0x70)?;
    gic().end(inner);
    same(gic().running_priority(), 0x80)?;
    nothing_gets_through()?;
    gic().end(outer);
    handle(SPI + 2)?;
    handle(SPI + 1)?;
    same(gic().running_priority(), IDLE)
}

fn the_binary_point_groups_priorities() -> Outcome {
    gic().set_preemption_bits(2);
    raise(SPI, 0xB0);
    let outer = take(SPI)?;
    raise(SPI + 1, 0x80);
    nothing_gets_through()?;
    raise(SPI + 2, 0x70);
    handle(SPI + 2)?;
    gic().end(outer);
    handle(SPI + 1)
}

fn more_than_the_list_registers_hold_arrive_in_order() -> Outcome {
    let mut random = Random::new(1);
    for _ in 0..8 {
        let mut waiting = 0_u64;
        for intid in (0..MARKER).chain(SPIS) {
            raise(intid, random.below(14) as u8 * 0x10);
            waiting |= 1 << intid;
        }
        let mut last = 0;
        let mut arrivals = heapless::Vec::<u32, 64>::new();
        while waiting != 0 {
            let interrupt = next()?;
            gic().end(interrupt);
            let bit = 1 << interrupt.intid();
            ensure(waiting & bit != 0, "each arrives once")?;
            waiting &= !bit;
            arrivals.extend([interrupt.intid()]);
        }
        // Read only now, since each read is an exit that would let a hypervisor catch up.
        for priority in arrivals.into_iter().map(|intid| gic().priority(intid)) {
            ensure(priority >= last, "the more urgent arrive first")?;
            last = priority;
        }
        nothing_waits()?;
    }
    Ok(())
}

fn an_urgent_latecomer_overtakes_a_full_queue() -> Outcome {
    let timer = Timer::Virtual;
    SPIS.for_each(|intid| raise(intid, 0xA0));
    raise(3, 0x20);
    handle(3)?;

    enable(timer.intid(), 0x10);
    timer.fire_at(0);
    wait_until_offered(timer.intid())?;
    let interrupt = take(timer.intid())?;
    timer.stop();
    gic().end(interrupt);

    for _ in SPIS {
        gic().end(next()?);
    }
    SPIS.into_iter().try_for_each(|intid| is_in(intid, &[]))
}

fn an_urgent_interrupt_passes_a_queue_that_is_masked() -> Outcome {
    gic().set_priority_mask(0x80);
    SPIS.for_each(|intid| raise(intid, 0xA0));
    for _ in 0..3 {
        raise(3, 0x20);
        handle(3)?;
    }
    nothing_gets_through()?;
    SPIS.into_iter()
        .try_for_each(|intid| is_in(intid, &[Pending]))
}

fn a_priority_changed_while_pending_takes_effect() -> Outcome {
    let last = SPIS.end - 1;
    SPIS.for_each(|intid| raise(intid, 0x80));
    gic().set_priority(SPI, 0xC0);
    gic().set_priority(last, 0x10);
    handle(last)?;
    for _ in SPI + 1..last {
        gic().end(next()?);
    }
    handle(SPI)
}
