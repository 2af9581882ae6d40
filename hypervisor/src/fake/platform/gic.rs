//! The fake's GICv2.

use super::*;

/// No guest acknowledges an interrupt, so a list register holds only a number that is pending.
impl Gic for Fake {
    const VERSION: Version = Version::V2;

    fn change(&self, _: CoreId, bank: usize, mask: u32, change: Change) {
        if change == Change::Pend {
            Intid::each(bank, mask).for_each(|intid| record(Event::Pend(intid)));
        }
    }

    fn state(&self, _: CoreId, _: usize, _: Change) -> u32 {
        0
    }

    fn set_edge(&self, _: Intid, _: bool) {}

    fn route(&self, _: Intid, _: CoreId) {}

    fn send_sgi(&self, core: CoreId, intid: Intid) {
        if thread::number().is_some() {
            return racing::pend(core.index(), intid.0.into());
        }
        hardware(|hardware| hardware.pending[core.index()].push_back(intid.0.into()));
        record(Event::Kick(core.index()));
    }

    fn list_count(&self) -> usize {
        4
    }

    fn vacant(&self) -> u32 {
        let lists = hardware(|hardware| hardware.lists[hardware.core]);
        lists
            .iter()
            .rfold(0, |mask, &list| mask << 1 | u32::from(list == 0))
    }

    fn read_list(&self, slot: usize) -> Entry {
        let list = hardware(|hardware| hardware.lists[hardware.core][slot]);
        Entry {
            intid: Intid(list as u8),
            pending: list != 0,
            ..Entry::default()
        }
    }

    fn write_list(&self, slot: usize, encoded: u64) {
        hardware(|hardware| hardware.lists[hardware.core][slot] = encoded);
    }

    fn encode(entry: Entry) -> u64 {
        0x100 | u64::from(entry.intid.0)
    }

    fn request(&self, _: Maintenance) {}

    fn unlisted_ends(&self) -> u32 {
        0
    }
}

impl Controller for Fake {
    fn guest_interface(&self) -> Option<Span> {
        None
    }

    fn reset_core(&self, _: CoreId) {}

    fn set_priority(&self, _: CoreId, _: Intid, _: Priority) {}

    fn set_priority_mask(&self, lowest: Priority) {
        racing::set_masked(lowest == Priority::Own);
        record(Event::PriorityMask(lowest));
    }

    fn acknowledge(&self) -> u32 {
        if let Some(core) = thread::number() {
            return racing::acknowledge(core);
        }
        hardware(|hardware| hardware.pending[hardware.core].pop_front()).unwrap_or(1023)
    }

    fn number(acknowledged: u32) -> u32 {
        acknowledged
    }

    fn drop_priority(&self, _: u32) {}

    fn deactivate(&self, _: u32) {}

    fn load(&self, _: &InterfaceState) {}

    fn save(&self) -> InterfaceState {
        InterfaceState::default()
    }

    fn guest_has_eoimode1(&self) -> bool {
        false
    }
}
