//! A GICv2 in memory, with a guest on each of two cores.

use std::cell::{Cell, RefCell};

use crate::ids::{CoreId, VcpuId};
use crate::testing::{core, vcpu};
use crate::vgic::*;

/// The domain's one hardware SPI. All the others are a neighbour's.
pub const DEVICE: u8 = 40;
const SLOTS: usize = 4;

/// One bank of the real distributor, with a bit for each interrupt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Physical {
    /// GICD_ISENABLER.
    pub enabled: u32,
    /// GICD_ISPENDR.
    pub pending: u32,
    /// GICD_ISACTIVER.
    pub active: u32,
}

#[derive(Default)]
struct Interface {
    lists: [Entry; SLOTS],
    maintenance: Maintenance,
    unlisted_ends: u32,
    kicked: bool,
}

/// The real distributor, and two virtual CPU interfaces.
#[derive(Default)]
pub struct FakeGic {
    /// Banks 1 to 7.
    pub shared: RefCell<[Physical; 8]>,
    /// Whether a core could have taken the device's interrupt, after any change since this was cleared.
    pub was_signalled: Cell<bool>,
    /// The device's interrupt is active only for the core that took it, as in QEMU's model.
    is_active_for_one: Cell<bool>,
    route: Cell<usize>,
    caller: Cell<usize>,
    interfaces: RefCell<[Interface; 2]>,
}

impl FakeGic {
    fn own<T>(&self, work: impl FnOnce(&mut Interface) -> T) -> T {
        work(&mut self.interfaces.borrow_mut()[self.caller.get()])
    }

    fn signals_device(&self) -> bool {
        let state = self.shared.borrow()[1];
        state.enabled & state.pending & !state.active & Intid(DEVICE).bit() != 0
    }
}

fn is_valid(entry: &Entry) -> bool {
    entry.pending || entry.active
}

impl Gic for FakeGic {
    const VERSION: Version = Version::V2;

    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change) {
        assert!(bank != 0 || core.index() == self.caller.get() && mask & !TIMER_BITS == 0);
        let mut state = self.shared.borrow()[bank];
        match change {
            Change::Enable => state.enabled |= mask,
            Change::Disable => state.enabled &= !mask,
            Change::Pend => state.pending |= mask,
            Change::Unpend => state.pending &= !mask,
            Change::Activate => state.active |= mask,
            Change::Deactivate => state.active &= !mask,
        }
        self.shared.borrow_mut()[bank] = state;
        if self.signals_device() {
            self.was_signalled.set(true);
        }
    }

    fn pending(&self, _: CoreId, bank: usize) -> u32 {
        self.shared.borrow()[bank].pending
    }

    fn set_edge(&self, intid: Intid, _: bool) {
        assert_eq!(intid, Intid(DEVICE));
        assert_eq!(self.shared.borrow()[1].enabled & intid.bit(), 0);
    }

    fn route(&self, intid: Intid, core: CoreId) {
        assert_eq!(intid, Intid(DEVICE));
        assert!(!self.is_active_for_one.get(), "two cores could take it");
        self.route.set(core.index());
    }

    fn spread_active(&self, _: Intid) {
        self.is_active_for_one.set(false);
    }

    fn kick(&self, core: CoreId) {
        self.interfaces.borrow_mut()[core.index()].kicked = true;
    }

    fn list_count(&self) -> usize {
        SLOTS
    }

    fn vacant(&self) -> u32 {
        let lists = self.own(|own| own.lists);
        lists.iter().rfold(0, |mask, e| {
            mask << 1 | u32::from(!is_valid(e) && !e.notify_end)
        })
    }

    fn read_list(&self, slot: usize) -> Entry {
        self.own(|own| own.lists[slot])
    }

    fn write_list(&self, slot: usize, encoded: u64) {
        let [intid, sender, priority, flags @ ..] = encoded.to_le_bytes();
        let [group1, pending, active, hardware, notify_end] = flags.map(|flag| flag != 0);
        let intid = Intid(intid);
        let sender = vcpu(sender.into());
        let entry = Entry {
            intid,
            sender,
            priority,
            group1,
            pending,
            active,
            hardware,
            notify_end,
        };
        self.own(|own| own.lists[slot] = Entry::default());
        // The architecture leaves each of these unpredictable.
        assert!(!(hardware && (notify_end || pending && active)));
        let twice = |other: &Entry| is_valid(other) && other.intid == intid;
        assert!(encoded == 0 || !self.own(|own| own.lists.iter().any(twice)));
        self.own(|own| own.lists[slot] = entry);
    }

    fn encode(e: Entry) -> u64 {
        let [a, b, c, d, f] =
            [e.group1, e.pending, e.active, e.hardware, e.notify_end].map(u8::from);
        u64::from_le_bytes([e.intid.0, e.sender.index() as u8, e.priority, a, b, c, d, f])
    }

    fn request(&self, maintenance: Maintenance) {
        self.own(|own| {
            own.maintenance = maintenance;
            own.unlisted_ends = 0;
        });
    }

    fn unlisted_ends(&self) -> u32 {
        self.own(|own| own.unlisted_ends)
    }
}

