//! What has been listed already: a hash table of fixed size, so that nothing is listed twice.
//!
//! It never has a key that was not added, or that has been forgotten. A search reads at most 29
//! slots, whatever the keys are. A key that finds all of its slots taken is left out, and is then
//! listed again: chosen digests can cost room in the list, but cannot hide an entry.

use bartizan_abi::image::Span;
use bartizan_abi::measure::Digest;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;

/// What a key is. Keys of different kinds never match.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The digest of a program that was judged, and allowed.
    Admitted,
    /// The digest of a file that was not judged.
    Unjudged,
    /// The hash of a whole entry, with its name.
    Entry,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    key: [u64; 4],
    /// Zero if the slot has never been used.
    tag: u64,
}

/// The table, which is searched by open addressing.
pub struct Index {
    slots: Span,
    /// The tag of each [`Kind`]. No tag is used twice, so a new one forgets a kind at once.
    tags: [u64; 3],
}

impl Index {
    /// An empty one, in the whole pages of `slots`.
    pub fn new(memory: &impl PhysicalMemory, slots: Span) -> Self {
        memory.zero(slots);
        let tags = [1, 2, 3];
        Self { slots, tags }
    }

    /// The slot that has `key`, or else one that could take it.
    #[inline(never)]
    pub fn find(
        &self,
        memory: &impl PhysicalMemory,
        kind: Kind,
        key: &Digest,
    ) -> Result<PhysAddr, Option<PhysAddr>> {
        const SLOT: u64 = size_of::<Slot>() as u64;
        let words: [u64; 4] = transmute!(*key);
        let mut free = None;
        // A key is a hash already, so any four of its bytes choose a slot.
        for &bytes in key.array_windows() {
            let number = u64::from(u32::from_le_bytes(bytes)) % (self.slots.size / SLOT);
            let at = PhysAddr(self.slots.start + number * SLOT);
            let mut slot = Slot::new_zeroed();
            memory.read(at, slot.as_mut_bytes());
            // Comparing the arrays would call `memcmp`, which goes a byte at a time.
            if slot.tag == self.tags[kind as usize] && slot.key.into_iter().eq(words) {
                return Ok(at);
            }
            free = free.or((!self.tags.contains(&slot.tag)).then_some(at));
            if slot.tag == 0 {
                break;
            }
        }
        Err(free)
    }

    /// Puts `key` in the free slot that [`Self::find`] gave for it.
    pub fn add(&self, memory: &impl PhysicalMemory, free: PhysAddr, kind: Kind, key: Digest) {
        let tag = self.tags[kind as usize];
        let key = transmute!(key);
        memory.write(free, Slot { key, tag }.as_bytes());
    }

    /// Forgets one key. Its slot stays marked as used, since a search may have to go past it.
    pub fn remove(&self, memory: &impl PhysicalMemory, kind: Kind, key: Digest) {
        if let Ok(at) = self.find(memory, kind, &key) {
            memory.write(at, &[u8::MAX; size_of::<Slot>()]);
        }
    }

    /// Forgets every key of a kind.
    pub fn clear(&mut self, kind: Kind) {
        self.tags[kind as usize] += self.tags.len() as u64;
    }
}
