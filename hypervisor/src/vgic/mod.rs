//! A domain's interrupt controller, GICv2 or GICv3.
//!
//! The guest acknowledges and ends interrupts on the hardware's virtual CPU interface, with no
//! exit. This module is the distributor behind it. It is used under one lock.
//!
//! Each interrupt has one *home*, the virtual core that may list it, and its pending and active state
//! is either here or in that core's list registers. Every change has the same three steps, which
//! touch only the interrupts concerned: withdraw them from the list registers, change them, and
//! deliver them again. A core cannot reach another's registers. If it must see what they hold, it
//! *recalls* that core, which empties them and waits. Otherwise it only tells that core what changed.
//!
//! A physical interrupt is enabled, or *open*, only while its home is running and the distributor
//! holds no state for it. So whenever one arrives, the core can list it with no lock, linked so that
//! the guest's end deactivates both. Only its home opens it, and withdrawing closes it first. From
//! then on it is a virtual interrupt like any other, until it is idle again.
//!
//! `tests/model` tries every interleaving of these steps for a small domain.

mod bank;
mod hardware;
mod lists;
mod registers;
pub mod v2;
pub mod v3;

use bartizan_abi::image::{MAX_CORES, MAX_INTIDS};
use bartizan_abi::machine::{PHYSICAL_TIMER_INTID, VIRTUAL_TIMER_INTID};

use self::bank::Bank;
pub use self::hardware::{
    Change, Entry, Gic, KICK, LISTS, MAINTENANCE, Maintenance, RELIST, TURN, Version,
};
pub use self::lists::ListRegisters;
pub use self::registers::Register;
use crate::ids::{CoreId, VcpuId, VcpuSet, bits};

const BANKS: usize = MAX_INTIDS / 32;
/// List registers hold five bits of priority.
const PRIORITY_BITS: u8 = 0xF8;
const SGI_BITS: u32 = 0xFFFF;
/// The timers' interrupts, in the first bank.
pub const TIMER_BITS: u32 = 1 << VIRTUAL_TIMER_INTID | 1 << PHYSICAL_TIMER_INTID;

/// An interrupt's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Intid(pub u8);

impl Intid {
    /// `None` if no domain can have such an interrupt.
    pub fn new(number: u32) -> Option<Self> {
        number.try_into().ok().map(Self)
    }

    /// `None` unless it is a shared interrupt.
    pub fn shared(number: u32) -> Option<Self> {
        Self::new(number).filter(|intid| intid.bank() != 0)
    }

    /// Those that `mask` selects from a bank.
    #[inline(always)]
    pub fn each(bank: usize, mask: u32) -> impl Iterator<Item = Self> {
        bits(mask.into()).map(move |bit| Self((bank << 5 | bit & 31) as u8))
    }

    /// Its number.
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// Which 32 interrupts it is among. Each core has a bank 0 of its own.
    pub const fn bank(self) -> usize {
        self.index() / 32
    }

    /// Its bit in its bank.
    pub const fn bit(self) -> u32 {
        1 << (self.0 % 32)
    }
}

/// Some of one bank's interrupts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Interrupts {
    /// Whose bank 0 is meant.
    vcpu: VcpuId,
    bank: usize,
    /// Where that bank is in [`Vgic::banks`].
    place: usize,
    mask: u32,
}

impl Interrupts {
    #[inline(always)]
    fn new(vcpu: VcpuId, bank: usize, mask: u32) -> Self {
        let bank = bank % BANKS;
        let place = if bank == 0 {
            BANKS + vcpu.index()
        } else {
            bank
        };
        Self {
            vcpu,
            bank,
            place,
            mask,
        }
    }

    #[inline(always)]
    fn one(vcpu: VcpuId, intid: Intid) -> Self {
        Self::new(vcpu, intid.bank(), intid.bit())
    }
}

/// A guest's request for a software-generated interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sgi {
    intid: Intid,
    /// Always core 0 with GICv3.
    sender: VcpuId,
    targets: VcpuSet,
    only_group0: bool,
}

/// One domain's distributor. The `lists` that its methods take are the calling core's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Vgic {
    /// Where each virtual core runs, or last ran.
    cores: [CoreId; MAX_CORES],
    /// For each virtual core, the set of those that it has recalled.
    recalls: [u8; MAX_CORES],
    /// For each virtual core, a bit for each bank in which another has changed something for it.
    changed_banks: [u8; MAX_CORES],
    /// A bit for each shared bank that may be busy.
    busy_banks: u8,
    /// A bit for each shared bank that has physical interrupts.
    wired_banks: u8,
    /// Whether groups 0 and 1 are forwarded.
    groups: [bool; 2],
    present: VcpuSet,
    /// GICR_WAKER.
    awake: VcpuSet,
    /// Loaded on a physical core.
    attached: VcpuSet,
    /// Using their list registers: attached, and not stopped by a recall.
    listing: VcpuSet,
    /// The shared banks by their numbers, then each core's private one.
    banks: [Bank; BANKS + MAX_CORES],
}

