//! Drivers that both the hypervisor and the monitor's runtime need.
//!
//! Nothing here touches hardware but through [`Registers`], so the same code runs against models on
//! the host.

#![no_std]
#![forbid(unsafe_code)]

pub mod sd;

/// A device's 32-bit registers, by their offsets in bytes.
pub trait Registers {
    /// Reads one.
    fn read(&mut self, offset: usize) -> u32;
    /// Writes one.
    fn write(&mut self, offset: usize, value: u32);
    /// Lets at least so much time pass after the writes so far have reached the device.
    fn wait(&mut self, nanoseconds: u32);
}
