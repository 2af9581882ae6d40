//! Gives a module's sections the offsets that Linux will.
//!
//! Some linkers put the room for stubs before the code, so its size has to be right to the byte. This
//! follows `arch/arm64/kernel/module-plts.c`, which has not changed in that since Linux 5.10.

use std::ops::Range;

use bartizan_abi::image::PAGE;
use bartizan_module_digest::Region;
use bartizan_module_digest::instruction::STUB_SIZE;
use object::elf;

use super::Loader;
use super::file::{ModuleFile, Role, Section};

const CACHE_LINE: u32 = 64;

/// A relocation, as the count of stubs sees it.
#[derive(Clone, Copy)]
pub struct Branch {
    /// Its type, its symbol and its addend.
    pub key: (u32, usize, i64),
    /// Whether it is a branch to another section.
    pub may_be_far: bool,
}

/// The stubs that Linux makes room for, given all of one section's relocations in the file's order.
///
/// Linux sorts the far branches to count each target once. Its partition can leave one of them
/// unsorted, which is then counted again, so this has to take the same steps.
pub fn count_stubs(all: &mut [Branch]) -> u32 {
    let (mut low, mut high) = (0, all.len().saturating_sub(1));
    while low < high {
        if all[low].may_be_far {
            low += 1;
        } else if all[high].may_be_far {
            all.swap(low, high);
        } else {
            high -= 1;
        }
    }
    all[..low].sort_unstable_by_key(|branch| branch.key);
    let is_counted = |&index: &usize| {
        let Branch { key, may_be_far } = all[index];
        may_be_far && (key.2 != 0 || index == 0 || all[index - 1].key != key)
    };
    (0..all.len()).filter(is_counted).count() as u32
}

/// Where a module's sections lie in their regions.
pub struct Placement {
    /// By section.
    pub offsets: Vec<u32>,
    /// By [`Region`].
    pub sizes: [u32; 6],
    /// Where the last of the file's code ends.
    pub code_size: u32,
    /// The room for branches' stubs, and then for the tracers'.
    pub stubs: [Range<u32>; 2],
}

impl Placement {
    /// For a CPU that `has_erratum` 843419, or one that does not.
    pub fn new(file: &ModuleFile, loader: &Loader, has_erratum: bool) -> Self {
        let code = file.sections.iter().filter(|it| it.region == Region::Code);
        let needs = code.map(|section| {
            let mut count = section.branch_stubs * u32::from(loader.has_far_branches);
            if has_erratum {
                count += safe_alignments(section).filter(|&it| it > PAGE).count() as u32;
                // A stub whose own ADRP would be badly placed is passed over.
                count += count.div_ceil(PAGE as u32 / STUB_SIZE);
            }
            count
        });
        let stubs = needs.sum::<u32>() + 1;

        let mut placement = Self {
            offsets: Vec::new(),
            sizes: [0; _],
            code_size: 0,
            stubs: [0..0, 0..0],
        };
        for section in &file.sections {
            let (size, alignment) = match section.role {
                Role::Stubs => (stubs.saturating_mul(STUB_SIZE), CACHE_LINE),
                Role::TracerStubs => (loader.tracer_stubs * STUB_SIZE, 4),
                _ if has_erratum && section.region == Region::Code => {
                    let wanted = safe_alignments(section).filter(|&it| it <= PAGE).max();
                    (
                        section.size,
                        section.alignment.max(wanted.unwrap_or(1) as u32),
                    )
                }
                _ => (section.size, section.alignment),
            };
            let end = &mut placement.sizes[section.region as usize];
            let start = end.checked_next_multiple_of(alignment).unwrap_or(u32::MAX);
            *end = start.saturating_add(size);
            placement.offsets.push(start);
            match section.role {
                Role::Stubs => placement.stubs[0] = start..*end,
                Role::TracerStubs => placement.stubs[1] = start..*end,
                _ if section.region == Region::Code && size != 0 => {
                    placement.code_size = end.saturating_add(3) & !3;
                }
                _ => {}
            }
        }
        placement
    }
}

/// For each ADRP in `section`, the alignment of the section that keeps it out of the last two words
/// of a page. Beyond a page there is none, and the ADRP may need a veneer.
fn safe_alignments(section: &Section) -> impl Iterator<Item = u64> {
    let adrps = section.relocations.iter().filter(|it| {
        matches!(
            it.kind,
            elf::R_AARCH64_ADR_PREL_PG_HI21 | elf::R_AARCH64_ADR_PREL_PG_HI21_NC
        )
    });
    adrps.map(|it| 2 << (it.offset | 7).trailing_ones())
}
