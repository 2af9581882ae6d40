//! AArch64 at EL2: the [`platform`](crate::platform) traits on the real core, and all `unsafe` code.
//!
//! It assumes what the entry code sets up: interrupts stay masked, and EL2 maps memory one to one.
//! A board needs only what is public here.

#![allow(unsafe_code)]

/// Reads a system register that `aarch64-cpu` does not have.
macro_rules! mrs {
    ($($name:expr),+) => {{
        let value: u64;
        // SAFETY: reading a system register touches no memory.
        unsafe { core::arch::asm!(concat!("mrs {}, ", $($name),+), out(reg) value, options(nostack)) };
        value
    }};
}

/// Writes a system register that configures guests or the GIC, never EL2's own translation.
macro_rules! msr {
    ($($name:expr),+; $value:expr) => {{
        let value: u64 = $value;
        // SAFETY: such a register changes nothing that Rust code at EL2 relies on.
        unsafe { core::arch::asm!(concat!("msr ", $($name),+, ", {}"), in(reg) value, options(nostack)) };
    }};
}

pub mod boot;
pub(crate) mod context;
mod cpu;
pub(crate) mod crash;
mod debug;
mod exit;
pub(crate) mod gic_registers;
mod loaded;
pub mod mmio;
mod pmu;
pub(crate) mod ram;
mod sha256;
pub mod smc;
pub(crate) mod tlb;
pub(crate) mod worker;

pub use self::cpu::Cpu;
pub(crate) use self::exit::HANDLED;
