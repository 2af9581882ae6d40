//! The calling core's EL2 controls: which of a guest's actions trap, sleeping, and barriers.
//!
//! After `configure`, no guest can reach the firmware, the shared caches or the core's hidden
//! controls, or keep interrupts from EL2.

use core::arch::asm;

use aarch64_cpu::asm::barrier::{SY, dsb, isb};
use aarch64_cpu::registers::*;
use tock_registers::register_bitfields;

use super::crash;
use super::tlb::STAGE2_SHAPE;
use crate::ids::CoreId;
use crate::platform::features::{self, IdRegisters};
use crate::platform::{Clock, NEVER, Processor};

register_bitfields![u64,
    pub(super) Cptr [
        /// These include the traps of SVE and SME.
        RES1 OFFSET(0) NUMBITS(14) [Value = 0x33FF],
        /// Traps the trace registers.
        TTA OFFSET(20) NUMBITS(1) [],
        /// Traps the activity monitors.
        TAM OFFSET(30) NUMBITS(1) [],
    ]
];

/// Whichever core calls.
pub struct Cpu;

impl Cpu {
    /// Whether the firmware entered at EL2.
    pub fn is_at_el2() -> bool {
        CurrentEL.matches_all(CurrentEL::EL::EL2)
    }

    /// Whether this core's affinity is zero, with MPIDR_EL1.MT clear. Cores that set that bit are
    /// numbered in Aff1. Among them are the Cortex-A55 and A76, whose TLB invalidations would also
    /// have to be repeated (errata 2441007 and 1286807).
    pub fn is_first_of_cluster() -> bool {
        MPIDR_EL1.get() & 0xFF_01FF_FFFF == 0
    }

    /// Has an emulator put this core's thread to sleep until every other running core has had a
    /// turn, as it must for any broadcast TLB maintenance.
    pub fn let_others_run() {
        // SAFETY: dropping a TLB entry changes no translation.
        unsafe { asm!("tlbi vale2is, xzr", "dsb ish", options(nostack)) };
    }
}

impl Processor for Cpu {
    fn id() -> Option<CoreId> {
        CoreId::new(MPIDR_EL1.read(MPIDR_EL1::Aff0) as usize)
    }

    /// None of these registers has a known reset value, so each is written whole.
    fn configure(real: &IdRegisters) {
        let has = |field| u64::from(real.field(field) != 0);
        HCR_EL2.write(
            HCR_EL2::RW::SET
            + HCR_EL2::VM::SET
            // Interrupts and bus errors come to EL2, whatever a guest masks.
            + HCR_EL2::IMO::SET
            + HCR_EL2::FMO::SET
            + HCR_EL2::AMO::SET
            // A guest's tables may not lie in a device.
            + HCR_EL2::PTW::SET
            // What a guest does to its own core's TLB and caches follows it to another core.
            + HCR_EL2::FB::SET
            + HCR_EL2::BSU.val(1)
            // What could reach the firmware, shared caches or the core's hidden controls.
            + HCR_EL2::TSC::SET
            + HCR_EL2::TSW::SET
            + HCR_EL2::SWIO::SET
            + HCR_EL2::TACR::SET
            + HCR_EL2::TIDCP::SET
            // Hidden features.
            + HCR_EL2::TID3.val(real.for_guests().is_some().into())
            + HCR_EL2::TLOR.val(has(features::LO))
            + HCR_EL2::TERR.val(has(features::RAS)),
        );
        let activity = Cptr::TAM.val(has(features::AMU));
        CPTR_EL2.set((Cptr::RES1::Value + Cptr::TTA::SET + activity).value);
        msr!("hstr_el2"; 0);
        if has(features::HCX) != 0 {
            msr!("s3_4_c1_c2_2"; 0); // HCRX_EL2
        }
        if has(features::FGT) != 0 {
            // Zero traps the registers of newer features, and no others.
            HFGRTR_EL2.set(0);
            HFGWTR_EL2.set(0);
            HFGITR_EL2.set(0);
            HDFGRTR_EL2.set(0);
            HDFGWTR_EL2.set(0);
        }

        let mut debug = MDCR_EL2::TDA::SET + MDCR_EL2::TDOSA::SET + MDCR_EL2::TDRA::SET;
        if (1..0xF).contains(&real.field(features::PMU)) {
            debug += MDCR_EL2::TPM::SET + MDCR_EL2::HPMN.val(1);
            msr!("pmcr_el0"; 0);
            msr!("pmuserenr_el0"; 0);
        }
        MDCR_EL2.write(debug);
        OSLAR_EL1.set(0);

        CNTHCTL_EL2.write(CNTHCTL_EL2::EL1PCEN::SET + CNTHCTL_EL2::EL1PCTEN::SET);
        CNTVOFF_EL2.set(0);
        CNTV_CTL_EL0.set(0);
        CNTP_CTL_EL0.set(0);
        Self::set_timer(NEVER);
        msr!("vpidr_el2"; MIDR_EL1.get());
        VTCR_EL2.set(STAGE2_SHAPE | VTCR_EL2::RES1::SET.value);
        VTTBR_EL2.set(0);
        // The controls are in force only after this.
        isb(SY);
    }

    fn sleep() {
        // Whoever is to wake this core may be waiting for one of its writes.
        dsb(SY);
        aarch64_cpu::asm::wfi();
    }

    fn is_interrupted() -> bool {
        /// ISR_EL1.I, which at EL2 tells of a physical interrupt.
        const IRQ_PENDING: u64 = 1 << 7;
        mrs!("isr_el1") & IRQ_PENDING != 0
    }

    fn relax() {
        // SAFETY: a hint.
        unsafe { asm!("yield", options(nomem, nostack)) };
    }

    fn complete_writes() {
        // The DSB waits for the writes, and the ISB keeps later instructions from having run ahead.
        dsb(SY);
        isb(SY);
    }

    fn has_crashed() -> bool {
        crash::has_happened()
    }
}

impl Clock for Cpu {
    fn ticks() -> u64 {
        // Otherwise the counter could be read before the work that is being timed.
        isb(SY);
        CNTPCT_EL0.get()
    }

    fn frequency() -> u64 {
        CNTFRQ_EL0.get()
    }

    fn set_timer(deadline: u64) {
        msr!("cnthp_cval_el2"; deadline);
        CNTHP_CTL_EL2.write(CNTHP_CTL_EL2::ENABLE.val((deadline != NEVER).into()));
        // The timer's line has to fall before its interrupt is deactivated, or it would come again.
        isb(SY);
    }
}
