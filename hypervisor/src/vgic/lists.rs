//! Moving interrupts between the distributor and one core's list registers.
//!
//! No interrupt is lost or listed twice, however many more are pending or active than there are
//! registers. Each function runs on the core whose registers it is given.

use bartizan_abi::image::MAX_INTIDS;
use heapless::Vec;

use super::{Entry, Gic, Intid, Maintenance, SGI_BITS, SGIS, Sgi, Vgic};
use crate::ids::{VcpuId, VcpuSet, bits};

/// No reading of [`Gic::vacant`] equals this.
const NEVER: u32 = u32::MAX;

/// What a virtual core knows about its own list registers, and so may use without the lock.
///
/// While they are all empty and nothing waits for one, an interrupt goes straight into the first,
/// from a template. The distributor hears of it only if it is still there at the next fold.
#[repr(C)]
pub struct ListRegisters {
    /// Each hardware interrupt that this core would list as soon as it arrived; otherwise zero.
    linked: [u64; MAX_INTIDS],
    /// Likewise each SGI, from this core to itself.
    own_sgis: [u64; SGIS],
    /// The reading of [`Gic::vacant`] at which a template may be used.
    idle: u32,
    /// A bit for each list register.
    slots: u32,
    vcpu: VcpuId,
    filled: bool,
    maintenance: Maintenance,
    listed: Vec<Intid, 16>,
}

impl ListRegisters {
    /// For a core that is turned on for the first time.
    pub fn new(gic: &impl Gic, vcpu: VcpuId) -> Self {
        Self {
            linked: [0; MAX_INTIDS],
            own_sgis: [0; SGIS],
            idle: NEVER,
            slots: (1 << gic.list_count()) - 1,
            vcpu,
            filled: false,
            maintenance: Maintenance::default(),
            listed: Vec::new(),
        }
    }

    /// The virtual core that they serve.
    pub fn vcpu(&self) -> VcpuId {
        self.vcpu
    }

    /// Whether the guest may run.
    pub fn is_filled(&self) -> bool {
        self.filled
    }

    /// Whether an interrupt is waiting for the guest to acknowledge it.
    pub fn any_pending(&self, gic: &impl Gic) -> bool {
        self.occupied(gic).any(|slot| gic.read_list(slot).pending)
    }

    fn occupied<G: Gic>(&self, gic: &G) -> impl Iterator<Item = usize> + use<G> {
        bits((self.slots & !gic.vacant()).into())
    }

    /// Lists the physical interrupt that was just acknowledged, if that needs no lock.
    #[inline(always)]
    pub fn try_forward(&self, gic: &impl Gic, acknowledged: u32) -> bool {
        let template = self.linked.get(acknowledged as usize);
        template.is_some_and(|&template| self.try_list(gic, template))
    }

    /// Lists an SGI that is for this core alone, if that needs no lock.
    #[inline(always)]
    pub fn try_send(&self, gic: &impl Gic, sgi: Sgi) -> bool {
        sgi.targets == VcpuSet::only(self.vcpu)
            && !sgi.only_group0
            && self.try_list(gic, self.own_sgis[sgi.intid.index() % SGIS])
    }

    #[inline(always)]
    fn try_list(&self, gic: &impl Gic, template: u64) -> bool {
        let usable = template != 0 && gic.vacant() == self.idle;
        if usable {
            gic.write_list(0, template);
        }
        usable
    }
}

/// Interrupts that want a list register, each with its priority.
#[derive(Default)]
struct Queue(Vec<(u8, Intid), MAX_INTIDS>);

impl Queue {
    fn add(&mut self, priority: u8, intid: Intid) {
        // There is room for every interrupt.
        let _ = self.0.push((priority, intid));
    }

    fn take_most_urgent(&mut self) -> Option<Intid> {
        let (at, _) = self.0.iter().enumerate().min_by_key(|(_, key)| **key)?;
        Some(self.0.swap_remove(at).1)
    }
}

impl Vgic {
    /// Empties the calling core's list registers into the distributor.
    #[inline(always)]
    pub fn fold(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        if !core::mem::take(&mut lists.filled) {
            return;
        }
        let idle = core::mem::replace(&mut lists.idle, NEVER);
        self.listing = self.listing.without(lists.vcpu);
        if gic.vacant() != idle || !lists.listed.is_empty() {
            self.unlist(gic, lists);
        }
    }

