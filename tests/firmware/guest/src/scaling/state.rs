//! A core's state goes with its domain: none of it is lost, and none reaches the next domain.

#![allow(unsafe_code)]

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bartizan_guest::gic::Interrupt;
use bartizan_guest::gic::register::gicd;
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, exception, machine};
use heapless::Vec;

use super::poll_until;
use super::remote::{self, Remote};
use crate::check::{Checks, Outcome, checks, ensure, same};
use crate::gic::{self, SPI, gic};
use crate::random::Random;
use crate::{psci, registers};

pub const CHECKS: Checks = checks![
    two_sandboxes_keep_their_own_state_on_any_core,
    a_watchpoint_goes_with_its_sandbox,
    a_sandbox_boots_on_a_clean_core,
    the_base_gets_back_a_clean_core,
    a_sandbox_sees_nothing_of_the_base,
];

core::arch::global_asm!(include_str!("state.S"), CPU_OFF = const function::CPU_OFF);

unsafe extern "C" {
    fn do_hold();
    fn sum_registers();
}

/// A system register, and the bits of it that the guest can change without harm.
struct Register {
    name: &'static str,
    bits: u64,
    read: fn() -> u64,
    write: fn(u64),
}

macro_rules! system_registers {
    ($($bits:expr => $($name:literal)+;)*) => {
        &[$($(Register {
            name: $name,
            bits: $bits,
            read: || {
                let value;
                // SAFETY: reading a system register changes nothing.
                unsafe { asm!(concat!("mrs {}, ", $name), out(reg) value, options(nostack)) };
                value
            },
            // SAFETY: callers change only the bits that the guest does not depend on.
            write: |value| unsafe {
                asm!(concat!("msr ", $name, ", {}"), "isb", in(reg) value, options(nostack))
            },
        },)+)*]
    };
}

const REGISTERS: &[Register] = system_registers! {
    !0 => "tpidrro_el0" "elr_el1" "far_el1" "amair_el1" "afsr0_el1" "afsr1_el1" "actlr_el1";
    0xFFFF_FFFF => "contextidr_el1" "esr_el1";
    0xF000_03C0 => "spsr_el1";
    0xFF_FFFF_F000 => "ttbr1_el1";
    0xFF << 48 => "ttbr0_el1";
    0xFF << 40 => "vbar_el1";
    0xFFFF << 48 => "mair_el1";
    0x3F << 16 => "tcr_el1";
    0x5_C000 => "sctlr_el1";
    1 => "csselr_el1";

    0x303 => "cntkctl_el1";
    0xFFFF << 44 => "cntp_cval_el0";
    0b10 => "cntp_ctl_el0";
    0 => "cntv_cval_el0" "cntv_ctl_el0";

    1 << 12 => "mdscr_el1";
    1 => "osdlr_el1";
    0xFF_FFFF_FFF8 => "dbgbvr0_el1" "dbgbvr1_el1" "dbgbvr2_el1" "dbgbvr3_el1" "dbgbvr4_el1"
        "dbgbvr5_el1" "dbgwvr0_el1" "dbgwvr1_el1" "dbgwvr2_el1" "dbgwvr3_el1";
    0xF_0006 => "dbgbcr0_el1" "dbgbcr1_el1" "dbgbcr2_el1" "dbgbcr3_el1" "dbgbcr4_el1"
        "dbgbcr5_el1" "dbgwcr0_el1" "dbgwcr1_el1" "dbgwcr2_el1" "dbgwcr3_el1";

    0xFFFF_FFFF => "pmccntr_el0" "pmevcntr0_el0";
    0xF => "pmuserenr_el0" "pmcntenset_el0" "pmintenset_el1" "pmevtyper0_el0";
    3 => "pmselr_el0";
    0x38 => "pmcr_el0";
};

/// The debug claim tags, which one register sets and another reads and clears.
fn set_claim_tags(tags: u64) {
    // SAFETY: the tags mean nothing to the core.
    unsafe {
        asm!("msr dbgclaimclr_el1, {}", "msr dbgclaimset_el1, {}", in(reg) 0xFF_u64, in(reg) tags)
    };
}

