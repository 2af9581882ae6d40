//! A plugin for QEMU that counts the instructions which all cores execute at each exception level.
//!
//! Load it with `-plugin FILE -d plugin -D LOG`. Whenever a guest executes [`MARK`], it logs
//! `counts EL0 EL1 EL2 EL3`, the totals so far. They are exact if the cores take turns, as under `-icount`.
//!
//! With the argument `latency=on` it times interrupts instead: see `latency`.
//!
//! QEMU translates a block anew for each level that runs it, so the level is looked up only then. Each
//! instruction counts itself, because an exception may leave a block half way. It does so by a call,
//! since QEMU 10.0's inline counters crash it when several cores share a thread.

#![allow(unsafe_code)]

mod latency;
mod qemu;

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use qemu::*;

/// `mov xzr, #0xba27`, which does nothing and which no compiler emits.
const MARK: u32 = 0xD297_44FF;

/// By level.
static COUNTS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; _];
/// QEMU's handle for PSTATE, which is the same on every core.
static PSTATE: OnceLock<usize> = OnceLock::new();

/// The version of the interface in QEMU 9.2 and 10.0.
#[unsafe(export_name = "qemu_plugin_version")]
pub static VERSION: c_int = 4;

/// What QEMU calls as it loads the plugin.
///
/// # Safety
///
/// There are `count` strings at `arguments`.
#[unsafe(export_name = "qemu_plugin_install")]
pub unsafe extern "C" fn install(
    id: u64,
    _: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    if count == 0 {
        qemu_plugin_register_vcpu_tb_trans_cb(id, instrument);
        return 0;
    }
    // SAFETY: the caller promises that there is one.
    if unsafe { CStr::from_ptr(arguments.read()) } != c"latency=on" {
        return -1;
    }
    qemu_plugin_register_vcpu_tb_trans_cb(id, latency::instrument);
    0
}

/// # Safety
///
/// The instruction is part of the block that is being translated.
unsafe fn word_of(instruction: *const Instruction) -> u32 {
    let mut word = [0; 4];
    // SAFETY: QEMU writes no more than it is told that there is room for.
    unsafe { qemu_plugin_insn_data(instruction, word.as_mut_ptr(), word.len()) };
    u32::from_le_bytes(word)
}

unsafe extern "C" fn instrument(_: u64, block: *mut Block) {
    // SAFETY: QEMU calls this on the thread of the core that is about to run `block`. That and its
    // instructions are valid until this returns.
    unsafe {
        let level = current_level();
        for index in 0..qemu_plugin_tb_n_insns(block) {
            let instruction = qemu_plugin_tb_get_insn(block, index);
            let is_mark = word_of(instruction) == MARK;
            let callback = if is_mark { report } else { count };
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, callback, NO_REGISTERS, level);
        }
    }
}

extern "C" fn count(_: c_uint, level: usize) {
    COUNTS[level].store(COUNTS[level].load(Relaxed) + 1, Relaxed);
}

extern "C" fn report(_: c_uint, _: usize) {
    let totals = COUNTS
        .iter()
        .map(|count| format!(" {}", count.load(Relaxed)));
    log(format!("counts{}\n", String::from_iter(totals)));
}

fn log(line: String) {
    let line = CString::new(line).expect("digits are not NUL");
    // SAFETY: the string outlives the call.
    unsafe { qemu_plugin_outs(line.as_ptr()) }
}

/// # Safety
///
/// The caller is a callback on a core's thread.
unsafe fn current_level() -> usize {
    // SAFETY: the caller promises that.
    let pstate = unsafe { read_register(*PSTATE.get_or_init(|| register(c"cpsr"))) };
    pstate as usize >> 2 & 3
}

/// # Safety
///
/// As for [`current_level`].
unsafe fn read_register(handle: usize) -> u64 {
    thread_local!(static BUFFER: *mut Array = g_byte_array_new());
    let mut bytes = [0; 8];
    // SAFETY: such a callback may read registers. The array is this thread's own, and no more of it is
    // read than it has.
    BUFFER.with(|&value| unsafe {
        g_byte_array_set_size(value, 0);
        qemu_plugin_read_register(handle, value);
        let length = (*value).length as usize;
        assert!(
            (1..=bytes.len()).contains(&length),
            "QEMU does not give the register"
        );
        (*value).data.copy_to(bytes.as_mut_ptr(), length);
    });
    u64::from_le_bytes(bytes)
}

/// # Safety
///
/// As for [`current_level`].
unsafe fn register(name: &CStr) -> usize {
    // SAFETY: each element of the list starts as a `Register` does, and QEMU keeps their names for ever.
    unsafe {
        let list = qemu_plugin_get_registers();
        let stride = g_array_get_element_size(list) as usize;
        let element = |index| (*list).data.add(index * stride).cast::<Register>().read();
        let mut registers = (0..(*list).length as usize).map(element);
        let found = registers.find(|register| CStr::from_ptr(register.name) == name);
        g_array_unref(list);
        found.expect("this is not an AArch64 core").handle
    }
}
