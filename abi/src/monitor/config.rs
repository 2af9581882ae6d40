//! The monitor domain: what `pack` hands to its runtime, and how the runtime and a payload talk.
//!
//! ```text
//! RUNTIME    the runtime, linked here: EL1 only
//! CONFIG     the Config, with the seed and the identity filled in: EL1 only
//! PAYLOAD    the running payload, linked here and starting with its PayloadHeader
//! STAGING    a payload's file while it is verified, the boot image's first: EL1 only
//! SETTINGS   the payload's settings: read-only to it
//! then       the payload's workspace, up to the end of RAM
//! ```
//!
//! Virtual addresses equal guest-physical ones, at EL1 and EL0 alike.

use core::mem::offset_of;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::image::{Banks, Fill, MAX_IDENTITY, PAGE, Span, fill};
use crate::machine::RAM;
use crate::payload::{self, Name};
use crate::signed::PublicKey;
use crate::wire::Introduction;

/// The version of [`Config`].
pub const VERSION: u32 = 1;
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
    /// The watched domain has no agent to ask, so the reference is taken as soon as it runs.
    pub const REFERENCE_UNASKED: u64 = 1 << 1;
    /// A reference counts only once the hypervisor [enforces](crate::call::ENFORCE) the settings.
    pub const ENFORCE: u64 = 1 << 2;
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
    /// Milliseconds from the end of one check to the start of the next. For a scheduled monitor,
    /// their mean between the runs that it starts by itself.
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
    /// Zero in the image: see [`Config::FILLS`].
    pub seed: [u8; 32],
    /// Zero in the image: see [`Config::FILLS`].
    pub identity: [u8; MAX_IDENTITY],
}

impl Config {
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

/// The version of [`PayloadHeader`], [`Environment`] and [`call`].
pub const PAYLOAD_VERSION: u64 = 1;
/// Opens a [`PayloadHeader`].
pub const PAYLOAD_MAGIC: [u8; 8] = *b"BZPAYLOD";

/// The first bytes of a payload. Its fields are addresses, in rising order and inside [`PAYLOAD`].
///
/// Read-only data runs from the header to `code`, code from there to `data`, and writable data
/// from there to `end`. The runtime puts the stack at the top of [`PAYLOAD`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PayloadHeader {
    /// [`PAYLOAD_MAGIC`].
    pub magic: [u8; 8],
    /// [`PAYLOAD_VERSION`].
    pub version: u64,
    /// The first page of code.
    pub code: u64,
    /// Where the payload starts, at EL0, with the address of its [`Environment`] in `x0`.
    pub entry: u64,
    /// The first page of writable data.
    pub data: u64,
    /// The first page after the payload.
    pub end: u64,
    /// For its [`Manifest`](payload::Manifest).
    pub name: Name,
    /// Likewise.
    pub reference_format: u64,
}

/// The payload's stack. The page below it is never mapped.
pub const PAYLOAD_STACK: Span = Span::new(PAYLOAD.end() - (64 << 10), 64 << 10);

impl PayloadHeader {
    /// The header of a payload whose memory starts with `image`, if the runtime can run that.
    pub fn of(image: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(image).ok()?;
        let (code, data, end) = (header.code, header.data, header.end);
        ((header.magic, header.version) == (PAYLOAD_MAGIC, PAYLOAD_VERSION)
            && [
                PAYLOAD.start + PAGE,
                code,
                data,
                end,
                PAYLOAD_STACK.start - PAGE,
            ]
            .is_sorted()
            && (code | data | end).is_multiple_of(PAGE)
            && (code..data).contains(&header.entry)
            && image.len() as u64 <= end - PAYLOAD.start)
            .then_some(header)
    }
}

/// What a payload is told as it starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Environment {
    /// Its settings.
    pub settings: Span,
    /// Its workspace: zeros, or else as the payload that it replaces left it.
    pub workspace: Span,
    /// The watched domain's RAM in that domain's own addresses, then empty spans. It is mapped at
    /// [`WATCH_WINDOW`](crate::machine::WATCH_WINDOW).
    pub watched: [Span; Banks::CAPACITY],
    /// How many cores the watched domain has.
    pub cores: u64,
}

/// Calls from a payload to the runtime: `SVC #0`, with the function in `x0` and arguments from
/// `x1`. Results are in `x0` and `x1`, and every other register is kept. An unknown call is a finding.
pub mod call {
    /// Ends the job in hand, if any, and sleeps until there is another. Returns one of
    /// [`job`](super::job), and a secret random number to shuffle the work by, or 0 for none.
    pub const NEXT_JOB: u64 = 1;
    /// Reports a finding that ends the job: the watched domain's address in `x1`, and a
    /// [`Source`](crate::wire::Source) in `x2`.
    pub const REPORT: u64 = 2;
    /// Gives up, which is a finding. `x1` holds the line of source that panicked.
    pub const ABORT: u64 = 3;
    /// Returns 1 and the control register with index `x2` of the watched domain's core `x1`, or 0
    /// if that core is off. A core is sampled once in a job. Without the right, this is a finding.
    pub const REGISTER: u64 = 4;
    /// Adds the bytes of `x1` and `x2`, up to the first zero, to the [`Detail`](crate::detail::Detail)
    /// that the next [`FINDING`] or [`NOTICE`] takes.
    pub const DETAIL: u64 = 5;
    /// As [`REPORT`], with the detail. The job goes on.
    pub const FINDING: u64 = 6;
    /// Has the detail logged here and at the proxy. It is no finding.
    pub const NOTICE: u64 = 7;
    /// Returns the microseconds since some fixed moment.
    pub const TIME: u64 = 8;
}

/// Results of [`call::NEXT_JOB`].
pub mod job {
    /// The watched domain has booted afresh and is still trusted: record what it should hold.
    pub const TAKE_REFERENCE: u64 = 1;
    /// Check all of it against the reference.
    pub const CHECK: u64 = 2;
}
