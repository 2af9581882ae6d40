//! The few A64 instructions that lead from a function to the data that it uses.

use bartizan_abi::image::Span;

use crate::image::Image;

pub const NOP: u32 = 0xD503_201F;
const B: u32 = 0x1400_0000;
const B_MASK: u32 = 0xFC00_0000;
const ADRP: u32 = 0x9000_0000;
const ADRP_MASK: u32 = 0x9F00_0000;
const ADD_IMMEDIATE: u32 = 0x9100_0000;
const ADD_IMMEDIATE_MASK: u32 = 0xFFC0_0000;

fn field(word: u32, lowest: u32, width: u32) -> u32 {
    (word >> lowest) & ((1 << width) - 1)
}

fn sign_extend(value: u32, width: u32) -> i64 {
    i64::from(value) << (64 - width) >> (64 - width)
}

/// Where `word`, at `at`, leads if it is an unconditional branch.
pub fn branch_target(at: u64, word: u32) -> Option<u64> {
    let distance = sign_extend(field(word, 0, 26), 26) * 4;
    at.checked_add_signed(distance)
        .filter(|_| word & B_MASK == B)
}

/// The branch from `at` to `target`, if there is one.
pub fn branch(at: u64, target: u64) -> Option<u32> {
    let word = B | field((target.wrapping_sub(at) / 4) as u32, 0, 26);
    (branch_target(at, word) == Some(target)).then_some(word)
}

/// The addresses that a function forms, in the order of its instructions.
#[derive(Default)]
pub struct References {
    /// By ADRP.
    pub pages: Vec<u64>,
    /// By adding a constant to one of those pages, or to such a sum.
    pub addresses: Vec<u64>,
}

impl References {
    /// The functions of interest are far shorter than this, and the limit bounds later searches.
    const LONGEST_FUNCTION: u64 = 2048;

    /// Reads `function` from top to bottom, ignoring its control flow. So the result is a list of
    /// candidates, which the caller must confirm.
    pub fn of(image: Image, function: Span) -> Self {
        let mut found = Self::default();
        let mut registers = [None; 32];
        let end = function.start + function.size.min(Self::LONGEST_FUNCTION);
        for at in (function.start..end).step_by(4) {
            let Some(word) = image.u32(at) else { break };
            let destination = field(word, 0, 5) as usize;
            if word & ADRP_MASK == ADRP {
                let pages = sign_extend(field(word, 5, 19) << 2 | field(word, 29, 2), 21);
                registers[destination] = (at & !0xFFF).checked_add_signed(pages << 12);
                found.pages.extend(registers[destination]);
            } else if word & ADD_IMMEDIATE_MASK == ADD_IMMEDIATE {
                let source: Option<u64> = registers[field(word, 5, 5) as usize];
                registers[destination] = source.map(|base| base + u64::from(field(word, 10, 12)));
                found.addresses.extend(registers[destination]);
            }
        }
        found
    }
}
