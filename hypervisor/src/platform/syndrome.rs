//! Why a guest trapped, decoded from ESR_EL2. Any value decodes, but a method whose description starts
//! with "For" means something only for that class of exception.

use core::fmt;

use tock_registers::register_bitfields;

register_bitfields![u64,
    Esr [
        /// The instruction has 32 bits rather than 16.
        IL OFFSET(25) NUMBITS(1) [],
        EC OFFSET(26) NUMBITS(6) [],
    ],
    Abort [
        LEVEL OFFSET(0) NUMBITS(2) [],
        /// The rest of DFSC or IFSC.
        STATUS OFFSET(2) NUMBITS(4) [Translation = 0b0001, Permission = 0b0011, External = 0b0100],
        WnR OFFSET(6) NUMBITS(1) [],
        /// It came in a walk of the stage-1 tables.
        S1PTW OFFSET(7) NUMBITS(1) [],
        /// It came from cache maintenance.
        CM OFFSET(8) NUMBITS(1) [],
        /// The register has 64 bits.
        SF OFFSET(15) NUMBITS(1) [],
        /// The general register.
SRT OFFSET(16) NUMBITS(5) [],
        /// A load extends the sign.
        SSE OFFSET(21) NUMBITS(1) [],
        /// The logarithm of the size.
SAS OFFSET(22) NUMBITS(2) [],
        /// The four fields above are valid.
        ISV OFFSET(24) NUMBITS(1) [],
    ],
    /// The A64 instruction STR (immediate), in its post-indexed form.
    PostIndexed [
        Rt OFFSET(0) NUMBITS(5) [],
        Rn OFFSET(5) NUMBITS(5) [],
        FORM OFFSET(10) NUMBITS(2) [PostIndex = 0b01],
        IMM9 OFFSET(12) NUMBITS(9) [],
        OPCODE OFFSET(21) NUMBITS(9) [Store = 0b1_1100_0000],
        SIZE OFFSET(30) NUMBITS(2) [],
    ],
    SystemRegister [
        /// Set for a read.
        Direction OFFSET(0) NUMBITS(1) [],
        CRm OFFSET(1) NUMBITS(4) [],
        Rt OFFSET(5) NUMBITS(5) [],
        CRn OFFSET(10) NUMBITS(4) [],
        Op1 OFFSET(14) NUMBITS(3) [],
        Op2 OFFSET(17) NUMBITS(3) [],
        Op0 OFFSET(20) NUMBITS(2) [],
    ]
];

/// Exception classes.
pub mod class {
    /// HVC from AArch64.
    pub const HVC: u64 = 0x16;
    /// SMC from AArch64.
    pub const SMC: u64 = 0x17;
    /// MRS, MSR or a system instruction.
    pub const SYSTEM_REGISTER: u64 = 0x18;
    /// A stage-2 fault on a fetch.
    pub const INSTRUCTION_ABORT: u64 = 0x20;
    /// A stage-2 fault on a load or store.
    pub const DATA_ABORT: u64 = 0x24;
    /// An SError.
    pub const SYSTEM_ERROR: u64 = 0x2F;
}

/// A value of ESR_EL2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u64);

/// A load or store of one general register, which can be emulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer(u64);

/// A store that then moves its base register on. No syndrome describes one, so it is decoded from
/// the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PostIndexedStore {
    /// What it stores.
    pub transfer: Transfer,
    /// The register that holds the address.
    pub base: usize,
    /// What is added to that.
    pub step: i64,
}

impl PostIndexedStore {
    /// `None` for any other instruction, and for one whose base is the stack pointer.
    pub fn decode(instruction: u32) -> Option<Self> {
        use PostIndexed::*;
        let word = instruction.into();
        let transfer = Abort::SAS.val(SIZE.read(word)) + Abort::SRT.val(Rt.read(word));
        let store = Self {
            transfer: Transfer((transfer + Abort::WnR::SET).value),
            base: Rn.read(word) as usize,
            step: (IMM9.read(word) as i64) << 55 >> 55,
        };
        ((OPCODE::Store + FORM::PostIndex).matches_all(word) && store.base != 31).then_some(store)
    }
}

/// A system register or instruction: op0, op1, CRn, CRm and op2.
pub type Encoding = (u8, u8, u8, u8, u8);

