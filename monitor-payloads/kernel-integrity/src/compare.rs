//! Compares pages with their copies, and judges the words that differ.
//!
//! Linux may write a word at any moment, so a word is judged by one load of it, never by two.

use core::fmt;
use core::iter::zip;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::integrity::{Judgement, KPROBE, PatchTable};
use bartizan_payload::{PAGE, RUN, are_equal};
use zerocopy::{FromBytes, IntoBytes};

/// A page, in 64-bit units.
pub type Page = [u64; PAGE as usize / 8];
/// The number of pages that keep together in a sweep's secret order. To shuffle single pages would
/// add 6% to a sweep.
pub const BATCH: usize = 32;

/// The numbers of the pages in one batch, out of `count` pages.
pub fn batch(number: usize, count: usize) -> Range<usize> {
    number * BATCH..count.min((number + 1) * BATCH)
}

/// A word of code, or a unit of data, that does not hold what it did.
#[derive(Clone, Copy)]
pub struct Change {
    pub offset: u32,
    pub expected: u64,
    pub found: u64,
}

impl Change {
    /// The offset of the first byte that differs.
    pub fn first_byte(self) -> u64 {
        u64::from(self.offset + (self.expected ^ self.found).trailing_zeros() % 64 / 8)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A hook that was there at the baseline has no earlier value.
        if self.expected == self.found {
            return write!(f, "found {:#x}, as at the reference", self.found);
        }
        write!(f, "expected {:#x}, found {:#x}", self.expected, self.found)
    }
}

/// The first change of each kind.
#[derive(Default)]
pub struct Changes {
    pub illegal: Option<Change>,
    /// By feature.
    pub uses: [Option<Change>; 4],
}

impl Changes {
    /// What is wrong with, or in use in, a copy that has just been made.
    pub fn already_in(copy: &[Page], patches: PatchTable) -> Self {
        let words = <[u32]>::ref_from_bytes(copy.as_bytes()).unwrap_or_default();
        let code = words.iter().take(patches.code_size as usize / 4);
        let probes = zip((0..).step_by(4), code).filter(|(_, word)| **word == KPROBE);
        let sites = patches.sites.iter().map(|site| site.offset);
        let mut changes = Self::default();
        for offset in sites.chain(probes.map(|(offset, _)| offset)) {
            if let Some(&word) = words.get(offset as usize / 4) {
                changes.judge(offset, word, word, patches);
            }
        }
        changes
    }

    /// Adds the changes in the page with this `number`. Returns whether there are any by now.
    pub fn compare(
        &mut self,
        number: usize,
        live: &[AtomicU64],
        copy: &mut Page,
        patches: &PatchTable,
    ) -> bool {
        let start = number as u32 * PAGE as u32;
        let mut nearby = None;
        let live = live.as_chunks::<RUN>().0;
        let copy = copy.as_chunks_mut::<RUN>().0;
        let mut index = 0;
        while let Some(equal) = first_difference(&live[index..], &copy[index..]) {
            index += equal;
            let patches = *nearby.get_or_insert_with(|| patches.within(start, PAGE as u32));
            let offset = start + (8 * RUN * index) as u32;
            self.judge_run(offset, &live[index], &mut copy[index], patches);
            index += 1;
        }
        self.illegal.is_some() || self.uses.iter().any(Option::is_some)
    }

    fn judge_run(
        &mut self,
        start: u32,
        live: &[AtomicU64; RUN],
        copy: &mut [u64; RUN],
        patches: PatchTable,
    ) {
        for (index, (live, copy)) in zip(live, copy).enumerate() {
            let found = live.load(Relaxed);
            if found == *copy {
                continue;
            }
            let offset = start + 8 * index as u32;
            if offset >= patches.code_size {
                let expected = *copy;
                self.illegal.get_or_insert(Change {
                    offset,
                    expected,
                    found,
                });
                continue;
            }
            for half in [0, 32] {
                let recorded = (*copy >> half) as u32;
                let found = (found >> half) as u32;
                if recorded != found
                    && self.judge(offset + half / 8, recorded, found, patches)
                        == Judgement::Uncovered
                {
                    // This is the first sight of the instruction, so it is no refresh.
                    *copy ^= u64::from(recorded ^ found) << half;
                }
            }
        }
    }

    /// Notes what the word at `offset` holds.
    pub fn judge(
        &mut self,
        offset: u32,
        recorded: u32,
        found: u32,
        patches: PatchTable,
    ) -> Judgement {
        let judgement = patches.judge(offset, recorded, found);
        let (first, expected) = match judgement {
            // `lsm_hooks` finds out what is attached.
            Judgement::Legal | Judgement::Hooked | Judgement::Uncovered => return judgement,
            Judgement::Uses(feature) => (&mut self.uses[feature as usize], recorded),
            Judgement::Illegal { expected } => (&mut self.illegal, expected),
        };
        first.get_or_insert(Change {
            offset,
            expected: expected.into(),
            found: found.into(),
        });
        judgement
    }
}

/// A sweep spends its time here.
#[inline(always)]
fn first_difference(live: &[[AtomicU64; RUN]], copy: &[[u64; RUN]]) -> Option<usize> {
    zip(live, copy).position(|(live, copy)| !are_equal(live, copy))
}