fn claim_tags() -> u64 {
    let tags;
    // SAFETY: reading a system register changes nothing.
    unsafe { asm!("mrs {}, dbgclaimclr_el1", out(reg) tags) };
    tags
}

fn read_all() -> Vec<u64, 64> {
    REGISTERS.iter().map(|register| (register.read)()).collect()
}

/// Puts a pattern in every register. That for an odd `side` is the other's complement.
fn stain(side: u64) {
    let mut random = Random::new(1);
    for register in REGISTERS {
        let pattern = random.next() ^ 0_u64.wrapping_sub(side);
        (register.write)((register.read)() & !register.bits | pattern & register.bits);
    }
    set_claim_tags(1 + side);
}

/// Leaves active a real timer's interrupt and more SGIs than there are list registers, and leaves
/// pending the SGI `8 + side` and an SPI.
fn nest_interrupts(side: u32) -> Outcome<Vec<Interrupt, 7>> {
    let timer = Timer::Virtual;
    gic::enable(timer.intid(), 0xB0);
    timer.fire_at(side.into());
    let mut active = Vec::from_iter([gic::take(timer.intid())?]);
    for depth in 0..6 {
        gic::raise(side + depth, 0xA0 - 0x10 * (side + depth) as u8);
        active.extend([gic::take(side + depth)?]);
    }
    gic::raise(8 + side, 0xC0);
    gic::raise(SPI + side, 0xD0);
    Ok(active)
}

/// A job that fills its core with the patterns of one `side`, counts until it is released, and
/// then checks them all.
fn hold(side: u64) -> Outcome<u64> {
    let progress = remote::progress();
    let release = remote::release();
    let inputs = [progress.as_ptr() as u64, release.as_ptr() as u64, 0];
    keeps_state(side, || registers::keeps(do_hold, &inputs, &[2, 3])).map(|()| 0)
}

/// Fills this core with the patterns of one `side`, and checks that they outlast `wait`.
pub fn keeps_state(side: u64, wait: impl FnOnce() -> Outcome) -> Outcome {
    gic::start_afresh();
    let active = nest_interrupts(side as u32)?;
    let priority = gic().running_priority();
    (0..side).for_each(|_| registers::scramble());
    let original = read_all();
    stain(side);
    let stained = read_all();
    let tags = claim_tags();

    wait()?;

    let found = read_all();
    for (index, register) in REGISTERS.iter().enumerate() {
        same(
            (register.name, found[index]),
            (register.name, stained[index]),
        )?;
        (register.write)(original[index]);
    }
    same(claim_tags(), tags)?;
    same(gic().running_priority(), priority)?;
    Timer::Virtual.stop();
    active
        .iter()
        .rev()
        .for_each(|&interrupt| gic().end(interrupt));
    gic::handle(8 + side as u32)?;
    gic::handle(SPI + side as u32)?;
    gic::nothing_waits()
}

/// Checks that this core, which has only just started, holds nothing.
fn is_clean() -> Outcome {
    let file = registers::File::current();
    same(file.vectors, [0; 32])?;
    same(&file.system[1..], &[0; 5])?;
    for register in REGISTERS {
        same(
            (register.name, (register.read)() & register.bits),
            (register.name, 0),
        )?;
    }
    same(claim_tags(), 0)?;
    let private = [gicd::ISPENDR, gicd::ISACTIVER].map(|offset| gic().frame(0).read(offset));
    same(private, [0, 0])?;
    same(gic().running_priority(), 0xFF)
}

static WAS_CLEAN: AtomicBool = AtomicBool::new(false);

/// Notes whether this core is clean. It must be the first thing that the core does.
pub fn inspect_boot() {
    WAS_CLEAN.store(is_clean().is_ok(), SeqCst);
}

/// A job that fails unless the domain booted on a clean core.
pub fn booted_clean(_: u64) -> Outcome<u64> {
    ensure(WAS_CLEAN.swap(false, SeqCst), "the core was clean").map(|()| 0)
}

#[track_caller]
fn holding(name: &str, side: u64, core: usize) -> Outcome<Remote> {
    let mut sandbox = Remote::on(name, core)?;
    sandbox.begin(hold, side);
    sandbox.advances(0)?;
    Ok(sandbox)
}

