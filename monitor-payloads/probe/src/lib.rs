//! The orders that tests give to the `probe` payload, from outside the machine.
//!
//! An order is the first two 64-bit words of the payload's workspace: one of these, then an
//! address. The payload looks as it starts and in every check.

#![no_std]

/// Spin until there is another order. The workspace starts out holding this.
pub const HANG: u64 = 0;
/// Finish each job with nothing found.
pub const BEHAVE: u64 = 1;
/// Load from the address.
pub const READ: u64 = 2;
/// Store to the address.
pub const WRITE: u64 = 3;
/// Jump to the address.
pub const EXECUTE: u64 = 4;
/// Call the hypervisor.
pub const HYPERCALL: u64 = 5;
/// Turn off the timer that ends the payload's slice.
pub const STOP_TIMER: u64 = 6;
/// Mask interrupts.
pub const MASK_INTERRUPTS: u64 = 7;
/// Call the runtime, with the address as the function.
pub const CALL: u64 = 8;
/// Panic, as the payload also does when it gets away with any of the above.
pub const PANIC: u64 = 9;
