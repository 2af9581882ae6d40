//! An arena for copies of code and constants that lie outside the Image, in what is left of the workspace.
//!
//! The arena is divided into blocks, each of which starts with its size, and is allocated first-fit.
//! An update can replace the payload between any two instructions, so every change takes effect with a
//! single store to such a size.

use core::sync::atomic::{Ordering, compiler_fence};
use core::{iter, mem};

use bartizan_abi::integrity::{ModuleName, Site};
use bartizan_module_digest::{Layout, Region};
use bartizan_payload::{PAGE, Span, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::compare::Page;
use crate::linux::Linux;
use crate::modules::MAX_MODULES;

/// The bytes that copies leave free, so that every module can at least have a header.
pub const RESERVE: usize = MAX_MODULES * (SIZE_WORD + size_of::<ItemHeader>());
/// A block opens with its size. The first that has none is free, and takes the rest.
const SIZE_WORD: usize = size_of::<u64>();
/// In the size of a block that holds an item.
const IN_USE: u64 = 1;

/// Opens an item. Room for its sites follows, then its sealed pages, and then its other pages.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ItemHeader {
    /// The address of the module's structure, or 0 for what BPF had compiled by the baseline.
    pub module: u64,
    /// Tells this load of the module from any other at the same address.
    pub instance: u64,
    pub name: ModuleName,
    /// Its regions are whole pages.
    pub layout: Layout,
    pub tracers: [i64; 4],
    /// How many sites there is room for.
    pub site_capacity: u64,
    /// How many of those are in use.
    pub sites: u64,
    /// How many pages of code and constants are copied: all, or none.
    pub pages: u64,
    /// How many sealed pages there is room for: all, or none.
    pub sealed_pages: u64,
    /// 1 once those have been copied.
    pub is_sealed: u8,
    /// 1 if there was no room for its sites and sealed pages, without which it cannot be checked.
    pub is_bare: u8,
    /// 1 if its copy differs from its file.
    pub differs: u8,
    pub padding: [u8; 5],
}

impl ItemHeader {
    pub fn text(&self) -> Span {
        self.layout.regions[Region::Code as usize]
    }

    pub fn constants(&self) -> Span {
        self.layout.regions[Region::Constants as usize]
    }

    pub fn sealed(&self) -> Span {
        self.layout.regions[Region::Sealed as usize]
    }

    /// The size of its item's block.
    fn size(&self) -> usize {
        let sites = (self.site_capacity as usize).saturating_mul(size_of::<Site>());
        let pages = ((self.pages + self.sealed_pages) as usize).saturating_mul(size_of::<Page>());
        (SIZE_WORD + size_of::<Self>())
            .saturating_add(sites)
            .saturating_add(pages)
    }
}

pub struct Item<'a> {
    pub header: &'a mut ItemHeader,
    pub sites: &'a mut [Site],
    pub sealed: &'a mut [Page],
    /// Its code, and then its constants.
    pub pages: &'a mut [Page],
}

impl<'a> Item<'a> {
    fn of(block: &'a mut [u8]) -> Option<Self> {
        let (header, rest) = ItemHeader::mut_from_prefix(block.get_mut(SIZE_WORD..)?).ok()?;
        let (sites, rest) =
            <[Site]>::mut_from_prefix_with_elems(rest, header.site_capacity as _).ok()?;
        let (sealed, rest) =
            <[Page]>::mut_from_prefix_with_elems(rest, header.sealed_pages as _).ok()?;
        let (pages, _) = <[Page]>::mut_from_prefix_with_elems(rest, header.pages as _).ok()?;
        Some(Self {
            header,
            sites,
            sealed,
            pages,
        })
    }

    /// Fills its pages from the kernel.
    pub fn copy(&mut self, linux: &Linux<impl Watched>) -> Option<()> {
        let text = self.header.text();
        let (code, constants) = self
            .pages
            .split_at_mut(self.pages.len().min((text.size / PAGE) as usize));
        copy(linux, text, code)?;
        copy(linux, self.header.constants(), constants)
    }
}

