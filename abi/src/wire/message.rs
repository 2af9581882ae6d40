//! The messages of a session: the proxy's [`Request`]s and the device's [`Report`]s.
//!
//! The decoders assume that the link has authenticated a message, but not that it is well formed.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::crash::Crashes;
use super::management::ManagementRequest;
use super::session::{MAX_MESSAGE, Nonce};
use super::status::{RawStatus, Status};
use super::update::{self, Standing, Step};
use crate::base::codec::{join, take};
use crate::base::detail::Detail;
use crate::files::payload::Outcome;

/// Part of a payload's file. The first has offset 0, and each waits for the last one's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// The piece's offset in the file.
    pub offset: u32,
    /// The length of the whole file.
    pub total: u32,
    /// At most [`Self::MAX`] bytes.
    pub bytes: &'a [u8],
}

impl Piece<'_> {
    /// The most bytes in a piece.
    pub const MAX: usize = 4000;
}

/// From the proxy to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// Asks for a [`Report::Reply`].
    Challenge(Nonce),
    /// Asks for a [`Report::Started`], a check, and a [`Report::End`].
    Start(Nonce),
    /// Asks for a [`Report::Payload`].
    Payload(Piece<'a>),
    /// Asks for a [`Report::Update`].
    Update(Step<'a>),
    /// Asks for a [`ManagementResponse`](super::management::ManagementResponse).
    Management(ManagementRequest),
    /// A kind from a later release.
    Unknown(u8),
}

impl<'a> Request<'a> {
    const CHALLENGE: u8 = 1;
    const START: u8 = 2;
    const PAYLOAD: u8 = 3;

    /// Reads a decrypted message, or returns `None` if it is cut short.
    pub fn decode(message: &'a [u8]) -> Option<Self> {
        let (&kind, mut body) = message.split_first()?;
        Some(match kind {
            Self::CHALLENGE => Self::Challenge(take(&mut body)?),
            Self::START => Self::Start(take(&mut body)?),
            Self::PAYLOAD => {
                let [offset, total, length] = take::<[U32; 3]>(&mut body)?.map(U32::get);
                let bytes = body.get(..length as usize)?;
                Self::Payload(Piece {
                    offset,
                    total,
                    bytes,
                })
            }
            update::REQUEST => Self::Update(Step::decode(&mut body)?),
            _ => ManagementRequest::decode(kind, &mut body)?
                .map_or(Self::Unknown(kind), Self::Management),
        })
    }

    /// Its first byte.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Challenge(_) => Self::CHALLENGE,
            Self::Start(_) => Self::START,
            Self::Payload(_) => Self::PAYLOAD,
            Self::Update(_) => update::REQUEST,
            Self::Management(request) => request.kind(),
            Self::Unknown(kind) => *kind,
        }
    }

    /// Writes the message into `out`, and returns the part that it fills.
    pub fn encode<'o>(&self, out: &'o mut [u8; MAX_MESSAGE]) -> &'o [u8] {
        let kind = &[self.kind()];
        match self {
            Self::Challenge(nonce) | Self::Start(nonce) => join(out, &[kind, nonce]),
            Self::Payload(piece) => {
                let fields = [piece.offset, piece.total, piece.bytes.len() as u32].map(U32::new);
                join(out, &[kind, fields.as_bytes(), piece.bytes])
            }
            Self::Update(step) => step.encode(out),
            Self::Management(request) => request.encode(out),
            Self::Unknown(_) => join(out, &[kind]),
        }
    }
}

/// From the device to the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Answers the [`Request::Challenge`] with that nonce.
    Reply(Nonce, Status),
    /// Tells of a finding without waiting for a challenge. It can shut a gate but never open one.
    Alert(Status),
    /// A frame from the proxy arrived altered, repeated or out of order. The session is over.
    Rejected(Status),
    /// Answers a [`Request::Unknown`] of that kind.
    Unsupported(u8, Status),
    /// Answers the [`Request::Start`] with that nonce.
    Started(Nonce, Status),
    /// A whole check has been made since the [`Request::Start`] with that nonce.
    End(Nonce, Status),
    /// Answers a [`Request::Payload`].
    Payload(Outcome, Status),
    /// Something for the log that is no finding.
    Notice(Detail),
    /// Boots have crashed since the last such report. That is no finding either.
    Crashes(Crashes),
    /// Answers a [`Request::Update`].
    Update(Standing),
    /// A kind from a later release.
    Unknown(u8),
}

