//! A domain's interrupt controller, GICv2 or GICv3.
//!
//! The guest acknowledges and ends interrupts on the hardware's virtual CPU interface, with no
//! exit. This module is the distributor behind it.
//!
//! An interrupt's pending and active state is either here or in one core's list registers. A core
//! [folds](Vgic::fold) its registers back in before it changes that state, and [fills](Vgic::fill)
//! them before it returns to the guest. To touch state that another core may have listed, it first
//! [recalls](Vgic::recall) that core.
//!
//! A hardware interrupt is listed with a link to the physical one, so the guest's end deactivates
//! both. The physical one is active exactly while the virtual one is pending or active, and holds
//! any further pending state itself. Its enable, trigger and target are written through. A line
//! raises it again wherever it goes, but software does not, so what software pends is also
//! remembered here until the guest acknowledges it.

mod hardware;
mod lists;
mod registers;
#[cfg(test)]
mod tests;
pub mod v2;
pub mod v3;

use bartizan_abi::image::{MAX_CORES, MAX_INTIDS};
use bartizan_abi::machine::{PHYSICAL_TIMER_INTID, VIRTUAL_TIMER_INTID};

pub use self::hardware::{Change, Entry, Gic, Maintenance, Version};
pub use self::lists::ListRegisters;
pub use self::registers::Register;
use crate::ids::{CoreId, VcpuId, VcpuSet, bits};

const BANKS: usize = MAX_INTIDS / 32;
const SGIS: usize = 16;
const SGI_BITS: u32 = 0xFFFF;
/// The timers' interrupts, in the first bank.
pub const TIMER_BITS: u32 = 1 << VIRTUAL_TIMER_INTID | 1 << PHYSICAL_TIMER_INTID;

/// An interrupt's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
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
    pub fn each(bank: usize, mask: u32) -> impl Iterator<Item = Self> {
        bits(mask.into()).map(move |bit| Self((bank * 32 + bit) as u8))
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

    const fn is_sgi(self) -> bool {
        self.index() < SGIS
    }
}

/// 32 interrupts, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Bank {
    enabled: u32,
    group1: u32,
    edge: u32,
    /// Latched by an edge, by software, or by the arrival of a hardware interrupt.
    pending: u32,
    active: u32,
    /// The outputs of emulated devices.
    line: u32,
    /// Linked to the physical interrupt of the same number.
    hardware: u32,
    /// Put in a list register since its holder last folded.
    listed: u32,
    /// Listed as pending for its line alone, so folding latches nothing.
    unlatched: u32,
    /// Hardware interrupts that software has pended. They have no template, so that their
    /// acknowledgement is seen.
    forced: u32,
    /// Forced, and listed as pending.
    offered: u32,
    priority: [u8; 32],
}

impl Bank {
    /// Whether any may want a list register.
    fn is_busy(&self) -> bool {
        self.asserted() & self.enabled | self.active != 0
    }

    fn asserted(&self) -> u32 {
        self.pending | self.line & !self.edge
    }
}

/// What the distributor keeps for one virtual core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct PerVcpu {
    /// Where it runs, or last ran.
    core: CoreId,
    /// For each SGI, the cores that it is pending from. Only GICv2 tells them apart.
    senders: [VcpuSet; SGIS],
    /// For each active SGI, the core that it came from.
    active_sender: [VcpuId; SGIS],
    /// The cores that have recalled it.
    recalled_by: VcpuSet,
    /// A bit for each bank whose templates it must make again when it next fills.
    stale_banks: u8,
    /// GICR_WAKER.
    awake: bool,
}

