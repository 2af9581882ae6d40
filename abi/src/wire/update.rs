//! The [`wire`](crate::wire) messages that deliver a [`bundle`](crate::bundle).
//!
//! Each [`Step`] gets one [`Standing`] in response, and several may be on their way at once. Any step
//! may be sent again, in the same session or in another.
//!
//! | Step | Its body, after that byte |
//! |---|---|
//! | 1, query | Empty |
//! | 2, begin | The attempt, in 8 bytes; the signed manifest |
//! | 3, chunk | The chunk's digest; the next chunk's link |
//! | 4, data | An offset in the chunk, in 4 bytes; a length in 2 bytes; that many bytes |
//! | 5, try | Empty |
//! | 6, commit | Empty |

use core::fmt;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::session::MAX_MESSAGE;
use crate::base::codec::{join, take};
use crate::base::detail::Detail;
use crate::files::bundle::{Digest, HEAD};

/// The kind of a request that is a [`Step`].
pub const REQUEST: u8 = 4;
/// The kind of a report that is a [`Standing`].
pub const REPORT: u8 = 10;
/// The most bytes in one [`Step::Data`].
pub const MAX_DATA: usize = 4000;

/// From the proxy to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Changes nothing.
    Query,
    /// Offers a bundle. If the device has part of it already, the transfer goes on from there.
    Begin {
        /// A random number that tells this attempt's outcome from an earlier one's.
        attempt: u64,
        /// The signed manifest.
        head: &'a [u8; HEAD],
    },
    /// Names the next chunk. The device writes it if it has the bytes, on its card or from `Data`.
    Chunk {
        /// The chunk's digest.
        digest: Digest,
        /// The link of the chunk after it.
        next: Digest,
    },
    /// Some bytes of that chunk, from an offset.
    Data(u32, &'a [u8]),
    /// Has the device shut Linux down and boot the new release, once.
    Try,
    /// Keeps the release that is running, and raises the one-way counter to its level.
    Commit,
}

impl<'a> Step<'a> {
    pub(super) fn decode(body: &mut &'a [u8]) -> Option<Self> {
        Some(match take::<u8>(body)? {
            2 => Self::Begin {
                attempt: take(body)?,
                head: body.first_chunk()?,
            },
            3 => Self::Chunk {
                digest: take(body)?,
                next: take(body)?,
            },
            4 => {
                let offset = take(body)?;
                let length = take::<u16>(body)?;
                Self::Data(offset, body.get(..length.into())?)
            }
            5 => Self::Try,
            6 => Self::Commit,
            // A step of a later release gets the standing, which shows that it did nothing.
            _ => Self::Query,
        })
    }

    pub(super) fn encode<'o>(&self, out: &'o mut [u8; MAX_MESSAGE]) -> &'o [u8] {
        match *self {
            Self::Query => join(out, &[&[REQUEST, 1]]),
            Self::Begin { attempt, head } => join(out, &[&[REQUEST, 2], attempt.as_bytes(), head]),
            Self::Chunk { digest, next } => join(out, &[&[REQUEST, 3], &digest, &next]),
            Self::Data(offset, bytes) => {
                let length = U16::new(bytes.len() as u16);
                let fields = [offset.as_bytes(), length.as_bytes()];
                join(out, &[&[REQUEST, 4], fields[0], fields[1], bytes])
            }
            Self::Try => join(out, &[&[REQUEST, 5]]),
            Self::Commit => join(out, &[&[REQUEST, 6]]),
        }
    }
}

/// How far a device's last attempt has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Stage(pub u8);

impl Stage {
    /// There has been none.
    pub const IDLE: Self = Self(0);
    /// The spare slot is being written.
    pub const RECEIVING: Self = Self(1);
    /// All of it has been written and read back.
    pub const STAGED: Self = Self(2);
    /// Linux is shutting down, so that the board can reset.
    pub const RESTARTING: Self = Self(3);
    /// The new release is running, and the next reset brings back the old one.
    pub const TRIAL: Self = Self(4);
    /// The new release boots from now on.
    pub const COMMITTED: Self = Self(5);
    /// The old release is running again.
    pub const FELL_BACK: Self = Self(6);
}

