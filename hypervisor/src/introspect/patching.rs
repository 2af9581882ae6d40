//! Which writes to a kernel's protected code are let through: those that the kernel's own tables
//! foresee, and those of the features that the system file permits. A store lands whole or not at all.
//! It assumes that the code was sound when the protection began.

use bartizan_abi::image::{Protection, Span};
use bartizan_abi::integrity::{Feature, Judgement, KPROBE, PatchTable, Site};
use heapless::Vec;
use zerocopy::FromBytes;

use crate::ids::GuestAddr;
use crate::memory::{GuestRam, PhysicalMemory};

/// The most kprobes that can be in the code at once.
const MAX_KPROBES: usize = 1024;

/// Judges patches. Everything that is in the code has passed it, so a word is its own baseline,
/// except under a kprobe.
pub struct Patcher<'a> {
    protection: &'a Protection,
    patches: PatchTable<'a>,
    /// The offset of each kprobe, and the word that it covers.
    covered: Vec<(u32, u32), MAX_KPROBES>,
}

impl<'a> Patcher<'a> {
    /// For a kernel that is still trusted. `None` unless the bytes of `sites` are whole and aligned.
    pub fn new(protection: &'a Protection, sites: &'a [u8]) -> Option<Self> {
        let patches = PatchTable {
            sites: <[Site]>::ref_from_bytes(sites).ok()?,
            code_size: protection.code_size,
            tracers: protection.tracers,
            direct_calls: protection.direct_calls != 0,
        };
        Some(Self {
            protection,
            patches,
            covered: Vec::new(),
        })
    }

    /// The whole pages of code and read-only data. Linux keeps some code among the data, such as
    /// KPTI's vectors.
    pub fn pages(&self) -> Span {
        self.protection.pages
    }

    /// Makes a store of `bytes` if each of its words is a patch that is allowed. Otherwise none lands.
    pub fn patch(
        &mut self,
        mut ram: GuestRam<impl PhysicalMemory>,
        at: GuestAddr,
        bytes: &[u8],
    ) -> Option<()> {
        let size = bytes.len() as u64;
        let is_aligned = matches!(size, 4 | 8) && at.0.is_multiple_of(size);
        if !is_aligned || !self.pages().contains(Span::new(at.0, size)) {
            return None;
        }
        let mut changes = Vec::<_, 2>::new();
        for (word, distance) in bytes.as_chunks().0.iter().zip([0, 4]) {
            let offset = (at.0 + distance - self.pages().start) as u32;
            let old = ram.get(at.offset(distance)).ok()?;
            let new = u32::from_le_bytes(*word);
            self.allows(offset, old, new).then_some(())?;
            changes.push((offset, old, new)).ok()?;
        }
        for (offset, old, new) in changes {
            match (old == KPROBE, new == KPROBE) {
                (false, true) => self.covered.push((offset, old)).ok()?,
                (true, false) => self.covered.retain(|&(other, _)| other != offset),
                _ => {}
            }
        }
        ram.protected = Span::new(0, 0);
        // As one integer, since another core may be fetching it.
        match u32::read_from_bytes(bytes) {
            Ok(word) => ram.put(at, word).ok(),
            Err(_) => ram.put(at, u64::read_from_bytes(bytes).ok()?).ok(),
        }
    }

