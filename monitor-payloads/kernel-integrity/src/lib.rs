//! Watches Linux's code and read-only data.
//!
//! The reference is a private copy, since comparing costs a fiftieth of hashing and tells which
//! byte changed. It is never refreshed: a word that differs from it is judged against the values
//! that its site may hold, and most words are no site at all.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::image::PAGE;
use bartizan_abi::monitor::integrity::{Header, MAGIC, Site, VERSION};
use bartizan_payload::{Finding, Memory, Payload, Source, Span};
use zerocopy::FromBytes;

#[cfg(test)]
mod tests;

/// The number of 64-bit units in a page.
const UNITS: usize = PAGE as usize / 8;
/// The number of units that are compared without a branch.
const RUN: usize = 32;

/// The payload.
pub struct KernelIntegrity<'a> {
    kernel: Kernel<'a>,
    reference: &'a mut [[u64; UNITS]],
}

impl<'a> Payload<'a> for KernelIntegrity<'a> {
    fn new(settings: &'a [u8], workspace: &'a mut [u64]) -> Option<Self> {
        let kernel = Kernel::parse(settings)?;
        let pages = (kernel.header.watched.size / PAGE) as usize;
        let reference = workspace.as_chunks_mut().0.get_mut(..pages)?;
        Some(Self { kernel, reference })
    }

    fn take_reference(&mut self, memory: &impl Memory) -> Result<(), Finding> {
        for (number, copy) in self.reference.iter_mut().enumerate() {
            for (copy, live) in copy.iter_mut().zip(self.kernel.page(memory, number)?) {
                *copy = live.load(Relaxed);
            }
        }
        // Thousands of sound sites also show that this is the kernel that the settings describe.
        let units = self.reference.as_flattened();
        self.kernel.sites.iter().try_for_each(|site| {
            let word = words(units[site.offset as usize / 8])[site.offset as usize / 4 % 2];
            self.kernel.judge(site.offset.into(), &site.legal, word)
        })
    }

    fn check(&mut self, memory: &impl Memory) -> Result<(), Finding> {
        for (number, copy) in self.reference.iter().enumerate() {
            let live = self.kernel.page(memory, number)?.as_chunks::<RUN>().0;
            for (run, (live, copy)) in live.iter().zip(copy.as_chunks().0).enumerate() {
                if differs(live, copy) {
                    let offset = (number * UNITS + run * RUN) as u64 * 8;
                    self.kernel.judge_changes(offset, live, copy)?;
                }
            }
        }
        Ok(())
    }
}

fn differs(live: &[AtomicU64; RUN], copy: &[u64; RUN]) -> bool {
    let pairs = live.iter().zip(copy);
    pairs.fold(0, |bits, (live, copy)| bits | live.load(Relaxed) ^ copy) != 0
}

/// The two instruction-sized words of a unit, in address order.
fn words(unit: u64) -> [u32; 2] {
    [unit as u32, (unit >> 32) as u32]
}

/// Settings that have been checked: whole pages, with sites that are aligned, sorted and inside.
struct Kernel<'a> {
    header: Header,
    sites: &'a [Site],
}

impl<'a> Kernel<'a> {
    fn parse(settings: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(settings).ok()?;
        let sites = <[Site]>::ref_from_bytes_with_elems(rest, header.sites as usize).ok()?;
        let Span { start, size } = header.watched;
        let placed = |site: &Site| site.offset.is_multiple_of(4) && u64::from(site.offset) < size;
        let sound = (header.magic, header.version) == (MAGIC, VERSION)
            && (start | size).is_multiple_of(PAGE)
            && start.checked_add(size) > Some(start)
            && sites.iter().all(placed)
            && sites.is_sorted_by(|a, b| a.offset < b.offset);
        sound.then_some(Self { header, sites })
    }

    fn page<'m>(&self, memory: &'m impl Memory, number: usize) -> Result<&'m [AtomicU64], Finding> {
        let address = self.header.watched.start + number as u64 * PAGE;
        memory.read(Span::new(address, PAGE)).ok_or(Finding {
            source: Source::PAYLOAD,
            address,
        })
    }

    /// Judges each word at `start` onwards that differs from the reference.
    #[cold]
    fn judge_changes(&self, start: u64, live: &[AtomicU64], copy: &[u64]) -> Result<(), Finding> {
        let found = live.iter().flat_map(|unit| words(unit.load(Relaxed)));
        let recorded = copy.iter().copied().flat_map(words);
        for (offset, (found, recorded)) in (start..).step_by(4).zip(found.zip(recorded)) {
            if found != recorded {
                let site = self
                    .sites
                    .binary_search_by_key(&offset, |site| site.offset.into());
                let legal = site.map_or([recorded; 2], |index| self.sites[index].legal);
                self.judge(offset, &legal, found)?;
            }
        }
        Ok(())
    }

    /// Accepts a legal word. Otherwise names its first byte that differs from the legal value that
    /// it most resembles.
    fn judge(&self, offset: u64, legal: &[u32], found: u32) -> Result<(), Finding> {
        let differences = legal.iter().map(|legal| legal ^ found);
        let fewest = differences.min_by_key(|bits| bits.count_ones());
        let offset = match fewest {
            Some(0) => return Ok(()),
            Some(bits) => offset + u64::from(bits.trailing_zeros() / 8),
            None => offset,
        };
        let source = if offset < self.header.code_size {
            Source::KERNEL_CODE
        } else {
            Source::KERNEL_DATA
        };
        let address = self.header.watched.start + offset;
        Err(Finding { source, address })
    }
}
