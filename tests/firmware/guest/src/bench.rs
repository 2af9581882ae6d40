//! What each kind of exit costs, in counts. Under QEMU's `-icount shift=4`, with a 62.5 MHz counter
//! and every other core asleep, a count is an instruction.

#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_abi::call::{GET_REVISION, GET_UID};
use bartizan_guest::gic::register::gicd;
use bartizan_guest::gic::{FIRST_SPI, Interrupt, State, Targets};
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, println};
use heapless::Vec;

use crate::clock::Clock;
use crate::gic::{SPIS, enable, gic, is_v2};
use crate::random::Random;

const ROUNDS: usize = 200;
/// Long enough for any hypervisor to be back in the guest before the timer is due.
const TIMER_LEAD: u64 = 10_000;
const SGI: u32 = 0;
/// The most other interrupts that can be pending or active in a round.
const CROWD: usize = 6;
/// They have this priority or a less urgent one, and the interrupt that is timed a more urgent one.
const BACKGROUND: u8 = 0x80;

core::arch::global_asm!(
    include_str!("bench.S"),
    PSCI_VERSION = const function::VERSION,
    ISENABLER = const gicd::ISENABLER,
    SGIR = const gicd::SGIR,
    SGIR_TO_SELF = const gicd::SGIR_TO_SELF,
);

// SAFETY: `bench.S` keeps the C convention, and is given only devices' addresses and calls that
// change nothing.
unsafe extern "C" {
    safe fn time_psci_version() -> u64;
    safe fn time_call(function: u32, argument: u64) -> u64;
    pub safe fn time_word_store(address: usize, value: u32) -> u64;
    safe fn time_byte_store(address: usize, value: u8) -> u64;
    safe fn time_device(address: usize, value: u32) -> u64;
    safe fn time_of_waking() -> u64;
    pub safe fn time_distributor_read(distributor: usize) -> u64;
    safe fn time_timer(lead: u64) -> u64;
    safe fn time_sgi_v2(distributor: usize, intid: u32) -> u64;
    safe fn time_sgi_v3(intid: u64) -> u64;
}

/// Prints `exit NAME LEAST MEDIAN MOST` for each kind, after all have been measured. The mixes have up to
/// `most` other interrupts.
pub fn exits(most: usize) {
    assert!((1..=CROWD).contains(&most));
    gic().init_distributor();
    gic().init_core();
    let distributor = gic().distributor.address();
    gic().set(State::Enabled, Timer::Virtual.intid());
    gic().set(State::Enabled, SGI);

    let psci = sample(|| time_psci_version());
    let read = sample(|| time_distributor_read(distributor));
    let timer = sample(|| then_handle(Timer::Virtual.intid(), time_timer(TIMER_LEAD)));
    let sgi = sample(|| time_sgi(SGI));

    // With GICv3 that register is reserved, and its bits are in the redistributor.
    let private = gic().frame(0).address();
    let private_read = sample(|| time_distributor_read(private));

    let random = &mut Random::new(1);
    let clock = Clock::find().expect("the benchmark needs the PL031");
    let query = sample(|| any_query(random));
    let write = sample(|| any_write(random, clock, most));
    let busy_interrupt = sample(|| any_interrupt(random, clock, most));
    let busy_sgi = sample(|| any_sgi(random, most));
    let cross_core = sample_cross_core_sgi();

    println!("counter frequency {}", CNTFRQ_EL0.get());
    for (name, [least, median, most]) in [
        ("psci-call", psci),
        ("distributor-read", read),
        ("redistributor-read", private_read),
        ("timer-interrupt", timer),
        ("sgi", sgi),
        ("any-query", query),
        ("any-write", write),
        ("busy-interrupt", busy_interrupt),
        ("busy-sgi", busy_sgi),
        ("cross-core-sgi", cross_core),
    ] {
        println!("exit {name} {least} {median} {most}");
    }
}

fn time_sgi(intid: u32) -> u64 {
    let counts = match is_v2() {
        true => time_sgi_v2(gic().distributor.address(), intid),
        false => time_sgi_v3(intid.into()),
    };
    then_handle(intid, counts)
}

fn any_query(random: &mut Random) -> u64 {
    use function::*;
    let about = [VERSION, CPU_ON, SYSTEM_RESET2, SMCCC_VERSION, 0x8000_8000];
    let about = random.pick(&about).into();
    let core = random.below(2) as u64;
    let (function, argument) = random.pick(&[
        (VERSION, 0),
        (FEATURES, about),
        (MIGRATE_INFO_TYPE, 0),
        (AFFINITY_INFO, core),
        (SMCCC_VERSION, 0),
        (SMCCC_ARCH_FEATURES, about),
        (GET_UID, 0),
        (GET_REVISION, 0),
    ]);
    time_call(function, argument)
}

