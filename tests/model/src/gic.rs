//! A GICv2 in memory, under a domain of two virtual cores. It panics at whatever the architecture
//! leaves unpredictable, and at what QEMU's model would get wrong.

use std::cell::RefCell;

use bartizan_abi::machine::VIRTUAL_TIMER_INTID;
use bartizan_hypervisor::ids::CoreId;
use bartizan_hypervisor::testing::vcpu;
use bartizan_hypervisor::vgic::*;

/// The domain's one physical SPI. All the others are a neighbour's.
pub const DEVICE: Intid = Intid(40);
/// Each core's timer.
pub const TIMER: Intid = Intid(VIRTUAL_TIMER_INTID as u8);

/// One bank of the real distributor, with a bit for each interrupt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Physical {
    /// GICD_ISENABLER.
    pub enabled: u32,
    /// Latched by an edge or by software.
    pub pending: u32,
    /// GICD_ISACTIVER.
    pub active: u32,
    /// The inputs.
    pub line: u32,
    /// GICD_ICFGR.
    pub edge: u32,
}

impl Physical {
    fn asserted(&self) -> u32 {
        self.pending | self.line & !self.edge
    }
}

/// What the GIC has for the core that one virtual core runs on.
#[derive(Clone, Default, Hash)]
pub struct Interface {
    /// Which core that is, while there is one.
    pub core: Option<CoreId>,
    /// Its private interrupts.
    pub private: Physical,
    /// Its list registers.
    pub lists: Vec<Entry>,
    /// GICH_HCR's enables.
    pub maintenance: Maintenance,
    /// GICH_HCR.EOICount.
    pub unlisted_ends: u32,
    /// [`RELIST`] is pending.
    pub must_relist: bool,
}

/// A way in which the GIC fails the hypervisor, to show that a search notices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    /// No SGI arrives.
    LosesSgis,
    /// GICD_ISACTIVER reads as zero.
    HidesActive,
    /// The count of unlisted ends reads as zero.
    HidesEnds,
}

/// The real distributor, and two virtual CPU interfaces.
#[derive(Clone, Default, Hash)]
pub struct Hardware {
    /// Banks 1 to 7.
    pub shared: [Physical; 8],
    /// Where the device's interrupt goes.
    pub route: CoreId,
    /// By virtual core.
    pub interfaces: [Interface; 2],
    /// What is wrong with it.
    pub fault: Option<Fault>,
}

fn is_valid(entry: &Entry) -> bool {
    entry.pending || entry.active
}

impl Hardware {
    /// A bank, as virtual core `on` sees it.
    pub fn bank(&mut self, on: usize, bank: usize) -> &mut Physical {
        match bank {
            0 => &mut self.interfaces[on].private,
            _ => &mut self.shared[bank],
        }
    }

    /// The virtual core that is on a physical one.
    fn guest_of(&self, core: CoreId) -> Option<usize> {
        self.interfaces.iter().position(|it| it.core == Some(core))
    }

    /// Whether the physical interrupt would be given to the core that virtual core `on` is on.
    pub fn signals(&self, on: usize, intid: Intid) -> bool {
        let own = &self.interfaces[on];
        let ready = |bank: &Physical| bank.enabled & bank.asserted() & !bank.active & intid.bit();
        match intid {
            RELIST => own.must_relist,
            MAINTENANCE => {
                own.lists.iter().any(|it| it.notify_end && !is_valid(it))
                    || own.maintenance.none_pending && !own.lists.iter().any(|it| it.pending)
                    || own.maintenance.unlisted_end && own.unlisted_ends != 0
            }
            TIMER => ready(&own.private) != 0,
            _ => own.core == Some(self.route) && ready(&self.shared[1]) != 0,
        }
    }

    /// A read of GICC_IAR that returns `intid`.
    pub fn acknowledge(&mut self, on: usize, intid: Intid) {
        match intid {
            RELIST => self.interfaces[on].must_relist = false,
            MAINTENANCE => {}
            _ => {
                let bank = self.bank(on, intid.bank());
                bank.pending &= !intid.bit();
                bank.active |= intid.bit();
            }
        }
    }

    /// Raises or lowers a physical interrupt's line.
    pub fn toggle(&mut self, on: usize, intid: Intid) {
        let bank = self.bank(on, intid.bank());
        bank.line ^= intid.bit();
        bank.pending |= bank.line & bank.edge & intid.bit();
    }

    /// The list register that a read of GICV_IAR would take, at this running priority.
    pub fn offer(&self, on: usize, running: u8) -> Option<usize> {
        let lists = self.interfaces[on].lists.iter().enumerate();
        let pending = lists.filter(|(_, it)| it.pending && it.priority < running);
        pending.min_by_key(|(_, it)| it.priority).map(|it| it.0)
    }

    /// The deactivation that comes with a write of GICV_EOIR.
    pub fn end(&mut self, on: usize, intid: Intid) {
        let own = &mut self.interfaces[on];
        let listed = (own.lists.iter_mut()).find(|it| it.active && it.intid == intid);
        let Some(entry) = listed else {
            own.unlisted_ends += 1;
            return;
        };
        entry.active = false;
        let is_linked = entry.hardware;
        if !entry.notify_end {
            // Nothing may depend on what is left, and states that differ only in that are the same.
            *entry = Entry::default();
        }
        if is_linked {
            self.bank(on, intid.bank()).active &= !intid.bit();
        }
    }

