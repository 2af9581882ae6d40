//! The calls to the hypervisor.

#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_abi::call::{CHANNEL_RING, CONTROL, Error, FEED_WATCHDOG, RESET_CAUSE};

/// Returns the checked `x0`, and `x1`.
///
/// # Safety
///
/// Whatever the function does with an address among `arguments` must be sound.
unsafe fn call(function: u32, arguments: [u64; 3]) -> Result<(u64, u64), Error> {
    let mut x0 = u64::from(function);
    let x1;
    // SAFETY: the hypervisor overwrites only these registers, and the caller answers for memory.
    unsafe {
        asm!(
            "hvc #0",
            inout("x0") x0,
            inout("x1") arguments[0] => x1,
            inout("x2") arguments[1] => _,
            inout("x3") arguments[2] => _,
            options(nostack),
        );
    }
    Ok((Error::check(x0)?, x1))
}

pub fn ring(index: u32) -> Result<(), Error> {
    // SAFETY: it takes no address.
    unsafe { call(CHANNEL_RING, [index.into(), 0, 0]) }.map(drop)
}

/// Feeds this domain's watchdog, and returns its period in milliseconds. It fails if there is none.
pub fn feed_watchdog() -> Result<u64, Error> {
    // SAFETY: it takes no address.
    unsafe { call(FEED_WATCHDOG, [0; 3]) }.map(|(period, _)| period)
}

/// Why this domain last booted, as one of [`reset`](bartizan_abi::control::reset), and how many of its
/// boots in a row have failed.
pub fn reset_cause() -> Result<(u8, u64), Error> {
    // SAFETY: it takes no address.
    unsafe { call(RESET_CAUSE, [0; 3]) }.map(|(cause, failures)| (cause as u8, failures))
}

/// Sends the first `length` bytes of `buffer`, and returns the length of the reply there.
///
/// # Safety
///
/// The buffer's address must be its guest-physical one.
pub unsafe fn control(buffer: &mut [u8], length: usize) -> Result<usize, Error> {
    let arguments = [buffer.as_mut_ptr() as usize, length, buffer.len()];
    // SAFETY: the hypervisor writes only within the buffer, which is borrowed exclusively.
    unsafe { call(CONTROL, arguments.map(|word| word as u64)) }.map(|(length, _)| length as usize)
}