    #[inline(never)]
    fn unlist(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        let vcpu = lists.vcpu;
        if lists.maintenance != Maintenance::default() {
            self.end_unlisted(gic, vcpu);
            lists.maintenance = Maintenance::default();
            gic.request(lists.maintenance);
        }
        for slot in lists.occupied(gic) {
            let entry = gic.read_list(slot);
            gic.write_list(slot, 0);
            self.take_back(vcpu, entry);
        }
        while let Some(intid) = lists.listed.pop() {
            let bank = self.bank_mut(vcpu, intid.bank());
            bank.listed &= !intid.bit();
            bank.unlatched &= !intid.bit();
            let is_asserted = bank.asserted() & intid.bit() != 0;
            if bank.offered & intid.bit() != 0 {
                self.end_offer(vcpu, intid);
            }
            if is_asserted {
                if self.bank(vcpu, intid.bank()).active & intid.bit() != 0 {
                    // Another core may have acknowledged it before software activated it here.
                    self.give_back(gic, vcpu, intid.bank(), intid.bit());
                }
                // It may have been routed elsewhere while this core held it.
                self.wake_home(gic, vcpu, intid);
            }
        }
    }

    /// A forced interrupt that comes back no longer pending has been acknowledged.
    #[cold]
    #[inline(never)]
    fn end_offer(&mut self, vcpu: VcpuId, intid: Intid) {
        let bank = self.bank_mut(vcpu, intid.bank());
        bank.offered &= !intid.bit();
        let acknowledged = intid.bit() & !bank.pending;
        self.force(vcpu, intid.bank(), acknowledged, false);
    }

    /// Fills the calling core's list registers, unless it has been recalled.
    ///
    /// The most urgent pending interrupt always gets one, so that it can preempt however deeply the
    /// guest is nested. Active ones come next, then the other pending ones.
    pub fn fill<G: Gic>(&mut self, gic: &G, lists: &mut ListRegisters) {
        let vcpu = lists.vcpu;
        if lists.filled || self.vcpus[vcpu.index()].recalled_by != VcpuSet::EMPTY {
            return;
        }
        for bank in bits(core::mem::take(&mut self.vcpus[vcpu.index()].stale_banks).into()) {
            self.make_templates::<G>(lists, bank);
        }

        lists.filled = true;
        self.listing = self.listing.with(vcpu);
        for index in bits((self.stirred_banks & !1).into()) {
            self.stirred_banks &= !(u8::from(!self.bank(vcpu, index).is_busy()) << index);
        }
        if self.stirred_banks & !1 != 0 || self.bank(vcpu, 0).is_busy() {
            self.list(gic, lists);
        } else {
            lists.idle = lists.slots;
        }
    }

    #[inline(never)]
    fn list<G: Gic>(&mut self, gic: &G, lists: &mut ListRegisters) {
        let vcpu = lists.vcpu;
        let mut pending = Queue::default();
        let mut active = Queue::default();
        self.gather(vcpu, &mut pending, &mut active);
        for slot in bits(lists.slots.into()) {
            let preempting = (slot == 0).then(|| pending.take_most_urgent()).flatten();
            let next = preempting.or_else(|| active.take_most_urgent());
            let Some(intid) = next.or_else(|| pending.take_most_urgent()) else {
                break;
            };
            gic.write_list(slot, G::encode(self.hand_out(vcpu, intid)));
            // There is room for every list register.
            let _ = lists.listed.push(intid);
        }

        lists.maintenance = Maintenance {
            none_pending: !pending.0.is_empty(),
            unlisted_end: !active.0.is_empty(),
        };
        if lists.maintenance == Maintenance::default() {
            lists.idle = lists.slots;
        } else {
            gic.request(lists.maintenance);
        }
    }

    /// Finds the interrupts that `vcpu` should list.
    fn gather(&self, vcpu: VcpuId, pending: &mut Queue, active: &mut Queue) {
        for index in bits((self.stirred_banks | 1).into()) {
            let bank = self.bank(vcpu, index);
            for intid in Intid::each(index, bank.asserted() & self.forwarded(bank) | bank.active) {
                if self.home(vcpu, intid) != Some(vcpu) {
                    continue;
                }
                match bank.active & intid.bit() {
                    0 => pending.add(self.priority(vcpu, intid), intid),
                    _ => active.add(self.priority(vcpu, intid), intid),
                }
            }
        }
    }

