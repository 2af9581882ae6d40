//! Follows a guest's own translation tables, since an emulator shows no plugin its MMU's walks.

use bartizan_abi::machine::RAM;

/// The registers that a recorder reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Register {
    Pstate,
    SctlrEl1,
    TcrEl1,
    Ttbr0El1,
    Ttbr1El1,
    VbarEl1,
    ElrEl1,
}

/// The domain's core, as it is now.
pub trait Core {
    /// One of its registers.
    fn register(&self, register: Register) -> u64;
    /// The eight bytes at `offset`, if they are in the domain's RAM and aligned.
    fn read(&self, offset: u64) -> Option<u64>;
}

const SCTLR_M: u64 = 1;
/// The bits of a descriptor or a TTBR that can be part of an address.
const ADDRESS: u64 = 0xFFFF_FFFF_FFFE;
const VALID: u64 = 1;
const TABLE_OR_PAGE: u64 = 2;

/// The guest-physical address for a virtual one. `visit` gets the offset of each descriptor on the way.
pub fn translate(core: &impl Core, address: u64, mut visit: impl FnMut(u64)) -> Option<u64> {
    if core.register(Register::SctlrEl1) & SCTLR_M == 0 {
        return Some(address);
    }
    let tcr = core.register(Register::TcrEl1);
    // TG0 and TG1 encode the same sizes of page differently.
    let (ttbr, unused_bits, page_bits) = match address >> 55 & 1 {
        0 => (
            Register::Ttbr0El1,
            tcr & 63,
            [12, 16, 14, 12][tcr as usize >> 14 & 3],
        ),
        _ => (
            Register::Ttbr1El1,
            tcr >> 16 & 63,
            [12, 14, 12, 16][tcr as usize >> 30 & 3],
        ),
    };
    let stride = page_bits - 3;
    let mut remaining: u64 = 64 - unused_bits.clamp(16, 39);
    let mut table = core.register(ttbr) & ADDRESS;
    loop {
        let shift = page_bits + (remaining - page_bits - 1) / stride * stride;
        let index = (address & ((1 << remaining) - 1)) >> shift;
        let offset = (table + 8 * index).checked_sub(RAM)?;
        let descriptor = core.read(offset)?;
        visit(offset);
        if descriptor & VALID == 0 {
            return None;
        }
        if shift == page_bits || descriptor & TABLE_OR_PAGE == 0 {
            let within = (1 << shift) - 1;
            return Some(descriptor & ADDRESS & !within | address & within);
        }
        table = descriptor & ADDRESS & !((1 << page_bits) - 1);
        remaining = shift;
    }
}
