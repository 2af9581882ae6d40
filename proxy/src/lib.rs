//! The security proxy: it carries a device's traffic only while the device's monitor vouches for it.
//!
//! [`gate`] and `device` decide whether traffic may pass, and [`filter`] what becomes of each frame;
//! none of them does I/O. `fleet` carries their decisions to the ports and the journal, and [`serve`]
//! puts it all together on one thread.

mod admin;
mod bridge;
pub mod config;
mod device;
mod endpoint;
pub mod filter;
mod fleet;
mod framing;
pub mod gate;
mod heartbeat;
mod journal;
mod kernel;
pub mod link;
mod log;
mod ration;
mod service;
mod session;
mod updates;

use std::sync::{Mutex, MutexGuard};

pub use journal::{Contents, download_backup};
pub use kernel::{interface_names, shut};
pub use service::serve;

/// Random bytes in a running proxy, which has seen the source work.
fn fresh<const N: usize>() -> [u8; N] {
    bartizan_keys::random().expect("a source that has given entropy goes on doing so")
}

/// Locks state that tasks share.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the proxy")
}
