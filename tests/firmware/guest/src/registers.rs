//! Checks that no kind of exit disturbs a register, the fault that Jailhouse fixed in 14c8802f.

#![allow(unsafe_code)]

use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use aarch64_cpu::asm::barrier;
use aarch64_cpu::registers::{CPACR_EL1, Writeable};
use bartizan_abi::call::{GET_UID, MAILBOX_SEND};
use bartizan_guest::console::pl011;
use bartizan_guest::exception;
use bartizan_guest::gic::register::gicd;
use bartizan_guest::gic::{DEFAULT_PRIORITY, Targets};
use bartizan_guest::psci::function;
use bartizan_guest::timer::Timer;

use crate::check::{Checks, Outcome, checks, same};
use crate::gic::{self, SPI, SPIS, gic, uart};
use crate::helper::Helper;
use crate::psci::arrive_address;
use crate::random::Random;

pub const CHECKS: Checks = checks![
    calls_keep_registers,
    emulated_devices_keep_registers,
    trapped_instructions_keep_registers,
    interrupts_keep_registers,
];

/// A core's registers.
#[derive(Clone, Default)]
#[repr(C)]
pub struct File {
    general: [u64; 30],
    pub vectors: [u128; 32],
    /// NZCV, FPCR, FPSR, TPIDR_EL0, SP_EL0 and PAR_EL1.
    pub system: [u64; 6],
}

/// The bits of each of [`File::system`] that every core keeps.
const SYSTEM_BITS: [u64; 6] = [
    0xF000_0000,
    0x07C0_0000,
    0x0800_009F,
    !0,
    !0,
    0xFF_FFFF_F000,
];

core::arch::global_asm!(
    include_str!("registers.S"),
    VECTORS = const offset_of!(File, vectors),
    SYSTEM = const offset_of!(File, system),
);

pub type Exit = unsafe extern "C" fn();

unsafe extern "C" {
    fn run_with_registers(file: &mut File, exit: Exit);
    fn store_registers(file: &mut File);
    fn do_nothing();
    fn do_hvc();
    fn do_smc();
    fn do_load();
    fn do_load_to_zero();
    fn do_load_to_x29();
    fn do_store();
    fn do_store_zero();
    fn do_sgi1r();
    fn do_read_actlr();
    fn do_read_id();
    fn do_read_mdscr();
    fn do_set_way();
    fn do_timer();
    fn do_signal_and_sleep();
    fn do_interrupts();
}

impl File {
    /// What the registers hold now.
    pub fn current() -> Self {
        let mut file = Self::default();
        allow_vectors();
        // SAFETY: it writes only the file, and keeps the C convention.
        unsafe { store_registers(&mut file) };
        file
    }

    fn random() -> Self {
        static SEED: AtomicU64 = AtomicU64::new(0);
        let mut random = Random::new(SEED.fetch_add(1, SeqCst) as usize);
        Self {
            general: [(); 30].map(|()| random.next()),
            vectors: [(); 32].map(|()| u128::from(random.next()) << 64 | u128::from(random.next())),
            system: SYSTEM_BITS.map(|bits| random.next() & bits),
        }
    }

    fn after(mut self, exit: Exit) -> Self {
        allow_vectors();
        // SAFETY: it restores what the C convention keeps, and soft-float code has nothing in the
        // vector registers. The exits write only to devices and to atomics that they are given.
        unsafe { run_with_registers(&mut self, exit) };
        self
    }
}

/// Leaves random values in the registers that the guest has no use for.
pub fn scramble() {
    File::random().after(do_nothing);
}

fn allow_vectors() {
    CPACR_EL1.write(CPACR_EL1::FPEN::TrapNothing);
    barrier::isb(barrier::SY);
}

/// Takes `exit` with `inputs` from `x0` up and random values elsewhere. Only the general registers
/// in `outputs` may change.
#[track_caller]
pub fn keeps(exit: Exit, inputs: &[u64], outputs: &[usize]) -> Outcome {
    let mut before = File::random();
    before.general[..inputs.len()].copy_from_slice(inputs);
    let after = before.clone().after(exit);
    for x in (0..before.general.len()).filter(|x| !outputs.contains(x)) {
        same(("x", x, after.general[x]), ("x", x, before.general[x]))?;
    }
    for v in 0..before.vectors.len() {
        same(("v", v, after.vectors[v]), ("v", v, before.vectors[v]))?;
    }
    let system = core::array::from_fn(|index| after.system[index] & SYSTEM_BITS[index]);
    same(system, before.system)
}

