//! AArch64 at EL2.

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
pub mod context;
pub mod cpu;
pub mod crash;
pub mod debug;
pub mod exit;
pub mod gic_registers;
pub mod mmio;
pub mod ram;
pub mod worker;
