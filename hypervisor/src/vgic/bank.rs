//! The state of 32 interrupts, and how one of them moves into a list register and back.

use bartizan_abi::image::MAX_CORES;

use super::{Entry, Gic, Intid, LISTS};
use crate::ids::{VcpuId, VcpuSet};

const SGIS: usize = 16;

/// 32 interrupts. Each `u32` has a bit for each. Its size is a power of two, for quick indexing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[repr(align(256))]
pub struct Bank {
    pub enabled: u32,
    pub group1: u32,
    /// GICD_CTLR forwards its group.
    pub group_enabled: u32,
    pub edge: u32,
    /// Latched by an edge or by software, and not in a list register.
    pub pending: u32,
    /// Active, and not in a list register.
    pub active: u32,
    /// Its line is high: an emulated device's output, or a real one's when it last interrupted.
    pub line: u32,
    /// It may be in its home's list registers, other than by a link.
    pub listed: u32,
    /// Listed as pending for its line alone, so taking it back latches nothing.
    pub unlatched: u32,
    /// Made active by software and not by an acknowledgement.
    pub activated: u32,
    /// Its target has changed, and its home has not yet.
    pub moving: u32,
    /// It has a physical interrupt of the same number.
    pub hardware: u32,
    /// That physical interrupt is enabled.
    pub open: u32,
    /// Its template or its physical route is out of date.
    pub stale: u32,
    /// For each virtual core, those that it alone may list.
    pub homes: [u32; MAX_CORES],
    /// For each virtual core, those that another has changed since it last looked.
    pub changed: [u32; MAX_CORES],
    pub priority: [u8; 32],
    /// As the guest wrote it: a set of cores with GICv2, a core's number with GICv3.
    pub target: [u8; 32],
    /// The list register that each was last put in.
    pub slot: [u8; 32],
    /// For each SGI, the cores that it is pending from. Only GICv2 tells them apart.
    pub senders: [VcpuSet; SGIS],
    /// For each active SGI, the core that it came from.
    pub active_sender: [VcpuId; SGIS],
}

impl Bank {
    /// Those that are pending, as far as the distributor knows.
    #[inline(always)]
    pub fn asserted(&self) -> u32 {
        self.pending | self.line & !self.edge
    }

    /// Those that reach a core when they are pending.
    #[inline(always)]
    pub fn forwarded(&self) -> u32 {
        self.enabled & self.group_enabled
    }

    /// Those that give their homes something to do.
    #[inline(always)]
    pub fn busy(&self) -> u32 {
        (self.asserted() | self.hardware) & self.enabled | self.active | self.listed
    }

    /// Records which of the two groups GICD_CTLR forwards.
    pub fn enable_groups(&mut self, groups: [bool; 2]) {
        let [zero, one] = groups.map(|enabled| if enabled { u32::MAX } else { 0 });
        self.group_enabled = zero & !self.group1 | one & self.group1;
    }

    /// Makes an interrupt pending. `sender` matters only for an SGI.
    #[inline(always)]
    pub fn latch(&mut self, intid: Intid, sender: VcpuId) {
        self.pending |= intid.bit();
        if let Some(senders) = self.senders.get_mut(intid.index()) {
            *senders = senders.with(sender);
        }
    }

    /// An interrupt as it is configured, in no state.
    #[inline(always)]
    pub fn entry(&self, intid: Intid) -> Entry {
        Entry {
            intid,
            priority: self.priority[intid.index() % 32],
            group1: self.group1 & intid.bit() != 0,
            ..Entry::default()
        }
    }

    /// Records that an entry goes into a list register.
    #[inline(always)]
    pub fn note_listed(&mut self, entry: Entry, slot: usize) {
        self.listed |= entry.intid.bit();
        self.slot[entry.intid.index() % 32] = slot as u8;
        if entry.pending {
            self.activated &= !entry.intid.bit();
        }
    }

    /// The list register that an interrupt of the calling core's was put in, if it is still there.
    #[inline(always)]
    pub fn find(&self, gic: &impl Gic, intid: Intid) -> Option<usize> {
        let slot = usize::from(self.slot[intid.index() % 32]) % LISTS;
        (gic.vacant() & 1 << slot == 0 && gic.read_list(slot).intid == intid).then_some(slot)
    }

    /// Takes a listed interrupt of the calling core's out of its register, if it is still there.
    #[inline(always)]
    pub fn unlist(&mut self, gic: &impl Gic, intid: Intid) {
        self.listed &= !intid.bit();
        if let Some(slot) = self.find(gic, intid) {
            self.take_back(gic.read_list(slot));
            gic.write_list(slot, 0);
        }
    }

    /// Moves an interrupt's active state, or failing that one pending instance, into an entry for `slot`. If
    /// anything is to follow its end, the entry asks for a maintenance interrupt then.
    #[inline(always)]
    pub fn hand_out(&mut self, intid: Intid, slot: usize) -> Entry {
        let mut entry = self.entry(intid);
        let bit = intid.bit();
        entry.active = self.active & bit != 0;
        entry.pending = !entry.active;
        self.note_listed(entry, slot);
        if entry.active {
            self.active &= !bit;
            entry.sender = *(self.active_sender.get(intid.index())).unwrap_or(&VcpuId::FIRST);
        } else {
            self.unlatched = self.unlatched & !bit | bit & !self.pending;
            self.line &= !(bit & self.hardware);
            self.pending &= !bit;
            if let Some(senders) = self.senders.get_mut(intid.index()) {
                entry.sender = senders.iter().next().unwrap_or_default();
                *senders = senders.without(entry.sender);
                if *senders != VcpuSet::EMPTY {
                    self.pending |= bit;
                }
            }
        }
        entry.notify_end = (self.asserted() | self.hardware) & self.enabled & bit != 0;
        entry
    }

    /// The reverse of [`Self::hand_out`], for whatever the guest has left in an entry.
    #[inline(always)]
    pub fn take_back(&mut self, entry: Entry) {
        let bit = entry.intid.bit();
        self.listed &= !bit;
        let unlatched = if entry.hardware {
            !self.edge
        } else {
            self.unlatched
        };
        if entry.active {
            self.active |= bit;
            if let Some(sender) = self.active_sender.get_mut(entry.intid.index()) {
                *sender = entry.sender;
            }
        } else if entry.pending && unlatched & bit == 0 {
            self.latch(entry.intid, entry.sender);
        } else if entry.pending {
            self.line |= bit & self.hardware;
        }
    }
}
