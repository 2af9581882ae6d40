//! Integrity measurement: the list and the register that the hypervisor keeps.
//!
//! The list is kept and sent as records with no padding between them:
//!
//! ```text
//! 0   the SHA-256 of what was measured
//! 32  u16 the name's length
//! 34  the name
//! ```
//!
//! Each extends the register as Linux's IMA would with the same entry in its `ima-ng` template.

pub mod download;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::image::Span;
use crate::wire::take;

/// A SHA-256 hash.
pub type Digest = [u8; 32];

/// The longest name of an entry, in bytes.
pub const MAX_NAME: usize = 1024;
/// The port on which Linux's measurer makes its [`EXTEND`] requests. Closing it raises an alarm.
pub const PORT: &str = "measurer";

/// Monitors only. Writes the [`State`] to the buffer at `x1`.
pub const READ_STATE: u32 = 0xC600_0030;
/// Monitors only. Copies the list from byte `x3` on into the `x2` bytes at `x1`, and returns how
/// many it copied: at most 4096.
pub const READ_LIST: u32 = 0xC600_0031;
/// Monitors only. If the policy lets the caller run a new payload, adds an entry for the one whose
/// file has the digest at `x1`.
pub const ADMIT_PAYLOAD: u32 = 0xC600_0032;

/// The [`control`](crate::control) operation that adds an entry. Its data is a digest and then an
/// absolute path, and its argument is zero or [`JUDGE`].
pub const EXTEND: u16 = 0x200;
/// Where an allow-list is enforced, refuse a digest that it lacks.
pub const JUDGE: u64 = 1;

/// The names that the hypervisor gives to entries. Only a domain's own start with `/`.
pub mod name {
    /// The first entry, which tools expect. Its digest is zero, as on any machine with no TPM.
    pub const FIRST: &str = "boot_aggregate";
    /// A policy that was loaded while the system ran.
    pub const POLICY_UPDATE: &str = "policy-update";
    /// After a monitor's name: a payload that it loaded while the system ran.
    pub const PAYLOAD_UPDATE: &str = "/payload-update";
    /// After a sandbox's name: a program that was downloaded into it.
    pub const DOWNLOAD: &str = "/download";
    /// Before any other name: it was not let start.
    pub const REFUSED: &str = "refused ";
}

/// The boot image's part. All zeros if nothing is measured.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// Physical memory for the list.
    pub memory: Span,
    /// The [`Item`]s, as offsets from the start of the image.
    pub items: Span,
    /// Likewise the digests that may start, in rising order.
    pub allowed: Span,
    /// 1 if no others may.
    pub enforces: u64,
}

/// A part of the boot image, which is measured before any domain starts.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Item {
    /// Offsets from the start of the image.
    pub file: Span,
    /// ASCII, padded with zeros.
    pub name: [u8; 48],
}

/// The register and the list, at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    /// Zero at power-on, and extended by every entry.
    pub register: Digest,
    /// How many entries the list has.
    pub entries: u64,
    /// Its length.
    pub bytes: u64,
    /// How many later entries found no room in it.
    pub lost: u64,
}

/// One record of the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// The hash of what was measured.
    pub digest: Digest,
    /// Any bytes but zero.
    pub name: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The length of a record before its name.
    pub const HEADER: usize = 34;

    /// Removes a whole record from the front of `list`, or leaves that as it is.
    pub fn take(list: &mut &'a [u8]) -> Option<Self> {
        let mut rest = *list;
        let (digest, length) = (take(&mut rest)?, u16::from_le_bytes(take(&mut rest)?));
        let (name, rest) = rest.split_at_checked(length.into())?;
        *list = rest;
        Some(Self { digest, name })
    }

    /// Hands over the record, piece by piece.
    pub fn record(&self, mut put: impl FnMut(&[u8])) {
        put(&self.digest);
        put(&(self.name.len() as u16).to_le_bytes());
        put(self.name);
    }

    /// Likewise its `ima-ng` template data, whose hash extends the register.
    pub fn template(&self, mut put: impl FnMut(&[u8])) {
        put(b"\x28\0\0\0sha256:\0");
        put(&self.digest);
        put(&(self.name.len() as u32 + 1).to_le_bytes());
        put(self.name);
        put(&[0]);
    }
}
