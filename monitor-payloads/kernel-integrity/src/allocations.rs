//! Looks an address up in Linux's record of the virtual memory that it has allocated.
//!
//! The trees are hostile and change under the search, so a search is bounded and may miss.

use core::iter::zip;

use bartizan_abi::integrity::Feature;
use bartizan_payload::{Span, Watched};

use crate::linux::Linux;
use crate::modules::{LEFT, RIGHT};

/// No red-black tree that fits in memory is deeper.
const MAX_DEPTH: usize = 64;
/// Linux has a tree for each core, up to this many.
const MAX_TREES: u32 = 128;

/// An allocation of virtual memory.
pub struct Area {
    pub span: Span,
    /// The offset in the kernel's code that asked for it.
    pub caller: u64,
    /// The feature whose code is allocated from there, if any.
    pub owner: Option<Feature>,
}

impl Area {
    /// The allocation that holds `address`. A search can miss it while a tree is rebalanced.
    pub fn holding(linux: &Linux<impl Watched>, address: u64) -> Option<Self> {
        let layout = &linux.header.areas;
        let first = linux.word(linux.placement.text, layout.trees)?;
        if layout.count == 0 {
            return Self::search(linux, first, address);
        }
        let trees = linux.half(linux.placement.text, layout.count)?;
        (0..trees.min(MAX_TREES)).find_map(|tree| {
            let root = linux.word(first, u64::from(tree) * layout.stride + layout.root)?;
            Self::search(linux, root, address)
        })
    }

    fn search(linux: &Linux<impl Watched>, mut link: u64, address: u64) -> Option<Self> {
        let layout = &linux.header.areas;
        for _ in 0..MAX_DEPTH {
            let area = link.wrapping_sub(layout.node);
            let start = linux.word(area, layout.start)?;
            if address < start {
                link = linux.word(link, LEFT)?;
                continue;
            }
            let end = linux.word(area, layout.end)?;
            if address >= end {
                link = linux.word(link, RIGHT)?;
                continue;
            }
            let caller = linux.word(linux.word(area, layout.vm)?, layout.caller)?;
            let caller = caller.wrapping_sub(linux.placement.text);
            let has_caller = |function: &Span| function.contains(Span::new(caller, 1));
            let owner = zip(Feature::ALL, &layout.allocators)
                .find(|(_, functions)| functions.iter().any(has_caller));
            return Some(Self {
                span: Span::new(start, end - start),
                caller,
                owner: owner.map(|(feature, _)| feature),
            });
        }
        None
    }
}
