//! What the transitions cost, and how the work is shared while a core moves.
//!
//! Both need QEMU's `-icount shift=4`. It runs one core at a time, and a count is an instruction of
//! any of them. `yield` lets each other core run until it sleeps or yields too, so the counts
//! across a request and a few yields are all that the request costs on every core.

#![allow(unsafe_code)]

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine, println};

use super::remote::{self, Remote};
use super::{control, nap, patiently, physical};
use crate::check::{Outcome, same};
use crate::{gic, psci};

const ROUNDS: usize = 100;
const YIELDS: usize = 4;

core::arch::global_asm!(include_str!("bench.S"), CPU_OFF = const function::CPU_OFF);

// SAFETY: each writes only to the atomic that it is given.
unsafe extern "C" {
    safe fn count_wakings(wakings: &AtomicU64) -> !;
    fn stand_by();
}

fn settle() {
    for _ in 0..YIELDS {
        // SAFETY: it is only a hint.
        unsafe { asm!("yield") };
    }
}

fn time(request: impl FnOnce()) -> u64 {
    let start = Timer::Virtual.now();
    request();
    settle();
    Timer::Virtual.now() - start
}

/// Prints `cost NAME MEDIAN` for each transition, and `work PHASE BASE SANDBOX` for each phase.
pub fn run() {
    gic::start_afresh();
    println!("counter frequency {}", CNTFRQ_EL0.get());
    assert!(transitions().and_then(|()| shares()).is_ok());
}

fn transitions() -> Outcome {
    /// Set while the base's second core is on.
    static IS_ON: AtomicU64 = AtomicU64::new(0);
    let [a, b] = ["a", "b"].map(|name| {
        let mut sandbox = Remote::on(name, 1)?;
        sandbox.begin(|_| count_wakings(remote::progress()), 0);
        sandbox.advances(0)?;
        sandbox.reclaim(1).map(|()| sandbox)
    });
    let (a, b, mut control, core) = (a?, b?, control(), physical(1));
    let entry = stand_by as *const () as u64;
    let turn_on = [machine().cores[1], entry, IS_ON.as_ptr() as u64];
    same(psci::call(function::CPU_ON, turn_on), 0)?;
    // The console is quiet once the hypervisor has printed that the sandboxes started.
    nap(Duration::from_millis(1));

    let mut costs = [[0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        let wakings = [a.progress(0), b.progress(0)];
        costs[0][round] = time(|| {
            IS_ON.store(0, SeqCst);
            settle();
            assert!(control.lend(a.index, core).is_ok());
        });
        same(a.progress(0) > wakings[0], true)?;
        costs[1][round] = time(|| assert!(control.switch(b.index, core).is_ok()));
        same(b.progress(0) > wakings[1], true)?;
        costs[2][round] = time(|| {
            assert!(control.reclaim(b.index, core).is_ok());
            settle();
            psci::call(function::CPU_ON, turn_on);
        });
        same(IS_ON.load(SeqCst) != 0, true)?;
    }
    IS_ON.store(0, SeqCst);
    for (name, mut costs) in ["separate", "switch", "merge"].into_iter().zip(costs) {
        costs.sort_unstable();
        println!("cost {name} {}", costs[ROUNDS / 2]);
    }
    patiently("the core to turn off", || cores::is_off(1))
}

/// The same loop in every domain. It ends when `stop` is set.
#[inline(never)]
fn work(done: &AtomicU64, stop: &AtomicU64) {
    while stop.load(SeqCst) == 0 {
        done.store(done.load(SeqCst) + 1, SeqCst);
    }
}

/// Four of the base's cores work. One is lent to a sandbox that does the same work, and returns.
fn shares() -> Outcome {
    const PHASE: Duration = Duration::from_millis(200);
    static DONE: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; cores::MAX];
    static STOP: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; cores::MAX];
    let start = |core: usize| {
        STOP[core].store(0, SeqCst);
        let job = || work(&DONE[cores::current()], &STOP[cores::current()]);
        same(cores::start(core, job), Ok(()))
    };
    let mut a = Remote::on("a", 1)?;
    a.begin(
        |_| {
            work(remote::progress(), remote::release());
            Ok(0)
        },
        0,
    );
    a.advances(0)?;
    a.reclaim(1)?;

    let totals = || {
        [
            DONE.iter().map(|done| done.load(SeqCst)).sum(),
            a.progress(0),
        ]
    };
    let phase = |name: &str| {
        let before: [u64; 2] = totals();
        nap(PHASE);
        let after = totals();
        let [base, sandbox] = [0, 1].map(|domain| after[domain] - before[domain]);
        println!("work {name} {base} {sandbox}");
    };
    (1..=4).try_for_each(start)?;
    phase("before");
    STOP[4].store(1, SeqCst);
    patiently("the core to turn off", || cores::is_off(4))?;
    a.lend(4)?;
    phase("lent");
    a.reclaim(4)?;
    start(4)?;
    phase("returned");
    Ok(())
}
