//! The interrupt controller, version 2 or 3, for one core and two interrupts.
//!
//! The interrupts are the timer and the doorbell. Neither is ever taken at EL1: they only end a wait or
//! the payload's slice.

#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_abi::machine::{
    DOORBELL_INTID, GIC_CPU, GIC_DISTRIBUTOR, GIC_REDISTRIBUTORS, VIRTUAL_TIMER_INTID,
};

use crate::mmio::Register;

const GICD_CTLR: Register = Register::at(GIC_DISTRIBUTOR);
const GICC_CTLR: Register = Register::at(GIC_CPU);
const GICC_PMR: Register = Register::at(GIC_CPU + 0x4);
const GICC_IAR: Register = Register::at(GIC_CPU + 0xC);
const GICC_EOIR: Register = Register::at(GIC_CPU + 0x10);
const GICR_WAKER: Register = Register::at(GIC_REDISTRIBUTORS + 0x14);
/// The redistributor's second frame, which holds the private interrupts' fields.
const GICR_PRIVATE: u64 = GIC_REDISTRIBUTORS + 0x1_0000;

const ENABLE: u32 = 1 << 0;
const ENABLE_GROUP_1: u32 = 1 << 1;
const AFFINITY_ROUTING: u32 = 1 << 4;
const CHILDREN_ASLEEP: u32 = 1 << 2;
const EDGE_TRIGGERED: u32 = 0b10;
const SPURIOUS: u32 = 1023;

const TIMER_PRIORITY: u32 = 0x80;
const DOORBELL_PRIORITY: u32 = 0xC0;

/// An array with a field for each interrupt: its offset, and the fields' width in bits.
#[derive(Clone, Copy)]
struct Fields(u64, u32);

const GROUP: Fields = Fields(0x80, 1);
const SET_ENABLE: Fields = Fields(0x100, 1);
const PRIORITY: Fields = Fields(0x400, 8);
const TARGETS: Fields = Fields(0x800, 8);
const TRIGGER: Fields = Fields(0xC00, 2);
const ROUTE: Fields = Fields(0x6000, 64);

impl Fields {
    /// Writes one field and zeroes its neighbours, which belong to interrupts that are not used.
    fn write(self, frame: u64, intid: u32, value: u32) {
        let bit = intid * self.1;
        Register::at(frame + self.0 + u64::from(bit / 32 * 4)).write(value << (bit % 32));
    }
}

/// Writes a register of the GICv3 CPU interface. The `isb` puts the new value in effect before the
/// next instruction.
macro_rules! write_icc {
    ($register:literal, $value:expr) => {{
        let value = u64::from($value);
        // SAFETY: the CPU interface's registers affect only interrupts, which are masked at EL1.
        unsafe { asm!(concat!("msr ", $register, ", {}"), "isb", in(reg) value, options(nostack)) }
    }};
}

/// Which interrupts may reach the core. The value is the priority mask that says so.
#[derive(Clone, Copy)]
pub enum Listen {
    /// The watched domain can ring the doorbell at will, so it is masked while the payload runs.
    Timer = 0xA0,
    TimerAndDoorbell = 0xF0,
}

/// Sleeps until an interrupt is pending. The hypervisor's own end a WFI too, and are not worth a turn.
pub fn wait() {
    const IRQ: u64 = 1 << 7;
    let mut pending = 0u64;
    while pending & IRQ == 0 {
        // The `isb` keeps the status from being read before the core wakes.
        // SAFETY: it only sleeps, and reads a status.
        unsafe { asm!("wfi", "isb", "mrs {}, isr_el1", out(reg) pending, options(nostack)) };
    }
}

#[derive(Clone, Copy)]
pub enum Gic {
    V2,
    V3,
}

impl Gic {
    /// Enables the timer's interrupt and the doorbell.
    pub fn new(version: u32) -> Self {
        let (gic, private) = match version {
            2 => (Self::start_v2(), GIC_DISTRIBUTOR),
            _ => (Self::start_v3(), GICR_PRIVATE),
        };
        PRIORITY.write(private, VIRTUAL_TIMER_INTID, TIMER_PRIORITY);
        SET_ENABLE.write(private, VIRTUAL_TIMER_INTID, 1);
        TRIGGER.write(GIC_DISTRIBUTOR, DOORBELL_INTID, EDGE_TRIGGERED);
        PRIORITY.write(GIC_DISTRIBUTOR, DOORBELL_INTID, DOORBELL_PRIORITY);
        SET_ENABLE.write(GIC_DISTRIBUTOR, DOORBELL_INTID, 1);
        gic
    }

    fn start_v2() -> Self {
        TARGETS.write(GIC_DISTRIBUTOR, DOORBELL_INTID, 1);
        GICD_CTLR.write(ENABLE);
        GICC_CTLR.write(ENABLE);
        Self::V2
    }

    fn start_v3() -> Self {
        GICD_CTLR.write(AFFINITY_ROUTING);
        GICR_WAKER.write(0);
        while GICR_WAKER.read() & CHILDREN_ASLEEP != 0 {}
        GROUP.write(GICR_PRIVATE, VIRTUAL_TIMER_INTID, 1);
        GROUP.write(GIC_DISTRIBUTOR, DOORBELL_INTID, 1);
        ROUTE.write(GIC_DISTRIBUTOR, DOORBELL_INTID, 0);
        GICD_CTLR.write(AFFINITY_ROUTING | ENABLE_GROUP_1);
        write_icc!("icc_sre_el1", ENABLE);
        write_icc!("icc_ctlr_el1", 0u32);
        write_icc!("icc_igrpen1_el1", ENABLE);
        Self::V3
    }

    pub fn listen(self, listen: Listen) {
        match self {
            Self::V2 => GICC_PMR.write(listen as u32),
            Self::V3 => write_icc!("icc_pmr_el1", listen as u32),
        }
    }

    /// Takes and ends the most urgent interrupt, if one is pending. The caller looks for itself at
    /// what may have happened, so it does not matter which.
    pub fn acknowledge(self) {
        match self {
            Self::V2 => {
                let intid = GICC_IAR.read();
                if intid != SPURIOUS {
                    GICC_EOIR.write(intid);
                }
            }
            Self::V3 => {
                let intid: u64;
                // SAFETY: as in `write_icc`.
                unsafe { asm!("mrs {}, icc_iar1_el1", out(reg) intid, options(nostack)) };
                if intid != SPURIOUS.into() {
                    write_icc!("icc_eoir1_el1", intid);
                }
            }
        }
    }
}
