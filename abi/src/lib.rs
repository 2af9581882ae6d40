//! Every format that crosses a trust boundary in Bartizan, defined once and versioned.
//!
//! | Folder | Holds the formats between | May use |
//! |---|---|---|
//! | [`base`] | Everyone: ranges, limits and escaped text | Nothing |
//! | [`files`] | The owner's tools and a device: identities, cards, signed payloads, policies and bundles | `base` |
//! | [`boot`] | `pack` and the hypervisor: the boot image | `base` |
//! | [`hypercall`] | A domain and the hypervisor, or another domain | `base`, `boot` |
//! | [`wire`] | A monitor and the proxy, and the agent that relays for them | All of the above |
//! | [`monitor`] | `pack`, a monitor's runtime and its payload | All of the above |
//!
//! The modules inside those folders are also exported here, under their short names.
//!
//! All integers are little-endian. The crate does no I/O, allocates nothing and has no `unsafe` code.
//! A decoder takes hostile bytes, and returns `None` or an error for those that it cannot read. A
//! structure that is read in place is valid for any bytes, so its reader has to check the fields.

#![no_std]
#![forbid(unsafe_code)]

pub mod base;
pub mod boot;
pub mod files;
pub mod hypercall;
pub mod monitor;
pub mod wire;

pub use base::detail;
pub use boot::{image, machine, pager};
pub use files::{bundle, card, identity, payload, route, signed};
pub use hypercall::{board, call, channel, control, hooks, supervision};
pub use monitor::integrity;
pub use wire::{crash, mailbox, management, update};

/// Access control: its part of the boot image, its calls, and the messages that load a policy.
pub mod policy {
    pub use crate::boot::policy::*;
    pub use crate::hypercall::policy::*;
    pub use crate::wire::policy::*;
}

/// Updating a domain's program: the signed file, and the messages that install it.
pub mod program {
    pub use crate::files::program::*;
    pub use crate::wire::program::*;
}

/// Integrity measurement: its part of the boot image, its calls, and the list's records.
pub mod measure {
    pub use crate::boot::measure::*;
    pub use crate::hypercall::download;
    pub use crate::hypercall::measure::*;
}
