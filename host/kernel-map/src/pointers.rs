//! What the pointers in an Image will lead to once the kernel has relocated itself.
//!
//! A pointer's value is either in a relocation or, where relocations are packed, in the pointer.

use crate::image::Image;

const R_AARCH64_RELATIVE: u64 = 1027;
/// The kernel is linked at a multiple of this, in the upper half of the address space.
const LINK_ALIGNMENT: u64 = 128 << 20;

/// An Image's pointers, each as an offset in that Image.
pub struct Pointers<'a> {
    image: Image<'a>,
    /// Places and their targets, in rising order.
    relocations: Vec<(u64, u64)>,
}

impl<'a> Pointers<'a> {
    /// Gathers the relocations, which lie after `from`.
    pub fn new(image: Image<'a>, from: u64) -> Self {
        let relocation = |at| {
            image
                .u64(at + 8)
                .filter(|&kind| kind == R_AARCH64_RELATIVE)?;
            Some((
                offset(image.u64(at)?)?,
                image.u64(at + 16)? % LINK_ALIGNMENT,
            ))
        };
        let places = (from..image.len()).step_by(8);
        let mut relocations: Vec<_> = places.filter_map(relocation).collect();
        relocations.sort_unstable();
        Self { image, relocations }
    }

    /// Where the pointer at `at` leads. Packed relocations leave its value in place.
    pub fn get(&self, at: u64) -> Option<u64> {
        match self.relocations.binary_search_by_key(&at, |pair| pair.0) {
            Ok(index) => Some(self.relocations[index].1),
            Err(_) => offset(self.image.u64(at)?),
        }
    }

    /// Whether `at` holds zero, and has no relocation of its own to replace that.
    pub fn is_null(&self, at: u64) -> bool {
        self.get(at).is_none() && self.image.u64(at) == Some(0)
    }

    /// Whether `at` holds the head of an empty list.
    pub fn is_empty_list(&self, at: u64) -> bool {
        self.get(at) == Some(at) && self.get(at + 8) == Some(at)
    }
}

fn offset(linked: u64) -> Option<u64> {
    (linked >> 48 == 0xFFFF).then_some(linked % LINK_ALIGNMENT)
}
