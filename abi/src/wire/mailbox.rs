//! Datagrams between the untrusted agent and the monitor's runtime, and the agent's TCP framing.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 1 | [`VERSION`], 1 |
//! | 1 | 1 | The kind |
//! | 2 | 2 | Zero |
//! | 4 | 4 | The tag: the agent's number for a request or a connection, which responses repeat |
//! | 8 | The rest | The body |
//!
//! | Kind | From the agent, [`ToMonitor`] | From the runtime, [`ToAgent`] |
//! |---|---|---|
//! | 1 | Take the baseline | One byte: 1 taken, 2 refused, 3 failed |
//! | 2 | A connection has opened, and replaces any other | |
//! | 3 | A frame from the proxy | A frame for the proxy |
//! | 4 | The connection has closed | Close the connection and open another |
//! | 5 | Linux is shutting down | One byte: 1 if the proxy has stored that |
//! | 6 | | Reboot Linux, since the board is about to reset |
//! | 7 | Say where the proxy is | The identity's [`Route`] |
//! | 16 | A piece of a [`policy`](super::policy) | One byte: how the load ended |
//! | 17 | The head of a signed [`program`](super::program) | One byte: why it was refused, or 0 |
//!
//! Both ends ignore a datagram that they cannot decode, so kinds can be added. Tags let an agent
//! tell the responses meant for it from those left over by an earlier agent or connection.
//!
//! Linux drops the datagrams in its queues when it suspends. The hypervisor then tells the runtime
//! ([`Lost`](crate::call::Error::Lost)), which ends the session and has the agent connect again, so
//! that the proxy does not take the gap for tampering.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::session::MAX_FRAME;
use crate::base::codec::{join, take};
use crate::files::route::Route;
use crate::hypercall::call::MAILBOX_MESSAGE_MAX;

/// The version of this format.
pub const VERSION: u8 = 1;

/// Room for any datagram.
pub type Buffer = [u8; MAILBOX_MESSAGE_MAX];

const _: () = assert!(size_of::<Header>() + MAX_FRAME <= MAILBOX_MESSAGE_MAX);

mod kind {
    pub const BASELINE: u8 = 1;
    pub const OPEN: u8 = 2;
    pub const FRAME: u8 = 3;
    pub const CLOSE: u8 = 4;
    pub const SHUTDOWN: u8 = 5;
    pub const REBOOT: u8 = 6;
    pub const ROUTE: u8 = 7;
    // `policy` has 16, and `program` 17.
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    version: u8,
    kind: u8,
    reserved: [u8; 2],
    tag: U32,
}

/// One of the [`wire`](crate::wire) protocol's frames, which the agent relays without reading.
/// It holds from 1 to [`MAX_FRAME`] bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a>(&'a [u8]);

impl<'a> Frame<'a> {
    /// Returns `None` if `bytes` is empty or too long.
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        (1..=MAX_FRAME)
            .contains(&bytes.len())
            .then_some(Self(bytes))
    }

    /// The frame's bytes.
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// The length that goes before the frame on TCP.
    pub fn prefix(self) -> [u8; 2] {
        (self.0.len() as u16).to_le_bytes()
    }

    /// How many bytes follow `prefix` on TCP, or `None` if no frame has that length.
    pub fn length(prefix: [u8; 2]) -> Option<usize> {
        Some(u16::from_le_bytes(prefix).into()).filter(|length| (1..=MAX_FRAME).contains(length))
    }
}

/// From the agent to the runtime. The first field is always the tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToMonitor<'a> {
    /// Asks for this boot's baseline to be taken now. [`ToAgent::Baseline`] answers.
    TakeBaseline(u32),
    /// The agent has a new connection to the proxy. It replaces any earlier one.
    Opened(u32),
    /// A frame from the proxy.
    Frame(u32, Frame<'a>),
    /// The connection has ended.
    Closed(u32),
    /// The domain is shutting down. [`ToAgent::ShutdownStored`] answers, and the monitor vouches no more
    /// for this boot.
    ShuttingDown(u32),
    /// Asks where the proxy is. [`ToAgent::Route`] answers.
    AskRoute(u32),
}

impl<'a> ToMonitor<'a> {
    /// Returns `None` for a datagram that is malformed or of an unknown kind or version.
    pub fn decode(datagram: &'a [u8]) -> Option<Self> {
        let (kind, tag, body) = decode(datagram)?;
        Some(match kind {
            kind::BASELINE => Self::TakeBaseline(tag),
            kind::OPEN => Self::Opened(tag),
            kind::FRAME => Self::Frame(tag, Frame::new(body)?),
            kind::CLOSE => Self::Closed(tag),
            kind::SHUTDOWN => Self::ShuttingDown(tag),
            kind::ROUTE => Self::AskRoute(tag),
            _ => return None,
        })
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode<'b>(&self, out: &'b mut Buffer) -> &'b [u8] {
        match *self {
            Self::TakeBaseline(tag) => encode(out, kind::BASELINE, tag, &[]),
            Self::Opened(tag) => encode(out, kind::OPEN, tag, &[]),
            Self::Frame(tag, frame) => encode(out, kind::FRAME, tag, frame.bytes()),
            Self::Closed(tag) => encode(out, kind::CLOSE, tag, &[]),
            Self::ShuttingDown(tag) => encode(out, kind::SHUTDOWN, tag, &[]),
            Self::AskRoute(tag) => encode(out, kind::ROUTE, tag, &[]),
        }
    }
}

