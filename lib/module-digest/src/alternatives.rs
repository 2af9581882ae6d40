//! Alternatives: instructions that Linux replaces as it loads a module, to suit the CPU.
//!
//! The replacements stay in the module's code, and so are digested with it. The originals are gone
//! once they are replaced, so those of each capability have a digest of their own.

use core::iter::StepBy;
use core::ops::Range;

use bartizan_abi::integrity::NOP;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::catalogue::{Kind, Record};
use crate::instruction::{self, Immediate};
use crate::reader::{Loaded, Reader};

/// Linux's `alt_instr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Stored {
    site: i32,
    replacement: i32,
    capability: u16,
    size: u8,
    /// 0 if a function makes the replacement. The only one that modules can use writes NOPs.
    replacement_size: u8,
}

impl Record<'_> {
    /// The offsets of the entries in its table of alternatives.
    fn alternative_entries(self) -> StepBy<Range<u32>> {
        let mut exceptions = self.exceptions.iter();
        let table = exceptions.find(|it| it.kind() == Some(Kind::Alternatives));
        (table.map_or(0..0, |it| it.offset..it.end())).step_by(size_of::<Stored>())
    }

    /// How many alternatives the module has.
    pub fn alternatives(self) -> usize {
        self.alternative_entries().len()
    }
}

/// An alternative in the code that stays.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Alternative {
    pub site: u32,
    pub size: u32,
    pub capability: u32,
    /// Its offset, or [`Self::NOPS`].
    replacement: u32,
}

impl Alternative {
    const NOPS: u32 = u32::MAX;

    /// The offsets of its words.
    pub fn words(self) -> impl Iterator<Item = u32> {
        (self.site..self.site + self.size).step_by(4)
    }
}

impl<L: Loaded> Reader<'_, L> {
    /// In the table's order. An entry that makes no sense is left out, which changes the digest.
    pub fn alternatives(&self) -> impl Iterator<Item = Alternative> {
        self.record.alternative_entries().filter_map(|offset| {
            let stored: Stored = self.get(offset)?;
            Some(Alternative {
                site: self.in_code(self.relative(offset, stored.site))?,
                size: stored.size.into(),
                capability: stored.capability.into(),
                replacement: match stored.replacement_size {
                    0 => Alternative::NOPS,
                    _ => self.in_code(self.relative(offset + 4, stored.replacement))?,
                },
            })
        })
    }

    /// Whether its site holds its replacement.
    pub fn is_applied(&self, alternative: Alternative) -> bool {
        alternative.words().all(|offset| {
            let expected = self.replacement(alternative, offset);
            expected.is_some() && self.get(offset) == expected
        })
    }

    /// What Linux's `get_alt_insn` puts at `offset`.
    fn replacement(&self, alternative: Alternative, offset: u32) -> Option<u32> {
        if alternative.replacement == Alternative::NOPS {
            return Some(NOP);
        }
        let source = alternative.replacement + (offset - alternative.site);
        let word = self.get(source)?;
        if let Some(page) = instruction::adrp_target(self.address(source), word) {
            return Some(instruction::with_page(word, self.address(offset), page));
        }
        let Some(field) = Immediate::of_branch(word) else {
            return Some(word);
        };
        let target = i64::from(source) + 4 * field.of(word);
        let within = target - i64::from(alternative.replacement);
        Some(if (0..=alternative.size.into()).contains(&within) {
            word
        } else {
            field.put(word, (target - i64::from(offset)) / 4)
        })
    }
}
