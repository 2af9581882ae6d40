//! What a monitor's runtime and the proxy say to each other, through the untrusted agent.
//!
//! # Frames
//!
//! The agent opens a TCP connection to the proxy, one for each monitor. Each frame on it is a 2-byte
//! length, from 1 to [`MAX_FRAME`], and that many bytes. The agent passes frames to and from the
//! runtime in [`mailbox`] datagrams, and can neither read nor forge them. The session is [`NOISE`],
//! with the runtime as initiator, and `bartizan-link` implements it.
//!
//! | Frame | From | Contents |
//! |---|---|---|
//! | 1 | Device | [`Hello`], which is also the Noise prologue; then `e, es` |
//! | 2 | Proxy | `e, ee` |
//! | 3 | Device | `s, se`, with the [`Introduction`] as its payload |
//! | Later | Either | One encrypted message: a kind byte and a body |
//!
//! # Messages
//!
//! From the proxy, each a [`Request`]:
//!
//! | Kind | Name | Body |
//! |---|---|---|
//! | 1 | Challenge | A nonce of 32 random bytes |
//! | 2 | Start | A nonce of 32 random bytes |
//! | 3 | Payload | The offset, the file's length and the piece's length, 4 bytes each; the piece |
//! | 4 | Update | See [`update`] |
//! | 17 to 21, 25 to 28 | | See [`management`] |
//!
//! From the device, each a [`Report`] but for the last two rows:
//!
//! | Kind | Name | Body |
//! |---|---|---|
//! | 1 | Reply | The challenge's nonce, a [`Status`]. Only this message opens the gate |
//! | 2 | Alert | A status |
//! | 3 | Rejected | A status |
//! | 4 | Unsupported | The request's kind byte, a status |
//! | 5 | Started | The nonce of the Start, a status |
//! | 6 | End | The same nonce, a status |
//! | 7 | Payload | An [`Outcome`](crate::payload::Outcome) in one byte, a status |
//! | 8 | Notice | A length in one byte, and that much text |
//! | 9 | Crashes | A count in 4 bytes, a length in one byte, and that much text |
//! | 10 | Update | An [`update::Standing`] |
//! | 16 | [Audit](policy::AUDIT_REPORT) | Lines of text |
//! | 17 to 29 | | See [`management`] |
//!
//! The protocol grows without a new version in two ways: a reader skips bytes after the body that it
//! knows, and a message of an unknown kind is harmless.

pub mod crash;
mod finding;
pub mod mailbox;
pub mod management;
mod message;
pub mod policy;
pub mod program;
mod session;
mod status;
#[cfg(test)]
mod tests;
pub mod update;

pub use finding::{Finding, Source};
pub use message::{Piece, Report, Request};
pub use session::{
    DEVICE, Hello, Introduction, MAGIC, MAX_FRAME, MAX_MESSAGE, NOISE, Nonce, PREFIX, PROXY,
    TUNNEL_PROXY, VERSION,
};
pub use status::Status;
