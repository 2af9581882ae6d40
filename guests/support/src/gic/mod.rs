//! One driver for GICv2 and GICv3. This file configures interrupts; `interface` takes them.
//!
//! Core `n` is taken to have CPU interface `n`, or redistributor `n`.

mod interface;
pub mod register;

pub use interface::{Interrupt, Targets};
use register::{gicd, gicr};

use crate::mmio::Registers;
use crate::{cores, machine};

/// INTIDs below this are private to each core.
pub const FIRST_SPI: u32 = 32;
/// The priority that every interrupt starts with.
pub const DEFAULT_PRIORITY: u8 = 0x80;

/// The interrupt controller.
#[derive(Clone, Copy, Debug)]
pub struct Gic {
    /// The distributor's registers.
    pub distributor: Registers,
    /// The rest.
    pub version: Version,
}

/// The architecture, with the registers that only it has.
#[derive(Clone, Copy, Debug)]
pub enum Version {
    /// GICv2.
    V2 {
        /// The CPU interface.
        cpu: Registers,
    },
    /// GICv3.
    V3 {
        /// The first redistributor.
        redistributors: Registers,
    },
}

/// One of the bits that each interrupt has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It may be delivered.
    Enabled,
    /// It waits to be acknowledged.
    Pending,
    /// It is being handled.
    Active,
}

impl State {
    /// The offsets of the registers that set and clear it.
    pub const fn registers(self) -> (usize, usize) {
        match self {
            Self::Enabled => (gicd::ISENABLER, gicd::ICENABLER),
            Self::Pending => (gicd::ISPENDR, gicd::ICPENDR),
            Self::Active => (gicd::ISACTIVER, gicd::ICACTIVER),
        }
    }
}

/// What makes an interrupt pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// Its line being high.
    Level,
    /// Its line rising.
    Edge,
}

/// Where the bit for `intid` is in an array of registers.
fn bit(intid: u32) -> (usize, u32) {
    (intid as usize / 32 * 4, 1 << (intid % 32))
}

impl Gic {
    pub(crate) fn v2(distributor: Registers, cpu: Registers) -> Self {
        Self {
            distributor,
            version: Version::V2 { cpu },
        }
    }

    pub(crate) fn v3(distributor: Registers, redistributors: Registers) -> Self {
        Self {
            distributor,
            version: Version::V3 { redistributors },
        }
    }

    /// One more than the highest INTID.
    pub fn intids(self) -> u32 {
        ((self.distributor.read(gicd::TYPER) & gicd::TYPER_LINES) + 1) * 32
    }

    /// Turns the distributor on, with every SPI disabled, idle and routed to core 0.
    pub fn init_distributor(self) {
        self.set_distributing(false);
        for first in (FIRST_SPI..self.intids()).step_by(32) {
            self.init_32(first);
        }
        for intid in FIRST_SPI..self.intids() {
            self.route(intid, 0);
        }
        self.set_distributing(true);
    }

    /// Turns this core's interface on, with its private interrupts disabled where they can be.
    pub fn init_core(self) {
        if let Some(redistributor) = self.redistributor(cores::current()) {
            redistributor.write(gicr::WAKER, 0);
            while redistributor.read(gicr::WAKER) & gicr::WAKER_CHILDREN_ASLEEP != 0 {}
        }
        self.init_32(0);
        self.enable_interface();
    }

    fn init_32(self, first: u32) {
        let frame = self.frame(first);
        let (word, _) = bit(first);
        for clear in [gicd::ICENABLER, gicd::ICPENDR, gicd::ICACTIVER] {
            frame.write(clear + word, u32::MAX);
        }
        if let Version::V3 { .. } = self.version {
            frame.write(gicd::IGROUPR + word, u32::MAX);
        }
        for intid in (first..first + 32).step_by(4) {
            let priorities = u32::from_ne_bytes([DEFAULT_PRIORITY; 4]);
            frame.write(gicd::IPRIORITYR + intid as usize, priorities);
        }
        self.finish_writes();
    }

