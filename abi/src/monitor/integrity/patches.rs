//! What each word of a kernel's or a module's code may hold.
//!
//! A healthy kernel rewrites some of its own instructions. The payload and the hypervisor's write
//! protection both ask [`PatchTable::judge`] about such a change, so they cannot disagree.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::feature::Feature;

/// The instruction that does nothing.
pub const NOP: u32 = 0xD503_201F;
/// The breakpoint that a kprobe puts in place of an instruction.
pub const KPROBE: u32 = 0xD420_0080;

pub(super) const B: u32 = 0x1400_0000;
/// Turns a branch into a call.
const LINK: u32 = 1 << 31;
pub(super) const DISTANCE: u32 = (1 << 26) - 1;

/// Where `word`, at `at`, leads if it is an unconditional branch.
pub fn branch_target(at: i64, word: u32) -> Option<i64> {
    let distance = i64::from((word << 6) as i32 >> 4);
    (word & !DISTANCE == B).then_some(at.wrapping_add(distance))
}

/// Where `word`, at `at`, leads if it is a call.
pub fn call_target(at: i64, word: u32) -> Option<i64> {
    branch_target(at, word ^ LINK)
}

/// A word that a healthy kernel rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Site {
    /// Bytes from the start of the code.
    pub offset: u32,
    /// One of the constants below, or else a jump label's branch, which alternates with a NOP.
    pub rule: u32,
}

impl Site {
    /// A NOP, or a call to one of [`PatchTable::tracers`].
    pub const TRACER_CALL: u32 = 1;
    /// The tracer's own call to whichever function is hooked in.
    pub const HOOK_CALL: u32 = 2;
    /// The low half of a pointer to a function's tracer.
    pub const POINTER_LOW: u32 = 3;
    /// Its high half.
    pub const POINTER_HIGH: u32 = 4;
    /// Marks the sites of a stub that BPF LSM programs attach to. They may hold what any traceable
    /// function's may, but the words alone do not show whether a program or a tracer is attached.
    pub const LSM: u32 = 8;
    /// The call in such a stub.
    pub const LSM_CALL: u32 = Self::LSM | Self::TRACER_CALL;
    /// Further marks the sites of a stub that the measurer attaches to, which needs no permission.
    pub const MEASURER: u32 = 16;
    /// The call in such a stub.
    pub const MEASURER_CALL: u32 = Self::MEASURER | Self::LSM_CALL;
    /// The measurer's kprobe, on a kernel that it cannot hook otherwise.
    pub const MEASURER_PROBE: u32 = 5;
}

/// What a word's value means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    /// Any kernel may hold it.
    Legal,
    /// It is well formed, and means that a feature is in use.
    Uses(Feature),
    /// It is well formed, and means that a BPF LSM program or a tracer is attached to an LSM hook.
    Hooked,
    /// A kprobe that was there when the word was recorded has gone. What it covered was never
    /// seen, so this value cannot be judged.
    Uncovered,
    /// No healthy kernel holds it.
    Illegal {
        /// The legal value that it most resembles.
        expected: u32,
    },
}

/// The words of one piece of code that may change, and how.
#[derive(Clone, Copy, Debug)]
pub struct PatchTable<'a> {
    /// In rising order.
    pub sites: &'a [Site],
    /// What lies beyond is data, where no kprobe belongs.
    pub code_size: u32,
    /// The offsets, which may lie outside the code, that a traced function may call.
    pub tracers: [i64; 4],
    /// Whether it may instead call straight out of the code, into a BPF trampoline.
    pub direct_calls: bool,
}

