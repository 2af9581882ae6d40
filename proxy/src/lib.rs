//! The security proxy: it carries a device's traffic only while the device's monitors vouch for it.
//!
//! Each module is one mechanism. They are declared below from the bottom up, and a module imports
//! only those that come before it; `tests/layers.rs` holds them to that. The command line is in
//! `commands/`, which belongs to the binary.
//!
//! # Following a heartbeat
//!
//! A [`dataplane`] hands the frames that are addressed to the proxy to a small TCP stack. `session`
//! authenticates the connection, sends a challenge, and gives the reply to the `device`, whose
//! [`gate`] renews its lease. `fleet` has the `journal` store any change of state, and then passes
//! the lease on to the dataplane, which forwards the device's frames until it runs out.
//!
//! # Threads and locks
//!
//! Sessions, timers and the userspace gate share one thread, so no frame is on its way out while a
//! gate shuts. Whatever may block has another: the database, the log, netlink, long HTTP
//! responses, TLS handshakes and the webhook. Locks nest in this order only: the fleet's roster, one device, the kernel gate's
//! state, the journal's batch.

mod base;

// The decisions, and what they are made from.
pub mod gate;

pub mod config;

mod device;

// Where their results are kept and told.
mod log;

mod journal;

mod webhook;

// The running devices, their connections and their traffic.
mod fleet;

mod session;

pub mod dataplane;

// The process as a whole.
mod service;

mod admin;

mod serve;

pub use self::dataplane::kernel::{interface_names, shut};
pub use self::journal::{Contents, download_backup};
pub use self::serve::serve;
