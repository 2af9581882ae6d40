//! A guest's performance monitors: the cycle counter and one event counter, with no interrupt.
//!
//! They trap until the guest first has a use for them, so other guests have nothing to save or load.
//! From then on they are its own whenever it is loaded, and are stopped when it leaves.

use aarch64_cpu::asm::barrier::{SY, isb};
use aarch64_cpu::registers::{MDCR_EL2, ReadWriteable};
use tock_registers::register_bitfields;

register_bitfields![u64, Pmcr [N OFFSET(11) NUMBITS(5) []]];

/// One virtual core's. It has no padding, or clearing a context would go through unaligned copies.
#[derive(Default)]
pub struct Pmu {
    /// 1 from the guest's first use on.
    pub used: u32,
    cycles: u64,
    /// In the order of `each!`. In PMUv3 of Armv8.0 each has 32 bits.
    words: [u32; 9],
}

/// PMCR_EL0 is last, since it starts the counters.
macro_rules! each {
    ($then:ident) => {
        $then!(pmevcntr0_el0 pmevtyper0_el0 pmccfiltr_el0 pmselr_el0 pmuserenr_el0 pmovsset_el0
            pmintenset_el1 pmcntenset_el0 pmcr_el0)
    };
}

impl Pmu {
    /// Gives them to the virtual core that is loaded, as it last had them.
    #[cold]
    pub fn load(&self) {
        msr!("pmcntenclr_el0"; u32::MAX.into());
        msr!("pmintenclr_el1"; u32::MAX.into());
        msr!("pmovsclr_el0"; u32::MAX.into());
        // MDCR_EL2.HPMN keeps the other event counters from guests, but QEMU lets them through.
        for counter in 1..Pmcr::N.read(mrs!("pmcr_el0")) {
            msr!("pmselr_el0"; counter);
            isb(SY);
            msr!("pmxevtyper_el0"; 0);
            msr!("pmxevcntr_el0"; 0);
        }
        msr!("pmccntr_el0"; self.cycles);
        macro_rules! load {
            ($($name:ident)*) => {
                let [$($name),*] = self.words;
                $(msr!(stringify!($name); $name.into());)*
            };
        }
        each!(load);
        MDCR_EL2.modify(MDCR_EL2::TPM::CLEAR);
    }

    /// Takes them back.
    #[cold]
    pub fn save(&mut self) {
        macro_rules! save {
            ($($name:ident)*) => { [$(mrs!(stringify!($name)) as u32),*] };
        }
        self.words = each!(save);
        self.cycles = mrs!("pmccntr_el0");
        msr!("pmcr_el0"; 0);
        msr!("pmuserenr_el0"; 0);
        MDCR_EL2.modify(MDCR_EL2::TPM::SET);
        isb(SY);
    }
}
