//! What each kind of exit costs, in cycles.
//!
//! A tick of the counter is tens of cycles, so each figure is the mean over a batch. It is that of the
//! fastest batch, which has warm caches and was not interrupted.

use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::gic::{State, Targets};
use bartizan_guest::machine;
use bartizan_guest::timer::Timer;

use crate::hardware;
use crate::report::Report;
use crate::start::{SGI, arrives};
use crate::wait::{Deadline, TIMEOUT};

const BATCHES: usize = 4;
const ROUNDS: u64 = 64;
const PSCI_1_1: u64 = 0x1_0001;

/// `clock` is in MHz.
pub fn check(report: &mut Report, clock: Option<u64>) {
    let gic = machine().gic;
    let timer = Timer::Virtual;
    measure(report, clock, "exit, PSCI_VERSION", || {
        time_batch(|| hardware::psci_version() == PSCI_1_1)
    });
    measure(report, clock, "exit, distributor read", || {
        time_batch(|| gic.is(State::Enabled, SGI))
    });
    measure(report, clock, "exit, SGI to self", || {
        sum(|| {
            let deadline = Deadline::after(TIMEOUT);
            let start = timer.now();
            gic.send_sgi(SGI, Targets::List(1));
            let end = time_of_interrupt(deadline);
            arrives(SGI, || {}).then(|| end - start)
        })
    });
    measure(report, clock, "exit, timer interrupt", || {
        sum(|| {
            let deadline = Deadline::after(TIMEOUT);
            let due = timer.fire_after(Duration::from_micros(20));
            let end = time_of_interrupt(deadline);
            arrives(timer.intid(), || timer.stop())
                .then_some(end)?
                .checked_sub(due)
        })
    });
}

/// Reports the cost of one round. `batch` returns the ticks for all its rounds, unless one went wrong.
pub fn measure(
    report: &mut Report,
    clock: Option<u64>,
    name: &str,
    mut batch: impl FnMut() -> Option<u64>,
) {
    let Some(ticks) = (0..BATCHES).try_fold(u64::MAX, |least, _| Some(least.min(batch()?))) else {
        return report.check(name, false, format_args!("it gave a wrong result, or none"));
    };
    let per_round = |per_second: u64| {
        u128::from(ticks) * u128::from(per_second) / u128::from(ROUNDS * CNTFRQ_EL0.get())
    };
    let nanoseconds = per_round(1_000_000_000);
    match clock.map(|megahertz| per_round(megahertz * 1_000_000)) {
        Some(cycles) => report.check(
            name,
            true,
            format_args!("{cycles} cycles, {nanoseconds} ns"),
        ),
        None => report.absent(
            name,
            format_args!("an emulator has no cycles; it took {nanoseconds} ns"),
        ),
    }
}

/// The ticks for a batch of rounds, each of which says whether it went right.
pub fn time_batch(mut round: impl FnMut() -> bool) -> Option<u64> {
    let start = Timer::Virtual.now();
    let is_right = (0..ROUNDS).all(|_| round());
    is_right.then(|| Timer::Virtual.now() - start)
}

/// Likewise, for rounds that time themselves.
fn sum(mut round: impl FnMut() -> Option<u64>) -> Option<u64> {
    (0..ROUNDS).map(|_| round()).sum()
}

/// The counter when an interrupt reaches this core, or else at the deadline.
fn time_of_interrupt(deadline: Deadline) -> u64 {
    // The counter is seldom read, since that would blur the time.
    while !(0..1000).any(|_| hardware::is_interrupted()) && !deadline.has_passed() {}
    Timer::Virtual.now()
}
