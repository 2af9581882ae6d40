//! Each core by itself: that it starts, and takes both timers' interrupts and a software one.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, MIDR_EL1, Readable};
use bartizan_guest::gic::{State, Targets};
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine};

use crate::report::Report;
use crate::wait::{TIMEOUT, within};

pub const SGI: u32 = 1;

/// One bit for each core that has passed.
static STARTED: AtomicU32 = AtomicU32::new(0);
static TIMED: AtomicU32 = AtomicU32::new(0);
static SIGNALLED: AtomicU32 = AtomicU32::new(0);

/// True if every core has passed.
pub fn check(report: &mut Report) -> bool {
    let count = cores::count();
    test_this_core();
    for core in 1..count {
        if cores::start(core, test_this_core).is_ok() {
            within(TIMEOUT * 3, || cores::is_off(core));
        }
    }

    let passed = [&STARTED, &TIMED, &SIGNALLED].map(|bits| bits.load(SeqCst).count_ones() as usize);
    let [started, timed, signalled] = passed;
    let midr = MIDR_EL1.get();
    let hertz = CNTFRQ_EL0.get();
    let details = format_args!("{started} of {count} started, MIDR {midr:#x}");
    report.check("cores", started == count, details);
    let details = format_args!("{hertz} Hz, both timers interrupt {timed} of {count} cores");
    report.check("timer", timed == count, details);
    let details = format_args!("a software interrupt reaches {signalled} of {count} cores");
    report.check("GIC", signalled == count, details);
    passed == [count; 3]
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
pub fn arrives(intid: u32, lower_line: impl FnOnce()) -> bool {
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
