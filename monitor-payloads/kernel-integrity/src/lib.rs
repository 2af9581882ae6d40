//! Watches Linux's code and read-only data.
//!
//! The reference is a private copy, since comparing costs a fiftieth of hashing and tells which
//! byte changed. It is never refreshed: a word that differs from it is judged against the values
//! that its site may hold, and most words are no site at all.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

use core::cmp::min_by_key;
use core::iter::zip;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::image::PAGE;
use bartizan_abi::monitor::integrity::{Header, MAGIC, Site, VERSION};
use bartizan_payload::{Finding, Memory, Payload, Source, Span, Watched};
use zerocopy::FromBytes;

#[cfg(test)]
mod tests;

/// The number of 64-bit units in a page.
const UNITS: usize = PAGE as usize / 8;
/// The number of units that are compared without a branch.
const RUN: usize = 8;

/// The payload.
pub struct KernelIntegrity<'a> {
    kernel: Kernel<'a>,
    reference: &'a mut [[u64; UNITS]],
}

impl<'a> Payload<'a> for KernelIntegrity<'a> {
    const NAME: &'static str = "kernel-integrity";

    fn new(settings: &'a [u8], workspace: &'a mut [u64]) -> Option<Self> {
        let kernel = Kernel::parse(settings)?;
        let pages = (kernel.header.watched.size / PAGE) as usize;
        let reference = workspace.as_chunks_mut().0.get_mut(..pages)?;
        Some(Self { kernel, reference })
    }

    fn take_reference(&mut self, memory: &impl Watched) -> Result<(), Finding> {
        for (number, copy) in self.reference.iter_mut().enumerate() {
            for (copy, live) in copy.iter_mut().zip(self.kernel.page(memory, number)?) {
                *copy = live.load(Relaxed);
            }
        }
        // Thousands of sound sites also show that this is the kernel that the settings describe.
        let units = self.reference.as_flattened();
        self.kernel.sites.iter().try_for_each(|site| {
            let word = words(units[site.offset as usize / 8])[site.offset as usize / 4 % 2];
            self.kernel.judge(site.offset.into(), site.legal, word)
        })
    }

    fn check(&mut self, memory: &impl Watched) -> Result<(), Finding> {
        for number in memory.order(self.reference.len()) {
            let (live, copy) = (self.kernel.page(memory, number)?, &self.reference[number]);
            if differs(live, copy) {
                self.kernel.judge_page(number as u64 * PAGE, live, copy)?;
            }
        }
        Ok(())
    }
}

/// Where a sweep spends its time, so it takes one branch for each run.
fn differs(live: &[AtomicU64], copy: &[u64; UNITS]) -> bool {
    let mut bits = 0;
    for (live, copy) in zip(live.as_chunks::<RUN>().0, copy.as_chunks::<RUN>().0) {
        for (live, copy) in zip(live, copy) {
            bits |= live.load(Relaxed) ^ copy;
        }
    }
    bits != 0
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

    /// Judges each word that differs from the reference in the page at offset `start`.
    fn judge_page(&self, start: u64, live: &[AtomicU64], copy: &[u64]) -> Result<(), Finding> {
        for (index, (live, &recorded)) in zip(live, copy).enumerate() {
            let found = live.load(Relaxed);
            if found == recorded {
                continue;
            }
            for (half, (found, recorded)) in zip(words(found), words(recorded)).enumerate() {
                let offset = start + (8 * index + 4 * half) as u64;
                let legal = self.site(offset).map_or([recorded; 2], |site| site.legal);
                self.judge(offset, legal, found)?;
            }
        }
        Ok(())
    }

    fn site(&self, offset: u64) -> Option<&Site> {
        let key = |site: &Site| u64::from(site.offset);
        Some(&self.sites[self.sites.binary_search_by_key(&offset, key).ok()?])
    }

    /// Accepts a legal word. Otherwise names its first byte that differs from the legal value that
    /// it most resembles.
    fn judge(&self, offset: u64, legal: [u32; 2], found: u32) -> Result<(), Finding> {
        if legal.contains(&found) {
            return Ok(());
        }
        let wrong = min_by_key(legal[0] ^ found, legal[1] ^ found, |bits| bits.count_ones());
        let offset = offset + u64::from(wrong.trailing_zeros() / 8);
        let source = if offset < self.header.code_size {
            Source::KERNEL_CODE
        } else {
            Source::KERNEL_DATA
        };
        let address = self.header.watched.start + offset;
        Err(Finding { source, address })
    }
}
