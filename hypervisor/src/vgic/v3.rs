//! The addresses of a GICv3 with one security state, affinity routing and no LPIs.

use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;
use tock_registers::register_bitfields;

use super::registers::Kind;
use super::v2::IMPLEMENTER;
use super::{BANKS, Intid, Register, Sgi};
use crate::ids::{VcpuId, VcpuSet};

/// The size of the distributor.
pub const DISTRIBUTOR_SIZE: u64 = 0x1_0000;
/// Where a redistributor's second frame starts, which has bank 0's registers.
pub const SGI_FRAME: usize = 0x1_0000;

const PIDR2: u64 = 0x3B;

register_bitfields![u64,
    GicdTyper [
        ITLinesNumber OFFSET(0) NUMBITS(5) [],
        IDbits OFFSET(19) NUMBITS(5) [],
        No1N OFFSET(25) NUMBITS(1) [],
    ],
    GicrTyper [
        Last OFFSET(4) NUMBITS(1) [],
        Processor_Number OFFSET(8) NUMBITS(16) [],
        Affinity_Value OFFSET(32) NUMBITS(32) [],
    ],
    pub(crate) Sgir [
        TargetList OFFSET(0) NUMBITS(16) [],
        Aff1 OFFSET(16) NUMBITS(8) [],
        INTID OFFSET(24) NUMBITS(4) [],
        Aff2 OFFSET(32) NUMBITS(8) [],
        IRM OFFSET(40) NUMBITS(1) [],
        RS OFFSET(44) NUMBITS(4) [],
        Aff3 OFFSET(48) NUMBITS(8) [],
    ]
];

/// Decodes an aligned access to the distributor.
#[inline(always)]
pub fn distributor(offset: usize, size: usize) -> Register {
    use GicdTyper::{IDbits, ITLinesNumber, No1N};
    match (offset, size) {
        (0x080..0xD00, _) => Register::common(VcpuId::FIRST, 1..BANKS, offset, size),
        (0x000, 4) => Register::new(Kind::Control, VcpuId::FIRST, 0, 0),
        (0x004, 4) => {
            let fields = ITLinesNumber.val(BANKS as u64 - 1) + IDbits.val(9) + No1N::SET;
            Register::constant(fields.value)
        }
        (0x008, 4) => Register::constant(IMPLEMENTER),
        // Of IROUTER, only the lowest affinity level is implemented.
        (0x6100..0x8000, 4 | 8) if offset.is_multiple_of(8) => {
            Register::bytes(VcpuId::FIRST, (offset - 0x6000) / 8, 1, Kind::Target)
        }
        (0xFFE8, 4) => Register::constant(PIDR2),
        _ => Register::constant(0),
    }
}

/// Decodes an aligned access to the redistributors of a domain with `cores` cores.
#[inline(always)]
pub fn redistributor(cores: usize, offset: usize, size: usize) -> Register {
    use GicrTyper::{Affinity_Value, Last, Processor_Number};
    let stride = GIC_REDISTRIBUTOR_STRIDE as usize;
    let number = offset / stride;
    let offset = offset % stride;
    let Some(vcpu) = VcpuId::new(number) else {
        return Register::constant(0);
    };
    let typer = || {
        let last = Last.val((number + 1 == cores).into());
        (last + Processor_Number.val(number as u64) + Affinity_Value.val(number as u64)).value
    };
    match (offset, size) {
        (SGI_FRAME.., _) => Register::common(vcpu, 0..1, offset - SGI_FRAME, size),
        (0x04, 4) => Register::constant(IMPLEMENTER),
        (0x08, 4 | 8) => Register::constant(typer()),
        (0x0C, 4) => Register::constant(typer() >> 32),
        (0x14, 4) => Register::new(Kind::Waker, vcpu, 0, 0),
        (0xFFE8, 4) => Register::constant(PIDR2),
        _ => Register::constant(0),
    }
}

/// Decodes a write to ICC_SGI1R_EL1, or with `only_group0` to one of its two siblings.
#[inline(always)]
pub fn sgi(sender: VcpuId, value: u64, only_group0: bool) -> Sgi {
    use Sgir::*;
    let cluster = Aff1::SET + Aff2::SET + Aff3::SET + RS::SET;
    let targets = if IRM.is_set(value) {
        VcpuSet(u8::MAX).without(sender)
    } else if value & cluster.value == 0 {
        VcpuSet(TargetList.read(value) as u8)
    } else {
        VcpuSet::EMPTY
    };
    Sgi {
        intid: Intid(INTID.read(value) as u8),
        sender: VcpuId::FIRST,
        targets,
        only_group0,
    }
}
