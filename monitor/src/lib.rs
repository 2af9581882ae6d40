//! The monitor domain's runtime, less its hardware.
//!
//! The runtime holds the device's keys and the latched verdict, answers the proxy, and gives jobs
//! to a payload that runs beneath it at EL0. This library decides all of that, and reaches the
//! world through [`Platform`]. The binary in `firmware/` implements it.
//!
//! | Module | Job |
//! |---|---|
//! | `monitor` | The loop that shares the core between the mailbox and the payload |
//! | `watch` | The verdict, the baseline, and the payload's next job |
//! | `loader`, `policy` | Verifying signed payloads and policies |
//! | `management`, `shutdown`, `crashes` | Quotes and releases, and news of how a boot ended |
//! | `release` | Updates, trials, and the verdict's copy on the card |
//! | `journal` | Rate-limited console lines and notices |
//! | [`layout`], [`tables`] | The page tables that keep the payload away from the keys |

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod backlog;
mod crashes;
mod drbg;
mod journal;
pub mod layout;
mod loader;
mod management;
mod monitor;
mod platform;
mod policy;
mod program;
mod release;
mod shutdown;
pub mod tables;
mod watch;

pub use crate::loader::Staging;
pub use crate::monitor::{Monitor, StartError};
pub use crate::platform::{Exit, Instant, Job, Machine, Platform};
pub use crate::policy::PolicyBuffer;
