//! Checks against PSCI 1.1 and the SMC Calling Convention. They need four cores.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use core::time::Duration;

use aarch64_cpu::registers::{CurrentEL, SCTLR_EL1};
use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::psci::Conduit;
use bartizan_guest::psci::function::*;
use bartizan_guest::psci::status::*;
use bartizan_guest::timer::Timer;
use bartizan_guest::{cores, machine};

use crate::check::{Checks, Outcome, checks, ensure, same, wait_until};
use crate::gic::{self, gic};
use crate::helper::Helper;

/// What every implementation must do.
pub const CHECKS: Checks = checks![
    the_version_is_1_1,
    the_mandatory_functions_are_listed,
    unknown_functions_are_not_supported,
    there_is_no_trusted_os_to_migrate,
    a_core_starts_as_the_specification_says,
    a_core_that_is_on_is_not_started_again,
    cores_that_do_not_exist_are_refused,
    a_core_goes_on_and_off_many_times,
    a_suspended_core_wakes_for_an_interrupt,
];

/// What Bartizan promises beyond that, and what QEMU's own PSCI does not get right.
pub const OPTION_CHECKS: Checks = checks![
    the_calling_convention_is_at_least_1_1,
    system_reset2_refuses_unknown_kinds,
    an_entry_outside_ram_is_refused,
    narrow_calls_ignore_the_upper_halves,
    one_of_two_racing_callers_starts_the_core,
    a_core_starts_with_its_mmu_off_again,
];

static USES_SMC: AtomicBool = AtomicBool::new(false);

/// Chooses the instruction for [`call`], which is otherwise HVC.
pub fn use_conduit(conduit: Conduit) {
    USES_SMC.store(conduit == Conduit::Smc, SeqCst);
}

/// Makes a call, and returns `x0` to `x3`.
pub fn call_for_all(function: u32, arguments: [u64; 3]) -> [u64; 4] {
    let conduit = if USES_SMC.load(SeqCst) {
        Conduit::Smc
    } else {
        Conduit::Hvc
    };
    // SAFETY: the only addresses of the guest's own that callers pass are `arrive`, which touches
    // nothing but atomics, and buffers that they have borrowed mutably for the call.
    unsafe { conduit.call(function, arguments) }
}

/// Makes a call, and returns its status.
pub fn call(function: u32, arguments: [u64; 3]) -> i32 {
    call_for_all(function, arguments)[0] as i32
}

/// What a core found when it started at `arrive`.
#[repr(C, align(2048))]
struct Arrival {
    count: AtomicU64,
    context: AtomicU64,
    mpidr: AtomicU64,
    level: AtomicU64,
    daif: AtomicU64,
    sctlr: AtomicU64,
    released: AtomicU64,
}

// SAFETY: all zeros is a valid `AtomicU64`.
static ARRIVAL: Arrival = unsafe { core::mem::zeroed() };

global_asm!(include_str!("psci.S"), ARRIVAL = sym ARRIVAL, CPU_OFF = const CPU_OFF);

unsafe extern "C" {
    fn arrive();
}

pub fn arrive_address() -> u64 {
    arrive as *const () as u64
}

/// The arrival, with the caches in step with a core whose MMU is off.
fn arrival() -> &'static Arrival {
    // SAFETY: cleaning and invalidating a line changes no value.
    unsafe { asm!("dsb sy", "dc civac, {}", "dsb sy", in(reg) &ARRIVAL, options(nostack)) };
    &ARRIVAL
}

/// Has `start` send `core` to `arrive`, and holds it there meanwhile. It must arrive exactly once.
#[track_caller]
fn start_and_stop(core: usize, start: impl FnOnce() -> Outcome) -> Outcome {
    arrival().count.store(0, SeqCst);
    arrival().released.store(0, SeqCst);
    arrival();
    let outcome = start();
    let outcome = outcome.and_then(|()| wait_until("a core", || arrival().count.load(SeqCst) > 0));
    arrival().released.store(1, SeqCst);
    arrival();
    outcome?;
    wait_until("the core to turn off", || state_of(core) == CORE_OFF)?;
    same(arrival().count.load(SeqCst), 1)
}

fn affinity(core: usize) -> u64 {
    machine().cores[core]
}

