//! What the hypervisor is to measure and to enforce.

use bartizan_attestation::AllowList;

use super::domain::Domain;

/// What `[measurement]` comes to. A system with a monitor is measured even without that table.
pub struct Measurement {
    /// The most bytes in the list.
    pub list: u64,
    /// The programs that are expected beside those that the image carries, unless none is judged.
    pub allowed: Option<AllowList>,
    /// Whether no others start.
    pub enforces: bool,
    /// The index of the domain whose programs are measured, if any.
    pub programs: Option<usize>,
}

impl Measurement {
    /// The domain that measures its programs, among a system's `domains`.
    pub(crate) fn measurer<'a>(&self, domains: &'a [Domain]) -> Option<&'a Domain> {
        domains.get(self.programs?)
    }
}
