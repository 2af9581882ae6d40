//! Integrity measurement: the measurement list and the register that the hypervisor keeps.
//!
//! The list only grows until the board resets. A file is listed once for each content, as judged or
//! not, and a download or a refusal once for each content and name. Only [`RETIRE`] and
//! [`LIST_ANEW`] undo that. The list is kept and sent as records, with no padding between them:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 32 | The SHA-256 of what was measured |
//! | 32 | 2 | The length of the name, at most [`MAX_NAME`] |
//! | 34 | That many | The name |
//!
//! Each entry extends the register as it would under Linux's IMA with the `ima-ng` template. The
//! register starts as zeros, and becomes `SHA-256(register || SHA-256(template data))`. The
//! template data is:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 4 | 40, the length of the next two fields |
//! | 4 | 8 | `sha256:` and a zero byte |
//! | 12 | 32 | The entry's digest |
//! | 44 | 4 | The length of the name, plus 1 |
//! | 48 | That many | The name and a zero byte |
//!
//! A verifier replays the list, and compares the result with the register in a signed quote. The
//! crate `bartizan-quote` has the layout of a quote.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::base::codec::take;

/// A SHA-256 hash.
pub type Digest = [u8; 32];

/// The longest name of an entry, in bytes.
pub const MAX_NAME: usize = 1024;
/// The port that Linux's measurer holds while its [hooks](crate::hooks) are in. Closing it raises an
/// alarm.
pub const PORT: &str = "measurer";

/// Monitors only. Writes the [`State`] to the buffer at `x1`.
pub const READ_STATE: u32 = 0xC600_0030;
/// Monitors only. Copies the list from byte `x3` on into the `x2` bytes at `x1`, and returns how
/// many it copied: at most 4096.
pub const READ_LIST: u32 = 0xC600_0031;
/// Monitors only. If the policy lets the caller run a new payload, adds an entry for the one whose
/// file has the digest at `x1`.
pub const ADMIT_PAYLOAD: u32 = 0xC600_0032;
/// Monitors only. Adds a [`name::RETIRED`] entry for the digest at `x1`, whose next use is then
/// listed again.
pub const RETIRE: u32 = 0xC600_0033;
/// Monitors only. Has the next use of everything listed again, and returns the count of entries. If
/// `x1` is 1, a file is also listed under each of its paths, until the board resets.
pub const LIST_ANEW: u32 = 0xC600_0034;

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
    /// After a domain's name: a signed program that it was given while the system ran.
    pub const PROGRAM_UPDATE: &str = "/program-update";
    /// After a sandbox's name: a program that was downloaded into it.
    pub const DOWNLOAD: &str = "/download";
    /// Before any other name: the allow-list kept that program from starting.
    pub const REFUSED: &str = "refused ";
    /// The proxy allowed the earlier entries with this digest, and has stopped allowing it.
    pub const RETIRED: &str = "retired";
}

/// The register and the list, at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    /// Zero at power-on, and extended by every entry.
    pub register: Digest,
    /// How many entries the list has.
    pub entries: u64,
    /// The list's length in bytes.
    pub bytes: u64,
    /// How many later entries found no room in the list.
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
        let digest = take(&mut rest)?;
        let length = u16::from_le_bytes(take(&mut rest)?);
        let (name, rest) = rest.split_at_checked(length.into())?;
        *list = rest;
        Some(Self { digest, name })
    }

    /// Whether it is a file that Linux has run, or a download. An allow-list judges those.
    pub fn is_program(&self) -> bool {
        self.name.starts_with(b"/") || self.name.ends_with(name::DOWNLOAD.as_bytes())
    }

    /// Passes the bytes of the record to `put`, in pieces.
    pub fn record(&self, mut put: impl FnMut(&[u8])) {
        put(&self.digest);
        put(&(self.name.len() as u16).to_le_bytes());
        put(self.name);
    }

    /// Passes the `ima-ng` template data to `put`, in pieces. Its hash extends the register.
    pub fn template(&self, mut put: impl FnMut(&[u8])) {
        put(b"\x28\0\0\0sha256:\0");
        put(&self.digest);
        put(&(self.name.len() as u32 + 1).to_le_bytes());
        put(self.name);
        put(&[0]);
    }
}