/// One domain's distributor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vgic {
    /// Each core's private bank, then the shared ones.
    banks: [Bank; MAX_CORES + BANKS - 1],
    vcpus: [PerVcpu; MAX_CORES],
    /// As the guest wrote it: a set of cores with GICv2, a core's number with GICv3.
    target: [u8; MAX_INTIDS],
    /// The core that each shared interrupt goes to.
    route: [Option<VcpuId>; MAX_INTIDS],
    /// The core that each active or listed shared interrupt stays with, whatever its route.
    holder: [VcpuId; MAX_INTIDS],
    /// Whether groups 0 and 1 are forwarded.
    groups: [bool; 2],
    /// Where hardware interrupts go while their virtual core is on no physical one, which may have
    /// been lent.
    anchor: CoreId,
    /// A bit for each shared bank that has hardware interrupts.
    wired_banks: u8,
    /// Those that a hardware interrupt is routed to, or has been.
    routed: VcpuSet,
    /// A bit for each shared bank that may be busy. Any change sets it, and filling clears it.
    stirred_banks: u8,
    present: VcpuSet,
    /// Loaded on a physical core.
    attached: VcpuSet,
    /// Filled and not folded since.
    listing: VcpuSet,
}

impl Vgic {
    /// A distributor as it comes out of reset, for so many virtual cores. It owns the shared interrupts
    /// in `hardware`, and resets them too. The domain never loses its `anchor` if it has any.
    pub fn new<G: Gic>(
        gic: &G,
        vcpus: usize,
        anchor: CoreId,
        hardware: &[u64; MAX_INTIDS / 64],
    ) -> Self {
        let has_default_route = G::VERSION == Version::V3 || vcpus == 1;
        let mut vgic = Self {
            banks: Default::default(),
            vcpus: Default::default(),
            target: [0; MAX_INTIDS],
            route: [has_default_route.then_some(VcpuId::FIRST); MAX_INTIDS],
            holder: [VcpuId::FIRST; MAX_INTIDS],
            groups: [false; 2],
            anchor,
            wired_banks: 0,
            routed: VcpuSet::EMPTY,
            stirred_banks: 0,
            present: VcpuSet::first(vcpus),
            attached: VcpuSet::EMPTY,
            listing: VcpuSet::EMPTY,
        };
        for index in 0..vcpus {
            vgic.banks[index].edge = SGI_BITS;
            vgic.banks[index].hardware = TIMER_BITS;
            // Its lists outlive a reset, with their templates.
            vgic.vcpus[index].stale_banks = u8::MAX;
        }
        for bank in 1..BANKS {
            let owned = (hardware[bank / 2] >> (bank % 2 * 32)) as u32;
            vgic.bank_mut(VcpuId::FIRST, bank).hardware = owned;
            vgic.wired_banks |= u8::from(owned != 0) << bank;
            for change in [Change::Disable, Change::Unpend, Change::Deactivate] {
                vgic.write_through(gic, VcpuId::FIRST, bank, owned, change);
            }
            for intid in Intid::each(bank, owned) {
                gic.set_edge(intid, false);
                vgic.route_hardware(gic, intid);
            }
        }
        vgic
    }

    /// Connects `vcpu` to the physical `core` that calls this.
    pub fn attach(&mut self, gic: &impl Gic, vcpu: VcpuId, core: CoreId) {
        self.attached = self.attached.with(vcpu);
        self.vcpus[vcpu.index()].core = core;

        let own = *self.bank(vcpu, 0);
        let waiting = own.pending & own.active & own.hardware | own.forced & !own.pending;
        self.bank_mut(vcpu, 0).pending &= !waiting;
        self.write_through(gic, vcpu, 0, own.pending | own.active, Change::Activate);
        self.write_through(gic, vcpu, 0, waiting, Change::Pend);
        self.write_through(gic, vcpu, 0, own.enabled, Change::Enable);
        self.follow(gic, vcpu);
    }

    /// Takes all of a virtual core's interrupt state off the physical core that calls this.
    pub fn detach(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        let vcpu = lists.vcpu();
        self.fold(gic, lists);
        self.release(vcpu);
        let core = self.vcpus[vcpu.index()].core;
        for change in [Change::Disable, Change::Unpend, Change::Deactivate] {
            gic.change(core, 0, TIMER_BITS, change);
        }
        self.attached = self.attached.without(vcpu);
        self.follow(gic, vcpu);
    }

    /// Reroutes the hardware interrupts of a virtual core that has come or gone.
    #[inline(always)]
    fn follow(&mut self, gic: &impl Gic, vcpu: VcpuId) {
        if self.routed.contains(vcpu) && self.vcpus[vcpu.index()].core != self.anchor {
            self.reroute(gic, vcpu);
        }
    }

