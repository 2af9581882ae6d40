//! Describing the machine as a boot finds it, making a mess of it, and asking for a reset.

#![allow(unsafe_code)]

use core::arch::asm;
use core::fmt::Write;
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

use bartizan_guest::console::pl011;
use bartizan_guest::gic::register::{gicc, gicd, gicr};
use bartizan_guest::gic::{State, Targets, Trigger, Version};
use bartizan_guest::mmio::Registers;
use bartizan_guest::psci::function::{SYSTEM_RESET, SYSTEM_RESET2, WIDE};
use bartizan_guest::{cores, machine, println};

use crate::gic::{self, SPIS, TIMERS, gic, uart};
use crate::{psci, registers, witness};

/// In the image's data, so only loading the image again restores it.
static LOADED_DATA: AtomicU32 = AtomicU32::new(1);

/// Runs `$action!(NAME, VALUE)` for system registers that the guest's start-up leaves alone.
macro_rules! each_system_register {
    ($action:ident) => {
        $action!("cntv_ctl_el0", 1);
        $action!("cntv_cval_el0", 1);
        $action!("cntp_ctl_el0", 1);
        $action!("cntp_cval_el0", 1);
        $action!("cntkctl_el1", 3);
        $action!("cpacr_el1", 3 << 20);
        $action!("contextidr_el1", 0x1234);
        $action!("tpidrro_el0", 0x1234);
        $action!("ttbr1_el1", 0x1234_0000);
        $action!("csselr_el1", 1);
        $action!("elr_el1", 0x1234);
        $action!("far_el1", 0x1234);
        $action!("esr_el1", 0x1234);
        $action!("mdscr_el1", 1 << 12);
        $action!("dbgbvr0_el1", 0x1234);
        $action!("dbgbcr1_el1", 0x1E7);
        $action!("dbgwvr1_el1", 0x1230);
        $action!("dbgwcr0_el1", 0x1FF);
        $action!("osdlr_el1", 1);
    };
}

/// Prints lines that start with `state`, which are the same at every boot, and one with `seed`.
/// It must be the first command.
pub fn snapshot() {
    let registers = [pl011::FR, pl011::RIS, pl011::IMSC, pl011::CR, pl011::LCR_H];
    let more = [pl011::IBRD, pl011::FBRD, pl011::IFLS, pl011::DMACR];
    let read = |offset| uart().0.read(offset);
    let registers = registers.map(read);
    let more = more.map(read);
    println!("state uart {registers:x?} {more:x?}");

    let soiled = witness::spare_words().filter(|word| word.load(SeqCst) != 0);
    println!("state ram has {} soiled words", soiled.count());
    println!("state data {}", LOADED_DATA.load(SeqCst));
    print_words("distributor", gic().distributor, 0..gicd::SGIR);
    if !gic::is_v2() {
        let router = |intid: usize| gicd::IROUTER + 8 * intid;
        print_words("routes", gic().distributor, router(32)..router(64));
    }
    describe_core();
    for core in 1..cores::count() {
        let started = cores::start(core, describe_core);
        while !cores::is_off(core) {}
        println!("state core {core} started: {started:?}");
    }
    println!("seed {:02x?}", machine().seed.get(..16).unwrap_or_default());
}

fn print_words(name: &str, device: Registers, offsets: core::ops::Range<usize>) {
    for row in offsets.clone().step_by(32) {
        let mut text = heapless::String::<80>::new();
        let words = (row..offsets.end.min(row + 32)).step_by(4);
        if words.clone().any(|offset| device.read(offset) != 0) {
            words.for_each(|offset| write!(text, " {:x}", device.read(offset)).expect("it fits"));
            println!("state core {} {name} {row:#x}:{text}", cores::current());
        }
    }
}

