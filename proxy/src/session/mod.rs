//! Connections from devices' agents: the [`handshake`], and then an [`authenticated`] session.
//!
//! The agent and the network are not trusted. Only what a peer says under a device's key reaches
//! that device, and the memory and the time that any peer can claim are bounded.

mod authenticated;
mod connection;
mod delivery;
mod handshake;
mod pacing;
mod upload;

pub use self::handshake::{Acceptor, HANDSHAKE_TIMEOUT, listen};
pub use self::pacing::is_crowded;
