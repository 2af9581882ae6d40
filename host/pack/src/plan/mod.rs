//! Decides what a system file leaves open: who has each device, where everything is in memory, what
//! Linux's command line holds, and the policy.
//!
//! A plan depends on the model alone. No part is fetched or built for it, so `check` needs no
//! network and no compiler. Only `System::fit` lays memory out again, once a fetched kernel's size
//! is known.

pub(crate) mod channels;
pub(crate) mod cmdline;
pub(crate) mod descriptor;
pub(crate) mod devices;
mod domain;
pub(crate) mod emulated;
pub(crate) mod estimate;
mod layout;
pub(crate) mod memory;
pub(crate) mod overrun;
pub(crate) mod page_size;
pub(crate) mod pins;
pub(crate) mod policy;
pub(crate) mod release;
pub(crate) mod sharing;
pub(crate) mod space;

pub(crate) use self::domain::{DomainPlan, domains, service_core};
pub use self::layout::{Layout, Placement};

/// The decisions that concern the whole system. [`domains`] gives each domain's share of them.
pub(crate) struct Plan {
    pub layout: Layout,
    pub access: policy::AccessControl,
}
