//! Lending a core, switching it and taking it back.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use bartizan_abi::control::CALLER;
use bartizan_abi::control::state::{FRESH, OFF, RUNNING, SUSPENDED};
use bartizan_guest::gic::{DEFAULT_PRIORITY, Targets};
use bartizan_guest::{channels, cores, psci};
use heapless::Vec;

use super::remote::{self, Remote, count};
use super::{DENIED, control, nap, physical, poll_until};
use crate::check::{Checks, Outcome, checks, ensure, same};
use crate::gic::{self, gic};
use crate::helper::{self, Helper};
use crate::witness::spare_words;

pub const CHECKS: Checks = checks![
    a_core_is_lent_switched_and_returned,
    counters_continue_across_switches_and_cores,
    time_is_charged_only_while_a_sandbox_has_a_core,
    a_restart_scrubs_a_running_sandbox,
    a_sandbox_that_powers_off_keeps_its_core_and_boots_again,
    virtual_cores_share_the_cores_that_are_left,
];

pub const BEFORE_REBOOT_CHECKS: Checks = checks![a_sandbox_is_left_counting];
pub const AFTER_REBOOT_CHECKS: Checks = checks![the_sandbox_still_counts_on_its_core];
pub const CROWD_CHECKS: Checks = checks![fifteen_sandboxes_take_turns_on_seven_cores];

/// A job that returns how many times it has run since the domain booted.
pub fn tally(_: u64) -> Outcome<u64> {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    Ok(RUNS.fetch_add(1, SeqCst) + 1)
}

#[track_caller]
fn base_has(core: usize, has: bool) -> Outcome {
    let cores = control().status(CALLER).map(|status| status.cores);
    same(cores.map(|cores| cores & 1 << physical(core) != 0), Ok(has))?;
    if has {
        same(Helper::start(core).run(cores::current), core)
    } else {
        same(cores::start(core, || ()), Err(DENIED))
    }
}

fn a_core_is_lent_switched_and_returned() -> Outcome {
    let mut a = Remote::fresh("a");
    let mut b = Remote::fresh("b");
    base_has(1, true)?;
    a.is(FRESH, &[])?;

    a.lend(1)?;
    same(a.run(tally, 0)?, 1)?;
    a.is(RUNNING, &[1])?;
    base_has(1, false)?;
    base_has(2, true)?;

    b.switch(1)?;
    same(b.run(tally, 0)?, 1)?;
    a.is(SUSPENDED, &[])?;
    b.is(RUNNING, &[1])?;
    base_has(1, false)?;

    b.reclaim(1)?;
    b.is(SUSPENDED, &[])?;
    base_has(1, true)
}

fn counters_continue_across_switches_and_cores() -> Outcome {
    let mut pair = [Remote::fresh("a"), Remote::fresh("b")];
    let boots = pair.each_ref().map(|sandbox| sandbox.status().boots);
    pair.iter_mut().for_each(|sandbox| sandbox.begin(count, 0));
    for round in 0..20 {
        let first = &pair[round % 2];
        let second = &pair[1 - round % 2];
        let core = 1 + round / 2 % 2;
        let before = [first.progress(0), second.progress(0)];
        first.lend(core)?;
        let resumed = first.advances(0)?;
        second.switch(core)?;
        let switched = second.advances(0)?;
        let paused = first.progress(0);
        second.advances(0)?;
        second.reclaim(core)?;
        helper::run_and_wait(core, || ());
        same(first.progress(0), paused)?;
        let went_on = resumed > before[0] && switched > before[1];
        ensure(round == 0 || went_on, "both went on from where they were")?;
    }
    for (sandbox, boots) in pair.iter_mut().zip(boots) {
        let paused = sandbox.progress(0);
        sandbox.lend(1)?;
        ensure(sandbox.finish()? >= paused, "the count never fell")?;
        same(sandbox.status().boots, boots + 1)?;
        sandbox.reclaim(1)?;
    }
    Ok(())
}

fn time_is_charged_only_while_a_sandbox_has_a_core() -> Outcome {
    const WHILE: Duration = Duration::from_millis(5);
    let mut a = Remote::on("a", 1)?;
    a.run(tally, 0)?;
    let before = a.status().ticks;
    nap(WHILE);
    a.reclaim(1)?;
    helper::run_and_wait(1, || ());
    let after = a.status().ticks;
    let least = bartizan_guest::timer::counts(WHILE);
    ensure(after - before >= least, "its turn was charged")?;
    nap(WHILE);
    same(a.status().ticks, after)
}