/// The pending SGI in each is the fault that Jailhouse fixed in 8dfbacd3.
fn two_sandboxes_keep_their_own_state_on_any_core() -> Outcome {
    let mut a = holding("a", 0, 1)?;
    let mut b = Remote::fresh("b");
    b.begin(hold, 1);
    b.switch(1)?;
    b.advances(0)?;
    a.lend(2)?;
    a.advances(0)?;
    b.reclaim(1)?;
    for sandbox in [&b, &a, &b] {
        sandbox.switch(2)?;
        sandbox.advances(0)?;
    }
    b.finish()?;
    a.lend(1)?;
    a.finish().map(drop)
}

/// A job that turns debugging on, watches a word unless `is_watching` is zero, and counts. When it
/// is released, it returns whether a write to that word traps.
fn watch(is_watching: u64) -> Outcome<u64> {
    const MDSCR_KDE_AND_MDE: u64 = 1 << 13 | 1 << 15;
    const STORES_AT_EL1: u64 = 0x1FF3;
    static WORD: AtomicU64 = AtomicU64::new(0);
    // SAFETY: the only write to the watched word is caught.
    unsafe {
        if is_watching != 0 {
            asm!("msr dbgwvr1_el1, {}", "msr dbgwcr1_el1, {}", in(reg) &WORD, in(reg) STORES_AT_EL1);
        }
        asm!("msr oslar_el1, xzr", "msr mdscr_el1, {}", in(reg) MDSCR_KDE_AND_MDE);
        asm!("msr daifclr, #0b1000", "isb");
    }
    remote::count(0)?;
    Ok(exception::catch(|| WORD.store(1, SeqCst)).is_err().into())
}

/// Both sandboxes have the word at the same address.
fn a_watchpoint_goes_with_its_sandbox() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    let mut b = Remote::on("b", 2)?;
    a.begin(watch, 1);
    a.advances(0)?;
    b.begin(watch, 0);
    b.advances(0)?;
    b.reclaim(2)?;
    b.switch(1)?;
    b.advances(0)?;
    same(b.finish()?, 0)?;
    a.lend(2)?;
    a.advances(0)?;
    same(a.finish()?, 1)
}

fn a_sandbox_boots_on_a_clean_core() -> Outcome {
    for side in 0..2 {
        let a = holding("a", side, 1)?;
        let mut b = Remote::fresh("b");
        b.switch(1)?;
        b.run(booted_clean, 0)?;
        drop(a);
    }
    Ok(())
}

fn the_base_gets_back_a_clean_core() -> Outcome {
    static SUM: AtomicU64 = AtomicU64::new(0);
    for side in 0..2 {
        let a = holding("a", side, 1)?;
        a.reclaim(1)?;
        SUM.store(1, SeqCst);
        let entry = sum_registers as *const () as u64;
        let arguments = [machine().cores[1], entry, SUM.as_ptr() as u64];
        same(psci::call(function::CPU_ON, arguments), 0)?;
        poll_until("the core to turn off", || cores::is_off(1))?;
        same(SUM.load(SeqCst), 0)?;

        holding("b", side, 2)?.reclaim(2)?;
        same(cores::start(2, inspect_boot), Ok(()))?;
        poll_until("the core to turn off", || cores::is_off(2))?;
        booted_clean(0)?;
    }
    Ok(())
}

fn a_sandbox_sees_nothing_of_the_base() -> Outcome {
    static SIDE: AtomicU64 = AtomicU64::new(0);
    for side in 0..2 {
        SIDE.store(side, SeqCst);
        let soil = || {
            gic::start_core_afresh();
            assert!(nest_interrupts(SIDE.load(SeqCst) as u32).is_ok());
            registers::scramble();
            stain(SIDE.load(SeqCst));
        };
        same(cores::start(1, soil), Ok(()))?;
        poll_until("the core to turn off", || cores::is_off(1))?;
        gic::start_afresh();
        let mut a = Remote::on("a", 1)?;
        a.run(booted_clean, 0)?;
        a.run(hold, 1 - side)?;
    }
    Ok(())
}
