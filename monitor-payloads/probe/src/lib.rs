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
/// Ask for a core's registers.
pub const SAMPLE: u64 = 10;
/// Fill every register with [`MARK`], and fault.
pub const SCRIBBLE: u64 = 11;
/// Panic, as the payload also does when it gets away with any of the above.
pub const PANIC: u64 = 9;

/// What the payload leaves in its data, its stack, its thread register and the third word of its
/// workspace. It panics if it starts with this in any but the last.
pub const MARK: u64 = 0x5EC2_E75E_C2E7_5EC2;
