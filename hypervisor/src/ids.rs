//! Names for cores, domains and addresses, as distinct types so that they cannot be mixed up.
//!
//! A core's or a domain's number is always within the most that there can be. That does not say that
//! this system has it.

pub use bartizan_domain_scaler::ids::{CoreId, CoreSet, DomainId, VcpuId, VcpuSet, bits};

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
