//! The boot image, which `pack` writes and the hypervisor reads in place.
//!
//! | Offset | Contents |
//! |---|---|
//! | 0 | The hypervisor, which starts with its [`Header`], padded with zeros to its footprint |
//! | [`Header::footprint`] | The [`System`] |
//! | Page-aligned | The guests' files. They stay in RAM, as the private copies that resets reload |
//! | [`Header::size`] - 8 | [`TRAILER`] |
//!
//! To a boot loader the image is an arm64 Linux `Image`, because the first 64 bytes of the
//! [`Header`] are Linux's. A device's [identity file](crate::identity) is not part of the image: the
//! boot loader passes that as the initial RAM disk, so one image serves a whole fleet.
//!
//! This module also exports the types and limits that a [`System`] is made of.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use super::domain::{
    Cores, Domain, Downloads, Emulated, NO_DOMAIN, Protection, Supervision, flag, role,
};
pub use super::mapping::{Banks, Devices, Fill, Fills, Load, Loads, Mapping, Pins, fill};
pub use super::wiring::{MAX_PINS, Wiring};
use crate::base::list::list;
pub use crate::base::{
    ADDRESS_LIMIT, MAX_CHANNELS, MAX_CORES, MAX_DOMAINS, MAX_IDENTITY, MAX_INTIDS, MAX_MONITORS,
    MAX_NAME, PAGE, Span, unpadded,
};

/// The version of this format. The hypervisor and the system in one image always agree on it.
pub const VERSION: u32 = 4;
/// Opens [`Header::magic`] and [`System::magic`].
pub const MAGIC: [u8; 8] = *b"BARTIZAN";
/// The image's last bytes, by which the hypervisor knows that it was loaded whole.
pub const TRAILER: [u8; 8] = *b"NAZITRAB";

/// The most bytes that the hypervisor's footprint may take, so that a system can be laid out
/// before the hypervisor is built.
pub const MAX_FOOTPRINT: u64 = 2 << 20;

/// The first bytes of the hypervisor, and so of the image.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// A branch over this header.
    pub code: [u32; 2],
    /// Linux's `text_offset`.
    pub text_offset: u64,
    /// The length of the whole image. `pack` fills it in.
    pub size: u64,
    /// The rest of Linux's header.
    pub linux: [u64; 5],
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// The GIC architecture that this hypervisor drives: 2 or 3.
    pub gic_version: u32,
    /// The physical address that the image must be loaded at.
    pub address: u64,
    /// The hypervisor's size in memory, in whole pages. The [`System`] follows it.
    pub footprint: u64,
}

list!(
    /// A system's domains. A domain's index here is its identifier.
    Domains: [Domain; MAX_DOMAINS]
);
list!(
    /// A system's channels. A channel's index here is its identifier.
    Channels: [Channel; MAX_CHANNELS]
);
/// Everything that the hypervisor knows about a system.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct System {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// How many cores the hypervisor starts, from core 0 up.
    pub cores: u32,
    /// The core that serves the physical console and the hypervisor's other devices.
    pub service_core: u32,
    /// The domain that gets what is typed on the console.
    pub console_input: u32,
    /// For a release, the milliseconds after which a boot that is on trial is reset. Otherwise 0.
    pub trial_ms: u64,
    /// The domains.
    pub domains: Domains,
    /// The channels.
    pub channels: Channels,
    /// Access control.
    pub policy: super::policy::Settings,
    /// Integrity measurement.
    pub measure: super::measure::Settings,
}

/// One [`channel`](crate::channel).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Channel {
    /// ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// Physical memory: the first end's half, then the second's.
    pub memory: Span,
    /// In two different domains.
    pub ends: [End; 2],
}

/// How a domain reaches a channel.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct End {
    /// The domain.
    pub domain: u32,
    /// Its doorbell, if it maps the memory.
    pub intid: u32,
    /// Where it finds its own half, with the other one after it. With 0 it maps nothing, and the
    /// hypervisor works this end for it, behind the port `channel.NAME`.
    pub guest: u64,
}

impl Channel {
    /// The channel's name.
    pub fn name(&self) -> &str {
        unpadded(&self.name)
    }

    /// The half that an end writes.
    pub fn half(&self, end: usize) -> Span {
        let size = self.memory.size / 2;
        Span::new(self.memory.start + end as u64 % 2 * size, size)
    }

    /// Which end is `domain`'s.
    pub fn end_of(&self, domain: usize) -> Option<usize> {
        self.ends
            .iter()
            .position(|end| end.domain as usize == domain)
    }
}
