//! What each kind of exit costs, in counts. Under QEMU's `-icount shift=4`, with a 62.5 MHz counter
//! and every other core asleep, a count is an instruction.

#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_guest::gic::register::gicd;
use bartizan_guest::gic::{State, Targets, Version};
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, println};

use crate::gic::gic;

const ROUNDS: usize = 200;
/// Long enough for any hypervisor to be back in the guest before the timer is due.
const TIMER_LEAD: u64 = 10_000;
const SGI: u32 = 0;

core::arch::global_asm!(
    include_str!("bench.S"),
    PSCI_VERSION = const function::VERSION,
    AFFINITY_INFO = const function::AFFINITY_INFO,
ISENABLER = const gicd::ISENABLER,
    SGIR = const gicd::SGIR,
SGIR_TO_SELF = const gicd::SGIR_TO_SELF,
);

// SAFETY: `bench.S` keeps the C convention, and is given only the distributor's address.
unsafe extern "C" {
    safe fn time_psci_version() -> u64;
    safe fn time_affinity_info() -> u64;
    safe fn time_of_waking() -> u64;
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

    // With GICv3 that register is reserved, and its bits are in the redistributor.
    let private = gic().frame(0).address();
    let private_read = sample(|| time_distributor_read(private));
    let affinity = sample(|| time_affinity_info());
    let cross_core = sample_cross_core_sgi();

    println!("counter frequency {}", CNTFRQ_EL0.get());
    for (name, [least, median, most]) in [
        ("psci-call", psci),
        ("distributor-read", read),
        ("redistributor-read", private_read),
        ("timer-interrupt", timer),
        ("sgi", sgi),
        ("affinity-info", affinity),
        ("cross-core-sgi", cross_core),
    ] {
        println!("exit {name} {least} {median} {most}");
    }
}

/// From just before core 0 sends an SGI until the vector of core 1, which was asleep. Both cores'
/// instructions advance the counter, so the sender goes to sleep as soon as it can.
fn sample_cross_core_sgi() -> [u64; 3] {
    static WOKE_AT: AtomicU64 = AtomicU64::new(0);
    let answer = || {
        gic().init_core();
        gic().set(State::Enabled, SGI);
        for _ in 0..ROUNDS {
            gic().send_sgi(SGI, Targets::List(0b01));
            WOKE_AT.store(then_handle(SGI, time_of_waking()), SeqCst);
        }
        gic().send_sgi(SGI, Targets::List(0b01));
    };
    cores::start(1, answer).expect("the benchmark needs a second core");
    then_handle(SGI, time_of_waking());
    sample(|| {
        // A nap, in which the other core goes back to sleep.
        Timer::Virtual.fire_at(Timer::Virtual.now() + TIMER_LEAD);
        then_handle(Timer::Virtual.intid(), time_of_waking());
        let sent_at = Timer::Virtual.now();
        gic().send_sgi(SGI, Targets::List(0b10));
        then_handle(SGI, time_of_waking());
        WOKE_AT.load(SeqCst) - sent_at
    })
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
