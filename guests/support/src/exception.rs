//! The vectors, the handlers behind them, and masking and waiting for interrupts.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use aarch64_cpu::registers::{DAIF, ESR_EL1, FAR_EL1, Readable};

use crate::cores;

global_asm!(
    include_str!("exception.S"),
    FRAME_SIZE = const 176,
    synchronous = sym synchronous,
    interrupt = sym interrupt,
    unexpected = sym unexpected,
);

static HANDLER: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());

/// For each core: [`ARMED`] inside [`catch`], until a syndrome replaces it.
static CAUGHT: [AtomicU64; cores::MAX] = [const { AtomicU64::new(0) }; cores::MAX];
const ARMED: u64 = u64::MAX;

/// Sets the function that every core calls for an interrupt. It acknowledges and ends the
/// interrupt itself, and may [`unmask`] in between to be preempted.
pub fn set_interrupt_handler(handler: fn()) {
    HANDLER.store(handler as *mut (), Ordering::Release);
}

/// Lets this core take interrupts.
pub fn unmask() {
    // The `isb` has a pending interrupt taken here, even if the caller masks again at once.
    // SAFETY: the vectors are in place, and keep every register.
    unsafe { asm!("msr daifclr, #0b0010", "isb", options(nostack)) };
}

/// Stops this core from taking interrupts.
pub fn mask() {
    // SAFETY: masking interrupts touches no memory.
    unsafe { asm!("msr daifset, #0b0010", options(nostack)) };
}

/// Whether this core takes no interrupts.
pub fn is_masked() -> bool {
    DAIF.is_set(DAIF::I)
}

/// Runs `work` with interrupts masked.
pub fn masked<T>(work: impl FnOnce() -> T) -> T {
    let was_masked = is_masked();
    mask();
    let result = work();
    if !was_masked {
        unmask();
    }
    result
}

/// Sleeps and handles interrupts until `done` holds. No wake-up is lost between test and sleep.
pub fn sleep_until(mut done: impl FnMut() -> bool) {
    masked(|| {
        while !done() {
            aarch64_cpu::asm::wfi();
            unmask();
            mask();
        }
    });
}

/// Runs `work`, stepping over the first instruction in it that raises an exception. Returns that
/// exception's syndrome as the error.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, u64> {
    let caught = &CAUGHT[cores::current()];
    caught.store(ARMED, Ordering::SeqCst);
    let result = work();
    match caught.swap(0, Ordering::SeqCst) {
        ARMED => Ok(result),
        syndrome => Err(syndrome),
    }
}

extern "C" fn synchronous(pc: &mut u64) {
    let caught = &CAUGHT[cores::current()];
    if caught.load(Ordering::SeqCst) != ARMED {
        unexpected(pc);
    }
    caught.store(ESR_EL1.get(), Ordering::SeqCst);
    *pc += 4;
}

extern "C" fn interrupt(pc: &u64) {
    let handler = HANDLER.load(Ordering::Acquire);
    assert!(!handler.is_null(), "an interrupt at {pc:#x} has no handler");
    // SAFETY: `set_interrupt_handler` made the pointer from a `fn()`.
    let handler = unsafe { core::mem::transmute::<*mut (), fn()>(handler) };
    handler();
}

extern "C" fn unexpected(pc: &u64) -> ! {
    let syndrome = ESR_EL1.get();
    let address = FAR_EL1.get();
    panic!("exception at {pc:#x}: syndrome {syndrome:#x}, address {address:#x}");
}