impl Vgic {
    /// Makes it a distributor fresh out of reset, for so many virtual cores. It owns the shared
    /// interrupts in `hardware`, and resets them too.
    #[inline(never)]
    pub fn reset<G: Gic>(&mut self, gic: &G, vcpus: usize, hardware: &[u64; MAX_INTIDS / 64]) {
        *self = Self::default();
        self.present = VcpuSet::first(vcpus);
        for (index, bank) in self.banks[BANKS..][..vcpus].iter_mut().enumerate() {
            bank.edge = SGI_BITS;
            bank.hardware = TIMER_BITS;
            bank.stale = TIMER_BITS;
            bank.homes[index] = u32::MAX;
        }
        for index in 1..BANKS {
            let bank = &mut self.banks[index];
            bank.hardware = (hardware[index / 2] >> (index % 2 * 32)) as u32;
            bank.stale = bank.hardware;
            self.wired_banks |= u8::from(bank.hardware != 0) << index;
            if G::VERSION == Version::V3 || vcpus == 1 {
                bank.homes[0] = u32::MAX;
            }
            for intid in Intid::each(index, bank.hardware) {
                for change in [Change::Disable, Change::Unpend, Change::Deactivate] {
                    gic.change(CoreId::FIRST, index, intid.bit(), change);
                }
                gic.set_edge(intid, false);
                // A GICv2 may forget an edge that has no target.
                gic.route(intid, CoreId::FIRST);
            }
        }
    }

    /// Connects `vcpu` to the physical `core` that calls this. It has yet to [fill](Self::fill).
    pub fn attach(&mut self, vcpu: VcpuId, core: CoreId) {
        self.attached = self.attached.with(vcpu);
        if core::mem::replace(&mut self.cores[vcpu.index()], core) != core {
            for index in bits(self.wired_banks.into()) {
                let bank = &mut self.banks[index];
                bank.stale |= bank.homes[vcpu.index()];
            }
        }
    }

    /// Takes all of a virtual core's interrupt state off the physical core that calls this. Its
    /// physical interrupts wait, disabled, until it is back.
    pub fn detach(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        self.fold(gic, lists);
        self.recalls[lists.vcpu().index()] = 0;
        self.attached = self.attached.without(lists.vcpu());
    }

    /// Drives an emulated device's shared interrupt line.
    pub fn set_line(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        intid: Intid,
        high: bool,
    ) {
        let one = Interrupts::one(lists.vcpu(), intid);
        let bank = self.bank(one);
        if high != (bank.line & intid.bit() != 0) {
            bank.line ^= intid.bit();
            bank.pending |= bank.line & bank.edge & intid.bit();
            self.relist(gic, lists, one);
        }
    }

    /// Makes an interrupt that has no hardware pending, however it is configured. `sender` matters
    /// only for an SGI, which is then the caller's own.
    #[inline(never)]
    pub fn raise(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        intid: Intid,
        sender: VcpuId,
    ) {
        let one = Interrupts::one(lists.vcpu(), intid);
        self.bank(one).latch(intid, sender);
        if !self.try_relist_own(gic, lists, intid) {
            self.relist(gic, lists, one);
        }
    }

    /// Sends an SGI to those of its targets that the domain has.
    #[inline(always)]
    pub fn send(&mut self, gic: &impl Gic, lists: &mut ListRegisters, sgi: Sgi) {
        let Sgi { intid, sender, .. } = sgi;
        let mut targets = sgi.targets & self.present;
        if sgi.only_group0 {
            let in_group1 =
                |to: &VcpuId| self.bank(Interrupts::one(*to, intid)).group1 & intid.bit() != 0;
            targets = targets
                .iter()
                .filter(in_group1)
                .fold(targets, VcpuSet::without);
        }
        let caller = lists.vcpu();
        for vcpu in targets.without(caller).iter() {
            let one = Interrupts::one(vcpu, intid);
            self.bank(one).latch(intid, sender);
            if self.listing.contains(vcpu) {
                self.tell(gic, vcpu, one);
            }
        }
        if targets.contains(caller) {
            self.count_ends(gic, lists);
            let is_pending = self.bank(Interrupts::one(caller, intid)).pending & intid.bit() != 0;
            if is_pending || !self.try_list_sgi(gic, lists, caller, intid, sender) {
                self.raise(gic, lists, intid, sender);
            }
        }
    }

    /// Has `home`, which is listing, look at some interrupts again.
    #[inline(always)]
    fn tell(&mut self, gic: &impl Gic, home: VcpuId, which: Interrupts) {
        self.bank(which).changed[home.index()] |= which.mask;
        let banks = &mut self.changed_banks[home.index()];
        if core::mem::replace(banks, *banks | 1 << (which.bank % BANKS)) == 0 {
            gic.send_sgi(self.cores[home.index()], RELIST);
        }
    }

    /// Asks `others` to fold, and to stay folded until `caller` ends its recall. `None` until all have.
    #[inline(always)]
    fn recall(&mut self, gic: &impl Gic, caller: VcpuId, others: VcpuSet) -> Option<()> {
        let awaited = others & self.listing;
        let recalled = &mut self.recalls[caller.index()];
        for vcpu in VcpuSet(awaited.0 & !*recalled).iter() {
            gic.send_sgi(self.cores[vcpu.index()], RELIST);
        }
        let is_done = awaited == VcpuSet::EMPTY;
        // They still cannot fill until the caller drops the lock.
        *recalled = if is_done { 0 } else { *recalled | awaited.0 };
        is_done.then_some(())
    }

    #[inline(always)]
    fn is_recalled(&self, vcpu: VcpuId) -> bool {
        u64::from_ne_bytes(self.recalls) & u64::from_ne_bytes([VcpuSet::only(vcpu).0; _]) != 0
    }

    #[inline(always)]
    fn bank(&mut self, of: Interrupts) -> &mut Bank {
        &mut self.banks[of.place % (BANKS + MAX_CORES)]
    }
}
