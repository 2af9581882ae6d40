//! A shuffle that needs no memory.

use core::ops::Range;

/// Each number below a count, once.
///
/// The shuffle is a Feistel network. It only has to stay unknown for one job, to a domain that sees
/// none of its output, and is not meant as a cipher.
#[derive(Clone, Debug)]
pub struct Order {
    steps: Range<usize>,
    key: u64,
    /// The side of the smallest square that holds the count. Few numbers in that are wasted.
    side: u64,
}

impl Order {
    /// Shuffled by `key`, or rising if that is 0.
    pub fn new(count: usize, key: u64) -> Self {
        Self {
            steps: 0..count,
            key,
            side: (count as u64).saturating_sub(1).isqrt() + 1,
        }
    }

    fn permute(&self, number: u64) -> u64 {
        const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
        let mut left = number / self.side;
        let mut right = number % self.side;
        for round in 0..6 {
            let mixed = (right ^ self.key.rotate_left(11 * round)).wrapping_mul(ODD);
            let mixed = (mixed ^ mixed >> 32).wrapping_mul(ODD) >> 32;
            // Both terms are below the side, which is at most 2^32.
            let sum = left.wrapping_add(mixed.wrapping_mul(self.side) >> 32);
            left = right;
            right = sum.min(sum.wrapping_sub(self.side));
        }
        left * self.side + right
    }
}

impl Iterator for Order {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let step = self.steps.next()?;
        if self.key == 0 {
            return Some(step);
        }
        // A number beyond the count lies on a cycle that leads back below it.
        let cycle = core::iter::successors(Some(step as u64), |&n| Some(self.permute(n)));
        cycle
            .skip(1)
            .map(|n| n as usize)
            .find(|&n| n < self.steps.end)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn every_number_comes_once() {
        for count in (0..70).chain([5699]) {
            for key in [0, 1, 0xDEAD_BEEF_0BAD_F00D] {
                let mut numbers = Vec::from_iter(Order::new(count, key));
                assert!(key != 0 || numbers.is_sorted());
                numbers.sort_unstable();
                assert_eq!(numbers, Vec::from_iter(0..count));
            }
        }
    }

    #[test]
    fn a_page_is_as_likely_to_come_in_one_tenth_as_in_another() {
        let mut tenths = [0; 10];
        for key in (1..=2000u64).map(|n| n.wrapping_mul(0x2545_F491_4F6C_DD1D)) {
            tenths[Order::new(300, key).position(|page| page == 299).unwrap() / 30] += 1;
        }
        assert!(tenths.iter().all(|n| (150..250).contains(n)), "{tenths:?}");
    }
}