impl Report {
    const REPLY: u8 = 1;
    const ALERT: u8 = 2;
    const REJECTED: u8 = 3;
    const UNSUPPORTED: u8 = 4;
    const STARTED: u8 = 5;
    const END: u8 = 6;
    const PAYLOAD: u8 = 7;
    const NOTICE: u8 = 8;
    const CRASHES: u8 = 9;
    // `update` has 10, `policy` 16, and `management` 17 to 29.

    /// The monitor's state, if it carries that.
    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Reply(_, status) | Self::Started(_, status) | Self::End(_, status) => {
                Some(status)
            }
            Self::Alert(status) | Self::Rejected(status) => Some(status),
            Self::Unsupported(_, status) | Self::Payload(_, status) => Some(status),
            Self::Notice(_) | Self::Crashes(_) | Self::Update(_) | Self::Unknown(_) => None,
        }
    }

    /// Reads a decrypted message, or returns `None` if it is cut short.
    pub fn decode(message: &[u8]) -> Option<Self> {
        let (&kind, mut body) = message.split_first()?;
        let body = &mut body;
        let detail = |body: &mut &[u8]| {
            let length = usize::from(take::<u8>(body)?);
            Some(Detail::from_bytes(body.get(..length)?))
        };
        let status = |body: &mut &[u8]| {
            let mut status = Status::from(take::<RawStatus>(body)?);
            if status.finding.is_some() {
                status.detail = detail(body)?;
            }
            Some(status)
        };
        Some(match kind {
            Self::REPLY => Self::Reply(take(body)?, status(body)?),
            Self::ALERT => Self::Alert(status(body)?),
            Self::REJECTED => Self::Rejected(status(body)?),
            Self::UNSUPPORTED => Self::Unsupported(take(body)?, status(body)?),
            Self::STARTED => Self::Started(take(body)?, status(body)?),
            Self::END => Self::End(take(body)?, status(body)?),
            Self::PAYLOAD => Self::Payload(Outcome(take(body)?), status(body)?),
            Self::NOTICE => Self::Notice(detail(body)?),
            Self::CRASHES => Self::Crashes(Crashes {
                count: take::<U32>(body)?.get(),
                cause: detail(body)?,
            }),
            update::REPORT => Self::Update(take(body)?),
            _ => Self::Unknown(kind),
        })
    }

    /// Writes the message into `out`, and returns the part that it fills.
    pub fn encode<'a>(&self, out: &'a mut [u8; MAX_MESSAGE]) -> &'a [u8] {
        let (kind, fields, status): (u8, &[u8], _) = match self {
            Self::Reply(nonce, status) => (Self::REPLY, nonce, status),
            Self::Alert(status) => (Self::ALERT, &[], status),
            Self::Rejected(status) => (Self::REJECTED, &[], status),
            Self::Unsupported(kind, status) => (Self::UNSUPPORTED, kind.as_bytes(), status),
            Self::Started(nonce, status) => (Self::STARTED, nonce, status),
            Self::End(nonce, status) => (Self::END, nonce, status),
            Self::Payload(Outcome(code), status) => (Self::PAYLOAD, code.as_bytes(), status),
            Self::Notice(detail) => {
                let text = detail.as_str().as_bytes();
                return join(out, &[&[Self::NOTICE, text.len() as u8], text]);
            }
            Self::Crashes(Crashes { count, cause }) => {
                let count = count.to_le_bytes();
                let text = cause.as_str().as_bytes();
                return join(out, &[&[Self::CRASHES], &count, &[text.len() as u8], text]);
            }
            Self::Update(standing) => return join(out, &[&[update::REPORT], standing.as_bytes()]),
            Self::Unknown(kind) => return join(out, &[&[*kind]]),
        };
        let raw = RawStatus::from(*status);
        let text = status.detail.as_str().as_bytes();
        let parts = [&[kind], fields, raw.as_bytes(), &[text.len() as u8], text];
        join(out, &parts[..if status.finding.is_some() { 5 } else { 3 }])
    }
}