    fn allows(&self, offset: u32, old: u32, new: u32) -> bool {
        let covered = self
            .covered
            .iter()
            .find(|(other, _)| old == KPROBE && *other == offset);
        let recorded = covered.map_or(old, |&(_, word)| word);
        let may_use = |feature| self.protection.features & 1 << feature as u16 != 0;
        match self.patches.judge(offset, recorded, new) {
            Judgement::Legal => true,
            // There is room for both words of a store.
            Judgement::Uses(Feature::Kprobes) if self.covered.len() + 2 > MAX_KPROBES => false,
            Judgement::Uses(feature) => may_use(feature),
            // Which of the two it is takes a walk of Linux's structures, which is the monitor's job.
            Judgement::Hooked => may_use(Feature::Bpf) || may_use(Feature::FunctionTracing),
            Judgement::Uncovered => may_use(Feature::Kprobes),
            Judgement::Illegal { .. } => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use bartizan_abi::image::{Load, Mapping, PAGE};
    use bartizan_abi::integrity::{Header, NOP, Permission, Settings};
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;
    use crate::testing::FakeMemory;

    const JUMP: u32 = 0x1400_0008;
    const ORIGINAL: u32 = 0x1111_1111;
    const SITES: [Site; 3] = [
        Site {
            offset: 0x10,
            rule: JUMP,
        },
        Site {
            offset: 0x20,
            rule: Site::TRACER_CALL,
        },
        Site {
            offset: 0x30,
            rule: Site::LSM_CALL,
        },
    ];
    /// From the second site to the tracer.
    const CALL: u32 = 0x9400_0018;

    /// And from the third.
    const HOOK: u32 = CALL - 4;

    /// Makes each store in turn, and returns which of them landed.
    fn landed(permission: Permission, stores: &[(u64, &[u8])]) -> std::vec::Vec<bool> {
        landed_with([permission; 4], stores)
    }

    fn landed_with(permissions: [Permission; 4], stores: &[(u64, &[u8])]) -> std::vec::Vec<bool> {
        let header = &Header {
            watched: Span::new(PAGE, 4 * PAGE),
            code_size: 2 * PAGE as u32,
            permissions: permissions.map(|permission| permission as u8),
            ..Header::new_zeroed()
        };
        let patches = PatchTable {
            sites: &SITES,
            code_size: header.code_size,
            tracers: [0x80; 4],
            direct_calls: false,
        };
        let settings = Settings {
            header,
            patches,
            expected_modules: &[],
            catalogue: &[],
        };
        let protection = settings.protection(Load::new_zeroed());
        let mut patcher = Patcher::new(&protection, SITES.as_bytes()).unwrap();
        let memory = &FakeMemory::new(5 * PAGE as usize, 0x11);
        let banks = &[Mapping {
            guest: 0,
            host: Span::new(0, 5 * PAGE),
        }];
        let ram = GuestRam {
            banks,
            protected: patcher.pages(),
            memory,
        };
        let store = |&(offset, bytes): &(u64, &[u8])| {
            let mut expected = memory.cached.borrow().clone();
            let landed = patcher
                .patch(GuestRam { ..ram }, GuestAddr(PAGE + offset), bytes)
                .is_some();
            if landed {
                expected[(PAGE + offset) as usize..][..bytes.len()].copy_from_slice(bytes);
            }
            assert!(*memory.cached.borrow() == expected);
            landed
        };
        stores.iter().map(store).collect()
    }

    #[test]
    fn a_store_lands_whole_if_its_sites_may_hold_it_and_otherwise_not_at_all() {
        let stores = [
            (0x10, JUMP.as_bytes()),
            (0x10, [NOP, ORIGINAL].as_bytes()),
            (0x10, [JUMP, NOP].as_bytes()),
            (0x10, &JUMP.as_bytes()[..1]),
            (0x12, NOP.as_bytes()),
            (0x14, JUMP.as_bytes()),
            (2 * PAGE, KPROBE.as_bytes()),
        ];
        assert_eq!(
            landed(Permission::Allow, &stores),
            [true, true, false, false, false, false, false]
        );
    }

    #[test]
    fn hooks_need_their_permission_and_a_kprobe_gives_back_only_what_it_covered() {
        let stores = [
            (0x20, &CALL),
            (0x40, &KPROBE),
            (0x40, &KPROBE),
            (0x40, &NOP),
            (0x40, &ORIGINAL),
        ];
        let stores = stores.map(|(offset, word)| (offset, word.as_bytes()));
        assert_eq!(
            landed(Permission::Report, &stores),
            [true, true, true, false, true]
        );
        assert_eq!(
            landed(Permission::Forbid, &stores),
            [false, false, false, false, true]
        );
    }

    #[test]
    fn permission_for_bpf_opens_the_lsm_hooks_and_no_other_function() {
        let stores = [(0x20, CALL.as_bytes()), (0x30, HOOK.as_bytes())];
        let mut permissions = [Permission::Forbid; 4];
        assert_eq!(landed_with(permissions, &stores), [false, false]);
        permissions[Feature::Bpf as usize] = Permission::Allow;
        assert_eq!(landed_with(permissions, &stores), [false, true]);
    }

    #[test]
    fn a_kprobe_that_cannot_be_remembered_is_blocked() {
        let offsets = (0x100..2 * PAGE).step_by(4);
        let stores = std::vec::Vec::from_iter(offsets.map(|offset| (offset, KPROBE.as_bytes())));
        let count = landed(Permission::Allow, &stores)
            .iter()
            .filter(|&&landed| landed)
            .count();
        assert_eq!(count, MAX_KPROBES - 1);
    }
}
