//! Access control: the boot image's settings, loading a policy, and guests' questions.
//!
//! A [`signed`](crate::signed) policy goes from the agent to the monitor's runtime in [`Piece`]s. The
//! runtime verifies it and makes the call [`LOAD`], and an [`Outcome`] goes back.

use core::fmt;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::call::MAILBOX_MESSAGE_MAX;
use crate::image::{Devices, MAX_CHANNELS, MAX_CORES, MAX_DOMAINS, PAGE, Span};
use crate::mailbox::{self, Buffer};
use crate::wire::take;

/// The longest compiled policy, in bytes.
pub const MAX_TABLE: usize = 256 << 10;
/// The longest signed policy, in bytes.
pub const MAX_FILE: usize = MAX_TABLE + crate::signed::OVERHEAD;
/// The most types that a system's objects can have between them.
pub const MAX_LABELS: usize = 64;
/// The longest line of the audit log, in bytes.
pub const MAX_LINE: usize = 232;

/// The name of a type, class or permission: ASCII, padded with zeros.
pub type Name = [u8; 40];

/// Puts in force the compiled policy of `x2` bytes at `x1`, whose version is `x3`. Returns an
/// [`Outcome`], once no core can act on the old policy and the mappings follow the new one.
pub const LOAD: u32 = 0xC600_0020;
/// Moves the next line of the audit log into the [`MAX_LINE`] bytes at `x1`, and returns its length.
pub const TAKE_AUDIT: u32 = 0xC600_0021;

/// The boot image's part. A label is an index into `types`, and label 0 is the hypervisor's.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// The first policy's table, as offsets from the start of the image.
    pub table: Span,
    /// Physical memory for the policy in force and the next: [`Settings::MEMORY`] bytes.
    pub memory: Span,
    /// The first policy's version.
    pub version: u64,
    /// How many entries each core's cache has.
    pub cache_entries: u32,
    /// A bit for each domain whose denials are findings.
    pub quarantine: u32,
    /// The type of each label, then empty names. Every policy must define them all.
    pub types: [Name; MAX_LABELS],
    /// The label of each domain.
    pub domains: [u8; MAX_DOMAINS],
    /// For each domain that is a monitor, the label of its payload.
    pub payloads: [u8; MAX_DOMAINS],
    /// The label of each channel.
    pub channels: [u8; MAX_CHANNELS],
    /// For each of each domain's ranges of device registers, a bit for the label of each device there.
    pub devices: [[u64; Devices::CAPACITY]; MAX_DOMAINS],
}

impl Settings {
    /// The size of [`Settings::memory`].
    pub const MEMORY: u64 = 2 * MAX_TABLE as u64 + PAGE;

    /// The type of each label that is in use.
    pub fn types(&self) -> impl Iterator<Item = &Name> {
        self.types.iter().take_while(|name| name[0] != 0)
    }
}

/// The [`control`](crate::control) operations of access control. They ignore the domain and core.
pub mod operation {
    /// Returns the [`Status`](super::Status).
    pub const STATUS: u16 = 0x100;
    /// Turns the [`Names`](super::Names) in the data into a [`Question`](super::Question).
    pub const RESOLVE: u16 = 0x101;
    /// Gives the [`Answer`](super::Answer) to the [`Question`](super::Question) in the data.
    pub const DECIDE: u16 = 0x102;
}

/// The policy in force, and the caches.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Status {
    /// The policy's version.
    pub version: u64,
    /// How many entries each cache has.
    pub cache_entries: u32,
    /// How many cores there are.
    pub cores: u32,
    /// Each physical core's hits, misses and evictions since boot.
    pub counters: [[u64; 3]; MAX_CORES],
}

/// An action in one of the classes that the policy defines for guests.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Names {
    /// The type that acts.
    pub source: Name,
    /// The type that is acted on.
    pub target: Name,
    /// The class.
    pub class: Name,
    /// The permission.
    pub permission: Name,
}

impl Names {
    /// From a source, a target, a class and a permission. `None` if one is too long.
    pub fn new(texts: [&str; 4]) -> Option<Self> {
        let mut names: [Name; 4] = [[0; _]; _];
        for (name, text) in names.iter_mut().zip(texts) {
            name.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        }
        Some(zerocopy::transmute!(names))
    }
}

/// [`Names`] as one policy numbers them. Under any other it is refused as stale.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Question {
    /// Tells that policy from the others of this boot.
    pub sequence: u64,
    /// The type that acts.
    pub source: u16,
    /// The type that is acted on.
    pub target: u16,
    /// The class.
    pub class: u8,
    /// The permission's bit.
    pub permission: u8,
    /// Zero.
    pub reserved: u16,
}

/// What the policy says. The hypervisor has logged it, if the policy asks for that.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Answer {
    /// 1 if the action may go ahead, else 0.
    pub allowed: u32,
    /// A bit for each permission of the class that the source has on the target.
    pub vector: u32,
}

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

/// How a load ended. Unless it is [`Outcome::LOADED`], the old policy is still in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(pub u8);

impl Outcome {
    /// The policy is in force.
    pub const LOADED: Self = Self(0);
    /// The boot image has no key for policies.
    pub const NO_KEY: Self = Self(1);
    /// The file is not a signed policy.
    pub const NOT_SIGNED: Self = Self(2);
    /// Another key signed it.
    pub const WRONG_KEY: Self = Self(3);
    /// It is not what was signed.
    pub const ALTERED: Self = Self(4);
    /// Its version is not above that of the policy in force.
    pub const NOT_NEWER: Self = Self(5);
    /// What was signed is not a table.
    pub const MALFORMED: Self = Self(6);
    /// It lacks the type of one of the system's objects.
    pub const MISSING_TYPE: Self = Self(7);
    /// The policy in force does not let the monitor load another.
    pub const DENIED: Self = Self(8);
    /// Another load got in its way.
    pub const INTERRUPTED: Self = Self(9);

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

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::LOADED => "it is in force",
            Self::NO_KEY => "the boot image has no key for policies",
            Self::NOT_SIGNED => "it is not a signed policy",
            Self::WRONG_KEY => "it is signed by another key",
            Self::ALTERED => "it was altered or cut short after it was signed",
            Self::NOT_NEWER => "its version is not above that of the policy in force",
            Self::MALFORMED => "its table is malformed",
            Self::MISSING_TYPE => "it lacks a type that the system uses",
            Self::DENIED => "the policy in force denies `load_policy` to the monitor",
            Self::INTERRUPTED => "another load got in its way",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}

/// The first byte of the [`wire`](crate::wire) report whose body is lines of the audit log, each
/// ending in a newline. It has no effect on the gate.
pub const AUDIT_REPORT: u8 = 16;
