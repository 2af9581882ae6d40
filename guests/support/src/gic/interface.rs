//! The calling core's interface to the GIC: memory-mapped in GICv2, system registers in GICv3.

#![allow(unsafe_code)]

use core::arch::asm;

use aarch64_cpu::asm::barrier;

use super::register::{gicc, gicd};
use super::{Gic, Version};
use crate::{cores, machine};

const SPURIOUS: u32 = 1023;
const ICC_SRE_ENABLE: u64 = 1 << 0;
const ICC_CTLR_EOI_MODE: u64 = 1 << 1;
const ICC_SGI1R_INTID_SHIFT: u32 = 24;
const ICC_SGI1R_TO_OTHERS: u64 = 1 << 40;

macro_rules! read {
    ($register:literal) => {{
        let value: u64;
        // SAFETY: the interface's registers have no bearing on memory.
        unsafe { asm!(concat!("mrs {}, ", $register), out(reg) value, options(nostack)) };
        value as u32
    }};
}

/// The `isb` puts the new value in effect before the next instruction.
macro_rules! write {
    ($register:literal, $value:expr) => {{
        let value = u64::from($value);
        // SAFETY: the interface's registers have no bearing on memory.
        unsafe { asm!(concat!("msr ", $register, ", {}"), "isb", in(reg) value, options(nostack)) };
    }};
}

/// An interrupt that this core has acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interrupt(u32);

impl Interrupt {
    /// Its INTID.
    pub fn intid(self) -> u32 {
        self.0 & gicc::IAR_INTID
    }

    /// For a GICv2 SGI, the core that sent it. Otherwise 0.
    pub fn source(self) -> usize {
        (self.0 >> gicc::IAR_SOURCE_SHIFT) as usize
    }

    fn unless_spurious(value: u32) -> Option<Self> {
        Some(Self(value)).filter(|interrupt| interrupt.intid() != SPURIOUS)
    }
}

/// The cores that an SGI goes to. They must all be in the first cluster.
#[derive(Clone, Copy, Debug)]
pub enum Targets {
    /// One bit for each core.
    List(u8),
    /// All but the sender.
    Others,
    /// The sender.
    Myself,
}

impl Gic {
    pub(super) fn enable_interface(self) {
        match self.version {
            Version::V2 { cpu } => cpu.write(gicc::APR, 0),
            Version::V3 { .. } => {
                write!("icc_sre_el1", ICC_SRE_ENABLE);
                write!("icc_ap1r0_el1", 0_u64);
                write!("icc_igrpen1_el1", true);
            }
        }
        self.set_priority_mask(0xFF);
        self.set_preemption_bits(4);
        self.set_eoi_mode(false);
    }

    /// Sets `EOImode`, which chooses whether [`Gic::end`] leaves an interrupt active until [`Gic::deactivate`].
    pub fn set_eoi_mode(self, split: bool) {
        match self.version {
            Version::V2 { cpu } => {
                let mode = if split { gicc::CTLR_EOI_MODE } else { 0 };
                cpu.write(gicc::CTLR, gicc::CTLR_ENABLE | mode);
            }
            Version::V3 { .. } => write!("icc_ctlr_el1", if split { ICC_CTLR_EOI_MODE } else { 0 }),
        }
    }

    /// Holds back interrupts whose priority value is not below `mask`.
    pub fn set_priority_mask(self, mask: u8) {
        match self.version {
            Version::V2 { cpu } => cpu.write(gicc::PMR, mask.into()),
            Version::V3 { .. } => write!("icc_pmr_el1", mask),
        }
    }

    /// Sets how many of a priority's top bits, from 1 to 4, decide whether it preempts another.
    pub fn set_preemption_bits(self, bits: u32) {
        match self.version {
            Version::V2 { cpu } => cpu.write(gicc::BPR, 7 - bits),
            Version::V3 { .. } => write!("icc_bpr1_el1", 8 - bits),
        }
    }

    /// The priority of the interrupt being handled, or 0xFF.
    pub fn running_priority(self) -> u8 {
        match self.version {
            Version::V2 { cpu } => cpu.read(gicc::RPR) as u8,
            Version::V3 { .. } => read!("icc_rpr_el1") as u8,
        }
    }

    /// The INTID of the most urgent pending interrupt.
    pub fn highest_pending(self) -> Option<u32> {
        let value = match self.version {
            Version::V2 { cpu } => cpu.read(gicc::HPPIR),
            Version::V3 { .. } => read!("icc_hppir1_el1"),
        };
        Interrupt::unless_spurious(value).map(Interrupt::intid)
    }

    /// Makes the most urgent pending interrupt active, if it may preempt.
    pub fn acknowledge(self) -> Option<Interrupt> {
        let value = match self.version {
            Version::V2 { cpu } => cpu.read(gicc::IAR),
            Version::V3 { .. } => read!("icc_iar1_el1"),
        };
        // The handler's loads must not come before the acknowledgement, or they could miss what
        // the sender wrote.
        barrier::dsb(barrier::SY);
        Interrupt::unless_spurious(value)
    }

    /// Ends the interrupt that was acknowledged last.
    pub fn end(self, interrupt: Interrupt) {
        // The handler's write that lowers the device's line has to complete first, or a
        // level-triggered interrupt would be pending again.
        barrier::dsb(barrier::SY);
        match self.version {
            Version::V2 { cpu } => cpu.write(gicc::EOIR, interrupt.0),
            Version::V3 { .. } => write!("icc_eoir1_el1", interrupt.0),
        }
    }

    /// See [`Gic::set_eoi_mode`].
    pub fn deactivate(self, interrupt: Interrupt) {
        match self.version {
            Version::V2 { cpu } => cpu.write(gicc::DIR, interrupt.0),
            Version::V3 { .. } => write!("icc_dir_el1", interrupt.0),
        }
    }

    /// Sends an SGI, after everything that this core has written.
    pub fn send_sgi(self, intid: u32, targets: Targets) {
        // Nothing else orders a store to RAM before a write to the GIC, least of all to a system
        // register.
        barrier::dsb(barrier::ISHST);
        match self.version {
            Version::V2 { .. } => {
                let targets = match targets {
                    Targets::List(list) => u32::from(list) << gicd::SGIR_TARGETS_SHIFT,
                    Targets::Others => gicd::SGIR_TO_OTHERS,
                    Targets::Myself => gicd::SGIR_TO_SELF,
                };
                self.distributor.write(gicd::SGIR, targets | intid);
            }
            Version::V3 { .. } => {
                let targets = match targets {
                    Targets::List(list) => list.into(),
                    Targets::Others => ICC_SGI1R_TO_OTHERS,
                    Targets::Myself => 1 << machine().cores[cores::current()],
                };
                let intid = u64::from(intid) << ICC_SGI1R_INTID_SHIFT;
                write!("icc_sgi1r_el1", targets | intid);
            }
        }
    }
}
