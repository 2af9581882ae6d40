//! A guest that is supervised: its watchdog, its reset cause, its own aborts and its cycle counter.

#![allow(unsafe_code)]

use core::arch::asm;
use core::time::Duration;

use aarch64_cpu::registers::{FAR_EL1, Readable};
use bartizan_abi::control::reset;
use bartizan_abi::machine::WATCHDOG;
use bartizan_client::{feed_watchdog, reset_cause};
use bartizan_guest::mmio::Registers;
use bartizan_guest::timer::{self, Timer};
use bartizan_guest::{exception, machine, println};

use crate::shell::Words;

/// The watchdog's registers, as Arm's Base System Architecture has them.
const WRR: usize = 0;
const WCS: usize = 0;
const WOR: usize = 8;

pub fn run(mut words: Words) {
    match words.word() {
        "cause" => cause(),
        "after" => {
            let wanted = words.word();
            if reset::name(reset_cause().expect("any domain may ask").0) == wanted {
                crate::run(words.rest());
            }
        }
        "feed" => keep_feeding(words.number(), || _ = feed_watchdog().expect("it has one")),
        "refresh" => keep_feeding(words.number(), || frames()[1].write(WRR, 0)),
        "stop" => frames()[0].write(WCS, 0),
        "lengthen" => frames()[0].write(WOR, u32::MAX),
        "hang" => hang(),
        "stray" => stray(words.number()),
        "lose-vectors" => {
            // SAFETY: this guest is meant to fail.
            unsafe { asm!("msr vbar_el1, {}", "isb", in(reg) 0x5000_0000_u64, options(nostack)) };
        }
        "cycles" => cycles(),
        unknown => panic!("there is no supervision command {unknown:?}"),
    }
}

/// The control frame and the refresh frame, from the device tree.
fn frames() -> [Registers; 2] {
    let node = machine().node("arm,sbsa-gwdt").expect("it has a watchdog");
    let frames = [0, 1].map(|index| machine::registers(node, index));
    assert_eq!(frames[1].address() as u64, WATCHDOG);
    frames
}

fn milliseconds() -> u64 {
    Timer::Virtual.now() / timer::counts(Duration::from_millis(1))
}

fn cause() {
    let (cause, failures) = reset_cause().expect("any domain may ask");
    let status = machine()
        .node("arm,sbsa-gwdt")
        .map_or(0, |_| frames()[0].read(WCS));
    let name = reset::name(cause);
    println!(
        "cause {name}, failures {failures}, status {status}, at {}",
        milliseconds()
    );
}

/// Sleeps, so that an emulator has little to do.
fn pause(time: Duration) {
    crate::gic::start_afresh();
    crate::gic::enable(
        Timer::Virtual.intid(),
        bartizan_guest::gic::DEFAULT_PRIORITY,
    );
    let due = Timer::Virtual.fire_after(time);
    while Timer::Virtual.now() < due {
        aarch64_cpu::asm::wfi();
    }
    Timer::Virtual.stop();
}

/// Feeds it every 20 ms, so many times.
fn keep_feeding(times: usize, feed: impl Fn()) {
    for _ in 0..times {
        pause(Duration::from_millis(20));
        feed();
    }
    println!("fed at {}", milliseconds());
}

/// With its interrupts masked, and a mark in one register.
fn hang() -> ! {
    exception::mask();
    // SAFETY: it never returns, so it may have any register.
    unsafe {
        asm!(
            "mov x20, #0xdead",
            "0: wfi",
            "b 0b",
            options(noreturn, nostack)
        )
    }
}

fn stray(address: usize) {
    // SAFETY: nothing is there, and the handler steps over each access.
    let there = unsafe { Registers::new(address) };
    let read = exception::catch(|| there.read(0)).expect_err("it aborts");
    let write = exception::catch(|| there.write(4, 0)).expect_err("it aborts");
    println!("aborts {read:#x} and {write:#x} at {:#x}", FAR_EL1.get());
}

/// Prints what the counter held at first, and how far it then ran in a loop, or else that there is none.
fn cycles() {
    let (features, first, spare, last): (u64, u64, u64, u64);
    // SAFETY: the performance monitors are this guest's own.
    unsafe {
        asm!("mrs {}, id_aa64dfr0_el1", out(reg) features);
        if features >> 8 & 0xF == 0 {
            return println!("no cycle counter");
        }
        asm!("mrs {}, pmccntr_el0", out(reg) first);
        // Only QEMU lets this one through, and no other boot may see what is left in it.
        asm!("mrs {}, pmevcntr1_el0", "msr pmevcntr1_el0, {}", out(reg) spare, in(reg) 7_u64);
        asm!("msr pmcntenset_el0, {}", "msr pmcr_el0, {}", "isb", in(reg) 1_u64 << 31, in(reg) 1_u64);
        asm!("0: subs {0}, {0}, #1", "b.ne 0b", inout(reg) 10_000_u64 => _);
        asm!("isb", "mrs {}, pmccntr_el0", out(reg) last);
    }
    println!("cycles from {} to {last}", first | spare);
}