    #[inline(never)]
    fn reroute(&mut self, gic: &impl Gic, vcpu: VcpuId) {
        for bank in bits(self.wired_banks.into()) {
            for intid in Intid::each(bank, self.bank(vcpu, bank).hardware) {
                if self.route[intid.index()] == Some(vcpu) {
                    self.route_hardware(gic, intid);
                }
            }
        }
    }

    /// Takes over a physical interrupt that `core` has acknowledged. False if it is not this
    /// domain's.
    #[must_use]
    pub fn arrive(&mut self, gic: &impl Gic, core: CoreId, intid: Intid) -> bool {
        let here = |vcpu: &VcpuId| self.vcpus[vcpu.index()].core == core;
        let vcpu = self.attached.iter().find(here);
        let Some(vcpu) = vcpu.or((intid.bank() != 0).then_some(VcpuId::FIRST)) else {
            return false;
        };
        let bank = self.bank_mut(vcpu, intid.bank());
        if bank.hardware & intid.bit() == 0 {
            return false;
        }
        bank.pending |= intid.bit();
        if bank.enabled & !bank.active & intid.bit() == 0 {
            // Another core disabled or activated it after this one acknowledged it.
            self.give_back(gic, vcpu, intid.bank(), intid.bit());
        }
        self.wake_home(gic, vcpu, intid);
        true
    }

    /// Drives an emulated device's shared interrupt line.
    pub fn set_line(&mut self, gic: &impl Gic, intid: Intid, high: bool) {
        let bank = self.bank_mut(VcpuId::FIRST, intid.bank());
        if high != (bank.line & intid.bit() != 0) {
            bank.line ^= intid.bit();
            bank.pending |= bank.line & bank.edge & intid.bit();
            self.wake_home(gic, VcpuId::FIRST, intid);
        }
    }

    /// Makes a shared interrupt that has no hardware pending, however it is configured.
    pub fn pulse(&mut self, gic: &impl Gic, intid: Intid) {
        self.latch(VcpuId::FIRST, intid, VcpuId::FIRST);
        self.wake_home(gic, VcpuId::FIRST, intid);
    }

    /// Sends an SGI to those of its targets that the domain has.
    pub fn send(&mut self, gic: &impl Gic, sgi: Sgi) {
        for vcpu in (sgi.targets & self.present).iter() {
            if !sgi.only_group0 || self.bank(vcpu, 0).group1 & sgi.intid.bit() == 0 {
                self.latch(vcpu, sgi.intid, sgi.sender);
                self.wake(gic, vcpu);
            }
        }
    }

    /// Deactivates an interrupt for a core that has folded.
    fn deactivate(&mut self, gic: &impl Gic, vcpu: VcpuId, intid: Intid) {
        let bank = self.bank_mut(vcpu, intid.bank());
        let ended = bank.active & intid.bit();
        let held = bank.pending;
        bank.active &= !ended;
        self.write_through(gic, vcpu, intid.bank(), ended & !held, Change::Deactivate);
        self.wake_home(gic, vcpu, intid);
    }

    fn bank(&self, vcpu: VcpuId, bank: usize) -> &Bank {
        &self.banks[Self::place(vcpu, bank)]
    }

    fn bank_mut(&mut self, vcpu: VcpuId, bank: usize) -> &mut Bank {
        self.stirred_banks |= 1 << (bank % BANKS);
        &mut self.banks[Self::place(vcpu, bank)]
    }

    fn place(vcpu: VcpuId, bank: usize) -> usize {
        match bank % BANKS {
            0 => vcpu.index(),
            shared => MAX_CORES - 1 + shared,
        }
    }

    fn priority(&self, vcpu: VcpuId, intid: Intid) -> u8 {
        self.bank(vcpu, intid.bank()).priority[intid.index() % 32]
    }

    /// The interrupts of a bank that reach a core when they are pending.
    fn forwarded(&self, bank: &Bank) -> u32 {
        let group = |enabled: bool, members: u32| if enabled { members } else { 0 };
        bank.enabled & (group(self.groups[0], !bank.group1) | group(self.groups[1], bank.group1))
    }