fn state_of(core: usize) -> i32 {
    call(AFFINITY_INFO, [affinity(core), 0, 0])
}

fn turn_on(core: usize, context: u64) -> i32 {
    call(CPU_ON, [affinity(core), arrive_address(), context])
}

fn features(function: u32) -> i32 {
    call(FEATURES, [function.into(), 0, 0])
}

fn the_version_is_1_1() -> Outcome {
    same(call(VERSION, [0; 3]), 0x1_0001)
}

fn the_mandatory_functions_are_listed() -> Outcome {
    let wide = [CPU_SUSPEND, CPU_ON, AFFINITY_INFO];
    let narrow = wide.map(|function| function & !WIDE);
    let rest = [VERSION, CPU_OFF, SYSTEM_OFF, SYSTEM_RESET, FEATURES];
    let mut functions = wide.into_iter().chain(narrow).chain(rest);
    functions.try_for_each(|function| same((function, features(function) >= 0), (function, true)))
}

fn unknown_functions_are_not_supported() -> Outcome {
    for function in [0x8400_001F, 0xC400_001F, VERSION | WIDE, 0x8200_0000, 0] {
        same((function, features(function)), (function, NOT_SUPPORTED))?;
        same(
            (function, call(function, [0; 3])),
            (function, NOT_SUPPORTED),
        )?;
    }
    Ok(())
}

fn there_is_no_trusted_os_to_migrate() -> Outcome {
    same(call(MIGRATE_INFO_TYPE, [0; 3]), 2)
}

fn check_arrival(core: usize, context: u64) -> Outcome {
    const AFFINITY: u64 = 0xFF_00FF_FFFF;
    const ALL_MASKED: u64 = 0b1111 << 6;
    let arrival = arrival();
    same(arrival.context.load(SeqCst), context)?;
    same(arrival.mpidr.load(SeqCst) & AFFINITY, affinity(core))?;
    same(arrival.level.load(SeqCst), CurrentEL::EL::EL1.value)?;
    same(arrival.daif.load(SeqCst), ALL_MASKED)?;
    let mmu_and_cache = SCTLR_EL1::M::Enable.value | SCTLR_EL1::C::Cacheable.value;
    same(arrival.sctlr.load(SeqCst) & mmu_and_cache, 0)
}

fn a_core_starts_as_the_specification_says() -> Outcome {
    for core in 1..cores::count() {
        let context = 0xFEDC_BA98_7654_3210 + core as u64;
        same(state_of(core), CORE_OFF)?;
        start_and_stop(core, || same(turn_on(core, context), SUCCESS))?;
        check_arrival(core, context)?;
    }
    let arguments = [affinity(1), arrive_address(), 0x8765_4321];
    start_and_stop(1, || same(call(CPU_ON & !WIDE, arguments), SUCCESS))?;
    check_arrival(1, 0x8765_4321)
}

fn a_core_that_is_on_is_not_started_again() -> Outcome {
    let mut helper = Helper::start(1);
    for core in [0, 1] {
        same(turn_on(core, 0), ALREADY_ON)?;
        same(helper.run(|| turn_on(core, 0)), ALREADY_ON)?;
        same(state_of(core), CORE_ON)?;
        same(call(AFFINITY_INFO & !WIDE, [affinity(core), 0, 0]), CORE_ON)?;
    }
    Ok(())
}

fn cores_that_do_not_exist_are_refused() -> Outcome {
    let beyond = cores::count() as u64;
    for target in [beyond, 0xFF, 0x101, 0x1_0001, 0x1_0000_0001, u64::MAX] {
        let status = call(CPU_ON, [target, arrive_address(), 0]);
        same((target, status), (target, INVALID_PARAMETERS))?;
        let status = call(AFFINITY_INFO, [target, 0, 0]);
        same((target, status), (target, INVALID_PARAMETERS))?;
    }
    Ok(())
}

fn a_core_goes_on_and_off_many_times() -> Outcome {
    (0..30).try_for_each(|round| {
        start_and_stop(2, || same(turn_on(2, round), SUCCESS))?;
        same(arrival().context.load(SeqCst), round)
    })
}

