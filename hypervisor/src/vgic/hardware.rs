//! What the virtual distributor needs from the real interrupt controller.

use super::Intid;
use crate::ids::{CoreId, VcpuId};

/// The SGI that brings a core into EL2.
pub const KICK: Intid = Intid(0);
/// The SGI that has a core bring its list registers up to date, and nothing else.
pub const RELIST: Intid = Intid(1);
/// The SGI that tells a real-time domain's core of one signal, and of nothing else.
pub const TURN: Intid = Intid(2);
/// The virtual CPU interface's maintenance interrupt.
pub const MAINTENANCE: Intid = Intid(25);

/// The most list registers that are used. No Cortex core and no GIC-400 has more.
pub const LISTS: usize = 4;

/// A GIC architecture. Guests see the one that the board has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// GICv2.
    V2 = 2,
    /// GICv3.
    V3 = 3,
}

/// A write to a distributor's set or clear registers, as the offset of the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    /// ISENABLER.
    Enable = 0x100,
    /// ICENABLER.
    Disable = 0x180,
    /// ISPENDR.
    Pend = 0x200,
    /// ICPENDR.
    Unpend = 0x280,
    /// ISACTIVER.
    Activate = 0x300,
    /// ICACTIVER.
    Deactivate = 0x380,
}

/// The contents of a list register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Entry {
    /// The virtual interrupt.
    pub intid: Intid,
    /// For a GICv2 SGI, the core that sent it.
    pub sender: VcpuId,
    /// Lower is more urgent.
    pub priority: u8,
    /// Group 1 rather than 0.
    pub group1: bool,
    /// Waiting to be acknowledged.
    pub pending: bool,
    /// Acknowledged and not yet ended.
    pub active: bool,
    /// Ending it deactivates the physical interrupt of the same number.
    pub hardware: bool,
    /// Ending it raises the maintenance interrupt. Never set with `hardware`.
    pub notify_end: bool,
}

/// When to raise the maintenance interrupt, because there were too few list registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Maintenance {
    /// When no listed interrupt is pending any more.
    pub none_pending: bool,
    /// When the guest ends an interrupt that is not listed.
    pub unlisted_end: bool,
}

/// The physical distributor, and the calling core's list registers.
pub trait Gic {
    /// Which architecture this is.
    const VERSION: Version;

    /// Changes the interrupts that `mask` selects. With GICv2, bank 0 is always the caller's.
    /// Once they are disabled, no core can acknowledge them.
    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change);
    /// Which interrupts of a bank are in the state that `change` sets.
    fn state(&self, core: CoreId, bank: usize, change: Change) -> u32;
    /// Chooses the trigger of a shared interrupt, which is disabled.
    fn set_edge(&self, intid: Intid, edge: bool);
    /// Sends a shared interrupt, which is disabled and not active, to `core` from now on.
    fn route(&self, intid: Intid, core: CoreId);
    /// Interrupts `core`, which then sees every write made before this call.
    fn send_sgi(&self, core: CoreId, intid: Intid);

    /// Brings `core` into EL2, to look at everything that it may have been asked.
    fn kick(&self, core: CoreId) {
        self.send_sgi(core, KICK);
    }

    /// How many list registers there are: from 2 to [`LISTS`].
    fn list_count(&self) -> usize;
    /// A bit for each list register that holds nothing, not even a maintenance request.
    fn vacant(&self) -> u32;
    /// Reads a list register.
    fn read_list(&self, slot: usize) -> Entry;
    /// Writes a list register. Zero empties it.
    fn write_list(&self, slot: usize, encoded: u64);
    /// An entry in the hardware's format.
    fn encode(entry: Entry) -> u64;
    /// Replaces the maintenance conditions, and starts counting unlisted ends from zero.
    fn request(&self, maintenance: Maintenance);
    /// How many unlisted interrupts the guest has ended. Zero while it deactivates separately,
    /// since each such write traps.
    fn unlisted_ends(&self) -> u32;
}
