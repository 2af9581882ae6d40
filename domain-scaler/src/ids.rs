//! Names for cores and domains, as distinct types so that they cannot be mixed up.

use bartizan_abi::image::{MAX_CORES, MAX_DOMAINS};

/// Declares an index that is always below a power of two, and so needs no bounds check.
macro_rules! index {
    ($(#[$doc:meta])* $name:ident < $limit:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(u8);

        impl $name {
            /// Number 0.
            pub const FIRST: Self = Self(0);

            /// `None` if there can be no such number.
            pub const fn new(index: usize) -> Option<Self> {
                if index < $limit { Some(Self(index as u8)) } else { None }
            }

            /// The first `count` of them.
            pub fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
                (0..count.min($limit) as u8).map(Self)
            }

            /// Its number.
            pub const fn index(self) -> usize {
                self.0 as usize % $limit
            }
        }
    };
}

/// How many bits each byte has set. Without SIMD, counting them takes twelve instructions.
const COUNTS: &[u8; 256] = &{
    let mut counts = [0; _];
    let mut byte = 0;
    while byte < counts.len() {
        counts[byte] = byte.count_ones() as u8;
        byte += 1;
    }
    counts
};

/// Declares a set of cores, with a bit for each.
macro_rules! set {
    ($(#[$doc:meta])* $name:ident of $member:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub u8);

        impl $name {
            /// None of them.
            pub const EMPTY: Self = Self(0);

            /// Just this one.
            pub const fn only(member: $member) -> Self {
                Self(1 << member.index())
            }

            /// The first `count` of them.
            pub const fn first(count: usize) -> Self {
                Self(((1u32 << count) - 1) as u8)
            }

            /// Whether this is one.
            pub const fn contains(self, member: $member) -> bool {
                self.0 & Self::only(member).0 != 0
            }

            /// How many there are.
            pub const fn count(self) -> usize {
                COUNTS[self.0 as usize] as usize
            }

            /// These and one more.
            #[must_use]
            pub const fn with(self, member: $member) -> Self {
                Self(self.0 | Self::only(member).0)
            }

            /// These but for one.
            #[must_use]
            pub const fn without(self, member: $member) -> Self {
                Self(self.0 & !Self::only(member).0)
            }

            /// Each of them, from the lowest up.
            pub fn iter(self) -> impl Iterator<Item = $member> {
                bits(self.0.into()).map(|index| $member(index as u8))
            }
        }

        impl core::ops::BitAnd for $name {
            type Output = Self;

            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    };
}

index!(
    /// A physical core, by the lowest affinity level of its MPIDR.
    CoreId < MAX_CORES
);
index!(
    /// One of a domain's virtual cores.
    VcpuId < MAX_CORES
);
index!(
    /// A domain, by its place in the system.
    DomainId < MAX_DOMAINS
);
set!(
    /// Some physical cores.
    CoreSet of CoreId
);
set!(
    /// Some of a domain's virtual cores.
    VcpuSet of VcpuId
);

/// The positions of the set bits in `word`, from the lowest up.
pub fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = core::num::NonZero::new(word)?.trailing_zeros();
        word &= word - 1;
        Some(lowest as usize)
    })
}