    /// The hardware only counts the ends of unlisted interrupts. They nest, so those were the most
    /// urgent of the active ones.
    #[cold]
    #[inline(never)]
    fn end_unlisted(&mut self, gic: &impl Gic, vcpu: VcpuId) {
        let mut active = Queue::default();
        self.gather(vcpu, &mut Queue::default(), &mut active);
        for _ in 0..gic.unlisted_ends() {
            if let Some(intid) = active.take_most_urgent() {
                self.deactivate(gic, vcpu, intid);
            }
        }
    }

    /// An interrupt as it is configured, newly pending.
    fn entry(&self, vcpu: VcpuId, intid: Intid) -> Entry {
        let bank = self.bank(vcpu, intid.bank());
        Entry {
            intid,
            priority: self.priority(vcpu, intid),
            group1: bank.group1 & intid.bit() != 0,
            hardware: bank.hardware & intid.bit() != 0,
            pending: true,
            ..Entry::default()
        }
    }

    /// Moves an interrupt's active state, or failing that one pending instance, into an entry.
    fn hand_out(&mut self, vcpu: VcpuId, intid: Intid) -> Entry {
        let mut entry = self.entry(vcpu, intid);
        let bit = intid.bit();
        self.holder[intid.index()] = vcpu;
        let own = &mut self.vcpus[vcpu.index()];
        let bank = &mut self.banks[Self::place(vcpu, intid.bank())];
        bank.listed |= bit;
        if bank.active & bit != 0 {
            bank.active &= !bit;
            entry.pending = false;
            entry.active = true;
            entry.sender = *own
                .active_sender
                .get(intid.index())
                .unwrap_or(&VcpuId::FIRST);
        } else {
            bank.unlatched |= bit & !bank.pending;
            bank.offered |= bit & bank.forced;
            bank.pending &= !bit;
            if let Some(senders) = own.senders.get_mut(intid.index()) {
                entry.sender = senders.iter().next().unwrap_or_default();
                *senders = senders.without(entry.sender);
                bank.pending |= if *senders == VcpuSet::EMPTY { 0 } else { bit };
            }
        }
        entry.notify_end = !entry.hardware && bank.asserted() & bit != 0;
        entry
    }

    /// The reverse of [`Self::hand_out`], for whatever the guest has left in an entry.
    fn take_back(&mut self, vcpu: VcpuId, entry: Entry) {
        let intid = entry.intid;
        if entry.pending && self.bank(vcpu, intid.bank()).unlatched & intid.bit() == 0 {
            self.latch(vcpu, intid, entry.sender);
        }
        if entry.active {
            self.bank_mut(vcpu, intid.bank()).active |= intid.bit();
            self.holder[intid.index()] = vcpu;
            if intid.is_sgi() {
                self.vcpus[vcpu.index()].active_sender[intid.index()] = entry.sender;
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn make_templates<G: Gic>(&mut self, lists: &mut ListRegisters, index: usize) {
        let vcpu = lists.vcpu;
        let bank = self.bank(vcpu, index);
        let sgis = if index == 0 { SGI_BITS } else { 0 };
        let mut is_any_held = false;
        for intid in Intid::each(index, bank.hardware | sgis) {
            let mut entry = self.entry(vcpu, intid);
            let template = if intid.is_sgi() {
                entry.sender = G::VERSION.sender(vcpu);
                &mut lists.own_sgis[intid.index()]
            } else {
                &mut lists.linked[intid.index()]
            };
            let routed = index == 0 || self.route[intid.index()] == Some(vcpu);
            let wanted = routed && self.forwarded(bank) & !bank.forced & intid.bit() != 0;
            // One that was routed here while active is its old core's until that has seen it end.
            let held = wanted && self.home(vcpu, intid) != Some(vcpu);
            *template = if wanted && !held { G::encode(entry) } else { 0 };
            is_any_held |= held;
        }
        self.vcpus[vcpu.index()].stale_banks |= u8::from(is_any_held) << index;
    }
}
