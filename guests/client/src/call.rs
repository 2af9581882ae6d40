//! The two calls to the hypervisor.

#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_abi::call::{CHANNEL_RING, CONTROL, Error};

/// # Safety
///
/// Whatever the function does with an address among `arguments` must be sound.
unsafe fn call(function: u32, arguments: [u64; 3]) -> Result<u64, Error> {
    let mut x0 = u64::from(function);
    // SAFETY: the hypervisor overwrites only these registers, and the caller answers for memory.
    unsafe {
        asm!(
            "hvc #0",
            inout("x0") x0,
            inout("x1") arguments[0] => _,
            inout("x2") arguments[1] => _,
            inout("x3") arguments[2] => _,
            options(nostack),
        );
    }
    Error::check(x0)
}

pub fn ring(index: u32) -> Result<(), Error> {
    // SAFETY: it takes no address.
    unsafe { call(CHANNEL_RING, [index.into(), 0, 0]) }.map(drop)
}

/// Sends the first `length` bytes of `buffer`, and returns the length of the reply there.
///
/// # Safety
///
/// The buffer's address must be its guest-physical one.
pub unsafe fn control(buffer: &mut [u8], length: usize) -> Result<usize, Error> {
    let arguments = [buffer.as_mut_ptr() as usize, length, buffer.len()];
    // SAFETY: the hypervisor writes only within the buffer, which is borrowed exclusively.
    unsafe { call(CONTROL, arguments.map(|word| word as u64)) }.map(|length| length as usize)
}
