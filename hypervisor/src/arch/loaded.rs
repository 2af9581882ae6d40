//! Reading the registers that describe the guest that is loaded on this core, and its last abort.
//! The guest sees no trace of that.

use core::arch::asm;

use aarch64_cpu::registers::{FAR_EL2, Readable};
use bartizan_abi::call::ControlRegisters;
use bartizan_abi::image::PAGE;
use tock_registers::register_bitfields;

use super::{Cpu, context, exit};
use crate::ids::GuestAddr;
use crate::platform::LoadedGuest;
use crate::platform::syndrome::Syndrome;

register_bitfields![u64,
    Hpfar [
        /// The page that faulted in stage 2.
        FIPA OFFSET(4) NUMBITS(40) [],
    ],
    Par [
        /// The translation failed.
        F OFFSET(0) NUMBITS(1) [],
        /// The page that it led to.
        PA OFFSET(12) NUMBITS(36) [],
    ]
];

impl LoadedGuest for Cpu {
    #[inline(always)]
    fn unmapped_address() -> GuestAddr {
        GuestAddr((Hpfar::FIPA.read(mrs!("hpfar_el2")) * PAGE) | (FAR_EL2.get() % PAGE))
    }

    fn abort_address(syndrome: Syndrome) -> Option<GuestAddr> {
        if syndrome.is_table_walk() && syndrome.has_page() {
            // FAR_EL2 has the address that was being translated, which is not the table's.
            return Some(GuestAddr(Self::unmapped_address().0 / PAGE * PAGE));
        }
        if syndrome.has_page() {
            return Some(Self::unmapped_address());
        }
        Self::translate(FAR_EL2.get())
    }

    fn translate(address: u64) -> Option<GuestAddr> {
        let guests_par = mrs!("par_el1");
        // SAFETY: AT only writes PAR_EL1, which is put back. From EL2, it reports faults there too.
        // The ISB makes its result visible.
        unsafe { asm!("at s1e1r, {}", "isb", in(reg) address, options(nostack)) };
        let par = mrs!("par_el1");
        msr!("par_el1"; guests_par);
        (!Par::F.is_set(par)).then_some(GuestAddr(Par::PA.read(par) * PAGE + address % PAGE))
    }

    fn loaded_controls() -> ControlRegisters {
        context::loaded_controls()
    }

    fn take_system_error() -> Option<Syndrome> {
        Some(Syndrome(exit::take_system_error())).filter(|syndrome| syndrome.0 != 0)
    }
}
