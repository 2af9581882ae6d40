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
use bartizan_abi::control::Refusal::CoreIsOn;
use bartizan_client::control::Error::Refused;
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine, println};

use super::remote::{self, Remote};
use super::{control, nap, physical, poll_until};
use crate::check::{Outcome, ensure, same};
use crate::{gic, psci};

const ROUNDS: usize = 100;
const YIELDS: usize = 8;

core::arch::global_asm!(include_str!("bench.S"), CPU_OFF = const function::CPU_OFF);

// SAFETY: each writes only to the atomic that it is given.
unsafe extern "C" {
    safe fn count_wakings(wakings: &AtomicU64) -> !;
    fn stand_by();
}

fn let_others_run() {
    // SAFETY: it is only a hint.
    unsafe { asm!("yield") };
}

/// Lets the other cores finish what they are doing.
fn settle() {
    (0..YIELDS).for_each(|_| let_others_run());
}

/// The counts from before `request` until the core that it moves has changed `sign`, and settled.
#[track_caller]
fn time(sign: &AtomicU64, request: impl FnOnce()) -> Outcome<u64> {
    let before = sign.load(SeqCst);
    let start = Timer::Virtual.now();
    request();
    let has_arrived = (0..1000).any(|_| {
        let_others_run();
        sign.load(SeqCst) != before
    });
    settle();
    let counts = Timer::Virtual.now() - start;
    ensure(has_arrived, "the core arrived").map(|()| counts)
}

/// Prints `cost NAME MEDIAN MOST` for each transition, and `work PHASE BASE SANDBOX` for each phase.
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
    let a = a?;
    let b = b?;
    let mut control = control();
    let core = physical(1);
    let entry = stand_by as *const () as u64;
    let turn_on = [machine().cores[1], entry, IS_ON.as_ptr() as u64];
    same(psci::call(function::CPU_ON, turn_on), 0)?;
    // The console is quiet once the hypervisor has printed that the sandboxes started.
    nap(Duration::from_millis(1));

    let [mut separates, mut switches, mut merges] = [[0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        separates[round] = time(a.counter(0), || {
            IS_ON.store(0, SeqCst);
            settle();
            while control.lend(a.index, core) == Err(Refused(CoreIsOn)) {
                settle();
            }
        })?;
        switches[round] = time(b.counter(0), || {
            assert!(control.switch(b.index, core).is_ok())
        })?;
        merges[round] = time(&IS_ON, || {
            assert!(control.reclaim(b.index, core).is_ok());
            settle();
            psci::call(function::CPU_ON, turn_on);
        })?;
    }
    IS_ON.store(0, SeqCst);
    for (name, mut costs) in [
        ("separate", separates),
        ("switch", switches),
        ("merge", merges),
    ] {
        costs.sort_unstable();
        println!("cost {name} {} {}", costs[ROUNDS / 2], costs[ROUNDS - 1]);
    }
    poll_until("the core to turn off", || cores::is_off(1))
}

/// The same loop in every domain. It ends when `stop` is set. QEMU's own turns favour some cores,
/// so each core ends its turn after the same number of rounds.
#[inline(never)]
fn work(done: &AtomicU64, stop: &AtomicU64) {
    while stop.load(SeqCst) == 0 {
        (0..1000).for_each(|_| done.store(done.load(SeqCst) + 1, SeqCst));
        let_others_run();
    }
}

/// Four of the base's cores work. One is lent to a sandbox that does the same work, and returns.
fn shares() -> Outcome {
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
        nap(Duration::from_millis(200));
        let after = totals();
        let [base, sandbox] = [0, 1].map(|domain| after[domain] - before[domain]);
        println!("work {name} {base} {sandbox}");
    };
    (1..=4).try_for_each(start)?;
    phase("before");
    STOP[4].store(1, SeqCst);
    poll_until("the core to turn off", || cores::is_off(4))?;
    a.lend(4)?;
    phase("lent");
    a.reclaim(4)?;
    start(4)?;
    phase("returned");
    Ok(())
}
