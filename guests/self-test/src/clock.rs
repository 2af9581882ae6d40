//! The cores' clock, measured against the counter. Guests have no cycle counter.

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::timer::Timer;

use crate::report::Report;
use crate::{board, hardware};

/// The clock in MHz, unless this is an emulator.
pub fn check(report: &mut Report) -> Option<u64> {
    judge(report, "clock", "check `force_turbo` and the power supply")
}

pub fn check_when_hot(report: &mut Report) {
    judge(
        report,
        "clock after stress",
        "check the cooling and the power supply",
    );
}

fn judge(report: &mut Report, name: &str, advice: &str) -> Option<u64> {
    let measured = measure();
    if !board::is_real() {
        report.absent(
            name,
            format_args!("an emulator has no cycles; it adds {measured} million times a second"),
        );
        return None;
    }
    match board::megahertz().filter(|least| measured < least * 97 / 100) {
        Some(least) => report.check(
            name,
            false,
            format_args!("{measured} MHz, not {least}; {advice}"),
        ),
        None => report.check(name, true, format_args!("{measured} MHz")),
    }
    Some(measured)
}

/// The best of several runs, since the hypervisor may interrupt one.
fn measure() -> u64 {
    const CYCLES: u64 = 3_000_000;
    let ticks = (0..8).map(|_| {
        let start = Timer::Virtual.now();
        hardware::spend_hundreds_of_cycles(CYCLES / 100);
        Timer::Virtual.now() - start
    });
    let ticks = ticks.fold(u64::MAX, u64::min).max(1);
    (CYCLES * CNTFRQ_EL0.get() / ticks + 500_000) / 1_000_000
}
