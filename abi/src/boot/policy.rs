//! Access control's part of the boot image: the first policy, and the label of every object.
//!
//! A *label* is a small number that stands for one of the policy's types. Objects keep their labels
//! for as long as the system runs, whatever policy is loaded.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::mapping::Devices;
use crate::base::{MAX_CHANNELS, MAX_DOMAINS, PAGE, Span};

/// The longest compiled policy, in bytes.
pub const MAX_TABLE: usize = 256 << 10;
/// The most types that a system's objects can have between them.
pub const MAX_LABELS: usize = 64;

/// The name of a type, class or permission: ASCII, padded with zeros.
pub type Name = [u8; 40];

/// The boot image's part. A label is an index into `types`, and label 0 is the hypervisor's.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// The first policy's table, as offsets from the start of the image.
    pub table: Span,
    /// Physical memory for the policy in force and the next: [`Settings::MEMORY`] bytes.
    pub memory: Span,
    /// The first policy's version.
    pub version: u64,
    /// How many entries each core's cache has.
    pub cache_entries: u32,
    /// A bit for each domain whose denials are findings.
    pub quarantine: u32,
    /// The type of each label, then empty names. Every policy must define them all.
    pub types: [Name; MAX_LABELS],
    /// The label of each domain.
    pub domains: [u8; MAX_DOMAINS],
    /// For each domain that is a monitor, the label of its payload.
    pub payloads: [u8; MAX_DOMAINS],
    /// The label of each channel.
    pub channels: [u8; MAX_CHANNELS],
    /// For each of each domain's ranges of device registers, a bit for the label of each device there.
    pub devices: [[u64; Devices::CAPACITY]; MAX_DOMAINS],
}

impl Settings {
    /// The size of [`Settings::memory`].
    pub const MEMORY: u64 = 2 * MAX_TABLE as u64 + PAGE;

    /// The type of each label that is in use.
    pub fn types(&self) -> impl Iterator<Item = &Name> {
        self.types.iter().take_while(|name| name[0] != 0)
    }
}