/// What became of a [`Step`]. A reader takes any other value for a refusal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Outcome(pub u8);

impl Outcome {
    /// It is done.
    pub const DONE: Self = Self(0);
    /// The device needs the chunk's bytes, from [`Standing::received`] on.
    pub const NEEDS_DATA: Self = Self(1);
    /// Linux is using the card, so the step has to be sent again.
    pub const BUSY: Self = Self(2);
    /// The step does not fit the stage.
    pub const OUT_OF_ORDER: Self = Self(3);
    /// The manifest is some other kind of file.
    pub const FOREIGN: Self = Self(4);
    /// The running release does not trust the signer.
    pub const WRONG_KEY: Self = Self(5);
    /// The manifest or a chunk is not what was signed.
    pub const ALTERED: Self = Self(6);
    /// It is for another board or system.
    pub const OTHER_SYSTEM: Self = Self(7);
    /// Its version is no higher than the running one's.
    pub const NOT_NEWER: Self = Self(8);
    /// Its security level is below the board's counter, or the running release's level.
    pub const SUPERSEDED: Self = Self(9);
    /// It does not fit the card's slots.
    pub const TOO_LARGE: Self = Self(10);
    /// It has a root and the card has no root slots, or the other way round.
    pub const OTHER_LAYOUT: Self = Self(11);
    /// The card gave an error.
    pub const CARD_FAILED: Self = Self(12);
    /// The card does not hold what was written.
    pub const READ_BACK: Self = Self(13);
    /// The board's firmware gave an error, or a fuse did not burn.
    pub const FUSES_FAILED: Self = Self(14);
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::DONE => "it is done",
            Self::NEEDS_DATA => "more of it is awaited",
            Self::BUSY => "Linux is using the card",
            Self::OUT_OF_ORDER => "a step came out of order",
            Self::FOREIGN => "it is not a bundle",
            Self::WRONG_KEY => "it is signed by a key that the running release does not trust",
            Self::ALTERED => "it has been altered since it was signed",
            Self::OTHER_SYSTEM => "it is for another board or system",
            Self::NOT_NEWER => "it is no newer than the running release",
            Self::SUPERSEDED => "its security level has been superseded",
            Self::TOO_LARGE => "it is too large for the card's slots",
            Self::OTHER_LAYOUT => "only one of it and the card has a root file system",
            Self::CARD_FAILED => "the card cannot be read or written",
            Self::READ_BACK => "the card does not hold what was written, and may be worn out",
            Self::FUSES_FAILED => "the board's fuses cannot be read or written",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}

impl core::error::Error for Outcome {}

/// A [`Detail`] of a fixed size: its length, and its text padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Text(u8, [u8; Detail::MAX]);

impl Text {
    /// What it says.
    pub fn get(&self) -> Detail {
        Detail::from_bytes(&self.1[..usize::from(self.0).min(Detail::MAX)])
    }
}

impl From<Detail> for Text {
    fn from(detail: Detail) -> Self {
        let bytes = detail.as_str().as_bytes();
        let mut text = Self(bytes.len() as u8, [0; _]);
        text.1[..bytes.len()].copy_from_slice(bytes);
        text
    }
}

/// From the device to the proxy: what became of a step, and all that the device knows of its updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Standing {
    /// What became of the step.
    pub outcome: Outcome,
    /// How far the last attempt has come.
    pub stage: Stage,
    /// The running release's version.
    pub running: U64,
    /// Its security level.
    pub security: U32,
    /// The board's one-way counter.
    pub counter: U32,
    /// The last attempt's number, from [`Step::Begin`].
    pub attempt: U64,
    /// The version that it is for.
    pub version: U64,
    /// How many of its chunks are written.
    pub written: U32,
    /// How many bytes of the next one have come.
    pub received: U32,
    /// Why it fell back, if it did.
    pub cause: Text,
}