    fn latch(&mut self, vcpu: VcpuId, intid: Intid, sender: VcpuId) {
        self.bank_mut(vcpu, intid.bank()).pending |= intid.bit();
        if let Some(senders) = self.vcpus[vcpu.index()].senders.get_mut(intid.index()) {
            *senders = senders.with(sender);
        }
    }

    /// The one core that may list an interrupt. `vcpu` says whose bank 0 is meant.
    fn home(&self, vcpu: VcpuId, intid: Intid) -> Option<VcpuId> {
        let bank = self.bank(vcpu, intid.bank());
        match intid.bank() {
            0 => Some(vcpu),
            _ if (bank.active | bank.listed) & intid.bit() != 0 => Some(self.holder[intid.index()]),
            _ => self.route[intid.index()],
        }
    }

    fn wake_home(&self, gic: &impl Gic, vcpu: VcpuId, intid: Intid) {
        if let Some(home) = self.home(vcpu, intid) {
            self.wake(gic, home);
        }
    }

    /// Has `vcpu` fill again. One that has folded will anyway.
    fn wake(&self, gic: &impl Gic, vcpu: VcpuId) {
        if self.listing.contains(vcpu) {
            gic.kick(self.vcpus[vcpu.index()].core);
        }
    }

    fn mark_stale(&mut self, bank: usize) {
        for vcpu in &mut self.vcpus {
            vcpu.stale_banks |= 1 << bank;
        }
    }

    /// Records whether software holds the hardware interrupts in `mask` pending.
    fn force(&mut self, vcpu: VcpuId, index: usize, mask: u32, forced: bool) {
        let bank = self.bank_mut(vcpu, index);
        let changed = mask & bank.hardware & if forced { !bank.forced } else { bank.forced };
        if changed != 0 {
            bank.forced ^= changed;
            self.mark_stale(index);
        }
    }

    /// The interrupts of a bank that have hardware behind them now.
    fn wired(&self, vcpu: VcpuId, bank: usize) -> u32 {
        if bank == 0 && !self.attached.contains(vcpu) {
            return 0;
        }
        self.bank(vcpu, bank).hardware
    }

    /// A guest's only way to a physical interrupt's state, and so where other domains' are masked out.
    fn write_through(&self, gic: &impl Gic, vcpu: VcpuId, bank: usize, mask: u32, change: Change) {
        let mask = mask & self.wired(vcpu, bank);
        if mask != 0 {
            gic.change(self.vcpus[vcpu.index()].core, bank, mask, change);
        }
    }

    /// Returns hardware interrupts that the guest has not acknowledged to the physical
    /// distributor, which knows whether their lines are still high.
    fn give_back(&mut self, gic: &impl Gic, vcpu: VcpuId, index: usize, mask: u32) {
        let wired = self.wired(vcpu, index);
        let bank = self.bank_mut(vcpu, index);
        let held = bank.pending & wired & mask;
        let active = bank.active;
        let latched = held & (bank.edge | bank.forced);
        bank.pending &= !held;
        self.write_through(gic, vcpu, index, latched, Change::Pend);
        self.write_through(gic, vcpu, index, held & !active, Change::Deactivate);
    }

    fn route_hardware(&mut self, gic: &impl Gic, intid: Intid) {
        let vcpu = self.route[intid.index()].filter(|&vcpu| self.attached.contains(vcpu));
        let core = vcpu.map_or(self.anchor, |vcpu| self.vcpus[vcpu.index()].core);
        let bank = self.bank(VcpuId::FIRST, intid.bank());
        if bank.hardware & intid.bit() != 0 {
            // A listed one was spread when it was routed away, and its guest may end it at any moment.
            let spread = || {
                if bank.listed & intid.bit() == 0 {
                    gic.spread_active(intid);
                }
            };
            spread();
            gic.route(intid, core);
            // The old core may have taken it in between.
            spread();
            self.routed = self.route[intid.index()].map_or(self.routed, |to| self.routed.with(to));
        }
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

impl Sgi {
    /// Whether `vcpu` is among its targets.
    pub fn is_for(self, vcpu: VcpuId) -> bool {
        self.targets.contains(vcpu)
    }
}