/// A write that concerns one shared interrupt. Half are the clock's, which is a physical one.
fn any_write(random: &mut Random, clock: Clock, most: usize) -> u64 {
    let unwired = SPIS.start + random.below(SPIS.len()) as u32;
    let intid = random.pick(&[unwired, clock.intid]);
    let at = |offset: usize| gic().distributor.address() + offset;
    let bit = |offset| time_word_store(at(offset + intid as usize / 32 * 4), 1 << (intid % 32));
    let byte = |offset, value| time_byte_store(at(offset + intid as usize), value);

    let kind = random.below(5);
    enable(intid, urgent(random));
    if kind == 0 {
        gic().clear(State::Enabled, intid);
    }
    // Xen loses an interrupt that is sent to a core that is off while it is pending.
    let was_pending = kind != 2 && kind != 4 && random.below(4) == 0;
    if was_pending {
        gic().set(State::Pending, intid);
    }
    let crowd = Crowd::new(random, 0, most, was_pending);
    let counts = match kind {
        0 => bit(gicd::ISENABLER),
        1 => bit(gicd::ICENABLER),
        2 => bit(gicd::ISPENDR),
        3 => byte(gicd::IPRIORITYR, urgent(random)),
        _ if is_v2() => byte(gicd::ITARGETSR, 0b10),
        _ => time_word_store(at(gicd::IROUTER + 8 * intid as usize), 1),
    };
    gic().route(intid, 0);
    gic().set(State::Enabled, intid);
    if was_pending || kind == 2 {
        then_handle(intid, 0);
    }
    crowd.disperse();
    counts
}

/// The timer's interrupt or the clock's, among others.
fn any_interrupt(random: &mut Random, clock: Clock, most: usize) -> u64 {
    let intid = random.pick(&[Timer::Virtual.intid(), clock.intid]);
    gic().clear(State::Enabled, clock.intid);
    let unmask = clock.ring_masked();
    enable(intid, urgent(random));
    let crowd = Crowd::new(random, 1, most, false);
    let counts = match intid {
        ..FIRST_SPI => time_timer(TIMER_LEAD),
        _ => time_device(unmask, 1),
    };
    let interrupt = next();
    assert_eq!(interrupt.intid(), intid);
    clock.silence();
    Timer::Virtual.stop();
    gic().end(interrupt);
    crowd.disperse();
    counts
}

/// An SGI to this core, among others.
fn any_sgi(random: &mut Random, most: usize) -> u64 {
    let intid = random.below(16 - CROWD) as u32;
    enable(intid, urgent(random));
    let crowd = Crowd::new(random, 1, most, false);
    let counts = time_sgi(intid);
    crowd.disperse();
    counts
}

fn urgent(random: &mut Random) -> u8 {
    random.below(8) as u8 * 0x10
}

/// SGIs that are active, or pending behind the priority mask.
struct Crowd {
    active: Vec<Interrupt, CROWD>,
    pending: usize,
}

impl Crowd {
    /// Of `fewest` to `most`. None is made active if the guest `has_urgent` one to take first.
    fn new(random: &mut Random, fewest: usize, most: usize, has_urgent: bool) -> Self {
        let count = fewest + random.below(most + 1 - fewest);
        let depth = if has_urgent {
            0
        } else {
            random.below(count + 1)
        };
        let mut active = Vec::new();
        for index in 0..count {
            let intid = (15 - index) as u32;
            let step = if index < depth {
                CROWD - index
            } else {
                random.below(7)
            };
            enable(intid, BACKGROUND + step as u8 * 0x10);
            gic().send_sgi(intid, Targets::Myself);
            if index < depth {
                active.extend([next()]);
            }
        }
        gic().set_priority_mask(BACKGROUND);
        let pending = count - depth;
        Self { active, pending }
    }

    fn disperse(self) {
        gic().set_priority_mask(0xFF);
        self.active.iter().rev().for_each(|&it| gic().end(it));
        (0..self.pending).for_each(|_| gic().end(next()));
    }
}

fn next() -> Interrupt {
    let interrupt = (0..10_000).find_map(|_| gic().acknowledge());
    interrupt.expect("an interrupt was lost")
}

/// From just before core 0 sends an SGI until the vector of core 1, which was asleep. Both cores'
/// instructions advance the counter, so the sender goes to sleep as soon as it can.
fn sample_cross_core_sgi() -> [u64; 3] {
    static WOKE_AT: AtomicU64 = AtomicU64::new(0);
    let answer = || {
        gic().init_core();
        let priorities = &mut Random::new(2);
        (0..16).for_each(|intid| enable(intid, urgent(priorities)));
        let mut intids = Random::new(3);
        for _ in 0..ROUNDS {
            let intid = intids.below(16) as u32;
            gic().send_sgi(SGI, Targets::List(0b01));
            WOKE_AT.store(then_handle(intid, time_of_waking()), SeqCst);
        }
        gic().send_sgi(SGI, Targets::List(0b01));
    };
    cores::start(1, answer).expect("the benchmark needs a second core");
    then_handle(SGI, time_of_waking());
    let mut intids = Random::new(3);
    sample(|| {
        let intid = intids.below(16) as u32;
        // A nap, in which the other core goes back to sleep.
        Timer::Virtual.fire_at(Timer::Virtual.now() + TIMER_LEAD);
        then_handle(Timer::Virtual.intid(), time_of_waking());
        let sent_at = Timer::Virtual.now();
        gic().send_sgi(intid, Targets::List(0b10));
        then_handle(SGI, time_of_waking());
        WOKE_AT.load(SeqCst) - sent_at
    })
}

pub fn sample(mut round: impl FnMut() -> u64) -> [u64; 3] {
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