fn a_suspended_core_wakes_for_an_interrupt() -> Outcome {
    const STANDBY: u64 = 0;
    let timer = Timer::Virtual;
    gic::enable(timer.intid(), DEFAULT_PRIORITY);
    for function in [CPU_SUSPEND, CPU_SUSPEND & !WIDE] {
        // The second time, the interrupt is pending before the call.
        timer.fire_after(Duration::from_millis(2));
        for _ in 0..2 {
            same(call(function, [STANDBY, 0, 0]), SUCCESS)?;
            wait_until("the timer", || gic().highest_pending().is_some())?;
        }
        let interrupt = gic::take(timer.intid())?;
        timer.stop();
        gic().end(interrupt);
    }
    Ok(())
}

fn the_calling_convention_is_at_least_1_1() -> Outcome {
    const SPECTRE_WORKAROUNDS: [u32; 3] = [0x8000_8000, 0x8000_7FFF, 0x8000_3FFF];
    let has = |function: u32| call(SMCCC_ARCH_FEATURES, [function.into(), 0, 0]);
    same(features(SMCCC_VERSION), SUCCESS)?;
    ensure(call(SMCCC_VERSION, [0; 3]) >= 0x1_0001, "it is 1.1")?;
    same([SMCCC_VERSION, SMCCC_ARCH_FEATURES].map(has), [SUCCESS; 2])?;
    same(SPECTRE_WORKAROUNDS.map(has), [NOT_SUPPORTED; 3])
}

fn system_reset2_refuses_unknown_kinds() -> Outcome {
    const VENDOR: u64 = 1 << 31;
    for function in [SYSTEM_RESET2, SYSTEM_RESET2 & !WIDE] {
        same(features(function), SUCCESS)?;
        same(call(function, [1, 0, 0]), INVALID_PARAMETERS)?;
        let status = call(function, [VENDOR, 0, 0]);
        let is_refused = [NOT_SUPPORTED, INVALID_PARAMETERS].contains(&status);
        ensure(is_refused, "no vendor's reset exists")?;
    }
    Ok(())
}

fn an_entry_outside_ram_is_refused() -> Outcome {
    let ram = &machine().ram[0];
    let distributor = gic().distributor.address();
    for entry in [0, ram.start - 4, ram.end, distributor, 1 << 48, !3] {
        let status = call(CPU_ON, [affinity(1), entry as u64, 0]);
        same((entry, status), (entry, INVALID_ADDRESS))?;
        same(state_of(1), CORE_OFF)?;
    }
    start_and_stop(1, || same(turn_on(1, 0), SUCCESS))
}

fn narrow_calls_ignore_the_upper_halves() -> Outcome {
    let soiled = |arguments: [u64; 3]| arguments.map(|value| value | 0xDEAD_BEEF << 32);
    let state = call(AFFINITY_INFO & !WIDE, soiled([affinity(1), 0, 0]));
    same(state, CORE_OFF)?;
    same(call(FEATURES, soiled([CPU_ON.into(), 0, 0])), SUCCESS)?;
    let arguments = soiled([affinity(1), arrive_address(), 7]);
    start_and_stop(1, || same(call(CPU_ON & !WIDE, arguments), SUCCESS))?;
    check_arrival(1, 7)
}

fn one_of_two_racing_callers_starts_the_core() -> Outcome {
    let mut rival = Helper::start(1);
    for _ in 0..30 {
        let at_the_line = AtomicUsize::new(0);
        let race = || {
            at_the_line.fetch_add(1, SeqCst);
            while at_the_line.load(SeqCst) < 2 {}
            turn_on(2, cores::current() as u64)
        };
        let mut winner = 0;
        start_and_stop(2, || {
            let (theirs, ours) = rival.beside(race, race);
            winner = u64::from(theirs == SUCCESS);
            same(ours.max(theirs), SUCCESS)?;
            let is_refused = [ALREADY_ON, ON_PENDING].contains(&ours.min(theirs));
            ensure(is_refused, "the loser is told so")
        })?;
        same(arrival().context.load(SeqCst), winner)?;
    }
    Ok(())
}

fn a_core_starts_with_its_mmu_off_again() -> Outcome {
    drop(Helper::start(3));
    start_and_stop(3, || same(turn_on(3, 1), SUCCESS))?;
    check_arrival(3, 1)
}