/// Stores the low half of `value` at `address`.
pub fn store_keeps_registers(address: u64, value: u64) -> Outcome {
    keeps(do_store, &[address, value], &[])
}

fn calls_keep_registers() -> Outcome {
    const RESULTS: &[usize] = &[0, 1, 2, 3];
    // A pending interrupt makes CPU_SUSPEND return.
    gic::raise(SPI, DEFAULT_PRIORITY);
    for exit in [do_hvc, do_smc] {
        keeps(exit, &[function::VERSION.into()], RESULTS)?;
        keeps(exit, &[function::AFFINITY_INFO.into(), 1, 0], RESULTS)?;
        keeps(exit, &[function::CPU_SUSPEND.into(), 0], RESULTS)?;
        let already_on = [function::CPU_ON.into(), 0, arrive_address()];
        keeps(exit, &already_on, RESULTS)?;
        keeps(exit, &[GET_UID.into()], RESULTS)?;
        keeps(exit, &[MAILBOX_SEND.into()], RESULTS)?;
        keeps(exit, &[0x8200_0000], RESULTS)?;
    }
    Ok(())
}

fn emulated_devices_keep_registers() -> Outcome {
    let distributor = |offset| gic().distributor.at(offset).address() as u64;
    let uart = |offset| uart().0.at(offset).address() as u64;
    let offsets = [gicd::ISENABLER, gicd::ISPENDR + 4, gicd::TYPER];
    for address in offsets
        .map(distributor)
        .into_iter()
        .chain([uart(pl011::FR)])
    {
        keeps(do_load, &[address], &[1])?;
        keeps(do_load_to_zero, &[address], &[])?;
        keeps(do_load_to_x29, &[address], &[29])?;
    }
    keeps(do_store, &[uart(pl011::DR), b'\n'.into()], &[])?;

    let enables = gicd::ISENABLER + 4;
    keeps(do_store_zero, &[distributor(enables)], &[])?;
    same(gic().distributor.read(enables), 0)?;
    keeps(
        do_store,
        &[distributor(enables), 0xFFFF_FFFF_0000_0100],
        &[],
    )?;
    same(gic().distributor.read(enables), 0x100)?;

    gic::enable(0, DEFAULT_PRIORITY);
    if gic::is_v2() {
        let to_self = gicd::SGIR_TO_SELF.into();
        keeps(do_store, &[distributor(gicd::SGIR), to_self], &[])?;
    } else {
        keeps(do_sgi1r, &[0, 1], &[])?;
    }
    gic::handle(0)
}

fn trapped_instructions_keep_registers() -> Outcome {
    keeps(do_read_actlr, &[], &[1])?;
    keeps(do_read_id, &[], &[1])?;
    keeps(do_read_mdscr, &[], &[1])?;
    keeps(do_set_way, &[], &[])
}

fn interrupts_keep_registers() -> Outcome {
    let timer = Timer::Virtual;
    gic::enable(timer.intid(), DEFAULT_PRIORITY);
    keeps(do_timer, &[], &[1])?;
    let interrupt = gic::take(timer.intid())?;
    timer.stop();
    gic().end(interrupt);

    gic::enable(0, DEFAULT_PRIORITY);
    let asleep = AtomicU64::new(0);
    let wake = || {
        while asleep.load(SeqCst) == 0 {}
        gic().send_sgi(0, Targets::List(1));
    };
    let sleep = || keeps(do_signal_and_sleep, &[asleep.as_ptr() as u64], &[1]);
    Helper::start(1).beside(wake, sleep).1?;
    gic::handle(0)?;

    // More than the list registers hold, so that the hypervisor has to refill them.
    static WAITING: AtomicU64 = AtomicU64::new(0);
    WAITING.store(SPIS.len() as u64, SeqCst);
    exception::set_interrupt_handler(|| {
        if let Some(interrupt) = gic().acknowledge() {
            gic().end(interrupt);
            WAITING.fetch_sub(1, SeqCst);
        }
    });
    SPIS.for_each(|intid| gic::raise(intid, DEFAULT_PRIORITY));
    keeps(do_interrupts, &[WAITING.as_ptr() as u64], &[1])
}
