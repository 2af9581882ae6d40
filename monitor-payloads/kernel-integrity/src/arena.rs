//! Copies of code that lies outside the Image, in what is left of the workspace.
//!
//! That is divided into blocks, each opened by its size. An update can replace the payload between
//! any two instructions, so every change takes effect with a single store to such a size.

use core::sync::atomic::{Ordering, compiler_fence};
use core::{iter, mem};

use bartizan_abi::integrity::{ModuleName, Site};
use bartizan_payload::{PAGE, Span, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::compare::Page;
use crate::linux::Linux;
use crate::modules::MAX_MODULES;

/// The bytes that copies leave free, so that every module can at least have a label.
pub const RESERVE: usize = MAX_MODULES * (OPENING + size_of::<Label>());
/// A block opens with its size. The first that has none is free, and takes the rest.
const OPENING: usize = size_of::<u64>();
/// In the size of a block that holds an item.
const IN_USE: u64 = 1;

/// Opens an item. Room for its sites follows, and then its pages.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Label {
    /// The address of the module's structure, or 0 for what BPF had compiled by the reference.
    pub module: u64,
    /// Tells this load of the module from any other at the same address.
    pub instance: u64,
    pub name: ModuleName,
    /// Whole pages.
    pub text: Span,
    pub tracers: [i64; 4],
    /// How many sites there is room for.
    pub room: u64,
    /// How many of those are in use.
    pub sites: u64,
    /// How many pages are copied: all of `text`, or none.
    pub pages: u64,
}

impl Label {
    /// The size of its item's block.
    fn size(&self) -> usize {
        let sites = (self.room as usize).saturating_mul(size_of::<Site>());
        let pages = (self.pages as usize).saturating_mul(size_of::<Page>());
        (OPENING + size_of::<Self>())
            .saturating_add(sites)
            .saturating_add(pages)
    }
}

pub struct Item<'a> {
    pub label: &'a mut Label,
    pub sites: &'a mut [Site],
    pub pages: &'a mut [Page],
}

impl<'a> Item<'a> {
    fn of(block: &'a mut [u8]) -> Option<Self> {
        let (label, rest) = Label::mut_from_prefix(block.get_mut(OPENING..)?).ok()?;
        let (sites, rest) = <[Site]>::mut_from_prefix_with_elems(rest, label.room as _).ok()?;
        let (pages, _) = <[Page]>::mut_from_prefix_with_elems(rest, label.pages as _).ok()?;
        Some(Self {
            label,
            sites,
            pages,
        })
    }

    /// Fills its pages from the kernel.
    pub fn copy(&mut self, linux: &Linux<impl Watched>) -> Option<()> {
        for (number, page) in self.pages.iter_mut().enumerate() {
            for (copy, live) in page.iter_mut().zip(linux.page(self.label.text, number)?) {
                *copy = live.load(Ordering::Relaxed);
            }
        }
        Some(())
    }
}

pub struct Shelf<'a>(pub &'a mut [u8]);

impl Shelf<'_> {
    pub fn clear(&mut self) {
        open(self.0, 0);
    }

    /// Each block, and whether it is in use.
    fn blocks(&mut self) -> impl Iterator<Item = (&mut [u8], bool)> {
        let mut rest = &mut *self.0;
        iter::from_fn(move || {
            let (opening, _) = u64::read_from_prefix(rest).ok()?;
            let size = match (opening & !IN_USE) as usize {
                0 => rest.len(),
                size => size,
            };
            let block;
            (block, rest) = mem::take(&mut rest).split_at_mut_checked(size)?;
            Some((block, opening & IN_USE != 0))
        })
    }

    pub fn items(&mut self) -> impl Iterator<Item = Item<'_>> {
        let used = self.blocks().filter(|(_, is_used)| *is_used);
        used.filter_map(|(block, _)| Item::of(block))
    }

    /// Where the first free stretch of at least `size` bytes starts, and its length.
    fn room(&mut self, size: usize) -> Option<(usize, usize)> {
        let (mut start, mut end) = (0, 0);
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

    /// Adds an item, unless `fill` fails. If the copy that `label` asks for does not fit, the item
    /// has neither sites nor pages.
    pub fn add(&mut self, mut label: Label, fill: impl FnOnce(Item) -> Option<()>) -> Option<()> {
        label.pages = label.text.size / PAGE;
        let limit = self.0.len().saturating_sub(RESERVE);
        let room = self.room(label.size());
        let (start, length) = room
            .filter(|(start, _)| start + label.size() <= limit)
            .or_else(|| {
                (label.room, label.pages) = (0, 0);
                self.room(label.size())
            })?;
        let free = &mut self.0[start..][..length];
        open(free, length as u64);
        let (block, rest) = free.split_at_mut(label.size());
        label.write_to_prefix(&mut block[OPENING..]).ok()?;
        fill(Item::of(block)?)?;
        open(rest, rest.len() as u64);
        open(block, block.len() as u64 | IN_USE);
        Some(())
    }

    /// Removes the items that are not to be kept.
    pub fn retain(&mut self, mut keep: impl FnMut(&Label) -> bool) {
        for (block, is_used) in self.blocks() {
            if is_used && Item::of(block).is_some_and(|item| !keep(item.label)) {
                open(block, block.len() as u64);
            }
        }
    }
}

/// Writes the start of `block`, unless it is empty.
fn open(block: &mut [u8], opening: u64) {
    compiler_fence(Ordering::SeqCst);
    if let Ok((first, _)) = u64::mut_from_prefix(block) {
        *first = opening;
    }
    compiler_fence(Ordering::SeqCst);
}
