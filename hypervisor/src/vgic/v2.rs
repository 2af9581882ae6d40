//! The addresses of a GICv2 without security extensions.

use tock_registers::register_bitfields;

use super::registers::Kind;
use super::{BANKS, Intid, Register, Sgi};
use crate::ids::{VcpuId, VcpuSet};

/// The size of the distributor.
pub const DISTRIBUTOR_SIZE: u64 = 0x1000;
/// The distributor's GICD_SGIR, which takes [`sgi`].
pub const SGIR: usize = 0xF00;
/// GICV_DIR, which has the CPU interface's second page to itself. That page is left unmapped,
/// since the hardware would not say which unlisted interrupt a write to it deactivated.
pub const DIR: u64 = 0x1000;

/// Arm's JEP106 code, which drivers expect of a GIC.
pub const IMPLEMENTER: u64 = 0x43B;

register_bitfields![u32,
    pub(crate) Sgir [
        SGIINTID OFFSET(0) NUMBITS(4) [],
        CPUTargetList OFFSET(16) NUMBITS(8) [],
        TargetListFilter OFFSET(24) NUMBITS(2) [Listed = 0, Others = 1, Sender = 2],
    ]
];

/// Decodes an aligned access by `vcpu` to the distributor of a domain with `cores` cores.
#[inline(always)]
pub fn distributor(vcpu: VcpuId, cores: usize, offset: usize, size: usize) -> Register {
    let bytes = move |base: usize, kind| Register::bytes(vcpu, offset - base, size, kind);
    match (offset, size) {
        (0x080..0x800 | 0xC00..0xD00, _) => Register::common(vcpu, 0..BANKS, offset, size),
        (0x000, 4) => Register::new(Kind::Control, VcpuId::FIRST, 0, 0),
        (0x004, 4) => Register::constant(((cores - 1) << 5 | (BANKS - 1)) as u64),
        (0x008, 4) => Register::constant(IMPLEMENTER),
        (0x800..0xC00, _) => bytes(0x800, Kind::Target),
        (0xF10..0xF20, _) => bytes(0xF10, Kind::RemoveSenders),
        (0xF20..0xF30, _) => bytes(0xF20, Kind::AddSenders),
        (0xFE8, 4) => Register::constant(0x2B),
        _ => Register::constant(0),
    }
}

/// Decodes a write to GICD_SGIR.
#[inline(always)]
pub fn sgi(sender: VcpuId, value: u32) -> Sgi {
    use Sgir::TargetListFilter::Value as Filter;
    let targets = match Sgir::TargetListFilter.read_as_enum(value) {
        Some(Filter::Listed) => VcpuSet(Sgir::CPUTargetList.read(value) as u8),
        Some(Filter::Others) => VcpuSet(u8::MAX).without(sender),
        Some(Filter::Sender) => VcpuSet::only(sender),
        None => VcpuSet::EMPTY,
    };
    Sgi {
        intid: Intid(Sgir::SGIINTID.read(value) as u8),
        sender,
        targets,
        only_group0: false,
    }
}
