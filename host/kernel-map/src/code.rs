//! The few A64 instructions that lead from a function to the data that it uses.

use bartizan_abi::image::Span;
use bartizan_abi::integrity;

use crate::image::Image;

const ADRP: u32 = 0x9000_0000;
const ADRP_MASK: u32 = 0x9F00_0000;
const ADD_IMMEDIATE: u32 = 0x9100_0000;
const ADD_IMMEDIATE_MASK: u32 = 0xFFC0_0000;
/// Loads of four or eight bytes: with a scaled offset, and with an offset that is written back.
const LOAD: u32 = 0xB940_0000;
const LOAD_MASK: u32 = 0xBFC0_0000;
const LOAD_INDEXED: u32 = 0xB840_0C00;
const LOAD_INDEXED_MASK: u32 = 0xBFE0_0C00;
/// A load of a pair of either, with a scaled offset.
const LOAD_PAIR: u32 = 0x2940_0000;
const LOAD_PAIR_MASK: u32 = 0x7FC0_0000;

fn field(word: u32, lowest: u32, width: u32) -> u32 {
    (word >> lowest) & ((1 << width) - 1)
}

fn sign_extend(value: u32, width: u32) -> i64 {
    i64::from(value) << (64 - width) >> (64 - width)
}

/// Where `word`, at `at`, leads if it is an unconditional branch.
pub fn branch_target(at: u64, word: u32) -> Option<u64> {
    integrity::branch_target(at as i64, word)?.try_into().ok()
}

/// Likewise, if it is a call.
pub fn call_target(at: u64, word: u32) -> Option<u64> {
    integrity::call_target(at as i64, word)?.try_into().ok()
}

/// Where the branch in the Image's header leads. An EFI kernel has it second, after "MZ".
pub fn entry(image: Image) -> Option<u64> {
    [0, 4]
        .into_iter()
        .find_map(|at| branch_target(at, image.u32(at)?))
}

/// A function's cross-references: the addresses that it forms, in the order of its instructions.
#[derive(Default)]
pub struct Xrefs {
    /// By ADRP.
    pub pages: Vec<u64>,
    /// By adding a constant to one of those pages, or to such a sum.
    pub addresses: Vec<u64>,
    /// To load a word from one of either.
    pub loads: Vec<Span>,
    /// To call.
    pub calls: Vec<u64>,
}

impl Xrefs {
    /// The functions of interest are shorter than this, and the limit bounds later searches.
    const LONGEST_FUNCTION: u64 = 32 << 10;
    /// Bounds the copies and parts of a function, of which a hostile file can list any number.
    const MOST_FUNCTIONS: usize = 16;

    /// Reads `functions` from top to bottom, ignoring their control flow. So the result is a list
    /// of candidates, which the caller must confirm.
    pub fn of(image: Image, functions: &[Span]) -> Self {
        let mut found = Self::default();
        for &function in functions.iter().take(Self::MOST_FUNCTIONS) {
            found.add(image, function);
        }
        found
    }

    fn add(&mut self, image: Image, function: Span) {
        let mut registers = [None; 32];
        let end = function.start + function.size.min(Self::LONGEST_FUNCTION);
        for at in (function.start..end).step_by(4) {
            let Some(word) = image.u32(at) else { break };
            let destination = field(word, 0, 5) as usize;
            let source: Option<u64> = registers[field(word, 5, 5) as usize];
            let mut loads = |distance: i64, size: u64| {
                let start = source.and_then(|base| base.checked_add_signed(distance));
                self.loads.extend(start.map(|start| Span::new(start, size)));
            };
            if word & ADRP_MASK == ADRP {
                let pages = sign_extend(field(word, 5, 19) << 2 | field(word, 29, 2), 21);
                registers[destination] = (at & !0xFFF).checked_add_signed(pages << 12);
                self.pages.extend(registers[destination]);
            } else if word & ADD_IMMEDIATE_MASK == ADD_IMMEDIATE {
                registers[destination] = source.map(|base| base + u64::from(field(word, 10, 12)));
                self.addresses.extend(registers[destination]);
            } else if word & LOAD_PAIR_MASK == LOAD_PAIR {
                let index = sign_extend(field(word, 15, 7), 7);
                let size = 4 << field(word, 31, 1);
                loads(index * size, size as u64);
                loads((index + 1) * size, size as u64);
            } else if let Some((distance, size)) = load(word) {
                loads(distance, size);
                registers[destination] = None;
            } else {
                self.calls.extend(call_target(at, word));
            }
        }
    }
}

/// The offset and size, if `word` is a load.
fn load(word: u32) -> Option<(i64, u64)> {
    let scale = field(word, 30, 2);
    if word & LOAD_MASK == LOAD {
        Some(((field(word, 10, 12) << scale).into(), 1 << scale))
    } else if word & LOAD_INDEXED_MASK == LOAD_INDEXED {
        Some((sign_extend(field(word, 12, 9), 9), 1 << scale))
    } else {
        None
    }
}
