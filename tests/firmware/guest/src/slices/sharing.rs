//! Which cores a monitor gets, and for how long.

use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use bartizan_guest::cores;

use super::{
    MS, beside, find_monitor, is_over, note_absences, now, sleep, stay_busy, take_turn,
    undisturbed_until,
};
use crate::check::{Outcome, ensure, fail, same};
use crate::scaling::remote::{self, Remote};

pub fn a_free_core_costs_the_base_no_exit() -> Outcome {
    static OTHERS_EXITS: AtomicU64 = AtomicU64::new(0);
    fn exits_within(length: u64) -> u64 {
        let end = now() + length;
        (0..).find(|_| undisturbed_until(end) >= end).unwrap_or(0)
    }

    let mut monitor = find_monitor()?;
    monitor.begin(stay_busy, 0);
    let turns = monitor.advances(0)?;
    let there = || OTHERS_EXITS.store(exits_within(20 * MS), SeqCst);
    let exits = beside(1..2, there, || Ok(exits_within(20 * MS)))?;
    same([exits, OTHERS_EXITS.load(SeqCst)], [0, 0])?;
    ensure(
        monitor.finish()? > turns + 1000,
        "the monitor ran meanwhile",
    )
}

/// A job that returns how often it was off its core before it was released.
fn count_absences(_: u64) -> Outcome<u64> {
    let release = remote::release();
    let mut absences = 0;
    remote::progress().fetch_add(1, SeqCst);
    note_absences(|| release.load(SeqCst) != 0, |_| absences += 1);
    Ok(absences)
}

/// Checks that a busy monitor takes each of the base's first so many cores once in every round.
fn takes_in_turn(count: usize) -> Outcome {
    static BORROWED: [AtomicUsize; 12] = [const { AtomicUsize::new(0) }; _];
    static SLICES: AtomicUsize = AtomicUsize::new(0);
    fn log_slices() {
        let is_full = || SLICES.load(SeqCst) >= BORROWED.len();
        let end = now() + 100 * MS;
        note_absences(
            || is_full() || now() > end,
            |_| {
                let entry = BORROWED.get(SLICES.fetch_add(1, SeqCst));
                entry.inspect(|entry| entry.store(cores::current(), SeqCst));
            },
        );
    }

    SLICES.store(0, SeqCst);
    beside(1..count, log_slices, || {
        log_slices();
        Ok(())
    })?;
    ensure(
        SLICES.load(SeqCst) >= BORROWED.len(),
        "it kept getting slices",
    )?;
    // The first round may have begun before every core was looking.
    let borrowed = BORROWED.each_ref().map(|core| core.load(SeqCst));
    let is_in_turn = |pair: &[usize]| pair[1] == (pair[0] + 1) % count;
    if borrowed[count..].windows(2).all(is_in_turn) {
        Ok(())
    } else {
        Err(fail(format_args!("it borrowed {borrowed:?}")))
    }
}

pub fn only_the_bases_own_cores_are_borrowed_and_in_turn() -> Outcome {
    let mut sandbox = Remote::on("a", 3)?;
    let mut rtos = Remote::find("rtos");
    sandbox.run(|_| Ok(0), 0)?;
    let mut monitor = find_monitor()?;
    for neighbour in [&mut sandbox, &mut rtos] {
        neighbour.begin(count_absences, 0);
        neighbour.advances(0)?;
    }
    monitor.begin(stay_busy, 0);
    takes_in_turn(3)?;
    same(sandbox.finish()?, 0)?;
    sandbox.reclaim(3)?;
    takes_in_turn(4)?;
    same(rtos.finish()?, 0)?;
    monitor.finish().map(drop)
}

/// The monitor masks its interrupts and never leaves by itself.
pub fn no_slice_is_over_4_ms() -> Outcome {
    static LONGEST: AtomicU64 = AtomicU64::new(0);
    fn note(absence: u64) {
        LONGEST.fetch_max(absence, SeqCst);
    }

    let mut monitor = find_monitor()?;
    monitor.begin(stay_busy, 0);
    let end = now() + 40 * MS;
    let there = || note_absences(is_over, note);
    beside(1..cores::count(), there, || {
        note_absences(|| now() > end, note);
        Ok(())
    })?;
    match LONGEST.load(SeqCst) {
        longest if (3 * MS..=4 * MS).contains(&longest) => monitor.finish().map(drop),
        longest => Err(fail(format_args!("the longest took {longest} counts"))),
    }
}

/// A job that works for `length` counts at a time, and asks for a core again at once.
fn come_and_go(length: u64) -> Outcome<u64> {
    let release = remote::release();
    while release.load(SeqCst) == 0 {
        let end = now() + length;
        while now() < end {}
        sleep(now() + length.min(2000));
    }
    Ok(0)
}

/// Short slices are mostly hand-over, and one just under a millisecond fits between two tries.
pub fn the_only_core_stays_half_the_bases() -> Outcome {
    let turns = || {
        let end = now() + 40 * MS;
        (0_u64..)
            .find(|_| (take_turn(), now() > end).1)
            .unwrap_or(0)
    };
    let mut monitor = find_monitor()?;
    let whole = turns();
    for length in [100, 1000, 3000, MS / 2, MS - 2000, 2 * MS - 2000, 100 * MS] {
        monitor.begin(come_and_go, length);
        // The first slice comes at once, and so ahead of the base's share.
        take_turn();
        let percent = 100 * turns() / whole;
        if !(50..100).contains(&percent) {
            return Err(fail(format_args!("{percent}% left by slices of {length}")));
        }
        monitor.finish()?;
    }
    Ok(())
}
