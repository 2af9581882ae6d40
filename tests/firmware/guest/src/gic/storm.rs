//! Every core trading SGIs with every other at once, beneath a ticking timer.
//!
//! A core pings each other core, and pings it again on each answer. No SGI is sent while the same
//! one could still be pending, so none may merge: a lost one stalls its pair, and a doubled one
//! spoils the count. Each core takes more distinct SGIs than there are list registers.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use bartizan_guest::{cores, timer};

use super::*;
use crate::check::{Checks, checks, timeout, wait_until};

pub const CHECKS: Checks = checks![a_storm_of_sgis_loses_and_doubles_none];

const CORES: usize = 4;
const ROUNDS: u32 = 500;
const TICK: Duration = Duration::from_millis(1);
/// A ping's INTID is its sender's number; an answer's is this much more.
const ANSWER: usize = CORES;

/// For each core, how many of each SGI it has taken.
static TAKEN: [[AtomicU32; 2 * CORES]; CORES] =
    [const { [const { AtomicU32::new(0) }; 2 * CORES] }; CORES];

fn a_storm_of_sgis_loses_and_doubles_none() -> Outcome {
    TAKEN
        .as_flattened()
        .iter()
        .for_each(|it| it.store(0, SeqCst));
    exception::set_interrupt_handler(on_interrupt);
    for core in 1..CORES {
        same(cores::start(core, take_part), Ok(()))?;
    }
    take_part();
    for core in 0..CORES {
        wait_until("a core to finish", || core == 0 || cores::is_off(core))?;
        same((core, taken(core)), (core, expected(core)))?;
    }
    Ok(())
}

fn taken(core: usize) -> [u32; 2 * CORES] {
    TAKEN[core].each_ref().map(|count| count.load(SeqCst))
}

fn expected(core: usize) -> [u32; 2 * CORES] {
    core::array::from_fn(|intid| if intid % CORES == core { 0 } else { ROUNDS })
}

fn send(intid: usize, core: usize) {
    gic().send_sgi(intid as u32, Targets::List(1 << core));
}

fn take_part() {
    static ARRIVED: AtomicU32 = AtomicU32::new(0);
    let me = cores::current();
    let timer = Timer::Virtual;
    start_core_afresh();
    (0..2 * CORES as u8).for_each(|intid| enable(intid.into(), intid * 0x10));
    enable(timer.intid(), 0x30);
    timer.fire_after(TICK);

    // Setting a core up clears its SGIs, so none is sent until all are set up.
    let everyone = (ARRIVED.fetch_add(1, SeqCst) + 1).next_multiple_of(CORES as u32);
    exception::sleep_until(|| ARRIVED.load(SeqCst) >= everyone);
    (0..CORES)
        .filter(|&core| core != me)
        .for_each(|core| send(me, core));

    let mut progress = None;
    let mut deadline = 0;
    exception::sleep_until(|| {
        if progress.replace(taken(me)) != progress {
            deadline = timer.now() + timer::counts(timeout());
        }
        progress == Some(expected(me)) || timer.now() > deadline
    });
    timer.stop();
}

fn on_interrupt() {
    let me = cores::current();
    while let Some(interrupt) = gic().acknowledge() {
        let intid = interrupt.intid() as usize;
        if let Some(count) = TAKEN[me].get(intid) {
            let sender = intid % CORES;
            let count = count.fetch_add(1, SeqCst) + 1;
            assert!(!is_v2() || interrupt.source() == sender);
            if intid < ANSWER {
                send(ANSWER + me, sender);
            } else if count < ROUNDS {
                send(me, sender);
            }
        } else {
            Timer::Virtual.fire_after(TICK);
        }
        gic().end(interrupt);
    }
}
