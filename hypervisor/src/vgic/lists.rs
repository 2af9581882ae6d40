//! Moving interrupts between the distributor and the calling core's list registers.
//!
//! No interrupt is lost or listed twice, however many more are pending or active than there are
//! registers. Whatever is listed as pending is at least as urgent as whatever waits for a register, and
//! while any waits, one is listed. So the most urgent can preempt however deeply the guest is nested.

use bartizan_abi::image::MAX_INTIDS;

use super::{
    BANKS, Change, Entry, Gic, Interrupts, Intid, LISTS, MAINTENANCE, Maintenance, PRIORITY_BITS,
    RELIST, Version, Vgic,
};
use crate::ids::{VcpuId, VcpuSet, bits};

/// Less urgent than any interrupt.
const IDLE: u8 = u8::MAX;
/// The first list register is kept for physical interrupts, which then seldom need the lock.
const RESERVED: u32 = 1;

/// A vacant list register other than that.
#[inline(always)]
fn spare(gic: &impl Gic) -> Option<usize> {
    bits((gic.vacant() & !RESERVED).into()).next()
}

/// What a virtual core knows about its own list registers, and so may use without the lock.
#[derive(Clone, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct ListRegisters {
    /// The priority in each template, or [`IDLE`] for an interrupt that has none.
    priorities: [u8; MAX_INTIDS],
    /// No pending interrupt that waits for a register is more urgent than this.
    waiting: u8,
    /// An active interrupt has no register, so the hardware will only count its end.
    has_unlisted_active: bool,
    vcpu: VcpuId,
    filled: bool,
    /// A bit for each list register.
    slots: u32,
    /// For each physical interrupt that this core has opened, the entry that lists it.
    templates: [u64; MAX_INTIDS],
}

