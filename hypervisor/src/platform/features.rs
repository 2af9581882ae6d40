//! Which of a core's features guests are shown.
//!
//! A feature is shown only if it has no state beyond what a virtual core saves, and needs nothing
//! from EL2. Fields that are not named here read as zero, so future ones are hidden too.

use bartizan_abi::image::flag;

/// The ID registers with op0 = 3, op1 = 0, CRn = 0 and CRm = 1 to 7, by CRm and op2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct IdRegisters(pub [[u64; 8]; 7]);

/// A register's CRm and op2.
type Name = (usize, usize);
/// A register, and the lowest bit of one of its four-bit fields.
#[derive(Clone, Copy)]
pub struct Field(Name, u32);

const PFR0: Name = (4, 0);
const PFR1: Name = (4, 1);
const DFR0: Name = (5, 0);
const ISAR0: Name = (6, 0);
const ISAR1: Name = (6, 1);
const ISAR2: Name = (6, 2);
const MMFR0: Name = (7, 0);
const MMFR1: Name = (7, 1);
const MMFR2: Name = (7, 2);

/// The version of the PMU.
pub const PMU: Field = Field(DFR0, 8);
/// The number of breakpoints, less one.
pub const BRPS: Field = Field(DFR0, 12);
/// The number of watchpoints, less one.
pub const WRPS: Field = Field(DFR0, 20);
/// Fine-grained traps.
pub const FGT: Field = Field(MMFR0, 56);
/// HCRX_EL2.
pub const HCX: Field = Field(MMFR1, 40);
/// Limited ordering regions.
pub const LO: Field = Field(MMFR1, 16);
/// The RAS extension.
pub const RAS: Field = Field(PFR0, 28);
/// Activity monitors.
pub const AMU: Field = Field(PFR0, 44);
/// Privileged access never.
pub const PAN: Field = Field(MMFR1, 20);
/// The SHA-256 instructions.
pub const SHA2: Field = Field(ISAR0, 12);
/// Pages of 16 KiB are missing if this is 0.
const TGRAN16: Field = Field(MMFR0, 20);
/// Pages of 64 KiB are missing unless this is 0.
const TGRAN64: Field = Field(MMFR0, 24);
/// Above 1, this promises context-number registers.
const CSV2: Field = Field(PFR0, 56);

/// The bits of each AArch64 register that are shown.
const SHOWN: [(Name, u64); 9] = [
    // Not RAS, SVE, secure EL2, MPAM, activity monitors or realms.
    (PFR0, 0xFF0F_0000_0FFF_FFFF),
    // Only branch targets and SSBS: not MTE or SME.
    (PFR1, 0x0000_0000_0000_00FF),
    // Only self-hosted debug: no PMU, profiling or trace.
    (DFR0, 0x0000_00F0_F0F0_F00F),
    // Not transactional memory.
    (ISAR0, 0xFFFF_FFFF_F0FF_FFF0),
    // Not pointer authentication, XS or 64-byte accesses.
    (ISAR1, 0x00FF_FFFF_00FF_F00F),
    // Only RPRES, BC, CLRBHB and CSSC.
    (ISAR2, 0x00F0_0000_F0F0_00F0),
    // Not fine-grained traps or enhanced counters.
    (MMFR0, 0x0000_FFFF_FFFF_FFFF),
    // Not limited ordering regions.
    (MMFR1, 0xFFFF_FFFF_FFF0_FFFF),
    // Not nested virtualisation.
    (MMFR2, 0xFFFF_FFFF_F0FF_FFFF),
];

impl IdRegisters {
    /// The value of a field.
    pub fn field(&self, Field((crm, op2), shift): Field) -> u64 {
        self.0[crm - 1][op2] >> shift & 0xF
    }

    /// The KiB in a page that a domain with these `flags` needs, if the core lacks that size.
    pub fn missing_page_size(&self, flags: u32) -> Option<u32> {
        if flags & flag::PAGES_16K != 0 && self.field(TGRAN16) == 0 {
            return Some(16);
        }
        (flags & flag::PAGES_64K != 0 && self.field(TGRAN64) != 0).then_some(64)
    }

    fn cap(&mut self, field @ Field((crm, op2), shift): Field, limit: u64) {
        self.0[crm - 1][op2] -= self.field(field).saturating_sub(limit) << shift;
    }

    /// What guests are shown. `None` if they can read the real registers, without an exit.
    ///
    /// Armv8.0's PMU alone is not worth hiding, since Linux 6.1 reads an ID register on page faults.
    /// Guests can use that one. Later ones have more state.
    pub fn for_guests(&self) -> Option<Self> {
        let mut shown = *self;
        shown.0[3..].fill([0; 8]);
        for ((crm, op2), mask) in SHOWN {
            shown.0[crm - 1][op2] = self.0[crm - 1][op2] & mask;
        }
        shown.cap(CSV2, 1);
        let mut without_pmu = *self;
        without_pmu.cap(PMU, 0);
        (shown != without_pmu || self.field(PMU) > 1).then_some(shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cortex_a72() -> IdRegisters {
        let mut real = IdRegisters::default();
        real.0[0][0] = 0x131;
        for ((crm, op2), value) in [(PFR0, 0x2222), (DFR0, 0x1030_5106), (MMFR0, 0x1124)] {
            real.0[crm - 1][op2] = value;
        }
        real
    }

    #[test]
    fn a_core_with_nothing_to_hide_takes_no_exits() {
        assert_eq!(cortex_a72().for_guests(), None);
    }

    #[test]
    fn unknown_and_stateful_features_are_hidden() {
        let sve = Field(PFR0, 32);
        let unknown = Field((7, 7), 0);
        let mut real = cortex_a72();
        real.0[3][0] |= 1 << sve.1 | 2 << CSV2.1;
        real.0[6][7] = 1;
        let shown = real.for_guests().unwrap();
        assert_eq!(
            [sve, unknown, PMU, CSV2].map(|field| shown.field(field)),
            [0, 0, 0, 1]
        );
        assert_eq!((shown.0[0][0], shown.field(BRPS)), (0x131, 5));
    }
}
