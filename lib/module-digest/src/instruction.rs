//! The A64 instructions that hold an address, and those that Linux's module loader writes.

use bartizan_abi::image::PAGE;

/// `mov x9, x30`, which Linux puts before each call to a tracer.
pub const SAVE_LINK: u32 = 0xAA1E_03E9;
/// With dynamic shadow call stacks, a CPU that cannot sign pointers has `paciasp` and `autiasp`
/// replaced by a push and a pop. Each pair is the file's word and then its replacement.
pub const SHADOW_STACK: [(u32, u32); 2] = [(0xD503_233F, 0xF800_865E), (0xD503_23BF, 0xF85F_8E5E)];

/// `add xD, xN, #imm`, with all of those zero.
pub const ADD: u32 = 0x9100_0000;
/// `adrp x0`, of its own page.
pub const ADRP: u32 = 0x9000_0000;
/// `br x16`.
pub const BR_X16: u32 = 0xD61F_0200;
/// The register through which a stub branches.
pub const X16: u32 = 16;
/// A stub is an ADRP, an ADD and a branch.
pub const STUB_SIZE: u32 = 12;

const ADR: u32 = 0x1000_0000;
const ADR_OPCODE: u32 = 0x9F00_0000;
/// The bits of an ADR or ADRP that hold its distance.
pub const ADR_DISTANCE: u32 = 0x60FF_FFE0;

/// A field of `bits` bits, from bit `shift` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate {
    shift: u32,
    bits: u32,
}

impl Immediate {
    /// The distance in words of a B or BL.
    pub const BRANCH: Self = Self { shift: 0, bits: 26 };
    /// That of a conditional branch, or of a load of a literal.
    pub const CONDITIONAL: Self = Self { shift: 5, bits: 19 };
    /// That of a TBZ or TBNZ.
    pub const TEST: Self = Self { shift: 5, bits: 14 };
    /// The offset in an ADD, a load or a store.
    pub const LOW12: Self = Self {
        shift: 10,
        bits: 12,
    };

    /// Its bits.
    pub fn mask(self) -> u32 {
        ((1 << self.bits) - 1) << self.shift
    }

    /// Its value in `word`, taken as signed.
    pub fn of(self, word: u32) -> i64 {
        ((word << (32 - self.shift - self.bits)) as i32 >> (32 - self.bits)).into()
    }

    /// `word` with the low bits of `value` in it.
    pub fn put(self, word: u32, value: i64) -> u32 {
        word & !self.mask() | (value as u32) << self.shift & self.mask()
    }

    /// The field that holds the distance of `word`, if that is a branch to a fixed address.
    pub fn of_branch(word: u32) -> Option<Self> {
        match word >> 24 {
            top if top & 0x7C == 0x14 => Some(Self::BRANCH),
            top if top & 0x7E == 0x34 || top == 0x54 => Some(Self::CONDITIONAL),
            top if top & 0x7E == 0x36 => Some(Self::TEST),
            _ => None,
        }
    }
}

/// Where `word`, at `at`, leads if it is a B or BL.
pub fn branch_target(at: u64, word: u32) -> Option<u64> {
    let distance = 4 * Immediate::BRANCH.of(word);
    (word & 0x7C00_0000 == 0x1400_0000).then_some(at.wrapping_add_signed(distance))
}

fn adr_distance(word: u32) -> i64 {
    Immediate::CONDITIONAL.of(word) << 2 | i64::from(word >> 29 & 3)
}

/// `word`, which is an ADR or ADRP, with the low 21 bits of this distance.
pub fn with_adr_distance(word: u32, distance: i64) -> u32 {
    Immediate::CONDITIONAL.put(word & !ADR_DISTANCE, distance >> 2) | (distance as u32 & 3) << 29
}

/// The ADRP `word`, at `at`, aimed at the page of `target`.
pub fn with_page(word: u32, at: u64, target: u64) -> u32 {
    with_adr_distance(word, (target / PAGE).wrapping_sub(at / PAGE) as i64)
}

/// The page that `word`, at `at`, gives if it is an ADRP.
pub fn adrp_target(at: u64, word: u32) -> Option<u64> {
    let distance = adr_distance(word) * PAGE as i64;
    (word & ADR_OPCODE == ADRP).then_some((at & !(PAGE - 1)).wrapping_add_signed(distance))
}

/// Likewise, if it is an ADRP or the ADR that Linux puts in place of one. Under erratum 843419 of the
/// Cortex-A53, no ADRP may be in the last two words of a page.
pub fn page_target(at: u64, word: u32) -> Option<u64> {
    if word & ADR_OPCODE == ADR && at % PAGE >= PAGE - 8 {
        let target = at.wrapping_add_signed(adr_distance(word));
        return target.is_multiple_of(PAGE).then_some(target);
    }
    adrp_target(at, word)
}

/// The ADRP into the register that `word` writes, with no distance.
pub fn bare_adrp(word: u32) -> u32 {
    ADRP | word & 31
}

/// What Linux adds to a module's code, for a target that an instruction cannot reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stub {
    /// An entry of the procedure linkage table, which branches to this address.
    Branch(u64),
    /// A veneer, which stands in for an ADRP and then returns.
    Page {
        /// That ADRP, with no distance.
        adrp: u32,
        /// What it gives.
        page: u64,
        /// The instruction after it.
        back: u64,
    },
}

impl Stub {
    /// The stub that these words at `at` are, if any.
    pub fn decode(at: u64, [adrp, add, branch]: [u32; 3]) -> Option<Self> {
        let page = adrp_target(at, adrp)?;
        let register = adrp & 31;
        let low = u64::from(add >> 10) % PAGE;
        if add & !Immediate::LOW12.mask() != ADD | register << 5 | register {
            return None;
        }
        if (register, branch) == (X16, BR_X16) {
            return Some(Self::Branch(page | low));
        }
        let back = branch_target(at.wrapping_add(8), branch)?;
        let adrp = bare_adrp(adrp);
        (low == 0 && branch >> 31 == 0).then_some(Self::Page { adrp, page, back })
    }
}

/// Whether `value` lies where some arm64 Linux could put itself or a module. The last 4 GiB hold
/// neither, which rules out small negative numbers.
pub fn may_be_pointer(value: u64) -> bool {
    (0xFFF0_0000_0000_0000..0xFFFF_FFFF_0000_0000).contains(&value)
}
