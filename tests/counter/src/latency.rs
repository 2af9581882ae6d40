//! How many instructions a core executes before it takes an interrupt, in the one guest that marks those.
//!
//! It counts from the block in which the core's virtual timer falls due to the [`VECTOR`] mark. That takes
//! in the rest of whatever exit was under way, and any that come on its heels. The guest's own
//! instructions start the count again, since it has interrupts masked if it runs any. A pager's worker
//! counts as the guest, because it has the guest's masks, but its vectors do not.
//!
//! The log gets `latency INTERRUPTS WORST` every [`PERIOD`] interrupts, and `path ADDRESS...` for each
//! new worst.

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::qemu::*;
use crate::{current_level, log, read_register, register, word_of};

/// `mov xzr, #0xba28`, the first instruction of the guest's vector.
const VECTOR: u32 = 0xD297_451F;
const WORKERS_VECTORS: Range<u64> = 0x20_0000..0x20_0800;
const PERIOD: u64 = 10_000;

/// No other core's stack comes as near to this one's.
const NEAR: u64 = 0x2000;

// The cores take turns on one thread.
/// Where the timed core's stack at EL2 is, once it has taken an interrupt.
static STACK: AtomicU64 = AtomicU64::new(u64::MAX / 2);
static IS_TIMED: AtomicBool = AtomicBool::new(false);
static DELAY: AtomicUsize = AtomicUsize::new(0);
static PATH: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; _];
static WORST: AtomicUsize = AtomicUsize::new(0);
static TAKEN: AtomicU64 = AtomicU64::new(0);

pub unsafe extern "C" fn instrument(_: u64, block: *mut Block) {
    // SAFETY: QEMU calls this on the thread of the core that is about to run `block`. That and its
    // instructions are valid until this returns.
    unsafe {
        let level = current_level();
        for index in 0..qemu_plugin_tb_n_insns(block) {
            let instruction = qemu_plugin_tb_get_insn(block, index);
            let address = qemu_plugin_insn_vaddr(instruction);
            let callback = match level {
                1 if word_of(instruction) == VECTOR => vector,
                1 if WORKERS_VECTORS.contains(&address) => delay,
                // Linux has the high addresses, and runs faster with no callbacks.
                1 if index == 0 && address >> 63 == 0 => guest,
                2 => delay,
                _ => continue,
            };
            if index == 0 {
                qemu_plugin_register_vcpu_insn_exec_cb(
                    instruction,
                    begin_block,
                    READS_REGISTERS,
                    0,
                );
            }
            qemu_plugin_register_vcpu_insn_exec_cb(
                instruction,
                callback,
                NO_REGISTERS,
                address as usize,
            );
        }
    }
}

/// With one thread, QEMU 10.0 gives a callback the number of the core that translated its block, and
/// not of the one that runs it. So the cores are told apart by their stacks.
fn stack() -> u64 {
    static SP_EL2: OnceLock<usize> = OnceLock::new();
    // SAFETY: only callbacks call this.
    unsafe { read_register(*SP_EL2.get_or_init(|| register(c"SP_EL2"))) }
}

extern "C" fn begin_block(_: c_uint, _: usize) {
    let is_timed = stack().abs_diff(STACK.load(Relaxed)) < NEAR;
    IS_TIMED.store(is_timed, Relaxed);
    if is_timed && !is_due() {
        DELAY.store(0, Relaxed);
    }
}

fn is_due() -> bool {
    const ISTATUS: u64 = 1 << 2;
    static CNTV_CTL_EL0: OnceLock<usize> = OnceLock::new();
    // SAFETY: only callbacks call this.
    let control = unsafe { read_register(*CNTV_CTL_EL0.get_or_init(|| register(c"CNTV_CTL_EL0"))) };
    control & ISTATUS != 0
}

extern "C" fn guest(_: c_uint, _: usize) {
    if IS_TIMED.load(Relaxed) {
        DELAY.store(0, Relaxed);
    }
}

extern "C" fn delay(_: c_uint, address: usize) {
    if IS_TIMED.load(Relaxed) {
        let delay = DELAY.load(Relaxed);
        DELAY.store(delay + 1, Relaxed);
        PATH[delay % PATH.len()].store(address, Relaxed);
    }
}

extern "C" fn vector(_: c_uint, _: usize) {
    if !IS_TIMED.load(Relaxed) {
        return STACK.store(stack(), Relaxed);
    }
    let delay = DELAY.swap(0, Relaxed);
    if !is_due() {
        return;
    }
    if delay > WORST.fetch_max(delay, Relaxed) {
        let path = PATH
            .iter()
            .take(delay)
            .map(|at| format!(" {:#x}", at.load(Relaxed)));
        log(format!("path{}\n", String::from_iter(path)));
    }
    let taken = TAKEN.fetch_add(1, Relaxed) + 1;
    if taken.is_multiple_of(PERIOD) {
        log(format!("latency {taken} {}\n", WORST.load(Relaxed)));
    }
}
