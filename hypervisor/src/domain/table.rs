//! The system's domains, by their identifiers. The table is made at boot and never changes.

use bartizan_abi::image::MAX_DOMAINS;

use super::Domain;
use crate::access::Permit;
use crate::ids::DomainId;
use crate::platform::Platform;

/// Every domain, in the system's order and with no gaps.
pub struct Domains<P: Platform>(pub [Option<&'static Domain<P>>; MAX_DOMAINS]);

impl<P: Platform> Domains<P> {
    /// All of them, for the hypervisor's own purposes. What it does for a domain needs a [`Permit`].
    pub fn iter(&self) -> impl Iterator<Item = &'static Domain<P>> {
        self.0.iter().map_while(|domain| *domain)
    }

    /// One of them, likewise.
    pub fn get(&self, id: DomainId) -> Option<&'static Domain<P>> {
        self.0[id.index()]
    }

    /// The domain that `permit` lets its subject act on.
    #[inline(always)]
    pub fn object<A: Copy>(&self, permit: &Permit<A>) -> &'static Domain<P> {
        self.get(permit.object()).expect("checked")
    }
}