/// How a request for the baseline ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum BaselineOutcome {
    /// It has been taken, and the boot may go on.
    Taken = 1,
    /// One was already asked for in this boot. It stands.
    Refused = 2,
    /// The monitor could not take one, so the gate stays shut.
    Failed = 3,
}

/// From the runtime to the agent. The first field, if there is one, is the tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToAgent<'a> {
    /// Answers [`ToMonitor::TakeBaseline`], once the work is done.
    Baseline(u32, BaselineOutcome),
    /// A frame for the proxy.
    Frame(u32, Frame<'a>),
    /// The runtime has no session on that connection. The agent closes it and opens another.
    Close(u32),
    /// Answers [`ToMonitor::ShuttingDown`]: whether the proxy has stored the news.
    ShutdownStored(u32, bool),
    /// The board is about to reset for an update, so Linux should reboot and leave its disks whole.
    Reboot,
    /// Answers [`ToMonitor::AskRoute`].
    Route(&'a [u8; size_of::<Route>()]),
}

impl<'a> ToAgent<'a> {
    /// Returns `None` for a datagram that is malformed or of an unknown kind or version.
    pub fn decode(datagram: &'a [u8]) -> Option<Self> {
        let (kind, tag, body) = decode(datagram)?;
        Some(match kind {
            kind::BASELINE => {
                let code = *body.first()?;
                let known = [BaselineOutcome::Taken, BaselineOutcome::Refused];
                let outcome = known.into_iter().find(|outcome| *outcome as u8 == code);
                Self::Baseline(tag, outcome.unwrap_or(BaselineOutcome::Failed))
            }
            kind::FRAME => Self::Frame(tag, Frame::new(body)?),
            kind::CLOSE => Self::Close(tag),
            kind::SHUTDOWN => Self::ShutdownStored(tag, *body.first()? == 1),
            kind::REBOOT => Self::Reboot,
            kind::ROUTE => Self::Route(body.first_chunk()?),
            _ => return None,
        })
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode<'b>(&self, out: &'b mut Buffer) -> &'b [u8] {
        match *self {
            Self::Baseline(tag, outcome) => encode(out, kind::BASELINE, tag, &[outcome as u8]),
            Self::Frame(tag, frame) => encode(out, kind::FRAME, tag, frame.bytes()),
            Self::Close(tag) => encode(out, kind::CLOSE, tag, &[]),
            Self::ShutdownStored(tag, stored) => encode(out, kind::SHUTDOWN, tag, &[stored.into()]),
            Self::Reboot => encode(out, kind::REBOOT, 0, &[]),
            Self::Route(route) => encode(out, kind::ROUTE, 0, route),
        }
    }
}

pub(super) fn decode(mut datagram: &[u8]) -> Option<(u8, u32, &[u8])> {
    let header: Header = take(&mut datagram)?;
    (header.version == VERSION).then_some((header.kind, header.tag.get(), datagram))
}

pub(super) fn encode<'a>(out: &'a mut Buffer, kind: u8, tag: u32, body: &[u8]) -> &'a [u8] {
    let header = Header {
        version: VERSION,
        kind,
        reserved: [0; 2],
        tag: tag.into(),
    };
    join(out, &[header.as_bytes(), body])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_datagram_survives_the_trip() {
        let longest = Frame::new(&[9; MAX_FRAME]).unwrap();
        let mut out = [0; _];
        for sent in [
            ToMonitor::TakeBaseline(1),
            ToMonitor::Opened(2),
            ToMonitor::Frame(u32::MAX, longest),
            ToMonitor::Closed(4),
            ToMonitor::ShuttingDown(5),
            ToMonitor::AskRoute(6),
        ] {
            assert_eq!(ToMonitor::decode(sent.encode(&mut out)), Some(sent));
        }
        for sent in [
            ToAgent::Baseline(1, BaselineOutcome::Taken),
            ToAgent::Baseline(1, BaselineOutcome::Refused),
            ToAgent::Baseline(1, BaselineOutcome::Failed),
            ToAgent::Frame(2, longest),
            ToAgent::Close(3),
            ToAgent::ShutdownStored(4, true),
            ToAgent::Reboot,
            ToAgent::Route(&[7; _]),
        ] {
            assert_eq!(ToAgent::decode(sent.encode(&mut out)), Some(sent));
        }
    }

    #[test]
    fn malformed_datagrams_do_not_decode() {
        let mut oversized = [0; MAILBOX_MESSAGE_MAX];
        oversized[..2].copy_from_slice(&[VERSION, kind::FRAME]);
        let short = &oversized[..7];
        let empty_frame = &oversized[..8];
        let newer = [2, 4, 0, 0, 0, 0, 0, 0];
        let unknown = [1, 99, 0, 0, 0, 0, 0, 0];
        for datagram in [&oversized, short, empty_frame, &newer, &unknown] {
            assert_eq!(ToMonitor::decode(datagram), None);
            assert_eq!(ToAgent::decode(datagram), None);
        }
    }

    #[test]
    fn a_prefix_gives_only_lengths_that_a_frame_can_have() {
        assert_eq!(Frame::new(&[0; 0x102]).unwrap().prefix(), [2, 1]);
        assert_eq!(Frame::length([2, 1]), Some(0x102));
        assert_eq!(Frame::length([0, 0]), None);
        assert_eq!(Frame::length((MAX_FRAME as u16 + 1).to_le_bytes()), None);
    }
}
