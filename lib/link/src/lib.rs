//! The authenticated, encrypted link between a monitor's runtime and the proxy.
//!
//! It does no I/O and needs no heap. [`DeviceLink`] is the runtime's end, and speaks the agent's
//! datagrams; [`Responder`] and [`Channel`] are the proxy's end, and speak frames. The formats are
//! in [`bartizan_abi::wire`].

#![no_std]
#![forbid(unsafe_code)]

mod channel;
mod device;
mod handshake;
mod suite;

use core::fmt;

pub use channel::Channel;
pub use device::{DeviceLink, Respond};
pub use handshake::{Initiator, Peer, Responder};
pub use suite::public_key;

/// Room for any frame.
pub type FrameBuffer = [u8; bartizan_abi::wire::MAX_FRAME];

/// Why a link could not be made or kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The seed is plainly not random.
    NoEntropy,
    /// A frame or message has the wrong form.
    Malformed,
    /// The device speaks another version of the protocol.
    Version(u16),
    /// The device expects a proxy with another key.
    WrongProxy,
    /// A frame was altered, repeated or reordered, or made without the right key.
    Forged,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoEntropy => f.write_str("there is no entropy to make session keys from"),
            Self::Malformed => f.write_str("a frame is malformed"),
            Self::Version(version) => write!(f, "the peer speaks protocol version {version}"),
            Self::WrongProxy => f.write_str("the peer expects a proxy with another key"),
            Self::Forged => f.write_str("a frame failed authentication"),
        }
    }
}

impl core::error::Error for Error {}
