//! The device's side of virtio 1: split virtqueues ([`queue`]) behind the MMIO transport ([`mmio`]).
//!
//! An emulated device is a [`Transport`](mmio::Transport) and its own configuration registers. The
//! constants and layouts are public, so that drivers use the same ones; [`console`] has those of the
//! console device.
//!
//! The driver is hostile, and may change its memory at any moment. Every operation does bounded
//! work, and reaches that memory only through [`DriverMemory`]. The crate allocates nothing.

#![no_std]
#![forbid(unsafe_code)]

pub mod console;
pub mod mmio;
pub mod queue;

/// The driver broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken;

/// The driver's memory, by the addresses that the driver uses.
///
/// An implementation copies an aligned integer in one access, since the driver updates a ring's
/// index while the device reads it. It fails for a range that is not wholly the driver's own, and
/// for any that starts at `u64::MAX`, which stands for an address that has overflowed.
pub trait DriverMemory {
    /// Copies out.
    fn read(&self, from: u64, into: &mut [u8]) -> Result<(), Broken>;
    /// Copies in.
    fn write(&self, to: u64, bytes: &[u8]) -> Result<(), Broken>;
}
