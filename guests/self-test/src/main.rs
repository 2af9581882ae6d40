//! Tests a board from inside a domain that has all its cores, and prints a line for each part.
//!
//! Every wait is a bounded poll, so a part that is broken gives a line rather than silence.

#![no_std]
#![no_main]

use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, MIDR_EL1, Readable};
use bartizan_guest::gic::{State, Targets};
use bartizan_guest::timer::{self, Timer};
use bartizan_guest::{cores, machine, println};

bartizan_guest::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(30);
const SGI: u32 = 1;

/// One bit for each core that has passed.
static STARTED: AtomicU32 = AtomicU32::new(0);
static TIMED: AtomicU32 = AtomicU32::new(0);
static SIGNALLED: AtomicU32 = AtomicU32::new(0);

fn main() {
    let gic = machine().gic;
    let count = cores::count();
    gic.init_distributor();
    test_this_core();
    for core in 1..count {
        if cores::start(core, test_this_core).is_ok() {
            within(TIMEOUT * 3, || cores::is_off(core));
        }
    }

    let all = |passed: &AtomicU32| passed.load(SeqCst) == (1 << count) - 1;
    let of = |passed: &AtomicU32| passed.load(SeqCst).count_ones();
    let verdict = |good| if good { "ok" } else { "FAILED" };
    let midr = MIDR_EL1.get();
    let hertz = CNTFRQ_EL0.get();
    let good = verdict(all(&STARTED));
    let started = of(&STARTED);
    println!("cores: {good}: {started} of {count} started, MIDR {midr:#x}");
    let good = verdict(all(&TIMED));
    let timed = of(&TIMED);
    println!("timer: {good}: {hertz} Hz, both timers interrupt {timed} of {count} cores");
    let good = verdict(all(&SIGNALLED));
    let signalled = of(&SIGNALLED);
    println!("GIC: {good}: a software interrupt reaches {signalled} of {count} cores");

    let size = machine().spare_ram().map(|run| run.len()).sum::<usize>() >> 20;
    let bad = machine().spare_ram().find_map(first_bad_word);
    match bad {
        None => println!("memory: ok: {size} MiB hold two patterns"),
        Some(address) => println!("memory: FAILED: at {address:#x}"),
    }
    let passed = [&STARTED, &TIMED, &SIGNALLED].into_iter().all(all) && bad.is_none();
    println!("{}", if passed { "passed" } else { "FAILED" });
}

fn test_this_core() {
    let gic = machine().gic;
    let bit = 1 << cores::current();
    STARTED.fetch_or(bit, SeqCst);
    gic.init_core();

    let fires = |timer: Timer| {
        gic.set(State::Enabled, timer.intid());
        let due = timer.fire_after(Duration::from_millis(10));
        arrives(timer.intid(), || timer.stop()) && timer.now() >= due
    };
    if fires(Timer::Virtual) && fires(Timer::Physical) {
        TIMED.fetch_or(bit, SeqCst);
    }

    gic.set(State::Enabled, SGI);
    gic.send_sgi(SGI, Targets::List(bit as u8));
    if arrives(SGI, || {}) {
        SIGNALLED.fetch_or(bit, SeqCst);
    }
}

/// Whether the next interrupt is `intid`. `lower_line` lowers its line.
fn arrives(intid: u32, lower_line: impl FnOnce()) -> bool {
    let gic = machine().gic;
    let mut taken = None;
    within(TIMEOUT, || {
        taken = gic.acknowledge();
        taken.is_some()
    });
    lower_line();
    taken
        .inspect(|&taken| gic.end(taken))
        .map(|taken| taken.intid())
        == Some(intid)
}

fn within(timeout: Duration, mut done: impl FnMut() -> bool) {
    let deadline = Timer::Virtual.now() + timer::counts(timeout);
    while !done() && Timer::Virtual.now() < deadline {
        core::hint::spin_loop();
    }
}

/// Stores each word's own address in it, and then that with every bit flipped.
#[allow(unsafe_code)]
fn first_bad_word(run: Range<usize>) -> Option<usize> {
    let words = || run.clone().step_by(size_of::<usize>());
    [0, usize::MAX].into_iter().find_map(|flip| {
        // SAFETY: spare RAM is whole pages that nothing else uses.
        words().for_each(|at| unsafe { (at as *mut usize).write_volatile(at ^ flip) });
        // SAFETY: as above.
        words().find(|&at| unsafe { (at as *const usize).read_volatile() } != at ^ flip)
    })
}
