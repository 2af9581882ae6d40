//! What a guest's abort means, when it is no access to an emulated device.
//!
//! Stage 2 changes while guests run, so an abort alone proves nothing. It is fatal only if the
//! tables, read under their lock, still forbid the access.

use bartizan_abi::image::Span;
use bartizan_secure_pager::Page;

use super::mmio;
use crate::ids::GuestAddr;
use crate::memory::tables::Attributes;
use crate::pager;
use crate::platform::syndrome::{Syndrome, class};
use crate::platform::{Platform, SharedDevices};
use crate::policy::{Caller, filtered, mappings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abort {
    /// The mapping was broken for a moment, and now allows the access.
    Retry,
    /// The pager is in charge of this page.
    PageFault(Page),
    /// It is a write to code that is protected.
    CodeWrite,
    /// It is a write to the page of the measurer's hooks.
    Hook,
    /// The domain has faulted.
    Fatal {
        /// What the report says of the access.
        why: &'static str,
        /// There is nothing of the domain's at the address.
        is_stray: bool,
    },
}

#[inline(always)]
pub fn classify<P: Platform>(caller: Caller<P>, syndrome: Syndrome, address: GuestAddr) -> Abort {
    let domain = caller.domain;
    if let Some(page) = pager::page_at(domain.config, address)
        && syndrome.is_stage2_fault()
    {
        return Abort::PageFault(page);
    }
    let is_data = syndrome.class() == class::DATA_ABORT && !syndrome.is_table_walk();
    let is_device = match P::Shared::find(address) {
        Some((device, _)) => filtered::has(domain, device),
        None => mmio::place(domain, address).is_some() || filtered::find(domain, address).is_some(),
    };
    // Nothing else is write-protected in a domain that is not paged.
    let is_hook_page =
        || !domain.config.is_paged() && !domain.protected.get().overlaps(Span::new(address.0, 1));
    // The lock waits out a change that had the mapping broken for a moment.
    let mapped = domain.stage2.lock().lookup(address.0);
    let why = match mapped.map(|(_, attributes)| attributes) {
        _ if !syndrome.is_stage2_fault() => "that the bus refused",
        Some(Attributes::GUEST_RAM) => return Abort::Retry,
        Some(Attributes::GUEST_CODE) if !syndrome.needs_write() => return Abort::Retry,
        Some(Attributes::GUEST_CODE) if is_data && is_hook_page() => return Abort::Hook,
        Some(Attributes::GUEST_CODE) if is_data => return Abort::CodeWrite,
        Some(Attributes::GUEST_DATA) if syndrome.class() == class::DATA_ABORT => {
            return Abort::Retry;
        }
        Some(Attributes::GUEST_READ_ONLY) if syndrome.is_read() => return Abort::Retry,
        Some(Attributes::GUEST_DEVICE) if is_data && syndrome.has_page() => return Abort::Retry,
        Some(_) => "without permission",
        None if is_device => "that cannot be emulated",
        None if mappings::could_map(caller, address) => "that the policy denies",
        None => "outside the domain",
    };
    Abort::Fatal {
        why,
        is_stray: mapped.is_none() && !is_device,
    }
}
