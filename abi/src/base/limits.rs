//! The size of a page, and the limits of a system.
//!
//! The limits size arrays in the boot image and in the hypervisor, which has no heap. Changing one
//! changes the layout of the boot image.

/// The unit of mapping.
pub const PAGE: u64 = 4096;
/// Every physical and guest-physical address is below this.
pub const ADDRESS_LIMIT: u64 = 1 << 39;
/// The most domains in a system, monitors included.
pub const MAX_DOMAINS: usize = 16;
/// The most cores on a board, and so in a domain.
pub const MAX_CORES: usize = 8;
/// The most monitors in a system.
pub const MAX_MONITORS: usize = 4;
/// The most channels in a system.
pub const MAX_CHANNELS: usize = 16;
/// Every interrupt's INTID is below this.
pub const MAX_INTIDS: usize = 256;
/// The longest name of a domain, in bytes.
pub const MAX_NAME: usize = 24;
/// The longest identity file, in bytes.
pub const MAX_IDENTITY: usize = 1024;
