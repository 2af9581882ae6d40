//! A monitor's payload, as the compiler leaves it or as a signed file.

use bartizan_abi::image::unpadded;
use bartizan_abi::payload::Name;

/// The one payload that is built in.
pub const KERNEL_INTEGRITY: &str = "kernel-integrity";

/// A payload whose header has been read. Its signature, if any, may not have been checked.
#[derive(Clone)]
pub(crate) struct Payload {
    /// The name in its header.
    pub name: Name,
    /// The version of the baseline's format, which the header calls `reference_format`.
    pub baseline_format: u64,
    pub form: PayloadForm,
}

#[derive(Clone)]
pub(crate) enum PayloadForm {
    /// The start of its memory.
    Unsigned(Vec<u8>),
    /// The whole file, signed and encrypted.
    Signed(Vec<u8>),
}

impl Payload {
    /// Whether it is `kernel-integrity`, whose settings `pack` makes.
    pub fn is_kernel_integrity(&self) -> bool {
        unpadded(&self.name) == KERNEL_INTEGRITY
    }
}
