//! Register filters, for devices whose owner could otherwise get out of its domain.
//!
//! The owner keeps its own driver, but the device's pages are not mapped for it. Each of its loads and
//! stores there goes to a [`Filter`], which decides what reaches the device. A filter holds whatever
//! order those come in, and refuses only what no healthy driver does, since a refusal is a finding.
//!
//! Nothing here touches hardware but through [`Registers`], so the same code runs against models on
//! the host.

#![no_std]
#![forbid(unsafe_code)]

pub mod genet;
mod memory;
pub mod sd;
pub mod shared;

pub use bartizan_abi::image::Span;
pub use bartizan_devices::Registers;

pub use self::memory::Memory;

/// The rule that an access broke, in the words of the log. The access has not reached the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal(pub &'static str);

/// Stands between one device and its owner. Accesses are of aligned words, one at a time, and at any
/// offset in the device's pages.
pub trait Filter {
    /// Answers a load.
    fn read(&mut self, device: &mut impl Registers, offset: usize) -> Result<u32, Refusal>;

    /// Carries out a store.
    fn write(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal>;
}
