//! The messages that carry a policy to the monitor, and the audit log to the proxy.
//!
//! A [`signed`] policy goes from the agent to the monitor's runtime in [`Piece`]s,
//! each a [`mailbox`] datagram of kind 16 with this body:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 4 | How many bytes of the file came before |
//! | 4 | 4 | The length of the whole file |
//! | 8 | The rest | The piece |
//!
//! The runtime verifies the whole file and makes the call [`LOAD`](crate::policy::LOAD). It answers
//! only the last piece, with a datagram of the same kind whose one byte is an [`Outcome`].

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::mailbox::{self, Buffer};
use crate::base::codec::take;
use crate::boot::policy::MAX_TABLE;
use crate::files::signed;
use crate::hypercall::call::MAILBOX_MESSAGE_MAX;
use crate::hypercall::policy::Outcome;

/// The longest signed policy, in bytes.
pub const MAX_FILE: usize = MAX_TABLE + signed::OVERHEAD;

/// The first byte of the [`wire`](crate::wire) report whose body is lines of the audit log, each
/// ending in a newline. It has no effect on the gate.
pub const AUDIT_REPORT: u8 = 16;

/// The kind of the [`mailbox`] datagrams that carry a [`Piece`] one way and an [`Outcome`] back.
const DATAGRAM: u8 = 16;

/// Part of a signed policy. The pieces of one file share a tag and come in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// The datagram's tag.
    pub tag: u32,
    /// How many bytes came before. Zero begins a new file.
    pub offset: u32,
    /// The length of the file.
    pub total: u32,
    /// At most [`Piece::MAX`] bytes.
    pub bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    /// The most bytes in one piece.
    pub const MAX: usize = MAILBOX_MESSAGE_MAX - 16;

    /// Cuts `file` into pieces.
    pub fn all(tag: u32, file: &'a [u8]) -> impl Iterator<Item = Self> {
        let offsets = (0..).step_by(Self::MAX);
        (file.chunks(Self::MAX).zip(offsets)).map(move |(bytes, offset)| Self {
            tag,
            offset,
            total: file.len() as u32,
            bytes,
        })
    }

    /// `None` for any other datagram.
    pub fn decode(datagram: &'a [u8]) -> Option<Self> {
        let (kind, tag, mut bytes) = mailbox::decode(datagram)?;
        let [offset, total] = take::<[U32; 2]>(&mut bytes)?.map(U32::get);
        (kind == DATAGRAM).then_some(Self {
            tag,
            offset,
            total,
            bytes,
        })
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode<'b>(&self, out: &'b mut Buffer) -> &'b [u8] {
        let place = [self.offset, self.total].map(U32::new);
        let start = mailbox::encode(out, DATAGRAM, self.tag, place.as_bytes()).len();
        out[start..][..self.bytes.len()].copy_from_slice(self.bytes);
        &out[..start + self.bytes.len()]
    }
}

impl Outcome {
    /// The tag and the outcome, or `None` for any other datagram.
    pub fn decode(datagram: &[u8]) -> Option<(u32, Self)> {
        let (kind, tag, body) = mailbox::decode(datagram)?;
        (kind == DATAGRAM).then_some((tag, Self(*body.first()?)))
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode(self, tag: u32, out: &mut Buffer) -> &[u8] {
        mailbox::encode(out, DATAGRAM, tag, &[self.0])
    }
}
