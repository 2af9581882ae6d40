//! The system registers and instructions that trap, and what a guest's kernel gets in their place.
//! Whatever is not named here is undefined, so a newer core's registers stay out of reach.

use bartizan_abi::image::{self, Span};

use crate::memory::chunks_of;
use crate::platform::features::IdRegisters;
use crate::platform::syndrome::{Encoding, Syndrome};
use crate::vgic::Version;

const ICC_DIR_EL1: Encoding = (3, 0, 12, 11, 1);
/// This one has a short path of its own, and is never decoded here.
pub const ICC_SGI1R_EL1: Encoding = (3, 0, 12, 11, 5);
const ICC_ASGI1R_EL1: Encoding = (3, 0, 12, 11, 6);
const ICC_SGI0R_EL1: Encoding = (3, 0, 12, 11, 7);
const ACTLR_EL1: Encoding = (3, 0, 1, 0, 1);
const OSLSR_EL1: Encoding = (2, 0, 1, 1, 4);
/// The OS lock exists, and is open.
const OS_LOCK_OPEN: u64 = 0b1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Emulation {
    Undefined,
    /// It reads as this, and ignores writes.
    Constant(u64),
    ReadDebug(Encoding),
    WriteDebug(Encoding),
    /// Give it the performance monitors.
    Pmu,
    /// Deactivate the interrupt that the operand names.
    Deactivate,
    /// Send the SGI that the operand describes, to those who have it in group 0.
    Group0Sgi,
    /// Cache maintenance by set and way.
    SetWay,
}

/// `shown` are the ID registers, if those trap.
#[inline(always)]
pub fn decode(syndrome: Syndrome, gic: Version, shown: Option<&IdRegisters>) -> Emulation {
    let reads = syndrome.reads_register();
    let writes_gic = gic == Version::V3 && !reads;
    match (syndrome.encoding(), shown) {
        ((3, 0, 0, crm @ 1..=7, op2), Some(shown)) if reads => {
            Emulation::Constant(shown.0[usize::from(crm) - 1][usize::from(op2)])
        }
        (ICC_DIR_EL1, _) if writes_gic => Emulation::Deactivate,
        (ICC_SGI0R_EL1 | ICC_ASGI1R_EL1, _) if writes_gic => Emulation::Group0Sgi,
        // DC ISW, CSW and CISW.
        ((1, 0, 7, 6 | 10 | 14, 2), _) => Emulation::SetWay,
        (OSLSR_EL1, _) => Emulation::Constant(OS_LOCK_OPEN),
        (debug @ (2, ..), _) if reads => Emulation::ReadDebug(debug),
        (debug @ (2, ..), _) => Emulation::WriteDebug(debug),
        // Where the ID registers trap, they say that there is no PMU.
        ((3, 0 | 3, 9, 12..=14, _) | (3, 3, 14, 8..=15, _), None) => Emulation::Pmu,
        // Boot code uses these without asking: implementation-defined controls, and the PMU.
        (ACTLR_EL1 | (3, _, 11 | 15, _, _), _) => Emulation::Constant(0),
        ((3, 0 | 3, 9, 12..=14, _) | (3, 3, 14, 8..=15, _), _) => Emulation::Constant(0),
        _ => Emulation::Undefined,
    }
}

/// All the memory that a domain can have put in the caches, in short pieces.
pub fn cached_chunks(config: &image::Domain) -> impl Iterator<Item = Span> {
    let pool = config.is_paged().then(|| config.local().pool);
    let banks = config.ram.iter().filter(|_| !config.is_paged());
    banks.map(|bank| bank.host).chain(pool).flat_map(chunks_of)
}
