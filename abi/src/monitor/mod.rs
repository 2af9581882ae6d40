//! The monitor domain: what `pack` hands to its runtime, and how the runtime and a payload talk.
//!
//! The domain's RAM, in rising order:
//!
//! | Range | Contents | The payload may |
//! |---|---|---|
//! | [`RUNTIME`] | The runtime, which is linked here | Do nothing |
//! | [`CONFIG`] | The [`Config`], with the seed and the identity filled in | Do nothing |
//! | [`PAYLOAD`] | The running payload, linked here, from its [`PayloadHeader`] on | Use it as its header says |
//! | [`STAGING`] | A payload's file while it is verified; at first, the boot image's | Do nothing |
//! | From [`SETTINGS`] | The payload's settings, such as those of [`integrity`] | Read |
//! | The rest | The payload's workspace | Read and write |
//!
//! Virtual addresses equal guest-physical ones, at EL1 and EL0 alike.
//!
//! A payload's *baseline* is its record of the watched domain, taken once in each boot while that
//! domain is still trusted. Commands, log lines and the payload library call it the *reference*.

mod config;
pub mod integrity;
mod payload;

pub use config::{
    CONFIG, Config, MAGIC, MAX_MEMORY, MAX_SIGNERS, PAYLOAD, RUNTIME, Release, SETTINGS, STAGING,
    VERSION, flag, hardware,
};
pub use payload::{
    Environment, PAYLOAD_MAGIC, PAYLOAD_STACK, PAYLOAD_VERSION, PayloadHeader, call, job,
};
