//! What it costs to borrow a core and return it, on all cores together.

use core::sync::atomic::Ordering::SeqCst;

use aarch64_cpu::asm::wfi;
use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::{cores, println};

use super::{find_monitor, now, sleep, take_turn};
use crate::check::{Outcome, same};
use crate::gic;
use crate::scaling::remote;

const SLICES: u64 = 120;

/// A job that leaves each core as soon as it has counted it, and wants the next after a `pause`.
fn run_briefly(pause: u64) -> Outcome<u64> {
    let progress = remote::progress();
    let release = remote::release();
    while release.load(SeqCst) == 0 {
        sleep(if pause == 0 { 0 } else { now() + pause });
        progress.store(progress.load(SeqCst) + 1, SeqCst);
    }
    Ok(0)
}

/// Prints `cost slice MEAN`. This core's turns all take the same time, so whatever makes one longer
/// than the shortest was spent on a slice. The base's other cores are on, and asleep.
pub fn run(pause: u64) -> Outcome {
    gic::start_afresh();
    println!("counter frequency {}", CNTFRQ_EL0.get());
    let rest = || loop {
        wfi();
    };
    (1..cores::count()).try_for_each(|core| same(cores::start(core, rest), Ok(())))?;
    let mut monitor = find_monitor()?;
    monitor.begin(run_briefly, pause);
    let slices = monitor.counter(0);
    let time = |count: u64| {
        let goal = slices.load(SeqCst) + count;
        let start = now();
        let mut last = start;
        let mut turns = 0;
        let mut shortest = u64::MAX;
        while slices.load(SeqCst) < goal {
            take_turn();
            let before = core::mem::replace(&mut last, now());
            // The first turn has no loop's end before it.
            shortest = shortest.min((last - before) | u64::from(turns == 0) << 63);
            turns += 1;
        }
        (last - start).saturating_sub(turns * shortest) / count
    };
    time(8);
    println!("cost slice {}", time(SLICES));
    Ok(())
}