/// The domain, driven as the run loop drives it.
pub struct FakeDomain {
    /// The hardware beneath it.
    pub gic: FakeGic,
    vgic: Vgic,
    lists: [ListRegisters; 2],
    /// What each guest has acknowledged and not ended, innermost last.
    pub nested: [Vec<Entry>; 2],
}

impl Default for FakeDomain {
    fn default() -> Self {
        Self::new()
    }
}

impl FakeDomain {
    /// Forwarding is on, and every SPI is edge-triggered and aimed at core 0.
    pub fn new() -> Self {
        let gic = FakeGic::default();
        let vgic = Vgic::new(&gic, 2, core(0), &[1 << DEVICE, 0, 0, 0]);
        let lists = [0, 1].map(|index| ListRegisters::new(&gic, vcpu(index)));
        let mut domain = Self {
            gic,
            vgic,
            lists,
            nested: Default::default(),
        };
        for index in 0..2 {
            domain.gic.caller.set(index);
            domain.vgic.attach(&domain.gic, vcpu(index), core(index));
        }
        domain.access(0, 0x000, 4, Some(1));
        for intid in 32..64 {
            domain.access(0, 0xC00 + intid / 16 * 4, 4, Some(u32::MAX));
            domain.access(0, 0x800 + intid, 1, Some(1));
        }
        domain
    }

    fn fold(&mut self, on: usize) -> VcpuId {
        self.gic.caller.set(on);
        self.vgic.fold(&self.gic, &mut self.lists[on]);
        vcpu(on)
    }

    /// Takes the exits that are due on a core. False if there were none.
    fn exit(&mut self, on: usize) -> bool {
        self.gic.caller.set(on);
        let device = Intid(DEVICE);
        if self.gic.route.get() == on && self.gic.signals_device() {
            self.gic.change(core(on), 1, device.bit(), Change::Unpend);
            self.gic.change(core(on), 1, device.bit(), Change::Activate);
            if self.lists[on].try_forward(&self.gic, DEVICE.into()) {
                return true;
            }
            self.fold(on);
            assert!(self.vgic.arrive(&self.gic, core(on), device));
        }
        let wanted = self.gic.own(|own| {
            core::mem::take(&mut own.kicked)
                || own
                    .lists
                    .iter()
                    .any(|entry| entry.notify_end && !is_valid(entry))
                || own.maintenance.none_pending && !own.lists.iter().any(|entry| entry.pending)
                || own.maintenance.unlisted_end && own.unlisted_ends != 0
        });
        if wanted {
            self.fold(on);
        }
        let unfilled = !self.lists[on].is_filled();
        self.vgic.fill(&self.gic, &mut self.lists[on]);
        unfilled
    }

