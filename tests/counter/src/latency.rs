//! How many instructions one core executes before it takes an interrupt.
//!
//! An interrupt may have come at any time since the guest last ran, so all of that time counts: from
//! the guest's last instruction to the [`VECTOR`] mark. That takes in whatever exit was under way, and
//! any that came on its heels. A pager's worker counts as the guest, since it takes interrupts as the
//! guest does, but its vectors do not.
//!
//! The log gets `latency INTERRUPTS WORST` every [`PERIOD`] interrupts, and `path ADDRESS...` for each
//! new worst.

use std::ffi::c_uint;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::qemu::*;
use crate::{current_level, log, word_of};

/// `mov xzr, #0xba28`, the first instruction of the guest's vector.
const VECTOR: u32 = 0xD297_451F;
const WORKERS_VECTORS: Range<u64> = 0x20_0000..0x20_0800;
const PERIOD: u64 = 10_000;

pub static CORE: AtomicUsize = AtomicUsize::new(0);

// Only that core's thread uses these.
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
            qemu_plugin_register_vcpu_insn_exec_cb(
                instruction,
                callback,
                NO_REGISTERS,
                address as usize,
            );
        }
    }
}

fn is_timed(core: c_uint) -> bool {
    core as usize == CORE.load(Relaxed)
}

extern "C" fn guest(core: c_uint, _: usize) {
    if is_timed(core) {
        DELAY.store(0, Relaxed);
    }
}

extern "C" fn delay(core: c_uint, address: usize) {
    if is_timed(core) {
        let delay = DELAY.load(Relaxed);
        DELAY.store(delay + 1, Relaxed);
        PATH[delay % PATH.len()].store(address, Relaxed);
    }
}

extern "C" fn vector(core: c_uint, _: usize) {
    if !is_timed(core) {
        return;
    }
    let delay = DELAY.swap(0, Relaxed);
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
