//! The monitor domain's address ranges, and the [`Config`] that `pack` writes for its runtime.
//!
//! The configuration holds no secret in the boot image. The hypervisor fills in the seed and the
//! identity on the device, and the runtime erases both once it has read them.

use core::mem::offset_of;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::base::{MAX_IDENTITY, PAGE, Span};
use crate::boot::image::{Banks, Fill, fill};
use crate::boot::machine::RAM;
use crate::files::payload::{self, Name};
use crate::files::signed::PublicKey;
use crate::wire::Introduction;

/// The version of [`Config`].
pub const VERSION: u32 = 2;
/// Opens a [`Config`].
pub const MAGIC: [u8; 8] = *b"BZMONCFG";

/// Holds all of the runtime's ELF segments.
pub const RUNTIME: Span = Span::new(RAM, (1 << 20) - PAGE);
/// The page that holds the [`Config`].
pub const CONFIG: Span = Span::new(RUNTIME.end(), PAGE);
/// Holds all of the payload's ELF segments.
pub const PAYLOAD: Span = Span::new(CONFIG.end(), 1 << 20);
/// Holds a payload's file.
pub const STAGING: Span = Span::new(PAYLOAD.end(), payload::MAX_FILE as u64);
/// The first byte of the payload's settings.
pub const SETTINGS: u64 = STAGING.end();
/// The most keys that a boot image trusts to sign payloads.
pub const MAX_SIGNERS: usize = 8;
/// The most RAM that a monitor may have.
pub const MAX_MEMORY: u64 = 1 << 30;

/// Bits of [`Config::flags`].
pub mod flag {
    /// The runtime does not start with a development identity.
    pub const RELEASE: u64 = 1 << 0;
    /// The watched domain has no agent to ask, so the baseline is taken as soon as it runs.
    pub const REFERENCE_UNASKED: u64 = 1 << 1;
    /// A baseline counts only once the hypervisor [enforces](crate::call::ENFORCE) the settings.
    pub const ENFORCE: u64 = 1 << 2;
}

/// Values of [`Release::hardware`].
pub mod hardware {
    /// The card is on an SD host controller, and the fuses are behind the VideoCore's mailbox.
    pub const RASPBERRY_PI: u32 = 1;
    /// Each is a virtio block device, and the second holds [`Fuses`](crate::card::Fuses).
    pub const VIRTIO: u32 = 2;
}

/// The release that a monitor is part of, and how that monitor reaches the card and the fuses.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Release {
    /// Its version. Zero, like every other field, if the system is no release.
    pub version: u64,
    /// Its security level.
    pub security: u32,
    /// One of [`hardware`].
    pub hardware: u32,
    /// The board's name.
    pub board: Name,
    /// The system's name.
    pub name: Name,
    /// The milliseconds that it has, on trial, to be committed.
    pub deadline_ms: u64,
    /// The address of the registers of the card's controller.
    pub card: u64,
    /// Likewise for the fuses.
    pub fuses: u64,
    /// The physical address of the monitor's RAM, which is in one piece.
    pub physical: u64,
    /// The address of the pages for one [chunk](crate::bundle::CHUNK).
    pub buffer: u64,
}

/// Everything that the runtime knows about its domain.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Config {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// The GIC architecture that the domain sees: 2 or 3.
    pub gic_version: u32,
    /// Any of [`flag`].
    pub flags: u64,
    /// The most milliseconds from the end of one check to the start of the next. For a scheduled
    /// monitor, their mean between the runs that it starts by itself.
    pub period_ms: u64,
    /// Milliseconds of work after which a payload that has not ended its job has hung.
    pub time_limit_ms: u64,
    /// What the proxy is told about this monitor.
    pub introduction: Introduction,
    /// How many cores the watched domain has.
    pub watched_cores: u64,
    /// The length of the file at [`STAGING`].
    pub payload_length: u64,
    /// The keys that sign payloads, then zeros.
    pub signers: [PublicKey; MAX_SIGNERS],
    /// The payload's settings, at [`SETTINGS`].
    pub settings: Span,
    /// Whole pages that the payload may use as it likes.
    pub workspace: Span,
    /// The watched domain's RAM, if the monitor may read it. Only the guest-physical ranges matter.
    pub watched: Banks,
    /// The key that policies are signed with, or zeros if none can be loaded.
    pub policy_key: PublicKey,
    /// The version of the boot image's policy.
    pub policy_version: u64,
    /// The release, if the system is one.
    pub release: Release,
    /// Zero in the image: see [`Config::FILLS`].
    pub seed: [u8; 32],
    /// Zero in the image: see [`Config::FILLS`].
    pub identity: [u8; MAX_IDENTITY],
}

impl Config {
    /// The release, if the system is one.
    pub fn release(&self) -> Option<&Release> {
        Some(&self.release).filter(|release| release.version != 0)
    }

    /// What the hypervisor must write into a configuration that is loaded at [`CONFIG`].
    pub const FILLS: [Fill; 2] = [
        Fill {
            kind: fill::SEED,
            guest: Span::new(CONFIG.start + offset_of!(Self, seed) as u64, 32),
        },
        Fill {
            kind: fill::IDENTITY,
            guest: Span::new(
                CONFIG.start + offset_of!(Self, identity) as u64,
                MAX_IDENTITY as u64,
            ),
        },
    ];

    /// Lays out a monitor whose payload has `settings` bytes of settings and needs `workspace`
    /// bytes to work in, or returns `None` if that takes more than [`MAX_MEMORY`].
    pub fn new(settings: u64, workspace: u64) -> Option<Self> {
        let settings = Span::new(SETTINGS, settings);
        let workspace = Span::new(
            settings.end().checked_next_multiple_of(PAGE)?,
            workspace.checked_next_multiple_of(PAGE)?,
        );
        Span::new(RAM, MAX_MEMORY)
            .contains(workspace)
            .then_some(Self {
                magic: MAGIC,
                version: VERSION,
                settings,
                workspace,
                ..Self::new_zeroed()
            })
    }

    /// How much RAM the domain needs: a multiple of 2 MiB, so that it is mapped in blocks.
    pub fn memory(&self) -> u64 {
        (self.workspace.end() - RAM).next_multiple_of(2 << 20)
    }
}