fn a_restart_scrubs_a_running_sandbox() -> Outcome {
    let soil = |_| {
        Ok(spare_words()
            .filter(|word| word.swap(!0, SeqCst) != 0)
            .count() as u64)
    };
    let mut a = Remote::on("a", 1)?;
    same([a.run(tally, 0)?, a.run(soil, 0)?], [1, 0])?;
    ensure(a.run(soil, 0)? > 0, "it has spare memory")?;
    let boots = a.status().boots;
    a.begin(count, 0);
    a.advances(0)?;

    same(control().restart(a.index), Ok(()))?;
    poll_until("a boot", || a.status().boots == boots + 1)?;
    same([a.run(tally, 0)?, a.run(soil, 0)?], [1, 0])?;
    a.is(RUNNING, &[1])
}

fn a_sandbox_that_powers_off_keeps_its_core_and_boots_again() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    a.run(tally, 0)?;
    a.begin(|_| psci::power_off(), 0);
    a.becomes(OFF)?;
    a.is(OFF, &[1])?;
    base_has(1, false)?;
    a.reclaim(1)?;
    base_has(1, true)?;
    a.lend(2)?;
    same(a.run(tally, 0)?, 1)
}

fn virtual_cores_share_the_cores_that_are_left() -> Outcome {
    let mut wide = Remote::on("wide", 1)?;
    wide.run(|_| same(cores::start(1, || ()), Err(DENIED)).map(|()| 0), 0)?;
    wide.lend(2)?;
    wide.begin(count_on_two_cores, 0);
    let both_advance = |wide: &Remote| {
        [0, 1, 0, 1]
            .into_iter()
            .try_for_each(|core| wide.advances(core).map(drop))
    };
    both_advance(&wide)?;

    for (taken, left) in [(1, 2), (2, 1)] {
        wide.reclaim(taken)?;
        base_has(taken, true)?;
        wide.is(RUNNING, &[left])?;
        both_advance(&wide)?;
        wide.lend(taken)?;
    }
    wide.reclaim(1)?;
    wide.finish()?;
    same(wide.status().vcpus_on, 1)
}

/// When it is released, its cores also show that an SGI reaches one that waits for its slice.
fn count_on_two_cores(_: u64) -> Outcome<u64> {
    const SGI: u32 = 1;
    let mut helper = Helper::start(1);
    let (theirs, ours) = helper.beside(|| remote::count(0), || remote::count(0));
    helper.run(|| gic::enable(SGI, DEFAULT_PRIORITY));
    gic().send_sgi(SGI, Targets::List(0b10));
    helper.run(|| gic::handle(SGI))?;
    theirs.and(ours)
}

fn a_sandbox_is_left_counting() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    a.run(tally, 0)?;
    a.begin(count, 0);
    a.advances(0)?;
    core::mem::forget(a);
    Ok(())
}

fn the_sandbox_still_counts_on_its_core() -> Outcome {
    let mut a = Remote::find("a");
    base_has(1, false)?;
    a.advances(0)?;
    a.finish()?;
    same(a.run(tally, 0)?, 2)?;
    a.reclaim(1)?;
    base_has(1, true)
}

fn fifteen_sandboxes_take_turns_on_seven_cores() -> Outcome {
    let sandboxes = channels::all().map(|end| Remote::fresh(end.name()));
    let mut sandboxes: Vec<_, 15> = sandboxes.collect();
    same((sandboxes.len(), cores::count()), (15, 8))?;
    (0..7).try_for_each(|turn| sandboxes[turn].lend(1 + turn))?;
    // Since 7 and 15 have no common factor, every sandbox comes to every core.
    for turn in 0..7 * 15 {
        let core = 1 + turn % 7;
        let sandbox = &mut sandboxes[turn % 15];
        same(sandbox.run(tally, 0)?, 1 + turn as u64 / 15)?;
        sandbox.is(RUNNING, &[core])?;
        sandboxes[(turn + 7) % 15].switch(core)?;
    }
    drop(sandboxes);
    (1..8).try_for_each(|core| base_has(core, true))
}
