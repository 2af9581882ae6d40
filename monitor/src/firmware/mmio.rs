//! Device registers, reached by the plain loads and stores that a hypervisor can emulate.

#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_abi::machine::{RAM, WATCH_WINDOW};
use bartizan_abi::monitor::MAX_MEMORY;

/// A 32-bit register.
#[derive(Clone, Copy)]
pub struct Register(u64);

impl Register {
    /// Everything but RAM and the watch window is a device or unmapped. The drivers in `board` give
    /// a device only the addresses of what they have borrowed.
    pub const fn at(address: u64) -> Self {
        let is_above_ram = address >= RAM + MAX_MEMORY && address < WATCH_WINDOW;
        assert!((address < RAM || is_above_ram) && address.is_multiple_of(4));
        Self(address)
    }

    pub fn read(self) -> u32 {
        let value;
        // SAFETY: no Rust object lies outside RAM.
        unsafe { asm!("ldr {:w}, [{}]", out(reg) value, in(reg) self.0, options(nostack)) };
        value
    }

    pub fn write(self, value: u32) {
        // SAFETY: no Rust object lies outside RAM.
        unsafe { asm!("str {:w}, [{}]", in(reg) value, in(reg) self.0, options(nostack)) };
    }
}

/// Has a device see what was written to `object`, and has the caller see what a device wrote there.
/// For a device that does not see the caches, `object` must have its cache lines to itself.
pub fn share_with_device<T: ?Sized>(object: &mut T) {
    /// The least that any core of these boards has.
    const LINE: usize = 64;
    let size = size_of_val(object);
    let start = (&raw mut *object).cast::<u8>().expose_provenance();
    // SAFETY: barriers, and cleaning lines that are mapped, change no value. Without `nomem`, the
    // compiler assumes that these read and write `object`.
    unsafe {
        asm!("dsb sy", options(nostack));
        for line in (start - start % LINE..start + size).step_by(LINE) {
            asm!("dc civac, {}", in(reg) line, options(nostack));
        }
        asm!("dsb sy", options(nostack));
    }
}
