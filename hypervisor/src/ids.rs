//! Names for cores, domains and addresses, as distinct types so that they cannot be mixed up.

use bartizan_abi::image::{MAX_CORES, MAX_DOMAINS};

/// Declares an index that is always below a power of two, and so needs no bounds check.
macro_rules! index {
    ($(#[$doc:meta])* $name:ident < $limit:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(u8);

        impl $name {
            /// Number 0.
            pub const FIRST: Self = Self(0);

            /// `None` if there can be no such number.
            pub const fn new(index: usize) -> Option<Self> {
                if index < $limit { Some(Self(index as u8)) } else { None }
            }

            /// The first `count` of them.
            pub fn all(count: usize) -> impl Iterator<Item = Self> {
                (0..count.min($limit) as u8).map(Self)
            }

            /// Its number.
            pub const fn index(self) -> usize {
                self.0 as usize % $limit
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

/// An address as a domain sees it. It is only a claim until [`GuestRam`](crate::memory::GuestRam)
/// has checked it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuestAddr(pub u64);

impl GuestAddr {
    /// The address `bytes` further on. One that would wrap lies in no domain.
    pub const fn offset(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

/// An address on the bus, which is also where EL2 maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PhysAddr(pub u64);

/// Some of a domain's virtual cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VcpuSet(pub u8);

impl VcpuSet {
    /// None of them.
    pub const EMPTY: Self = Self(0);

    /// Just `vcpu`.
    pub const fn only(vcpu: VcpuId) -> Self {
        Self(1 << vcpu.index())
    }

    /// The first `count` of them.
    pub const fn first(count: usize) -> Self {
        Self(((1u32 << count) - 1) as u8)
    }

    /// Whether `vcpu` is one.
    pub const fn contains(self, vcpu: VcpuId) -> bool {
        self.0 & Self::only(vcpu).0 != 0
    }

    /// These and `vcpu`.
    #[must_use]
    pub const fn with(self, vcpu: VcpuId) -> Self {
        Self(self.0 | Self::only(vcpu).0)
    }

    /// These but for `vcpu`.
    #[must_use]
    pub const fn without(self, vcpu: VcpuId) -> Self {
        Self(self.0 & !Self::only(vcpu).0)
    }

    /// Each of them, from the lowest up.
    pub fn iter(self) -> impl Iterator<Item = VcpuId> {
        bits(self.0.into()).map(|index| VcpuId(index as u8))
    }
}

impl core::ops::BitAnd for VcpuSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// The positions of the set bits in `word`, from the lowest up.
pub fn bits(mut word: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = core::num::NonZero::new(word)?.trailing_zeros();
        word &= word - 1;
        Some(lowest as usize)
    })
}
