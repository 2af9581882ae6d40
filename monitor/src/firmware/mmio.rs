//! Device registers, reached by the plain loads and stores that a hypervisor can emulate.

#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_abi::machine::RAM;

/// A 32-bit register.
#[derive(Clone, Copy)]
pub struct Register(u64);

impl Register {
    /// Everything below RAM is a device or unmapped, and none of the devices does DMA.
    pub const fn at(address: u64) -> Self {
        assert!(address < RAM && address.is_multiple_of(4));
        Self(address)
    }

    pub fn read(self) -> u32 {
        let value;
        // SAFETY: no Rust object lies below RAM.
        unsafe { asm!("ldr {:w}, [{}]", out(reg) value, in(reg) self.0, options(nostack)) };
        value
    }

    pub fn write(self, value: u32) {
        // SAFETY: no Rust object lies below RAM.
        unsafe { asm!("str {:w}, [{}]", in(reg) value, in(reg) self.0, options(nostack)) };
    }
}