    /// Turns the distributor on or off.
    pub fn set_distributing(self, on: bool) {
        let (always, enable) = match self.version {
            Version::V2 { .. } => (0, gicd::CTLR_ENABLE),
            Version::V3 { .. } => (gicd::CTLR_ARE, gicd::CTLR_ENABLE_GROUP1),
        };
        let control = if on { always | enable } else { always };
        self.distributor.write(gicd::CTLR, control);
        self.finish_writes();
    }

    /// With GICv3, waits until disabling has taken effect.
    fn finish_writes(self) {
        if let Some(redistributor) = self.redistributor(cores::current()) {
            while self.distributor.read(gicd::CTLR) & gicd::CTLR_RWP != 0 {}
            while redistributor.read(gicr::CTLR) & gicr::CTLR_RWP != 0 {}
        }
    }

    /// With GICv3, the redistributor of `core`.
    pub fn redistributor(self, core: usize) -> Option<Registers> {
        match self.version {
            Version::V2 { .. } => None,
            Version::V3 { redistributors } => Some(redistributors.at(core * gicr::STRIDE)),
        }
    }

    /// The registers that configure `intid` for this core, at the offsets in [`gicd`].
    pub fn frame(self, intid: u32) -> Registers {
        match self.redistributor(cores::current()) {
            Some(redistributor) if intid < FIRST_SPI => redistributor.at(gicr::SGI_FRAME),
            _ => self.distributor,
        }
    }

    /// Puts an interrupt in `state`.
    pub fn set(self, state: State, intid: u32) {
        let (word, bit) = bit(intid);
        self.frame(intid).write(state.registers().0 + word, bit);
    }

    /// Takes an interrupt out of `state`.
    pub fn clear(self, state: State, intid: u32) {
        let (word, bit) = bit(intid);
        self.frame(intid).write(state.registers().1 + word, bit);
        self.finish_writes();
    }

    /// Whether an interrupt is in `state`.
    pub fn is(self, state: State, intid: u32) -> bool {
        let (word, bit) = bit(intid);
        self.frame(intid).read(state.registers().0 + word) & bit != 0
    }

    /// Sets an interrupt's priority. The lower value is the more urgent.
    pub fn set_priority(self, intid: u32, priority: u8) {
        let offset = gicd::IPRIORITYR + intid as usize;
        self.frame(intid).write8(offset, priority);
    }

    /// An interrupt's priority.
    pub fn priority(self, intid: u32) -> u8 {
        self.frame(intid).read8(gicd::IPRIORITYR + intid as usize)
    }

    /// Sets the trigger of an interrupt that is disabled. Only one core may do so at a time.
    pub fn set_trigger(self, intid: u32, trigger: Trigger) {
        let frame = self.frame(intid);
        let (offset, edge) = Self::edge_bit(intid);
        match trigger {
            Trigger::Level => frame.write(offset, frame.read(offset) & !edge),
            Trigger::Edge => frame.write(offset, frame.read(offset) | edge),
        }
    }

    /// An interrupt's trigger.
    pub fn trigger(self, intid: u32) -> Trigger {
        let (offset, edge) = Self::edge_bit(intid);
        match self.frame(intid).read(offset) & edge {
            0 => Trigger::Level,
            _ => Trigger::Edge,
        }
    }

    fn edge_bit(intid: u32) -> (usize, u32) {
        let offset = gicd::ICFGR + intid as usize / 16 * 4;
        (offset, gicd::ICFGR_EDGE << (intid % 16 * 2))
    }

    /// Sends an SPI to `core` from now on.
    pub fn route(self, intid: u32, core: usize) {
        let distributor = self.distributor;
        let intid = intid as usize;
        match self.version {
            Version::V2 { .. } => distributor.write8(gicd::ITARGETSR + intid, 1 << core),
            Version::V3 { .. } => {
                distributor.write64(gicd::IROUTER + 8 * intid, machine().cores[core]);
            }
        }
    }
}
