//! Chooses what to pin, so that every urgent granule stays resident.
//!
//! A whole section is better than its busy pages: its name outlasts the next build, and it covers the
//! paths that the run did not take. Only a large section of which little was used is pinned by address.

use std::collections::BTreeSet;

use bartizan_abi::image::{PAGE, Pins, Span};
use bartizan_abi::machine::RAM;

use crate::trace::GRANULE;

/// A section up to this size is pinned whole, however little of it was used.
const SMALL: u64 = 128 << 10;

/// A section of the domain's ELF file.
#[derive(Clone, Debug)]
pub struct Section {
    /// Its name, which others may share.
    pub name: String,
    /// The guest-physical addresses that are pinned for it. It has two entries if it has two ranges.
    pub span: Span,
}

/// What a system file's `pin` is to hold.
#[derive(Debug, Default)]
pub struct Choice {
    pub sections: Vec<String>,
    /// Guest-physical.
    pub ranges: Vec<Span>,
    /// The pages that those two come to.
    pub pages: BTreeSet<u32>,
}

pub fn choose(granules: &BTreeSet<u32>, sections: &[Section], memory: u64) -> Choice {
    let ram = Span::new(RAM, memory);
    let is_usable = |it: &&Section| ram.contains(it.span) && it.span.size > 0 && is_plain(&it.name);
    let sections = Vec::from_iter(sections.iter().filter(is_usable));
    let mut choice = Choice::default();
    for section in &sections {
        let namesakes = || sections.iter().filter(|it| it.name == section.name);
        let all = BTreeSet::from_iter(namesakes().flat_map(|it| pages(it.span)));
        let used = namesakes().flat_map(|it| {
            let first = (it.span.start - RAM) / GRANULE;
            granules.range(first as u32..(it.span.end() - RAM).div_ceil(GRANULE) as u32)
        });
        let used = BTreeSet::from_iter(used.map(page_of)).len();
        let is_worth_it = all.len() as u64 * PAGE <= SMALL || 2 * used >= all.len();
        if used > 0 && is_worth_it && !choice.sections.contains(&section.name) {
            choice.sections.push(section.name.clone());
            choice.pages.extend(all);
        }
    }

    let named = choice.pages.clone();
    choice.pages.extend(granules.iter().map(page_of));
    // A boot image holds only so many ranges, so the narrowest gaps are pinned too.
    let ranges = runs(choice.pages.iter().copied());
    let gap = |pair: &[Span]| Span::new(pair[0].end(), pair[1].start - pair[0].end());
    let mut gaps = Vec::from_iter(ranges.windows(2).map(gap));
    gaps.sort_by_key(|gap| gap.size);
    gaps.truncate(ranges.len().saturating_sub(Pins::CAPACITY));
    choice.pages.extend(gaps.into_iter().flat_map(pages));
    choice.ranges = runs(choice.pages.difference(&named).copied());
    choice
}

/// Whether a name can go between quotes and into a comment as it is.
fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-$".contains(c))
}

fn page_of(granule: &u32) -> u32 {
    granule / (PAGE / GRANULE) as u32
}

fn pages(span: Span) -> std::ops::Range<u32> {
    ((span.start - RAM) / PAGE) as u32..(span.end() - RAM).div_ceil(PAGE) as u32
}

/// Rising `pages`, as few ranges of guest-physical addresses.
fn runs(pages: impl Iterator<Item = u32>) -> Vec<Span> {
    let mut runs: Vec<Span> = Vec::new();
    for start in pages.map(|page| RAM + u64::from(page) * PAGE) {
        match runs.last_mut() {
            Some(last) if last.end() == start => last.size += PAGE,
            _ => runs.push(Span::new(start, PAGE)),
        }
    }
    runs
}
