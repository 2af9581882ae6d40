//! What each kind of exit costs, in counts. Under QEMU's `-icount shift=4`, with a 62.5 MHz counter
//! and every other core asleep, a count is an instruction.

#![allow(unsafe_code)]

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::gic::register::gicd;
use bartizan_guest::gic::{State, Version};
use bartizan_guest::println;
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;

use crate::gic::gic;

const ROUNDS: usize = 200;
/// Long enough for any hypervisor to be back in the guest before the timer is due.
const TIMER_LEAD: u64 = 10_000;
const SGI: u32 = 0;

core::arch::global_asm!(
    include_str!("bench.S"),
    PSCI_VERSION = const function::VERSION,
    ISENABLER = const gicd::ISENABLER,
    SGIR = const gicd::SGIR,
SGIR_TO_SELF = const gicd::SGIR_TO_SELF,
);

// SAFETY: `bench.S` keeps the C convention, and is given only the distributor's address.
unsafe extern "C" {
    safe fn time_psci_version() -> u64;
    safe fn time_distributor_read(distributor: usize) -> u64;
    safe fn time_timer(lead: u64) -> u64;
    safe fn time_sgi_v2(distributor: usize, intid: u32) -> u64;
    safe fn time_sgi_v3(intid: u64) -> u64;
}

/// Prints `exit NAME LEAST MEDIAN MOST` for each kind, after all have been measured.
pub fn exits() {
    gic().init_distributor();
    gic().init_core();
    let distributor = gic().distributor.address();
    gic().set(State::Enabled, Timer::Virtual.intid());
    gic().set(State::Enabled, SGI);

    let psci = sample(|| time_psci_version());
    let read = sample(|| time_distributor_read(distributor));
    let timer = sample(|| then_handle(Timer::Virtual.intid(), time_timer(TIMER_LEAD)));
    let sgi = sample(|| {
        let counts = match gic().version {
            Version::V2 { .. } => time_sgi_v2(distributor, SGI),
            Version::V3 { .. } => time_sgi_v3(SGI.into()),
        };
        then_handle(SGI, counts)
    });

    println!("counter frequency {}", CNTFRQ_EL0.get());
    let kinds = ["psci-call", "distributor-read", "timer-interrupt", "sgi"];
    for (name, [least, median, most]) in kinds.into_iter().zip([psci, read, timer, sgi]) {
        println!("exit {name} {least} {median} {most}");
    }
}

fn sample(mut round: impl FnMut() -> u64) -> [u64; 3] {
    let mut counts: [u64; ROUNDS] = core::array::from_fn(|_| round());
    counts.sort_unstable();
    [counts[0], counts[ROUNDS / 2], counts[ROUNDS - 1]]
}

/// Makes sure that it was `intid` that stopped the watch.
fn then_handle(intid: u32, counts: u64) -> u64 {
    let interrupt = gic().acknowledge().expect("the interrupt was spurious");
    assert_eq!(interrupt.intid(), intid);
    Timer::Virtual.stop();
    gic().end(interrupt);
    counts
}