    /// Panics if the domain has left anything enabled or active on a core that it does not have.
    pub fn check_isolation(&self) {
        let device = self.shared[1];
        let is_live = (device.enabled | device.active) & DEVICE.bit() != 0;
        let is_stray = is_live && self.guest_of(self.route).is_none();
        assert!(!is_stray, "the device interrupts another domain");
        for left in self.interfaces.iter().filter(|it| it.core.is_none()) {
            assert_eq!(left.private.enabled | left.private.active, 0);
            assert!(left.lists.iter().all(|it| *it == Entry::default()));
        }
    }
}

/// The GIC as one virtual core's physical core sees it.
pub struct View<'a> {
    /// The GIC.
    pub hardware: &'a RefCell<Hardware>,
    /// The virtual core.
    pub on: usize,
    /// Called before each access that another core or the device could tell from a later one.
    pub meanwhile: &'a dyn Fn(),
}

impl View<'_> {
    fn own<T>(&self, work: impl FnOnce(&mut Interface) -> T) -> T {
        work(&mut self.hardware.borrow_mut().interfaces[self.on])
    }

    fn distributor<T>(&self, work: impl FnOnce(&mut Hardware) -> T) -> T {
        (self.meanwhile)();
        work(&mut self.hardware.borrow_mut())
    }

    fn has(&self, fault: Fault) -> bool {
        self.hardware.borrow().fault == Some(fault)
    }
}

impl Gic for View<'_> {
    const VERSION: Version = Version::V2;

    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change) {
        let owned = [TIMER_BITS, DEVICE.bit()].get(bank).copied().unwrap_or(0);
        assert_eq!(mask & !owned, 0, "it changes a neighbour's interrupt");
        self.distributor(|hardware| {
            let on = hardware.guest_of(core);
            assert!(bank != 0 || on.is_some(), "it changes a neighbour's timer");
            let state = hardware.bank(on.unwrap_or(0), bank);
            match change {
                Change::Enable => state.enabled |= mask,
                Change::Disable => state.enabled &= !mask,
                Change::Pend => state.pending |= mask,
                Change::Unpend => state.pending &= !mask,
                Change::Activate => state.active |= mask,
                Change::Deactivate => state.active &= !mask,
            }
        });
    }

    fn state(&self, core: CoreId, bank: usize, change: Change) -> u32 {
        let is_hidden = self.has(Fault::HidesActive);
        self.distributor(|hardware| match (hardware.guest_of(core), change) {
            // They are a neighbour's, and may be in any state.
            (None, _) if bank == 0 => u32::MAX,
            (on, Change::Pend) => hardware.bank(on.unwrap_or(0), bank).asserted(),
            (_, Change::Activate) if is_hidden => 0,
            (on, Change::Activate) => hardware.bank(on.unwrap_or(0), bank).active,
            _ => unreachable!("the distributor knows what is enabled"),
        })
    }

    fn set_edge(&self, intid: Intid, edge: bool) {
        assert_eq!(intid, DEVICE);
        self.distributor(|hardware| {
            let bank = &mut hardware.shared[1];
            assert_eq!(bank.enabled & intid.bit(), 0);
            bank.edge = bank.edge & !intid.bit() | if edge { intid.bit() } else { 0 };
        });
    }

    fn route(&self, intid: Intid, core: CoreId) {
        assert_eq!(intid, DEVICE);
        self.distributor(|hardware| {
            // QEMU's model knows that it is active only for the core that took it.
            let bank = hardware.shared[1];
            let is_live = (bank.enabled | bank.active) & intid.bit() != 0;
            assert!(
                !is_live || hardware.route == core,
                "two cores could take it"
            );
            hardware.route = core;
        });
    }

    fn send_sgi(&self, core: CoreId, intid: Intid) {
        assert_eq!(intid, RELIST);
        let arrives = !self.has(Fault::LosesSgis);
        self.distributor(|hardware| {
            let to = hardware.guest_of(core).expect("it interrupts a neighbour");
            hardware.interfaces[to].must_relist |= arrives;
        });
    }

    fn list_count(&self) -> usize {
        self.own(|own| own.lists.len())
    }

    fn vacant(&self) -> u32 {
        let add = |mask, it: &Entry| mask << 1 | u32::from(!is_valid(it) && !it.notify_end);
        self.own(|own| own.lists.iter().rfold(0, add))
    }

    fn read_list(&self, slot: usize) -> Entry {
        self.own(|own| own.lists[slot])
    }

    fn write_list(&self, slot: usize, encoded: u64) {
        let [intid, sender, priority, flags @ ..] = encoded.to_le_bytes();
        let [group1, pending, active, hardware, notify_end] = flags.map(|flag| flag != 0);
        let entry = Entry {
            intid: Intid(intid),
            sender: vcpu(sender.into()),
            priority,
            group1,
            pending,
            active,
            hardware,
            notify_end,
        };
        assert!(!(hardware && (notify_end || pending && active)));
        self.own(|own| {
            own.lists[slot] = Entry::default();
            let is_twin = |other: &Entry| is_valid(other) && other.intid == entry.intid;
            assert!(
                encoded == 0 || !own.lists.iter().any(is_twin),
                "listed twice"
            );
            own.lists[slot] = entry;
        });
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
        u32::from(!self.has(Fault::HidesEnds)) * self.own(|own| own.unlisted_ends)
    }
}