impl PatchTable<'_> {
    /// Judges the aligned word at `offset`, which held `recorded` when it was trusted and now
    /// holds `found`. It takes one binary search, and cannot panic.
    pub fn judge(&self, offset: u32, recorded: u32, found: u32) -> Judgement {
        let index = self.sites.binary_search_by_key(&offset, |site| site.offset);
        let (rule, traced) = match index.ok().map(|index| self.sites[index].rule) {
            Some(rule @ Site::MEASURER..B) => (Some(rule % Site::LSM), Judgement::Legal),
            Some(rule @ Site::LSM..Site::MEASURER) => (Some(rule - Site::LSM), Judgement::Hooked),
            rule => (rule, Judgement::Uses(Feature::FunctionTracing)),
        };
        let callee = call_target(offset.into(), found);
        let is_code = offset < self.code_size;
        let is_outside = |target| !(0..self.code_size.into()).contains(&target);

        let expected = match rule {
            Some(Site::TRACER_CALL) => match callee {
                Some(to) if self.tracers.contains(&to) => return traced,
                // Nothing shows that BPF made it, so a permission for BPF alone is not enough.
                Some(to) if self.direct_calls && is_outside(to) => return traced,
                _ => NOP,
            },
            Some(Site::HOOK_CALL | Site::POINTER_LOW | Site::POINTER_HIGH) if found == recorded => {
                found
            }
            Some(Site::HOOK_CALL) if callee.is_some() => return traced,
            Some(Site::POINTER_LOW) if found.is_multiple_of(8) => return traced,
            Some(Site::POINTER_HIGH) if found >> 20 == 0xFFF => return traced,
            Some(Site::HOOK_CALL | Site::POINTER_LOW | Site::POINTER_HIGH) => recorded,
            // It goes as Linux shuts down. At any other time, that is a finding of its own.
            Some(Site::MEASURER_PROBE) if recorded == KPROBE => found,
            Some(Site::MEASURER_PROBE) => recorded,
            Some(branch) if (branch ^ found).count_ones() < (NOP ^ found).count_ones() => branch,
            Some(_) => NOP,
            None if is_code && found == KPROBE => return Judgement::Uses(Feature::Kprobes),
            None if is_code && recorded == KPROBE => return Judgement::Uncovered,
            None => recorded,
        };
        if found == expected {
            Judgement::Legal
        } else {
            Judgement::Illegal { expected }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Judgement::*;
    use super::*;
    use crate::integrity::branch;

    #[test]
    fn a_word_is_judged_by_the_rule_of_its_own_site() {
        const JUMP: u32 = B | 8;
        let sites = [
            (0x10, JUMP),
            (0x20, Site::POINTER_LOW),
            (0x24, Site::POINTER_HIGH),
            (0x2C, Site::TRACER_CALL),
            (0x40, Site::HOOK_CALL),
            (0x50, Site::LSM | Site::POINTER_LOW),
            (0x5C, Site::LSM_CALL),
            (0x60, Site::MEASURER_CALL),
            (0x64, Site::MEASURER_PROBE),
        ];
        let table = PatchTable {
            sites: &sites.map(|(offset, rule)| Site { offset, rule }),
            code_size: 0x100,
            tracers: [0x80, 0x80, -0x40, 0x80],
            direct_calls: true,
        };
        let call = |at, target| branch(at, target).unwrap() | LINK;
        let tracing = Uses(Feature::FunctionTracing);
        let not = |expected| Illegal { expected };
        for (offset, recorded, found, judgement) in [
            (0x0C, 7, 7, Legal),
            (0x0C, NOP, JUMP, not(NOP)),
            (0x0C, 7, KPROBE, Uses(Feature::Kprobes)),
            (0x0C, KPROBE, 7, Uncovered),
            (0x100, 7, KPROBE, not(7)),
            (0x100, KPROBE, 7, not(KPROBE)),
            (0x10, NOP, JUMP, Legal),
            (0x10, JUMP, NOP, Legal),
            (0x10, NOP, JUMP + 1, not(JUMP)),
            (0x10, 7, 7, not(JUMP)),
            (0x20, 8, 8, Legal),
            (0x20, 8, 16, tracing),
            (0x20, 8, 9, not(8)),
            (0x24, !0, 0xFFFF_0000, tracing),
            (0x24, !0, 0xFFFF, not(!0)),
            (0x2C, call(0x2C, 0x80), NOP, Legal),
            (0x2C, NOP, call(0x2C, 0x80), tracing),
            (0x2C, NOP, call(0x2C, -0x40), tracing),
            (0x2C, NOP, call(0x2C, 0x84), not(NOP)),
            (0x2C, NOP, call(0x2C, 0x80) ^ LINK, not(NOP)),
            (0x2C, NOP, call(0x2C, 0x1000), tracing),
            (0x40, 7, call(0x40, 0), tracing),
            (0x40, 7, JUMP, not(7)),
            (0x50, 8, 16, Hooked),
            (0x50, 8, 9, not(8)),
            (0x5C, NOP, call(0x5C, 0x80), Hooked),
            (0x5C, NOP, call(0x5C, 0x1000), Hooked),
            (0x5C, NOP, call(0x5C, 0x84), not(NOP)),
            (0x60, NOP, call(0x60, 0x80), Legal),
            (0x60, NOP, call(0x60, 0x84), not(NOP)),
            (0x64, KPROBE, KPROBE, Legal),
            (0x64, KPROBE, 7, Legal),
            (0x64, 7, 8, not(7)),
        ] {
            for table in [table, table.within(offset, 4)] {
                let judged = table.judge(offset, recorded, found);
                assert_eq!(judged, judgement, "{found:#x} at {offset:#x}");
            }
        }
    }
}
