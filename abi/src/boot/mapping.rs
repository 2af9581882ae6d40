//! How the boot image places things in a domain's memory: mappings, files to load, and values that
//! are filled in on the device.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::Span;
use crate::base::list::list;

list!(
    /// Ranges of RAM.
    Banks: [Mapping; 4]
);
list!(
    /// Ranges of device registers.
    Devices: [Mapping; 24]
);
list!(
    /// Ranges of a paged domain that stay resident.
    Pins: [Mapping; 16]
);
list!(
    /// Files to copy into a domain.
    Loads: [Load; 16]
);
list!(
    /// Values to fill in at each boot.
    Fills: [Fill; 16]
);

/// Whole pages of physical memory, as a domain sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mapping {
    /// The guest-physical address.
    pub guest: u64,
    /// The physical range.
    pub host: Span,
}

impl Mapping {
    /// The guest-physical range.
    pub const fn guest_span(&self) -> Span {
        Span::new(self.guest, self.host.size)
    }
}

/// The size of all the `mappings` together.
pub(super) fn total(mappings: &[Mapping]) -> u64 {
    let sizes = mappings.iter().map(|mapping| mapping.host.size);
    sizes.fold(0, u64::saturating_add)
}

/// Bytes of the image that go into a domain's RAM.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Load {
    /// The guest-physical address. The whole load lies in one bank.
    pub guest: u64,
    /// Offsets from the start of the image.
    pub file: Span,
}

/// Values of [`Fill::kind`].
pub mod fill {
    /// Random bytes that no other fill or boot shares.
    pub const SEED: u64 = 1;
    /// The identity file, cut or padded with zeros to fit. Monitors only.
    pub const IDENTITY: u64 = 2;
    /// The six bytes of the board's Ethernet address. Left as loaded if the firmware gave none.
    pub const MAC_ADDRESS: u64 = 3;
    /// Turns a device tree's `status` to `fail` on the board's emulator.
    pub const FAIL_IF_EMULATED: u64 = 4;
    /// Turns a device tree's `status` to `fail` on the real board.
    pub const FAIL_IF_REAL: u64 = 5;
    /// Lines of text on what the board's probe found, padded with zeros. They hold no secret.
    pub const SURVEY: u64 = 6;
}

/// A value that is known only on the device.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Fill {
    /// One of [`fill`].
    pub kind: u64,
    /// Where it goes, in guest-physical addresses: at most [`MAX_IDENTITY`](crate::base::MAX_IDENTITY) bytes.
    pub guest: Span,
}