impl ListRegisters {
    /// For a core that is turned on for the first time.
    pub fn new(gic: &impl Gic, vcpu: VcpuId) -> Self {
        Self {
            priorities: [IDLE; _],
            waiting: IDLE,
            has_unlisted_active: false,
            vcpu,
            filled: false,
            slots: (1 << gic.list_count()) - 1,
            templates: [0; _],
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

    /// Whether a physical interrupt is for the distributor, and not for the hypervisor itself.
    #[inline(always)]
    pub fn expect(&self, intid: Intid) -> bool {
        matches!(intid, RELIST | MAINTENANCE) || self.priorities[intid.index()] != IDLE
    }

    /// Lists the physical interrupt that was just acknowledged, if that needs no lock.
    #[inline(always)]
    pub fn try_forward(&self, gic: &impl Gic, acknowledged: u32) -> bool {
        let index = acknowledged as usize;
        if index >= MAX_INTIDS || self.priorities[index] >= self.waiting {
            return false;
        }
        let vacant = gic.vacant();
        match bits(vacant.into()).next() {
            _ if vacant & RESERVED != 0 => gic.write_list(0, self.templates[index]),
            Some(slot) => gic.write_list(slot, self.templates[index]),
            None => return false,
        }
        true
    }

    #[inline(always)]
    fn occupied<G: Gic>(&self, gic: &G) -> impl Iterator<Item = usize> + use<G> {
        bits((self.slots & !gic.vacant()).into())
    }

    /// Records what has no register, and asks for the maintenance interrupts that this needs.
    #[inline(always)]
    fn leave_out(&mut self, gic: &impl Gic, waiting: u8, has_unlisted_active: bool) {
        self.waiting = waiting;
        self.has_unlisted_active = has_unlisted_active;
        gic.request(Maintenance {
            none_pending: waiting != IDLE,
            unlisted_end: has_unlisted_active,
        });
    }
}

impl Vgic {
    /// Starts to use the calling core's list registers, unless it has been recalled.
    #[inline(never)]
    pub fn fill(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        if !lists.filled && !self.is_recalled(lists.vcpu) {
            lists.filled = true;
            self.listing = self.listing.with(lists.vcpu);
            self.changed_banks[lists.vcpu.index()] = 0;
            self.deliver_all(gic, lists);
        }
    }

    /// Empties them into the distributor, and closes the core's physical interrupts.
    #[inline(never)]
    pub(super) fn fold(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        if lists.waiting != IDLE || lists.has_unlisted_active {
            self.count_ends(gic, lists);
            lists.leave_out(gic, IDLE, false);
        }
        lists.filled = false;
        self.listing = self.listing.without(lists.vcpu);
        // No other core has anything to do with the private ones, so they are not delivered.
        self.withdraw(gic, lists, Interrupts::new(lists.vcpu, 0, u32::MAX));
        for bank in bits(self.busy_banks.into()) {
            let own = self.own(lists.vcpu, bank);
            self.relist(gic, lists, own);
        }
    }

    /// Handles an interrupt that the calling core has acknowledged, and that its lists
    /// [expect](ListRegisters::expect). True if the caller has yet to deactivate it.
    #[inline(always)]
    #[must_use]
    pub fn interrupt(&mut self, gic: &impl Gic, lists: &mut ListRegisters, intid: Intid) -> bool {
        let vcpu = lists.vcpu;
        match intid {
            RELIST if self.is_recalled(vcpu) => self.fold(gic, lists),
            RELIST => self.catch_up(gic, lists, vcpu),
            MAINTENANCE => self.maintain(gic, lists),
            _ => self.arrive(gic, lists, intid),
        }
        matches!(intid, RELIST | MAINTENANCE)
    }

    /// Looks at what other cores have changed, which is nearly always an SGI from one sender.
    #[inline(always)]
    fn catch_up(&mut self, gic: &impl Gic, lists: &mut ListRegisters, vcpu: VcpuId) {
        self.count_ends(gic, lists);
        let own = Interrupts::new(vcpu, 0, 0);
        let bank = self.bank(own);
        let changed = bank.changed[vcpu.index()];
        let intid = Intid(changed.trailing_zeros() as u8 % 16);
        let senders = bank.senders[intid.index()];
        let sender = senders.iter().next().unwrap_or_default();
        let mut done = 0;
        if changed == intid.bit()
            && senders == VcpuSet::only(sender)
            && lists.filled
            && self.try_list_sgi(gic, lists, vcpu, intid, sender)
        {
            let bank = self.bank(own);
            bank.senders[intid.index()] = VcpuSet::EMPTY;
            bank.pending &= !changed;
            bank.changed[vcpu.index()] = 0;
            done = 1;
        }
        let banks = core::mem::take(&mut self.changed_banks[vcpu.index()]);
        for bank in bits((banks & !done).into()) {
            let mut which = Interrupts::new(vcpu, bank, 0);
            which.mask = core::mem::take(&mut self.bank(which).changed[vcpu.index()]);
            self.relist(gic, lists, which);
        }
    }

    /// Takes over a physical interrupt that could not go straight into a list register.
    #[inline(never)]
    fn arrive(&mut self, gic: &impl Gic, lists: &mut ListRegisters, intid: Intid) {
        self.count_ends(gic, lists);
        let entry = Entry {
            intid,
            pending: true,
            hardware: true,
            ..Entry::default()
        };
        self.take_back(gic, lists.vcpu, entry);
        self.deliver(gic, lists, Interrupts::one(lists.vcpu, intid));
    }

    /// Accounts for the interrupts that the guest has ended, and lists those that were waiting.
    #[inline(never)]
    fn maintain(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        let vcpu = lists.vcpu;
        if lists.has_unlisted_active {
            (0..gic.unlisted_ends()).for_each(|_| self.end_innermost(vcpu));
        }
        lists.leave_out(gic, IDLE, false);
        for slot in lists.occupied(gic) {
            let entry = gic.read_list(slot);
            if !entry.pending && !entry.active {
                gic.write_list(slot, 0);
                self.take_back(gic, vcpu, entry);
            }
        }
        self.deliver_all(gic, lists);
    }

    /// The count of unlisted ends has to be used before the set of unlisted interrupts changes.
    #[inline(always)]
    pub(super) fn count_ends(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        if lists.has_unlisted_active && gic.unlisted_ends() != 0 {
            self.maintain(gic, lists);
        }
    }

    /// The hardware only counts the ends of unlisted interrupts. They nest, so each was of the most
    /// urgent one that the guest had acknowledged.
    #[cold]
    fn end_innermost(&mut self, vcpu: VcpuId) {
        let innermost = bits((self.busy_banks | 1).into()).filter_map(|index| {
            let bank = &*self.bank(Interrupts::new(vcpu, index, 0));
            let active = Intid::each(index, bank.active & bank.homes[vcpu.index()]);
            let rank = |it: Intid| (bank.activated & it.bit() != 0, bank.entry(it).priority, it);
            active.map(rank).min()
        });
        if let Some((.., intid)) = innermost.min() {
            self.bank(Interrupts::one(vcpu, intid)).active &= !intid.bit();
        }
    }

    /// The interrupts of a bank whose home is `vcpu`.
    #[inline(always)]
    fn own(&mut self, vcpu: VcpuId, bank: usize) -> Interrupts {
        let mut own = Interrupts::new(vcpu, bank, 0);
        own.mask = self.bank(own).homes[vcpu.index()];
        own
    }

    /// Brings interrupts up to date after a change that did not depend on what was listed.
    #[inline(never)]
    pub(super) fn relist(&mut self, gic: &impl Gic, lists: &mut ListRegisters, which: Interrupts) {
        self.withdraw(gic, lists, which);
        self.deliver(gic, lists, which);
    }

    /// What [`Self::relist`] comes to for one pending interrupt that has no hardware, if it is enabled
    /// and stays with the calling core. A doorbell nearly always is.
    #[inline(always)]
    pub(super) fn try_relist_own(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        intid: Intid,
    ) -> bool {
        let one = Interrupts::one(lists.vcpu, intid);
        let bank = self.bank(one);
        let plain =
            bank.homes[lists.vcpu.index()] & bank.forwarded() & !(bank.moving | bank.hardware);
        if plain & one.mask == 0 || !lists.filled || lists.has_unlisted_active {
            return false;
        }
        if bank.listed & one.mask != 0 {
            bank.unlist(gic, intid);
        }
        self.busy_banks |= 1 << one.bank & !1;
        self.list(gic, lists, intid);
        true
    }

    /// Closes interrupts, and takes them out of the calling core's list registers. Returns the physical
    /// ones that another core has linked, or is about to.
    #[inline(always)]
    pub(super) fn withdraw(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        which: Interrupts,
    ) -> u32 {
        self.count_ends(gic, lists);
        let bank = self.bank(which);
        let own = which.mask & bank.homes[lists.vcpu.index()];
        for intid in Intid::each(which.bank, own & bank.listed) {
            bank.unlist(gic, intid);
        }
        let wired = which.mask & bank.hardware & bank.enabled;
        if wired == 0 {
            return 0;
        }
        self.close(gic, which);
        // They are closed, so no core can take one that is not active by now.
        let core = self.cores[which.vcpu.index()];
        let linked = wired & gic.state(core, which.bank, Change::Activate);
        if linked & own != 0 {
            self.unlink(gic, lists, which.bank, linked & own);
        }
        // The physical distributor knows whether these lines are still high.
        self.bank(which).line &= !wired;
        linked & !own
    }

    #[inline(never)]
    fn unlink(&mut self, gic: &impl Gic, lists: &ListRegisters, bank: usize, mask: u32) {
        for slot in lists.occupied(gic) {
            let entry = gic.read_list(slot);
            if entry.intid.bank() == bank && mask & entry.intid.bit() != 0 {
                gic.write_list(slot, 0);
                self.take_back(gic, lists.vcpu, entry);
            }
        }
    }

    #[inline(always)]
    fn close(&mut self, gic: &impl Gic, which: Interrupts) {
        let core = self.cores[which.vcpu.index()];
        let bank = self.bank(which);
        let open = bank.open & which.mask;
        if open != 0 {
            bank.open &= !open;
            gic.change(core, which.bank, open, Change::Disable);
        }
    }

    /// Takes over the state in an entry of `vcpu`'s, and undoes its link if it has one.
    #[inline(always)]
    fn take_back(&mut self, gic: &impl Gic, vcpu: VcpuId, entry: Entry) {
        let one = Interrupts::one(vcpu, entry.intid);
        self.bank(one).take_back(entry);
        if entry.hardware {
            self.close(gic, one);
            let core = self.cores[vcpu.index()];
            gic.change(core, one.bank, one.mask, Change::Deactivate);
        }
    }

    #[inline(always)]
    fn deliver_all(&mut self, gic: &impl Gic, lists: &mut ListRegisters) {
        self.deliver(gic, lists, Interrupts::new(lists.vcpu, 0, u32::MAX));
        for bank in bits(self.busy_banks.into()) {
            let own = self.own(lists.vcpu, bank);
            self.deliver(gic, lists, own);
            self.busy_banks &= !(u8::from(self.bank(own).busy() == 0) << bank);
        }
    }

    /// Lists or opens those of some interrupts that are the calling core's, and tells the homes of the
    /// others.
    #[inline(always)]
    pub(super) fn deliver<G: Gic>(
        &mut self,
        gic: &G,
        lists: &mut ListRegisters,
        which: Interrupts,
    ) {
        let vcpu = lists.vcpu;
        if which.bank != 0 {
            self.busy_banks |= 1 << which.bank;
            if which.mask & self.bank(which).moving != 0 {
                self.move_homes::<G>(which.bank, which.mask);
            }
        }
        let own = which.mask & self.bank(which).homes[vcpu.index()];
        if own != which.mask {
            for home in self.listing.without(vcpu).iter() {
                let bank = self.bank(which);
                let mask = which.mask & bank.busy() & bank.homes[home.index()];
                if mask != 0 {
                    self.tell(gic, home, Interrupts { mask, ..which });
                }
            }
        }
        if !lists.filled {
            return;
        }
        let bank = self.bank(which);
        let unlisted = own & !bank.listed;
        let wanted = unlisted & (bank.asserted() & bank.forwarded() | bank.active);
        let idle = unlisted & !wanted & bank.hardware & bank.forwarded() & !bank.open;
        if idle != 0 {
            self.open(
                gic,
                lists,
                Interrupts {
                    mask: idle,
                    ..which
                },
            );
        }
        for intid in Intid::each(which.bank, wanted) {
            self.list(gic, lists, intid);
        }
    }

    /// Gives new homes to the shared interrupts that have new targets, and that their old homes no
    /// longer hold. Of several targets, the lowest gets an interrupt.
    #[inline(never)]
    fn move_homes<G: Gic>(&mut self, index: usize, mask: u32) {
        let bank = &mut self.banks[index % BANKS];
        let mask = mask & bank.moving & !(bank.active | bank.listed);
        bank.moving &= !mask;
        bank.stale |= mask;
        bank.homes.iter_mut().for_each(|own| *own &= !mask);
        for intid in Intid::each(index, mask) {
            let target = bank.target[intid.index() % 32];
            let targets = match G::VERSION {
                Version::V2 if self.present == VcpuSet::first(1) => self.present,
                Version::V2 => VcpuSet(target),
                Version::V3 => VcpuSet(1u8.unbounded_shl(target.into())),
            };
            if let Some(home) = (targets & self.present).iter().next() {
                bank.homes[home.index()] |= intid.bit();
            }
        }
    }

    /// Lets physical interrupts through to the calling core.
    #[inline(always)]
    fn open<G: Gic>(&mut self, gic: &G, lists: &mut ListRegisters, which: Interrupts) {
        let core = self.cores[lists.vcpu.index()];
        let bank = self.bank(which);
        for intid in Intid::each(which.bank, which.mask & bank.stale) {
            let mut entry = bank.entry(intid);
            entry.pending = true;
            entry.hardware = true;
            lists.priorities[intid.index()] = entry.priority;
            lists.templates[intid.index()] = G::encode(entry);
            bank.stale &= !intid.bit();
            if which.bank != 0 {
                gic.route(intid, core);
            }
        }
        bank.open |= which.mask;
        gic.change(core, which.bank, which.mask, Change::Enable);
    }

    /// Gives an interrupt a list register, unless all are put to better use.
    #[inline(never)]
    fn list<G: Gic>(&mut self, gic: &G, lists: &mut ListRegisters, intid: Intid) {
        let one = Interrupts::one(lists.vcpu, intid);
        let bank = self.bank(one);
        let slot = match (bank.active & one.mask, bank.entry(intid).priority) {
            (0, priority) => self.find_slot(gic, lists, priority),
            _ => spare(gic).or_else(|| {
                lists.leave_out(gic, lists.waiting, true);
                None
            }),
        };
        if let Some(slot) = slot {
            gic.write_list(slot, G::encode(self.bank(one).hand_out(intid, slot)));
        }
    }

    /// Lists an SGI for `vcpu`, which calls this, unless that is disabled, active or listed, or has to
    /// wait. There is then nothing to withdraw, and nothing has to follow its end. The lists are filled,
    /// and their ends counted.
    #[inline(always)]
    pub(super) fn try_list_sgi<G: Gic>(
        &mut self,
        gic: &G,
        lists: &mut ListRegisters,
        vcpu: VcpuId,
        intid: Intid,
        sender: VcpuId,
    ) -> bool {
        let one = Interrupts::one(vcpu, intid);
        let bank = self.bank(one);
        if bank.forwarded() & !bank.active & one.mask == 0 || bank.find(gic, intid).is_some() {
            return false;
        }
        let mut entry = bank.entry(intid);
        entry.pending = true;
        entry.sender = sender;
        let Some(slot) = self.find_slot(gic, lists, entry.priority) else {
            return false;
        };
        self.bank(one).note_listed(entry, slot);
        gic.write_list(slot, G::encode(entry));
        true
    }

    /// Finds a register for a pending interrupt of this priority, or else records that it waits. The
    /// least urgent pending interrupt gives way, and an active one only if none is pending.
    #[inline(always)]
    fn find_slot(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        priority: u8,
    ) -> Option<usize> {
        if priority >= lists.waiting {
            return None;
        }
        if let Some(slot) = spare(gic) {
            return Some(slot);
        }
        // The second register, which is in use, unless any is pending.
        let mut rank = 1;
        for slot in 0..LISTS {
            if lists.slots & 1 << slot != 0
                && let entry @ Entry { pending: true, .. } = gic.read_list(slot)
            {
                rank = rank.max(1 << 8 | usize::from(entry.priority & PRIORITY_BITS) | slot);
            }
        }
        let slot = rank % LISTS;
        let victim = gic.read_list(slot);
        if victim.active {
            lists.leave_out(gic, lists.waiting, true);
        } else if victim.pending && victim.priority > priority {
            lists.leave_out(gic, victim.priority, lists.has_unlisted_active);
        } else {
            // If none is pending, the maintenance interrupt comes at once, and frees the ended ones.
            lists.leave_out(gic, priority, lists.has_unlisted_active);
            return None;
        }
        self.take_back(gic, lists.vcpu, victim);
        Some(slot)
    }
}
