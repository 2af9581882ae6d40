//! The distributor's registers: what they read back, and what they do to delivery.

use bartizan_guest::cores;
use bartizan_guest::gic::State::{Active, Enabled, Pending};
use bartizan_guest::gic::register::gicr;
use bartizan_guest::gic::{DEFAULT_PRIORITY, Trigger};
use bartizan_guest::machine;

use super::*;
use crate::check::{Checks, checks, ensure};

pub const CHECKS: Checks = checks![
    the_gic_describes_itself,
    each_bit_sets_and_clears_alone,
    a_disabled_interrupt_waits_until_enabled,
    disabling_withdraws_a_pending_interrupt,
    a_cleared_interrupt_never_arrives,
    clearing_reaches_more_interrupts_than_list_registers,
    the_state_follows_an_interrupt_through_its_life,
    edges_merge_while_pending,
    an_interrupt_set_active_waits_until_cleared,
    an_acknowledged_interrupt_can_be_cleared,
    an_interrupt_disabled_while_active_comes_again,
    a_disabled_distributor_holds_everything_back,
    priority_bytes_and_words_agree,
    triggers_read_back,
];

fn the_gic_describes_itself() -> Outcome {
    ensure(gic().intids() >= SPIS.end, "there are at least 32 SPIs")?;
    let (pidr2, architecture) = if is_v2() { (0xFE8, 2) } else { (0xFFE8, 3) };
    same(gic().distributor.read(pidr2) >> 4 & 0xF, architecture)?;
    if is_v2() {
        let cpu_number = gic().distributor.read(gicd::TYPER) >> 5 & 7;
        return same(cpu_number as usize + 1, cores::count());
    }
    for (core, &affinity) in machine().cores.iter().enumerate() {
        let typer = gic().redistributor(core).map(|it| it.read64(gicr::TYPER));
        let typer = typer.unwrap_or_default();
        same(typer >> gicr::TYPER_AFFINITY_SHIFT, affinity)?;
        same(typer & gicr::TYPER_LAST != 0, core + 1 == cores::count())?;
    }
    Ok(())
}

fn each_bit_sets_and_clears_alone() -> Outcome {
    let spis = gic().distributor.at(4);
    for state in [Enabled, Pending, Active] {
        let (set, clear) = state.registers();
        let mut expected = 0;
        for (offset, intid) in [set, clear]
            .into_iter()
            .flat_map(|it| SPIS.map(move |n| (it, n)))
        {
            spis.write(offset, 1 << (intid - 32));
            expected ^= 1 << (intid - 32);
            spis.write(set, 0);
            spis.write(clear, 0);
            same((state, spis.read(set)), (state, expected))?;
            same((state, spis.read(clear)), (state, expected))?;
        }
    }
    Ok(())
}

fn a_disabled_interrupt_waits_until_enabled() -> Outcome {
    pend(SPI);
    nothing_waits()?;
    is_in(SPI, &[Pending])?;
    gic().set(Enabled, SPI);
    handle(SPI)?;
    nothing_waits()
}

fn disabling_withdraws_a_pending_interrupt() -> Outcome {
    raise(SPI, DEFAULT_PRIORITY);
    gic().clear(Enabled, SPI);
    nothing_waits()?;
    is_in(SPI, &[Pending])?;
    gic().set(Enabled, SPI);
    handle(SPI)
}

fn a_cleared_interrupt_never_arrives() -> Outcome {
    raise(SPI, DEFAULT_PRIORITY);
    is_in(SPI, &[Pending])?;
    gic().clear(Pending, SPI);
    is_in(SPI, &[])?;
    nothing_waits()
}

fn clearing_reaches_more_interrupts_than_list_registers() -> Outcome {
    let survivor = SPIS.end - 1;
    let others = SPIS.start..SPIS.end - 1;
    SPIS.for_each(|intid| raise(intid, DEFAULT_PRIORITY));
    SPIS.into_iter()
        .try_for_each(|intid| is_in(intid, &[Pending]))?;
    others.for_each(|intid| gic().clear(Pending, intid));
    handle(survivor)?;
    nothing_waits()
}

fn the_state_follows_an_interrupt_through_its_life() -> Outcome {
    for intid in [SPI, 3] {
        raise(intid, DEFAULT_PRIORITY);
        is_in(intid, &[Pending])?;
        let first = take(intid)?;
        is_in(intid, &[Active])?;
        pend(intid);
        is_in(intid, &[Pending, Active])?;
        nothing_gets_through()?;
        gic().end(first);
        is_in(intid, &[Pending])?;
        handle(intid)?;
        is_in(intid, &[])?;
    }
    nothing_waits()
}

fn edges_merge_while_pending() -> Outcome {
    for intid in [SPI, 3] {
        raise(intid, DEFAULT_PRIORITY);
        pend(intid);
        pend(intid);
        handle(intid)?;
        nothing_waits()?;
    }
    Ok(())
}

fn an_interrupt_set_active_waits_until_cleared() -> Outcome {
    gic().set(Active, SPI);
    raise(SPI, DEFAULT_PRIORITY);
    is_in(SPI, &[Pending, Active])?;
    nothing_waits()?;
    gic().clear(Active, SPI);
    handle(SPI)?;
    is_in(SPI, &[])
}

fn an_acknowledged_interrupt_can_be_cleared() -> Outcome {
    gic().set_eoi_mode(true);
    for _ in 0..2 {
        raise(SPI, DEFAULT_PRIORITY);
        handle(SPI)?;
        is_in(SPI, &[Active])?;
        gic().clear(Active, SPI);
        is_in(SPI, &[])?;
    }
    Ok(())
}

/// Bao had this fault (its bug 371).
fn an_interrupt_disabled_while_active_comes_again() -> Outcome {
    for pend_while_disabled in [false, true] {
        raise(SPI, DEFAULT_PRIORITY);
        let interrupt = take(SPI)?;
        gic().clear(Enabled, SPI);
        if pend_while_disabled {
            pend(SPI);
        }
        gic().end(interrupt);
        nothing_waits()?;
        gic().set(Enabled, SPI);
        if !pend_while_disabled {
            pend(SPI);
        }
        handle(SPI)?;
        nothing_waits()?;
    }
    Ok(())
}

fn a_disabled_distributor_holds_everything_back() -> Outcome {
    let timer = Timer::Virtual;
    raise(SPI, 0x10);
    gic().set_distributing(false);
    raise(SPI + 1, 0x20);
    raise(3, 0x30);
    enable(timer.intid(), 0x40);
    timer.fire_at(0);
    nothing_gets_through()?;
    gic().set_distributing(true);
    [SPI, SPI + 1, 3].into_iter().try_for_each(handle)?;
    handle(timer.intid())
}

fn priority_bytes_and_words_agree() -> Outcome {
    for first in [4, SPI] {
        let word = gic().frame(first).at(gicd::IPRIORITYR + first as usize);
        word.write(0, 0x4030_2010);
        same([0, 1, 2, 3].map(|byte| word.read8(byte)), [16, 32, 48, 64])?;
        word.write8(2, 0xA0);
        same(word.read(0), 0x40A0_2010)?;
    }
    Ok(())
}

fn triggers_read_back() -> Outcome {
    for level in SPIS {
        gic().set_trigger(level, Trigger::Level);
        let is_level = |&intid: &u32| gic().trigger(intid) == Trigger::Level;
        ensure(SPIS.filter(is_level).eq([level]), "one SPI is level")?;
        gic().set_trigger(level, Trigger::Edge);
    }
    gic().set_trigger(3, Trigger::Level);
    same(gic().trigger(3), Trigger::Edge)
}
