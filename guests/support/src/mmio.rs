//! Device registers, reached with the plain loads and stores that any hypervisor can emulate.
//!
//! A volatile access may compile to a write-back form, whose trap carries no syndrome.

#![allow(unsafe_code)]

use core::arch::asm;

/// A device's block of registers.
#[derive(Clone, Copy, Debug)]
pub struct Registers(usize);

macro_rules! width {
    ($type:ty, $read:ident, $load:literal, $write:ident, $store:literal) => {
        #[doc = concat!("Reads the `", stringify!($type), "` at `offset`.")]
        pub fn $read(self, offset: usize) -> $type {
            let value: u64;
            // SAFETY: by the promise made to `new`, no Rust object is at this address.
            unsafe { asm!($load, out(reg) value, in(reg) self.0 + offset, options(nostack)) };
            value as $type
        }

        #[doc = concat!("Writes the `", stringify!($type), "` at `offset`.")]
        pub fn $write(self, offset: usize, value: $type) {
            let value = u64::from(value);
            // SAFETY: by the promise made to `new`, no Rust object is at this address.
            unsafe { asm!($store, in(reg) value, in(reg) self.0 + offset, options(nostack)) };
        }
    };
}

impl Registers {
    /// The registers at `address`.
    ///
    /// # Safety
    ///
    /// No Rust object may lie at any offset that is then used.
    pub const unsafe fn new(address: usize) -> Self {
        Self(address)
    }

    /// Where the block starts.
    pub const fn address(self) -> usize {
        self.0
    }

    /// The registers from `offset` on.
    pub const fn at(self, offset: usize) -> Self {
        Self(self.0 + offset)
    }

    width!(u8, read8, "ldrb {:w}, [{}]", write8, "strb {:w}, [{}]");
    width!(u16, read16, "ldrh {:w}, [{}]", write16, "strh {:w}, [{}]");
    width!(u32, read, "ldr {:w}, [{}]", write, "str {:w}, [{}]");
    width!(u64, read64, "ldr {}, [{}]", write64, "str {}, [{}]");
}
