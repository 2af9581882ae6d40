//! What it costs to borrow a core and return it, on all cores together.

use core::sync::atomic::Ordering::SeqCst;

use aarch64_cpu::asm::wfi;
use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::{cores, println};

use super::{now, sleep, take_turn, visitor};
use crate::check::{Outcome, same};
use crate::gic;
use crate::scaling::remote;

const VISITS: u64 = 120;

/// A job that leaves each core as soon as it has counted it, and wants the next after a `pause`.
fn drop_in(pause: u64) -> Outcome<u64> {
    let (progress, release) = (remote::progress(), remote::release());
    while release.load(SeqCst) == 0 {
        sleep(if pause == 0 { 0 } else { now() + pause });
        progress.store(progress.load(SeqCst) + 1, SeqCst);
    }
    Ok(0)
}

/// Prints `cost visit MEAN`. This core's turns all take the same time, so whatever makes one longer
/// than the shortest was spent on a visit. The base's other cores are on, and asleep.
pub fn run(pause: u64) -> Outcome {
    gic::start_afresh();
    println!("counter frequency {}", CNTFRQ_EL0.get());
    let rest = || loop {
        wfi();
    };
    (1..cores::count()).try_for_each(|core| same(cores::start(core, rest), Ok(())))?;
    let mut visitor = visitor()?;
    visitor.begin(drop_in, pause);
    let visits = visitor.counter(0);
    let time = |count: u64| {
        let (goal, start) = (visits.load(SeqCst) + count, now());
        let (mut last, mut turns, mut shortest) = (start, 0, u64::MAX);
        while visits.load(SeqCst) < goal {
            take_turn();
            let before = core::mem::replace(&mut last, now());
            // The first turn has no loop's end before it.
            shortest = shortest.min((last - before) | u64::from(turns == 0) << 63);
            turns += 1;
        }
        (last - start).saturating_sub(turns * shortest) / count
    };
    time(8);
    println!("cost visit {}", time(VISITS));
    Ok(())
}
