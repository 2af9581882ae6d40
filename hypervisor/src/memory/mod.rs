//! Domains' memory: the translation [`tables`] that confine a guest, and the only way from a guest's
//! pointer to the bytes behind it.
//!
//! A [`GuestRam`] reads and writes nothing outside its domain's RAM, whatever address it is given. It
//! assumes only that the banks are those of a validated system.

pub mod tables;

use bartizan_abi::image::{Mapping, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ids::{GuestAddr, PhysAddr};

/// Domains' RAM, by physical address. Guests may change it at any moment, so it is only copied.
pub trait PhysicalMemory {
    /// Copies out. An aligned integer is read at once.
    fn read(&self, from: PhysAddr, into: &mut [u8]);
    /// Copies in. An aligned integer is written at once.
    fn write(&self, to: PhysAddr, bytes: &[u8]);
    /// Fills whole pages with zeros.
    fn zero(&self, pages: Span);
    /// Writes the range back from the caches and drops it from them, so that a guest with its MMU
    /// off agrees with one that has it on.
    fn flush(&self, span: Span);
}

/// A guest named memory that is not its own, or not its own to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutsideRam;

impl From<OutsideRam> for bartizan_abi::call::Error {
    fn from(_: OutsideRam) -> Self {
        Self::Invalid
    }
}

/// One domain's RAM.
pub struct GuestRam<'a, M> {
    /// Where it is.
    pub banks: &'a [Mapping],
    /// What is write-protected there. The domain cannot have the hypervisor write it either.
    pub protected: Span,
    /// How to reach it.
    pub memory: &'a M,
}

/// Where the `size` bytes at `address` are, if they all lie in one of `banks`.
pub fn locate(banks: &[Mapping], address: GuestAddr, size: u64) -> Result<PhysAddr, OutsideRam> {
    let wanted = Span::new(address.0, size);
    let bank = banks.iter().find(|bank| bank.guest_span().contains(wanted));
    bank.map(|bank| PhysAddr(bank.host.start + (address.0 - bank.guest)))
        .ok_or(OutsideRam)
}

impl<M: PhysicalMemory> GuestRam<'_, M> {
    /// Copies out.
    pub fn read(&self, from: GuestAddr, into: &mut [u8]) -> Result<(), OutsideRam> {
        let from = locate(self.banks, from, into.len() as u64)?;
        self.memory.read(from, into);
        Ok(())
    }

    /// Copies in.
    pub fn write(&self, to: GuestAddr, bytes: &[u8]) -> Result<(), OutsideRam> {
        if self.protected.overlaps(Span::new(to.0, bytes.len() as u64)) {
            return Err(OutsideRam);
        }
        let to = locate(self.banks, to, bytes.len() as u64)?;
        self.memory.write(to, bytes);
        Ok(())
    }

    /// Copies a value out.
    pub fn get<T: FromBytes + IntoBytes>(&self, from: GuestAddr) -> Result<T, OutsideRam> {
        let mut value = T::new_zeroed();
        self.read(from, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Copies a value in.
    pub fn put<T: IntoBytes + Immutable>(&self, to: GuestAddr, value: T) -> Result<(), OutsideRam> {
        self.write(to, value.as_bytes())
    }
}

/// The most bytes that long work handles before it looks for interrupts.
pub const CHUNK: u64 = 16 << 10;

/// Cuts `banks` into physical ranges of at most [`CHUNK`] bytes.
pub fn chunks(banks: &[Mapping]) -> impl Iterator<Item = Span> {
    banks.iter().flat_map(|bank| chunks_of(bank.host))
}

/// Likewise one range.
pub fn chunks_of(span: Span) -> impl Iterator<Item = Span> {
    let starts = (span.start..span.end()).step_by(CHUNK as usize);
    starts.map(move |start| Span::new(start, CHUNK.min(span.end() - start)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeMemory, mapping};

    #[test]
    fn no_byte_of_what_is_protected_is_written() {
        let ram = GuestRam {
            banks: &[mapping(0, 0, 0x3000)],
            protected: Span::new(0x1000, 0x1000),
            memory: &FakeMemory::new(0x3000, 0),
        };
        let landed =
            [0xFFE, 0xFFF, 0x1FFF, 0x2000].map(|at| ram.put(GuestAddr(at), !0_u16).is_ok());
        assert_eq!(landed, [true, false, false, true]);
        assert_eq!(ram.get(GuestAddr(0x1000)), Ok([0_u8; 0x1000]));
    }

    #[test]
    fn a_range_must_lie_wholly_in_one_bank() {
        let banks = [mapping(0x1000, 0x9000, 0x1000), mapping(0x2000, 0, 0x1000)];
        let locate = |address, size| locate(&banks, GuestAddr(address), size).ok();
        assert_eq!(locate(0x1FFF, 1), Some(PhysAddr(0x9FFF)));
        assert_eq!(locate(0x2000, 0x1000), Some(PhysAddr(0)));
        for (address, size) in [(0xFFF, 2), (0x1FFF, 2), (0x1000, u64::MAX), (u64::MAX, 2)] {
            assert_eq!(locate(address, size), None);
        }
    }
}