impl Syndrome {
    /// That of a 32-bit instruction that is undefined.
    pub const UNDEFINED: Self = Self(Esr::IL::SET.value);

    /// For an abort, what the guest's kernel would see if the bus had refused the access.
    pub fn as_external_abort(self, is_from_kernel: bool) -> Self {
        // Each class of abort has the next number when the exception level does not change.
        let class = Esr::EC.val(self.class() + u64::from(is_from_kernel)) + Esr::IL::SET;
        let kept = self.0 & (Abort::WnR::SET + Abort::CM::SET).value;
        Self(class.value | kept | Abort::STATUS::External.value)
    }

    /// One of [`class`].
    pub fn class(self) -> u64 {
        Esr::EC.read(self.0)
    }

    /// The length of the instruction, in bytes.
    pub fn length(self) -> u64 {
        2 << Esr::IL.read(self.0)
    }

    /// The immediate of an HVC or SMC.
    pub fn immediate(self) -> u16 {
        self.0 as u16
    }

    /// The transfer, if this is a fully described load or store that found nothing mapped.
    #[inline(always)]
    pub fn transfer(self) -> Option<Transfer> {
        self.matches(Self::emulable()).then_some(Transfer(self.0))
    }

    /// Likewise, if an instruction of 32 bits moves a word and extends no sign. It comes with itself,
    /// in a form where the compiler knows that.
    #[inline(always)]
    pub fn word_transfer(self) -> Option<(Self, Transfer)> {
        let word = Abort::SAS.val(2) + Abort::SSE::CLEAR;
        let (mask, value) = Self::emulable();
        let wanted = (
            mask | word.mask() | Esr::IL::SET.value,
            value | word.value | Esr::IL::SET.value,
        );
        let known = self.0 & !wanted.0 | wanted.1;
        self.matches(wanted)
            .then_some((Self(known), Transfer(known)))
    }

    /// The mask and the value that make it a transfer.
    #[inline(always)]
    fn emulable() -> (u64, u64) {
        let abort =
            Abort::ISV::SET + Abort::STATUS::Translation + Abort::S1PTW::CLEAR + Abort::CM::CLEAR;
        let class = Esr::EC.val(class::DATA_ABORT);
        (abort.mask() | class.mask(), abort.value | class.value)
    }

    #[inline(always)]
    fn matches(self, (mask, value): (u64, u64)) -> bool {
        self.0 & mask == value
    }

    /// For a data abort, the transfer, if it is a fully described store.
    pub fn refused_store(self) -> Option<Transfer> {
        let wanted = Abort::ISV::SET + Abort::WnR::SET + Abort::CM::CLEAR;
        wanted.matches_all(self.0).then_some(Transfer(self.0))
    }

    /// For an abort, whether stage 2 refused it, and not the bus or the alignment.
    pub fn is_stage2_fault(self) -> bool {
        Abort::STATUS::Translation.matches_all(self.0) || self.is_permission_fault()
    }

    fn is_permission_fault(self) -> bool {
        Abort::STATUS::Permission.matches_all(self.0)
    }

    /// For an abort, whether the guest's own tables could not be reached.
    pub fn is_table_walk(self) -> bool {
        Abort::S1PTW.is_set(self.0)
    }

    /// For an abort, whether HPFAR_EL2 holds the page.
    pub fn has_page(self) -> bool {
        self.is_stage2_fault() && (!self.is_permission_fault() || self.is_table_walk())
    }

    /// For an abort, whether it only wanted to read data.
    pub fn is_read(self) -> bool {
        self.class() == class::DATA_ABORT && !Abort::WnR.is_set(self.0)
    }

    /// For an abort on a page that is either absent or only lacks write permission, whether that
    /// permission is wanted. Cache maintenance calls itself a write even when it only reads.
    pub fn needs_write(self) -> bool {
        let store = Esr::EC.val(class::DATA_ABORT).matches_all(self.0)
            && (Abort::WnR::SET + Abort::CM::CLEAR + Abort::S1PTW::CLEAR).matches_all(self.0);
        store || self.is_permission_fault()
    }

    /// For a system register, which one.
    #[inline(always)]
    pub fn encoding(self) -> Encoding {
        use SystemRegister::*;
        [Op0, Op1, CRn, CRm, Op2]
            .map(|field| field.read(self.0) as u8)
            .into()
    }

