//! A paged domain: how the boot image describes it, what its worker sees, and its counters.
//!
//! Such a domain's [`ram`](crate::image::Domain::ram) is its backing store, which it never maps.
//! Its pages are numbered from the start of that RAM.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::mapping::Pins;
use crate::base::{PAGE, Span};

/// The most pages that one instruction can need at once: its own bytes and its data can each
/// straddle two pages, and each of those four is found through four levels of tables.
pub const PAGES_AT_ONCE: u64 = 20;
/// The fewest unpinned pages in a pool. The rest of them are the replacement policy's to work with.
pub const MIN_FRAMES: u64 = PAGES_AT_ONCE + 4;

/// The bytes of a page's digest, or of its tag and version.
pub const RECORD_BYTES: u64 = 32;
/// The bytes that say where a page is.
pub const PAGE_ENTRY_BYTES: u64 = 8;
/// The bytes that say what a frame holds.
pub const FRAME_ENTRY_BYTES: u64 = 16;

/// How a domain is paged. All zeros if it is not.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Paging {
    /// Physical memory for all that must be out of the store's reach, divided as [`Local`] says.
    pub local: Span,
    /// How many pages of the pool are not pinned.
    pub frames: u64,
    /// The ranges that stay resident, in rising order, and where each is in the pool.
    pub pins: Pins,
    /// The [`worker`], as offsets from the start of the image.
    pub worker: Span,
    /// A [`Primitive`].
    pub primitive: u32,
    /// A [`Policy`].
    pub policy: u32,
}

/// The parts of [`Paging::local`], in order. Each is whole pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// The frames, then the pinned pages.
    pub pool: Span,
    /// The worker's stack, which holds the key.
    pub stack: Span,
    /// A record for each page, kept by the worker.
    pub records: Span,
    /// An entry for each page and each frame, kept by the hypervisor.
    pub entries: Span,
}

impl Local {
    /// The parts from `start` on, for a domain with `memory` bytes and a pool of `pool` bytes.
    pub fn new(start: u64, memory: u64, pool: u64) -> Self {
        let pages = memory / PAGE;
        let mut next = start;
        let mut take = |bytes: u64| {
            let span = Span::new(next, bytes.div_ceil(PAGE).saturating_mul(PAGE));
            next = span.end();
            span
        };
        Self {
            pool: take(pool),
            stack: take(worker::STACK.size),
            records: take(pages * RECORD_BYTES),
            entries: take(pages * PAGE_ENTRY_BYTES + pool / PAGE * FRAME_ENTRY_BYTES),
        }
    }

    /// The range that covers all the parts.
    pub fn whole(&self) -> Span {
        Span::new(self.pool.start, self.entries.end() - self.pool.start)
    }

    /// An upper bound on the translation tables that paging adds to a domain with `memory` bytes:
    /// its own down to single pages, and its worker's.
    pub fn table_bytes(&self, memory: u64) -> u64 {
        let in_pages = |bytes: u64| bytes.div_ceil(2 << 20) + bytes.div_ceil(1 << 30) + 2;
        let root = 1;
        let program = 2;
        let stack = 2;
        let local = in_pages(self.pool.size) + in_pages(self.records.size);
        (2 * in_pages(memory) + root + program + stack + local) * PAGE
    }
}

/// What protects pages in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Primitive {
    /// A SHA-256 digest.
    Sha256 = 1,
    /// A BLAKE2b digest of 256 bits.
    Blake2b = 2,
    /// AES-256-GCM.
    AesGcm = 3,
    /// ChaCha20-Poly1305.
    ChaCha20Poly1305 = 4,
    /// A Poly1305 tag: that of ChaCha20-Poly1305, with the page as associated data.
    Poly1305 = 5,
}

impl Primitive {
    /// Every primitive.
    pub const ALL: [Self; 5] = [
        Self::Sha256,
        Self::Blake2b,
        Self::AesGcm,
        Self::ChaCha20Poly1305,
        Self::Poly1305,
    ];

    /// Decodes [`Paging::primitive`].
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|known| *known as u32 == code)
    }

    /// Whether it keeps pages secret.
    pub fn seals(self) -> bool {
        matches!(self, Self::AesGcm | Self::ChaCha20Poly1305)
    }
}

/// Which page gives up its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Policy {
    /// Roughly the one that was used least recently.
    Lru = 1,
    /// A newly loaded page, unless a long-resident one has gone unused for longer than it did.
    ScanResistant = 2,
}

impl Policy {
    /// Every replacement policy.
    pub const ALL: [Self; 2] = [Self::Lru, Self::ScanResistant];

    /// Decodes [`Paging::policy`].
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|known| *known as u32 == code)
    }
}

/// What a paged domain has cost since it last booted.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Statistics {
    /// Pages brought into the pool.
    pub faults: u64,
    /// Faults on a page that was in the pool already: a first write, or a use that was watched for.
    pub minor_faults: u64,
    /// Pages that gave up their frames.
    pub evictions: u64,
    /// Evicted pages that were dirty.
    pub write_backs: u64,
    /// The most time that the pager has spent on one fault, in ticks of the counter.
    pub worst_ticks: u64,
    /// The counter's ticks in a second.
    pub frequency: u64,
}

/// The program that does a paged domain's cryptography, at EL1 in an address space of its own.
///
/// It is a flat binary with no variables. It starts with its MMU off and all memory cacheable, a
/// [`Primitive`] in `x0` and a key in `x1` to `x4`. It calls [`READY`](worker::READY) whenever it
/// has nothing to do. It flushes a frame from the data caches before and after its job.
pub mod worker {
    use crate::base::Span;

    /// Its vectors, and its code after them.
    pub const PROGRAM: Span = Span::new(0x20_0000, 0x20_0000);
    /// Its first instruction.
    pub const ENTRY: u64 = PROGRAM.start + 0x800;
    /// Its stack.
    pub const STACK: Span = Span::new(0x80_0000, 0x4000);
    /// Each page's record.
    pub const RECORDS: u64 = 0x10_0000_0000;
    /// Each frame.
    pub const FRAMES: u64 = 0x20_0000_0000;
    /// Each page's place in the store.
    pub const STORE: u64 = 0x40_0000_0000;

    /// The HVC that ends a job, with [`INTACT`] in `x0` if it went well. It returns with the next:
    /// a frame in `x0`, the page to write back from it in `x1`, and the page to load in `x2`.
    pub const READY: u16 = 1;
    /// The HVC of its interrupt vectors. It never acknowledges an interrupt: they are the guest's.
    pub const INTERRUPTED: u16 = 2;
    /// The HVC of its other vectors, and of a panic.
    pub const FAILED: u16 = 3;

    /// The frame holds what it should.
    pub const INTACT: u64 = 1;
    /// In a job: nothing to write back, or zeros to load.
    pub const NO_PAGE: u64 = u64::MAX;
}
