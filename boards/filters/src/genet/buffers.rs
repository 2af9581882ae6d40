//! The addresses that a descriptor may hold, in the form that is quickest to check.

use bartizan_abi::image::Banks;

use super::REACH;
use crate::Span;

/// Runs of addresses, each as its first and how many it has. The longest comes first, and those that
/// are not used are empty. Protected code can split one bank in two.
#[derive(Clone, Copy)]
pub(super) struct Buffers([(u32, u32); Banks::CAPACITY + 1]);

impl Buffers {
    /// Those from which [`REACH`] bytes lie in one of `ranges`, and below 4 GiB.
    pub fn within(ranges: impl Iterator<Item = Span>) -> Self {
        let run = |range: Span| {
            let first = u32::try_from(range.start).ok()?;
            let last = range.end().min(1 << 32).checked_sub(REACH)? as u32;
            Some((first, last.checked_sub(first)? + 1))
        };
        let mut runs = [(0, 0); _];
        for (slot, run) in runs.iter_mut().zip(ranges.filter_map(run)) {
            *slot = run;
        }
        let longest = (0..runs.len()).max_by_key(|&index| runs[index].1);
        runs.swap(0, longest.unwrap_or_default());
        Self(runs)
    }

    #[inline(always)]
    pub fn contains(&self, address: u32) -> bool {
        let has = |&(first, count): &(u32, u32)| address.wrapping_sub(first) < count;
        self.0.iter().any(has)
    }

    /// One that Linux is told to leave alone: the last of a run.
    pub fn spare(&self) -> Option<u32> {
        let (first, count) = self.0[0];
        Some(first + count.checked_sub(1)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_fits_to_the_byte_in_any_range_below_4_gib() {
        let ranges = [
            (0x1000, 0x800),
            (0x4000, 0x1000),
            (0xFFFF_0000, 0x2_0000),
            (0x1_0002_0000, 0x2000),
        ];
        let ranges = ranges.map(|(start, size)| Span::new(start, size));
        let buffers = Buffers::within(ranges.into_iter());
        for address in [0x4000, 0xFFFF_0000, 0xFFFF_F000] {
            assert!(buffers.contains(address), "{address:#x}");
        }
        for address in [0, 0x1000, 0x3FFF, 0x4001, 0x2_0000, 0xFFFF_F001] {
            assert!(!buffers.contains(address), "{address:#x}");
        }
        assert_eq!(buffers.spare(), Some(0xFFFF_F000));
        assert_eq!(Buffers::within(ranges[3..].iter().copied()).spare(), None);
    }
}