    /// Whether this is a write to the system register `encoding`.
    #[inline(always)]
    pub fn writes(self, (op0, op1, crn, crm, op2): Encoding) -> bool {
        use SystemRegister::*;
        let name = Op0.val(op0.into()) + Op1.val(op1.into()) + Op2.val(op2.into());
        let write = name + CRn.val(crn.into()) + CRm.val(crm.into()) + Direction::CLEAR;
        let class = Esr::EC.val(class::SYSTEM_REGISTER);
        self.matches((write.mask() | class.mask(), write.value | class.value))
    }

    /// For a system register, the general register that it moves to or from.
    pub fn operand(self) -> usize {
        SystemRegister::Rt.read(self.0) as usize
    }

    /// For a system register, whether the guest reads it.
    pub fn reads_register(self) -> bool {
        SystemRegister::Direction.is_set(self.0)
    }
}

/// Says what an abort was.
impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.class() {
            class::INSTRUCTION_ABORT => "execute",
            _ if self.is_read() => "read",
            _ => "write",
        })?;
        if self.class() == class::DATA_ABORT && Abort::CM.is_set(self.0) {
            f.write_str(" by cache maintenance")?;
        }
        if self.is_table_walk() {
            f.write_str(" through a stage-1 table")?;
        }
        Ok(())
    }
}

impl Transfer {
    /// Whether it is a store.
    pub fn is_write(self) -> bool {
        Abort::WnR.is_set(self.0)
    }

    /// How many bytes move.
    pub fn size(self) -> usize {
        1 << Abort::SAS.read(self.0)
    }

    /// The general register. 31 is the zero register.
    pub fn operand(self) -> usize {
        Abort::SRT.read(self.0) as usize
    }

    /// The part of a register that a store sends.
    pub fn stored(self, value: u64) -> u64 {
        value & u64::MAX >> self.unused_bits()
    }

    /// What a load of `value` leaves in its register.
    #[inline(always)]
    pub fn loaded(self, value: u64) -> u64 {
        if !Abort::SSE.is_set(self.0) {
            return self.stored(value);
        }
        let extended = ((value << self.unused_bits()) as i64 >> self.unused_bits()) as u64;
        if Abort::SF.is_set(self.0) {
            extended
        } else {
            extended & 0xFFFF_FFFF
        }
    }

    fn unused_bits(self) -> u32 {
        64 - (8 << Abort::SAS.read(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_extend_as_their_instructions_do() {
        let loaded = |esr| Syndrome(esr).transfer().unwrap().loaded(0x1_8000_8080);
        assert_eq!(loaded(0x9301_0007), 0x80); // ldrb w1
        assert_eq!(loaded(0x9321_0007), 0xFFFF_FF80); // ldrsb w1
        assert_eq!(loaded(0x9361_8007), 0xFFFF_FFFF_FFFF_8080); // ldrsh x1
        assert_eq!(loaded(0x9381_0007), 0x8000_8080); // ldr w1
        assert_eq!(loaded(0x93C1_8007), 0x1_8000_8080); // ldr x1
    }

    #[test]
    fn a_post_indexed_store_is_told_from_its_relatives() {
        let decode = |word| {
            let store = PostIndexedStore::decode(word)?;
            let size = store.transfer.size();
            let source = store.transfer.operand();
            Some((size, source, store.base, store.step))
        };
        assert_eq!(decode(0xB800_44C3), Some((4, 3, 6, 4))); // str w3, [x6], #4
        assert_eq!(decode(0xF81F_8420), Some((8, 0, 1, -8))); // str x0, [x1], #-8
        for other in [
            0xB840_44C3, // ldr w3, [x6], #4
            0xB800_4CC3, // str w3, [x6, #4]!
            0xBC00_44C3, // str s3, [x6], #4
            0xB800_47E3, // str w3, [sp], #4
        ] {
            assert_eq!(decode(other), None, "{other:#x}");
        }
    }

    #[test]
    fn only_a_described_access_to_nothing_is_emulated() {
        let pair = 0x9200_0007;
        let walk = 0x9381_0087;
        let cache = 0x9381_0147;
        let permission = 0x9381_004F;
        for esr in [pair, walk, cache, permission, 0x8381_0007] {
            assert_eq!(Syndrome(esr).transfer(), None, "{esr:#x}");
        }
    }
}