fn describe_core() {
    let core = cores::current();
    macro_rules! describe {
        ($name:literal, $_:expr) => {
            let value: u64;
            // SAFETY: reading a system register changes nothing.
            unsafe { asm!(concat!("mrs {}, ", $name), out(reg) value, options(nostack)) };
            println!("state core {core} {} {value:#x}", $name);
        };
    }
    each_system_register!(describe);
    let file = registers::File::current();
    let vectors = file.vectors.iter().filter(|&&vector| vector != 0).count();
    println!(
        "state core {core} has {vectors} soiled vectors, {:x?}",
        &file.system[1..]
    );

    print_words("bits", gic().frame(0), gicd::IGROUPR..gicd::IPRIORITYR + 32);
    match gic().version {
        Version::V2 { cpu } => {
            print_words("sgis", gic().distributor, gicd::CPENDSGIR..gicd::SPENDSGIR);
            print_words("interface", cpu, gicc::CTLR..gicc::IAR);
            print_words("interface", cpu, gicc::APR..gicc::APR + 4);
        }
        Version::V3 { redistributors } => {
            let own = redistributors.at(core * gicr::STRIDE);
            print_words("redistributor", own, gicr::WAKER..gicr::WAKER + 4);
            describe!("icc_pmr_el1", 0);
            describe!("icc_ctlr_el1", 0);
            describe!("icc_bpr1_el1", 0);
            describe!("icc_ap1r0_el1", 0);
            describe!("icc_igrpen1_el1", 0);
        }
    }
    let running = gic().running_priority();
    let pending = gic().highest_pending();
    println!("state core {core} runs at {running:#x} with {pending:?} pending");
}

static DIRTY_CORES: AtomicUsize = AtomicUsize::new(0);

/// Changes all that [`snapshot`] describes. The other cores are left spinning with interrupts
/// masked, so a reset must follow.
pub fn dirty() {
    gic::start_afresh();
    LOADED_DATA.store(2, SeqCst);
    witness::spare_words().for_each(|word| word.store(u64::MAX, SeqCst));
    for core in 1..cores::count() {
        let job = || {
            dirty_core();
            loop {
                core::hint::spin_loop();
            }
        };
        cores::start(core, job).expect("CPU_ON failed");
    }
    dirty_core();
    while DIRTY_CORES.load(SeqCst) < cores::count() {}

    (0..16).for_each(|intid| gic().send_sgi(intid, Targets::Others));
    for intid in SPIS {
        gic().route(intid, intid as usize % cores::count());
        gic::raise(intid, 0x10);
    }
    gic().set(State::Active, SPIS.start);
    let (uart, intid) = uart();
    gic().set_trigger(intid, Trigger::Edge);
    gic::enable(intid, 0x20);
    println!("dirty");
    let settings = [(pl011::IBRD, 13), (pl011::FBRD, 1), (pl011::LCR_H, 0x7E)];
    let more = [
        (pl011::IFLS, 0x24),
        (pl011::IMSC, 0x7FF),
        (pl011::CR, 0xF01),
    ];
    for (offset, value) in settings.into_iter().chain(more) {
        uart.write(offset, value);
    }
}

/// Leaves one timer and more SGIs than list registers active, and the other timer pending.
fn dirty_core() {
    gic::start_core_afresh();
    gic::enable(TIMERS[0].intid(), 0xC0);
    gic::enable(TIMERS[1].intid(), 0xD0);
    TIMERS[0].fire_at(0);
    assert!(gic::take(TIMERS[0].intid()).is_ok());
    for intid in 0..6 {
        gic::raise(intid, 0xB0 - 0x10 * intid as u8);
        assert!(gic::take(intid).is_ok());
    }
    gic().set_eoi_mode(true);
    gic().set_priority_mask(0x50);
    gic().set_preemption_bits(2);

    registers::scramble();
    macro_rules! soil {
        ($name:literal, $value:expr) => {
            let value: u64 = $value;
            // SAFETY: the guest does not depend on these registers.
            unsafe { asm!(concat!("msr ", $name, ", {}"), in(reg) value, options(nostack)) };
        };
    }
    each_system_register!(soil);
    DIRTY_CORES.fetch_add(1, SeqCst);
}

/// Resets the machine with the PSCI function that `how` names.
pub fn request(how: &str) {
    const WARM: u64 = 0;
    let function = match how {
        "" => SYSTEM_RESET,
        "warm" => SYSTEM_RESET2,
        "warm32" => SYSTEM_RESET2 & !WIDE,
        unknown => panic!("there is no reset {unknown:?}"),
    };
    panic!("the reset returned {}", psci::call(function, [WARM, 0, 0]));
}
