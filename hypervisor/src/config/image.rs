//! The boot image, as it lies in memory. It is mapped read-only, so every boot of every domain is
//! loaded from the bytes that were measured.

use bartizan_abi::image::{Span, System};

/// The parts of the boot image that never change. A `file` is a range of offsets from its start.
#[derive(Clone, Copy)]
pub struct BootImage {
    /// The system that it describes.
    pub system: &'static System,
    /// Its physical address.
    pub start: u64,
    /// The hypervisor's code and constants, which come first.
    pub code: &'static [u8],
    /// The offset of [`Self::packed`].
    pub footprint: u64,
    /// What `pack` added: the system, and then the files.
    pub packed: &'static [u8],
}

impl BootImage {
    /// The bytes of `file`, if `pack` added them.
    pub fn file(&self, file: Span) -> Option<&'static [u8]> {
        let start = file.start.checked_sub(self.footprint)? as usize;
        self.packed.get(start..)?.get(..file.size as usize)
    }

    /// The bytes of `file`, if they are the hypervisor's code and constants.
    pub fn own_code(&self, file: Span) -> Option<&'static [u8]> {
        self.code
            .get(file.start as usize..)?
            .get(..file.size as usize)
    }
}
