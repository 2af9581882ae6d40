//! Bartizan's board-independent EL2 kernel.
//!
//! The modules that are always built hold the logic. They are safe Rust, reach hardware through
//! small traits, and are tested on the host. `arch` and `drivers` implement those traits and hold
//! all `unsafe` code, and `kernel` joins the two. A board implements `Board`, and makes a binary
//! with `entry!`.

#![cfg_attr(not(test), no_std)]

#[path = "access/mod.rs"]
pub mod access;
#[path = "ipc/ring.rs"]
pub mod channel;
#[path = "vdev/console/mod.rs"]
pub mod console;
#[path = "domain/cores.rs"]
pub mod cores;
#[path = "vdev/mod.rs"]
pub mod devices;
#[path = "domain/download/mod.rs"]
pub mod download;
#[path = "platform/features.rs"]
pub mod features;
#[path = "config/firmware.rs"]
pub mod firmware;
#[path = "vcpu/hints.rs"]
pub mod hints;
pub mod ids;
#[path = "measure/log.rs"]
pub mod ledger;
#[path = "domain/load/mod.rs"]
pub mod load;
pub mod lock;
#[path = "memory/mod.rs"]
pub mod memory;
#[path = "sched/rate_limit.rs"]
pub mod pace;
#[path = "introspect/patching.rs"]
pub mod patching;
#[path = "platform/pl011.rs"]
mod pl011;
#[path = "hypercall/psci.rs"]
pub mod psci;
#[path = "platform/syndrome.rs"]
pub mod syndrome;
#[path = "memory/tables/mod.rs"]
pub mod tables;
#[cfg(test)]
mod testing;
#[path = "config/validate/mod.rs"]
pub mod validate;
pub mod vgic;

#[cfg(target_os = "none")]
pub mod arch;
#[cfg(target_os = "none")]
pub mod drivers;
#[cfg(target_os = "none")]
#[path = "state.rs"]
pub mod kernel;

pub use self::lock::Lock;
