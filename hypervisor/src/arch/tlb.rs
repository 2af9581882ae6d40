//! Stage 2's registers, and the invalidation of what is cached of it.
//!
//! Each sequence has the same shape. A DSB lets the table walkers see the changed entry, so that
//! they cannot cache the old one again. Then comes the TLBI, a DSB that waits for it, and an ISB.

use core::arch::asm;

use aarch64_cpu::asm::barrier::{ISH, SY, dsb, isb};
use aarch64_cpu::registers::*;
use bartizan_abi::image::PAGE;

use super::Cpu;
use crate::ids::{DomainId, PhysAddr};
use crate::platform::{Processor, Tlb};

/// The shape of [`Tables`](crate::memory::tables::Tables), as VTCR_EL2 and an SMMU both take it.
pub const STAGE2_SHAPE: u64 = VTCR_EL2::T0SZ.val(64 - 39).value
    | VTCR_EL2::SL0.val(1).value
    | VTCR_EL2::IRGN0::NormalWBRAWA.value
    | VTCR_EL2::ORGN0::NormalWBRAWA.value
    | VTCR_EL2::SH0::Inner.value
    | VTCR_EL2::PS::PA_40B_1TB.value;

/// VMID 0 is that of a core that has run no domain yet.
pub(super) fn vmid(domain: DomainId) -> u64 {
    domain.index() as u64 + 1
}

impl Cpu {
    /// The domain whose stage 2 this core uses. A pager's worker is in none.
    pub fn running_domain() -> Option<DomainId> {
        DomainId::new((VTTBR_EL2.read(VTTBR_EL2::VMID) as usize).wrapping_sub(1))
    }
}

impl Tlb for Cpu {
    fn use_stage2(domain: DomainId, root: PhysAddr) {
        VTTBR_EL2.set(VTTBR_EL2::VMID.val(vmid(domain)).value | root.0);
        // A TLBI that follows acts on the current VMID, which has to be the new one.
        isb(SY);
    }

    fn invalidate_page(domain: DomainId, address: u64) {
        dsb(ISH);
        // SAFETY: dropping guests' TLB entries changes no translation.
        unsafe {
            if VTTBR_EL2.read(VTTBR_EL2::VMID) == vmid(domain) {
                // Entries that combine both stages cannot be found by their stage-2 address. They go
                // second, or a walk could make them again from the stage-2 entry.
                let page = address / PAGE;
                asm!("tlbi ipas2e1is, {}", "dsb ish", "tlbi vmalle1is", in(reg) page, options(nostack));
            } else {
                // No TLBI names another VMID than the current one.
                asm!("tlbi alle1is", options(nostack));
            }
        }
        Self::complete_writes();
    }

    fn invalidate_all() {
        dsb(ISH);
        // SAFETY: dropping guests' TLB entries changes no translation.
        unsafe { asm!("tlbi alle1is", options(nostack)) };
        Self::complete_writes();
    }

    fn invalidate_page_locally(address: u64) {
        dsb(ISH);
        // SAFETY: dropping guests' TLB entries changes no translation.
        unsafe {
            asm!("tlbi ipas2e1, {}", "dsb nsh", "tlbi vmalle1", "dsb nsh", "isb",
                in(reg) address / PAGE, options(nostack));
        }
    }

    fn invalidate_icache_locally() {
        // SAFETY: the cache holds nothing that memory does not.
        unsafe { asm!("ic iallu", "dsb nsh", "isb", options(nostack)) };
    }
}

/// Drops this core's cached translations and instructions for its current VMID. The first ISB
/// lets the registers that were just loaded take effect, so that nothing stale is cached afresh.
pub(super) fn invalidate_guest_locally() {
    // SAFETY: neither cache holds anything that memory does not.
    unsafe {
        asm!(
            "isb",
            "tlbi vmalls12e1",
            "ic iallu",
            "dsb nsh",
            "isb",
            options(nostack)
        )
    };
}