    fn settle(&mut self) {
        assert!(
            (0..16).any(|_| !(self.exit(0) | self.exit(1))),
            "the exits never end"
        );
    }

    /// A read of the distributor by the guest on core `on`, or a write if there is a value.
    pub fn access(&mut self, on: usize, offset: usize, size: usize, written: Option<u32>) -> u32 {
        let register = v2::distributor(vcpu(on), 2, offset, size);
        if written.is_some() || register.reads_lists() {
            let caller = self.fold(on);
            if !self.vgic.recall(&self.gic, caller, register, written) {
                self.exit(1 - on);
                self.gic.caller.set(on);
                assert!(self.vgic.recall(&self.gic, caller, register, written));
            }
            self.vgic.release(caller);
        }
        written.inspect(|&value| self.vgic.write(&self.gic, vcpu(on), register, value));
        let value = if written.is_none() {
            self.vgic.read(&self.gic, register)
        } else {
            0
        };
        self.settle();
        value as u32
    }

    /// Core 1 writes registers and returns to its guest, after core 0 has taken the device's interrupt
    /// and before it hands that over. Each write is an offset, a size and a value.
    pub fn overtake(&mut self, writes: &[(usize, usize, u32)]) {
        let device = Intid(DEVICE);
        self.fold(0);
        self.gic.change(core(0), 1, device.bit(), Change::Activate);
        self.gic.is_active_for_one.set(true);
        let caller = self.fold(1);
        for &(offset, size, value) in writes {
            let register = v2::distributor(caller, 2, offset, size);
            self.vgic.write(&self.gic, caller, register, value);
        }
        self.vgic.fill(&self.gic, &mut self.lists[1]);
        self.gic.caller.set(0);
        assert!(self.vgic.arrive(&self.gic, core(0), device));
        self.settle();
    }

    /// The device raises its interrupt. True if that was listed without the lock.
    pub fn raise(&mut self) -> bool {
        let on = self.gic.route.get();
        let before = self.vgic.clone();
        self.gic
            .change(core(on), 1, Intid(DEVICE).bit(), Change::Pend);
        let was_quick = self.exit(on) && self.vgic == before;
        self.settle();
        was_quick
    }

    /// A core takes an exit that has nothing to do with interrupts.
    pub fn trap(&mut self, on: usize) {
        self.fold(on);
        self.settle();
    }

    /// A write of GICD_SGIR.
    pub fn send(&mut self, on: usize, request: u32) {
        self.gic.caller.set(on);
        let sgi = v2::sgi(vcpu(on), request);
        if !self.lists[on].try_send(&self.gic, sgi) {
            self.vgic.send(&self.gic, sgi);
        }
        self.settle();
    }

    /// A read of GICV_IAR.
    pub fn acknowledge(&mut self, on: usize) -> Option<Entry> {
        self.gic.caller.set(on);
        let running = self.nested[on]
            .last()
            .map_or(u8::MAX, |entry| entry.priority);
        let entry = self.gic.own(|own| {
            let pending = own
                .lists
                .iter_mut()
                .filter(|e| e.pending && e.priority < running);
            let entry = pending.min_by_key(|entry| entry.priority)?;
            entry.pending = false;
            entry.active = true;
            Some(*entry)
        });
        self.nested[on].extend(entry);
        self.settle();
        entry
    }

    /// A write of GICV_EOIR, for the innermost interrupt.
    pub fn end(&mut self, on: usize) -> Option<Intid> {
        self.gic.caller.set(on);
        let intid = self.nested[on].pop()?.intid;
        let linked = self.gic.own(|own| {
            let entry = own
                .lists
                .iter_mut()
                .find(|entry| entry.active && entry.intid == intid);
            own.unlisted_ends += u32::from(entry.is_none());
            entry.is_some_and(|entry| core::mem::take(&mut entry.active) && entry.hardware)
        });
        if linked {
            self.gic
                .change(core(on), intid.bank(), intid.bit(), Change::Deactivate);
        }
        self.settle();
        Some(intid)
    }
}
