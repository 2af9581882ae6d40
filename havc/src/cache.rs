//! One core's access vector cache: a fixed, direct-mapped table.
//!
//! A multiplicative hash stands in for the hardware's content-addressed memory. It only picks the
//! entry, whose whole key is then compared. One core alone writes a cache, so nothing here locks or
//! orders; the words are atomic so that other cores can read the counters.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::class::{Class, Permission};
use crate::table::{Decision, Type};

/// Stands for a source or a target in a cache's key.
///
/// The system's own objects have fixed labels, which each policy maps to its types by name. So they
/// need no relabelling when the policy changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u16);

impl Label {
    /// How many fixed labels there can be.
    pub const FIXED: usize = 256;

    /// The label that stands for `of` until the policy changes.
    pub const fn of(of: Type) -> Self {
        Self(of.0.saturating_add(Self::FIXED as u16))
    }
}

/// A [`Decision`] in two bits for each permission: whether to refuse, and whether to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector(u64);

impl Vector {
    const LOGGED: u32 = 32;

    /// The permissions that are not refused.
    pub const fn allowed(self) -> u32 {
        !self.0 as u32
    }

    /// Whether the action may go ahead.
    pub const fn allows(self, permission: Permission) -> bool {
        self.allowed() & permission.mask() != 0
    }

    /// Whether the outcome has to be logged.
    pub const fn logs(self, permission: Permission) -> bool {
        (self.0 >> Self::LOGGED) as u32 & permission.mask() != 0
    }
}

impl From<Decision> for Vector {
    fn from(Decision { masks, permissive }: Decision) -> Self {
        let refused = if permissive { 0 } else { !masks.allow };
        let logged = masks.allow & masks.audit_allow | !masks.allow & !masks.dont_audit;
        Self(u64::from(logged) << Self::LOGGED | u64::from(refused))
    }
}

/// What a cache has done since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Lookups that it answered.
    pub hits: u64,
    /// Lookups that went to the table.
    pub misses: u64,
    /// Entries that another key displaced.
    pub evictions: u64,
}

/// A source, a target and a class, whole.
#[derive(Clone, Copy)]
pub(crate) struct Key(u64);

impl Key {
    /// Equal to no key.
    const EMPTY: u64 = u64::MAX;

    /// `source` is a label, widened.
    #[inline(always)]
    pub fn new(source: u32, target: Label, class: Class) -> Self {
        // Each field that ends at the top of a register goes in with one instruction.
        let labels = source | u32::from(target.0) << 16;
        Self(u64::from(labels) | u64::from(class.0) << 56)
    }

    pub fn parts(self) -> (Label, Label, Class) {
        let source = Label(self.0 as u16);
        let target = Label((self.0 >> 16) as u16);
        (source, target, Class((self.0 >> 56) as u8))
    }
}

struct Entry {
    key: AtomicU64,
    vector: AtomicU64,
}

/// One core's cache. It shares no cache line with another's.
#[repr(C, align(64))]
pub struct Cache {
    /// Beside `mask`, where one instruction loads both; as a constant it would take four.
    multiplier: u64,
    /// One less than the number of entries in use, or 0 if none are.
    mask: u64,
    hits: AtomicU64,
    misses: AtomicU64,
    evictions: AtomicU64,
    /// The sequence number of the policy that every entry came from.
    sequence: AtomicUsize,
    /// That policy's classes that guests may ask about.
    served: AtomicU64,
    entries: [Entry; Self::MAX_ENTRIES],
}

#[inline(always)]
fn count(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
}

impl Cache {
    /// The most entries.
    pub const MAX_ENTRIES: usize = 256;
    /// The numbers of entries that a cache can have. With none, every lookup misses.
    pub const SIZES: [usize; 5] = [0, 32, 64, 128, Self::MAX_ENTRIES];
    /// 2^64 over the golden ratio, which spreads nearby keys evenly.
    const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

    /// An empty cache, if `entries` is one of [`Self::SIZES`].
    pub fn new(entries: usize) -> Option<Self> {
        Self::SIZES.contains(&entries).then(|| Self {
            multiplier: Self::MULTIPLIER,
            mask: entries.saturating_sub(1) as u64,
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
            evictions: AtomicU64::new(0),
            sequence: AtomicUsize::new(0),
            served: AtomicU64::new(0),
            entries: core::array::from_fn(|_| Entry {
                key: AtomicU64::new(Key::EMPTY),
                vector: AtomicU64::new(0),
            }),
        })
    }

    /// Its counters. Any core may ask.
    pub fn counters(&self) -> Counters {
        Counters {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            evictions: self.evictions.load(Relaxed),
        }
    }

    /// The sequence number of the policy that it answers for. Any core may ask.
    pub fn sequence(&self) -> usize {
        self.sequence.load(Acquire)
    }

    /// Whether that policy defines `class` for guests to ask about.
    pub fn serves(&self, class: Class) -> bool {
        let served = self.served.load(Relaxed).checked_shr(class.0.into());
        served.is_some_and(|bits| bits & 1 != 0)
    }

    #[inline(always)]
    fn entry(&self, key: Key) -> &Entry {
        let hash = key.0.wrapping_mul(self.multiplier) >> (u64::BITS - Self::MAX_ENTRIES.ilog2());
        &self.entries[(hash & self.mask) as usize]
    }

    #[inline(always)]
    pub(crate) fn find(&self, key: Key) -> Option<Vector> {
        let entry = self.entry(key);
        (entry.key.load(Relaxed) == key.0).then(|| {
            count(&self.hits);
            Vector(entry.vector.load(Relaxed))
        })
    }

    /// Records a miss and its answer. It stays a function so that its instructions can be counted.
    #[inline(never)]
    pub(crate) fn insert(&self, key: Key, vector: Vector) {
        count(&self.misses);
        if self.mask == 0 {
            return;
        }
        let entry = self.entry(key);
        if entry.key.load(Relaxed) != Key::EMPTY {
            count(&self.evictions);
        }
        entry.key.store(key.0, Relaxed);
        entry.vector.store(vector.0, Relaxed);
    }

    /// Forgets every entry, and answers for the policy with that sequence number from now on.
    #[cold]
    pub(crate) fn flush(&self, sequence: usize, served: u64) {
        for entry in &self.entries {
            entry.key.store(Key::EMPTY, Relaxed);
        }
        self.served.store(served, Relaxed);
        self.sequence.store(sequence, Release);
    }
}
