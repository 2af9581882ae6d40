//! A scheduled monitor's slices, as the monitor, the base and their neighbours find them.
//!
//! The base runs the checks. The host has made the domain `scheduled`, which runs [`serve`], a
//! scheduled monitor that watches the base.
//!
//! All of it needs QEMU's `-icount shift=4`, which runs one core at a time and counts the
//! instructions of all. Each busy core yields after a few, so one that finds a long gap between two
//! readings of the counter has been off its physical core.

#![allow(unsafe_code)]

pub mod bench;
mod isolation;
mod samples;
mod sharing;

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use core::time::Duration;

use bartizan_abi::call::SLEEP;
use bartizan_guest::cores;
use bartizan_guest::timer::Timer;

use crate::check::{Checks, Outcome, checks, same};
use crate::psci;
use crate::scaling::remote::{self, Remote};
use crate::scaling::{nap, poll_until};

use isolation::*;
use samples::each_cores_registers_are_sampled_afresh;
use sharing::*;

/// Counts in a millisecond.
const MS: u64 = 62_500;

core::arch::global_asm!(include_str!("waits.S"));

// SAFETY: the first two write only to their own stack, and the last only to `x1`.
unsafe extern "C" {
    safe fn take_turn();
    safe fn undisturbed_until(end: u64) -> u64;
    fn do_wait_until();
}

/// The group of checks called `name`.
pub fn group(name: &str) -> Option<Checks> {
    Some(match name {
        "free-core" => checks![a_free_core_costs_the_base_no_exit],
        "turns" => checks![only_the_bases_own_cores_are_borrowed_and_in_turn],
        "slices" => checks![no_slice_is_over_4_ms],
        "half" => checks![the_only_core_stays_half_the_bases],
        "masking" => checks![nothing_interrupts_a_slice_and_nothing_is_lost],
        "slice-state" => checks![each_side_keeps_its_own_registers],
        "samples" => checks![each_cores_registers_are_sampled_afresh],
        _ => return None,
    })
}

/// Runs the base's jobs as a scheduled monitor, which gives its core up between them.
pub fn serve() {
    remote::serve_between(|_, channel| {
        while channel.waiting() < remote::ORDER {
            sleep(u64::MAX);
        }
    });
}

fn sleep(until: u64) {
    assert_eq!(psci::call(SLEEP, [until, 0, 0]), 0);
}

fn now() -> u64 {
    Timer::Virtual.now()
}

/// The monitor, once it has booted and the console has gone quiet.
fn find_monitor() -> Outcome<Remote> {
    let mut monitor = Remote::find("scheduled");
    monitor.run(|_| Ok(0), 0)?;
    nap(Duration::from_millis(20));
    Ok(monitor)
}

/// A job that wants a core until it is released, and counts its turns.
fn stay_busy(_: u64) -> Outcome<u64> {
    let progress = remote::progress();
    let release = remote::release();
    let mut turns = 0;
    while release.load(SeqCst) == 0 {
        take_turn();
        turns += 1;
        progress.store(turns, SeqCst);
    }
    Ok(turns)
}

/// Takes turns until `is_over`, and reports the length of each absence from the core.
fn note_absences(is_over: impl Fn() -> bool, mut note: impl FnMut(u64)) {
    let mut last = now();
    while !is_over() {
        take_turn();
        let before = core::mem::replace(&mut last, now());
        if last - before > MS {
            note(last - before);
        }
    }
}

/// Tells the jobs of [`beside`] to return.
static IS_OVER: AtomicBool = AtomicBool::new(false);

fn is_over() -> bool {
    IS_OVER.load(SeqCst)
}

/// Runs `there` on each of the `others` of this domain's cores, while `here` runs on this one.
fn beside<T>(others: Range<usize>, there: fn(), here: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    IS_OVER.store(false, SeqCst);
    (others.clone()).try_for_each(|core| same(cores::start(core, there), Ok(())))?;
    let result = here();
    IS_OVER.store(true, SeqCst);
    poll_until("the cores to turn off", || {
        others.clone().all(cores::is_off)
    })?;
    result
}
