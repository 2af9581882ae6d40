//! Working out where code has [`Site`]s, for `pack` and the payload. The hypervisor is given them.

use super::patches::{B, DISTANCE, PatchTable, Site, branch_target};

const BTI_C: u32 = 0xD503_245F;

/// The branch from `at` to `target`, if there is one.
pub fn branch(at: i64, target: i64) -> Option<u32> {
    let word = B | (target.wrapping_sub(at) >> 2) as u32 & DISTANCE;
    (branch_target(at, word) == Some(target)).then_some(word)
}

impl Site {
    /// Whether it alternates between a NOP and the branch that is its rule.
    pub fn is_jump_label(self) -> bool {
        self.rule >= B
    }

    /// The offset of the pointer to its tracer, given that of a function's call. Linux's
    /// `ftrace_caller` finds it in the same way, so that a landing pad makes no difference.
    pub fn pointer_of(call: u32) -> u32 {
        call.wrapping_sub(12) & !7
    }

    /// The sites of the function that Linux's table of traceable functions lists as `entry`.
    /// `third` is the third word there, and `pointer` is
    /// [`tracer_pointers`](super::Header::tracer_pointers).
    pub fn traceable(entry: u32, third: u32, pointer: bool) -> impl Iterator<Item = Self> {
        let call = match (pointer, third) {
            (false, _) => 4,
            (true, BTI_C) => 16,
            (true, _) => 12,
        };
        let parts = [
            (0, Self::POINTER_LOW),
            (4, Self::POINTER_HIGH),
            (call, Self::TRACER_CALL),
        ];
        let site = move |(distance, rule)| Self {
            offset: entry.wrapping_add(distance),
            rule,
        };
        parts
            .into_iter()
            .skip(if pointer { 0 } else { 2 })
            .map(site)
    }
}

impl PatchTable<'_> {
    /// The same table, for quicker answers about the `size` bytes at `offset` and no others.
    pub fn within(self, offset: u32, size: u32) -> Self {
        let before = |end: u32| self.sites.partition_point(|site| site.offset < end);
        let range = before(offset)..before(offset.saturating_add(size));
        let sites = self.sites.get(range).unwrap_or_default();
        Self { sites, ..self }
    }
}
