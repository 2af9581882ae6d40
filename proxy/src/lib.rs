//! The security proxy: it carries a device's traffic only while the device's monitor vouches for it.
//!
//! [`gate`] decides whether traffic may pass and [`filter`] what becomes of each frame; neither
//! does I/O or reads a clock. [`serve`] connects them to the device and its uplink.

#![forbid(unsafe_code)]

mod bridge;
mod endpoint;
pub mod filter;
mod framing;
pub mod gate;
mod heartbeat;
pub mod keys;
mod service;
mod session;
mod updates;

use std::io;

pub use bridge::Sockets;
pub use service::{Config, serve};

/// Bytes from the system's random source. There is no fallback.
fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| io::Error::other(format!("the system gives no entropy: {error}")))?;
    Ok(bytes)
}
