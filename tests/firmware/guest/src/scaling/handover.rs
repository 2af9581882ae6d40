//! Hand-overs that have gone wrong in other hypervisors, and others that could.

use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use aarch64_cpu::asm;
use bartizan_abi::control::Refusal::CoreIsOn;
use bartizan_abi::control::state::{FAULTED, FRESH};
use bartizan_client::control::Error::Refused;
use bartizan_guest::cores;
use bartizan_guest::gic::{DEFAULT_PRIORITY, State, Targets};

use super::remote::{self, Job, Remote};
use super::state::booted_clean;
use super::transitions::tally;
use super::{control, nap, physical, poll_until};
use crate::check::{Checks, Outcome, checks, fail, same};
use crate::clock::Clock;
use crate::gic::{self, gic};
use crate::helper::{self, Helper};
use crate::hostile::memory::touch;
use crate::witness::spare_words;

pub const CHECKS: Checks = checks![
    a_core_returns_whatever_its_sandbox_does,
    a_start_works_after_one_has_failed,
    the_bases_interrupts_never_reach_its_lent_core,
    a_core_returns_in_the_middle_of_a_scrub,
];

/// What a sandbox may be doing when its core is wanted.
const WAYS: [fn(); 5] = [
    core::hint::spin_loop,
    asm::wfi,
    asm::wfe,
    || gic().set_distributing(false),
    || assert!(control().status(0).is_err()),
];

/// hvisor had this fault (its bug 131).
fn a_core_returns_whatever_its_sandbox_does() -> Outcome {
    for way in 0..WAYS.len() {
        let mut a = Remote::on("a", 1)?;
        let before = a.progress(0);
        a.begin(resist_hand_over, way as u64);
        poll_until("it to sulk", || a.progress(0) != before)?;
        a.reclaim(1)?;
        same(Helper::start(1).run(cores::current), 1)?;
    }
    Ok(())
}

/// Shuts out every interrupt, and then does one thing for ever.
fn resist_hand_over(way: u64) -> Outcome<u64> {
    gic::raise(0, 0);
    gic::take(0)?;
    gic().set_priority_mask(0);
    gic().set_distributing(false);
    remote::progress().fetch_add(1, SeqCst);
    loop {
        WAYS[way as usize]();
    }
}

/// hvisor had this fault (its bug 155).
fn a_start_works_after_one_has_failed() -> Outcome {
    let mut a = Remote::fresh("a");
    let helper = Helper::start(1);
    same(control().lend(a.index, physical(1)), Err(Refused(CoreIsOn)))?;
    drop(helper);
    for _ in 0..10 {
        a.lend(1)?;
        a.run(booted_clean, 0)?;
        same(a.run(tally, 0)?, 1)?;
        a.faults_in(write_to, 0)?;
        a.reclaim(1)?;
        a.is(FAULTED, &[])?;
    }
    same(Helper::start(1).run(cores::current), 1)
}

/// A job that writes to `address`.
pub fn write_to(address: u64) -> Outcome<u64> {
    touch("write", address as usize);
    Ok(0)
}

fn the_bases_interrupts_never_reach_its_lent_core() -> Outcome {
    let clock = Clock::find().expect("the device tree has no PL031");
    let listen: Job = |intid| {
        gic::start_afresh();
        (0..16)
            .chain([intid as u32])
            .for_each(|intid| gic::enable(intid, DEFAULT_PRIORITY));
        while remote::release().load(SeqCst) == 0 {
            same(gic().acknowledge(), None)?;
            remote::progress().fetch_add(1, SeqCst);
        }
        gic::nothing_waits().map(|()| 0)
    };
    // Once while the core is the base's, and again while it is lent.
    let aim = || {
        gic().route(clock.intid, 1);
        gic::enable(clock.intid, DEFAULT_PRIORITY);
        clock.ring();
        (0..16).for_each(|intid| gic().send_sgi(intid, Targets::Others));
    };
    let helper = Helper::start(1);
    aim();
    drop(helper);
    let mut a = Remote::on("a", 1)?;
    a.run(booted_clean, 0)?;
    a.begin(listen, clock.intid.into());
    for _ in 0..5 {
        a.advances(0)?;
        clock.silence();
        for state in [State::Enabled, State::Pending, State::Active] {
            gic().clear(state, clock.intid);
        }
        gic().route(clock.intid, 0);
        aim();
    }
    a.advances(0)?;
    a.finish()?;

    a.reclaim(1)?;
    Helper::start(1).run(|| {
        (0..16).for_each(|intid| gic().set_priority(intid, 0xF0));
        let interrupt = gic::take(clock.intid)?;
        clock.silence();
        gic().end(interrupt);
        Ok(())
    })
}

fn a_core_returns_in_the_middle_of_a_scrub() -> Outcome {
    let soil: Job = |_| {
        let pages = spare_words().step_by(512);
        Ok(pages.filter(|word| word.swap(!0, SeqCst) != 0).count() as u64)
    };
    let mut big = Remote::on("big", 1)?;
    same(big.run(soil, 0)?, 0)?;
    // A starved base can miss the whole scrub, so it watches for one that it has cut short.
    for _ in 0..100 {
        big.reclaim(1)?;
        same(control().restart(big.index), Ok(()))?;
        for core in [1, 2] {
            big.lend(core)?;
            nap(Duration::from_millis(1));
            big.reclaim(core)?;
            helper::run_and_wait(core, || ());
        }
        let is_cut_short = big.status().state == FRESH;
        big.lend(1)?;
        same([big.run(tally, 0)?, big.run(soil, 0)?], [1, 0])?;
        if is_cut_short {
            return Ok(());
        }
    }
    Err(fail(format_args!("no scrub let go of its core")))
}