/// Fills `pages` from the start of `span`.
pub fn copy(linux: &Linux<impl Watched>, span: Span, pages: &mut [Page]) -> Option<()> {
    for (number, page) in pages.iter_mut().enumerate() {
        for (copy, live) in page.iter_mut().zip(linux.page(span, number)?) {
            *copy = live.load(Ordering::Relaxed);
        }
    }
    Some(())
}

pub struct Arena<'a>(pub &'a mut [u8]);

impl Arena<'_> {
    pub fn clear(&mut self) {
        set_size(self.0, 0);
    }

    /// Each block, and whether it is in use.
    fn blocks(&mut self) -> impl Iterator<Item = (&mut [u8], bool)> {
        let mut rest = &mut *self.0;
        iter::from_fn(move || {
            let (size_word, _) = u64::read_from_prefix(rest).ok()?;
            let size = match (size_word & !IN_USE) as usize {
                0 => rest.len(),
                size => size,
            };
            let block;
            (block, rest) = mem::take(&mut rest).split_at_mut_checked(size)?;
            Some((block, size_word & IN_USE != 0))
        })
    }

    pub fn items(&mut self) -> impl Iterator<Item = Item<'_>> {
        let used = self.blocks().filter(|(_, is_used)| *is_used);
        used.filter_map(|(block, _)| Item::of(block))
    }

    /// Where the first free range of at least `size` bytes starts, and its length.
    fn find_free(&mut self, size: usize) -> Option<(usize, usize)> {
        let mut start = 0;
        let mut end = 0;
        for (block, is_used) in self.blocks() {
            end += block.len();
            if is_used {
                start = end;
            } else if end - start >= size {
                return Some((start, end - start));
            }
        }
        None
    }

    /// Adds an item, unless `fill` fails. If a copy does not fit, the item has no pages. If not even
    /// the rest fits, it is [bare](ItemHeader::is_bare).
    pub fn add(
        &mut self,
        mut header: ItemHeader,
        fill: impl FnOnce(Item) -> Option<()>,
    ) -> Option<()> {
        header.pages = (header.text().size + header.constants().size) / PAGE;
        header.sealed_pages = header.sealed().size / PAGE;
        let limit = self.0.len().saturating_sub(RESERVE);
        let mut fit = |header: &ItemHeader, limit| {
            let first = self.find_free(header.size());
            first.filter(|(start, _)| start + header.size() <= limit)
        };
        // A module can be checked without a copy, so a quarter is kept for those that come later.
        let limit_of_copies = if header.module == 0 {
            limit
        } else {
            limit - limit / 4
        };
        let (start, length) = fit(&header, limit_of_copies)
            .or_else(|| {
                header.pages = 0;
                fit(&header, limit)
            })
            .or_else(|| {
                (header.site_capacity, header.sealed_pages, header.is_bare) = (0, 0, 1);
                fit(&header, usize::MAX)
            })?;
        let free = &mut self.0[start..][..length];
        set_size(free, length as u64);
        let (block, rest) = free.split_at_mut(header.size());
        header.write_to_prefix(&mut block[SIZE_WORD..]).ok()?;
        fill(Item::of(block)?)?;
        set_size(rest, rest.len() as u64);
        set_size(block, block.len() as u64 | IN_USE);
        Some(())
    }

    /// Removes the items that are not to be kept.
    pub fn retain(&mut self, mut keep: impl FnMut(&ItemHeader) -> bool) {
        for (block, is_used) in self.blocks() {
            if is_used && Item::of(block).is_some_and(|item| !keep(item.header)) {
                set_size(block, block.len() as u64);
            }
        }
    }
}

/// Writes the size at the start of `block`, unless it is empty.
///
/// This store commits a change. The fences keep the compiler from moving other stores across it, so
/// a payload that takes over finds the arena either before the change or after it. No barrier is
/// needed, since both payloads run on the same virtual core.
fn set_size(block: &mut [u8], size_word: u64) {
    compiler_fence(Ordering::SeqCst);
    if let Ok((first, _)) = u64::mut_from_prefix(block) {
        *first = size_word;
    }
    compiler_fence(Ordering::SeqCst);
}
