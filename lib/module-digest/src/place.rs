//! Names for addresses that hold wherever Linux has put the kernel and its modules.

use bartizan_abi::image::Span;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The [`Place::owner`] of the Image, which is one [`Region::Code`] from its watched range on.
pub const KERNEL: u64 = 0;

/// A kind of memory that Linux gives a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// Its instructions, and the stubs that Linux adds.
    Code,
    /// Its read-only data.
    Constants,
    /// What Linux makes read-only once the module has started: `ro_after_init` and the jump table.
    Sealed,
    /// Its variables.
    Data,
    /// Its per-CPU variables, which alone do not start on a page boundary.
    PerCpu,
    /// What Linux frees, and forgets the address of, once the module has started.
    Freed,
}

/// A byte of the kernel or of a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Place {
    /// [`KERNEL`], or a module's [`name_id`].
    pub owner: u64,
    /// A [`Region`].
    pub region: u32,
    /// From the region's start. It may lie outside the region.
    pub offset: i32,
}

/// Where a module has been loaded.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Layout {
    /// Its [`name_id`].
    pub name: u64,
    /// By [`Region`], up to its variables.
    pub regions: [Span; 4],
    /// The address of its per-CPU variables.
    pub per_cpu: u64,
}

impl Layout {
    /// The place of `address`, if one of its regions holds that.
    pub fn place_of(&self, address: u64) -> Option<Place> {
        self.regions.iter().zip(0..).find_map(|(span, region)| {
            let offset = address.wrapping_sub(span.start);
            Some(Place {
                owner: self.name,
                region,
                offset: (offset < span.size).then_some(offset)?.try_into().ok()?,
            })
        })
    }

    /// The address of `place`, if that is its own and has not been freed.
    pub fn address_of(&self, place: Place) -> Option<u64> {
        let start = match self.regions.get(place.region as usize) {
            Some(span) => span.start,
            None => (place.region == Region::PerCpu as u32).then_some(self.per_cpu)?,
        };
        (place.owner == self.name).then_some(start.wrapping_add_signed(place.offset.into()))
    }
}

/// The number that stands for a module's name, which may be padded with zeros.
///
/// It is FNV-1a. A name that is made to collide gains nothing, since the module must still have the
/// other's digest.
pub fn name_id(name: &[u8]) -> u64 {
    let bytes = name.iter().take_while(|&&byte| byte != 0);
    let hash = bytes.fold(0xCBF2_9CE4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
    });
    hash.max(KERNEL + 1)
}
