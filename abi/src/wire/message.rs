//! What the monitor's runtime and the proxy say to each other, through the untrusted agent.
//!
//! ```text
//! device -> proxy   Hello, then Noise: e, es
//! proxy -> device   Noise: e, ee
//! device -> proxy   Noise: s, se, with the Introduction
//! either way        one encrypted Request or Report in each frame
//! ```
//!
//! A message is a kind byte and a body. The protocol grows without a new version in two ways: a
//! reader skips bytes after the body that it knows, and a message of an unknown kind is harmless.

use core::fmt;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::crash::Crashes;
use crate::detail::Detail;
use crate::errand::Errand;
use crate::identity::Key;
use crate::payload::{Name, Outcome};

/// Opens every connection.
pub const MAGIC: [u8; 4] = *b"BZHB";
/// The version of this protocol.
pub const VERSION: u16 = 1;
/// The Noise protocol. The device is the initiator.
pub const NOISE: &str = "Noise_XK_25519_AESGCM_SHA256";
/// The longest frame, handshake or ciphertext.
pub const MAX_FRAME: usize = 4080;
/// The longest message before encryption.
pub const MAX_MESSAGE: usize = MAX_FRAME - 16;

/// Where the agent finds the proxy by default. It is link-local, so it takes no lease to reach.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 66, 1), 7466);
/// The address that the agent gives its interface by default, beside any lease.
pub const DEVICE: Ipv4Addr = Ipv4Addr::new(169, 254, 66, 2);
/// The prefix length of the network that [`PROXY`] and [`DEVICE`] share.
pub const PREFIX: u8 = 24;

/// Starts the first frame, in clear. It is also the Noise prologue, so it cannot be altered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    /// [`MAGIC`].
    pub magic: [u8; 4],
    /// [`VERSION`].
    pub version: U16,
    /// The proxy that the device expects, so that a proxy with many keys can choose.
    pub proxy_public: Key,
}

impl Hello {
    /// This version's greeting for the proxy with that key.
    pub fn new(proxy_public: Key) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            proxy_public,
        }
    }

    /// Refuses what is no greeting, or else gives the other version that it is from.
    pub fn check(&self) -> Result<(), Option<u16>> {
        match (self.magic, self.version.get()) {
            (MAGIC, VERSION) => Ok(()),
            (magic, version) => Err((magic == MAGIC).then_some(version)),
        }
    }
}

/// Which of the device's monitors a connection leads to. It ends the handshake, encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    /// Below `count`.
    pub index: u8,
    /// How many monitors the device has. Each must vouch for it.
    pub count: u8,
    /// 1 if the proxy starts its runs.
    pub scheduled: u8,
    /// Zero.
    pub reserved: u8,
    /// If so, the milliseconds from one run's end to the next one's start.
    pub every_ms: U32,
    /// Its name in the system file.
    pub monitor: Name,
    /// Its payload's name.
    pub payload: Name,
    /// Random, and the same until the board resets.
    pub boot: [u8; 16],
}

impl Introduction {
    /// A device's only monitor, with a core of its own and no name.
    pub const SOLE: Self = Self {
        index: 0,
        count: 1,
        scheduled: 0,
        reserved: 0,
        every_ms: U32::ZERO,
        monitor: [0; _],
        payload: [0; _],
        boot: [0; _],
    };

    /// The time between a scheduled monitor's runs.
    pub fn every(&self) -> Option<Duration> {
        (self.scheduled != 0).then(|| Duration::from_millis(self.every_ms.get().into()))
    }
}

/// A challenge's random bytes.
pub type Nonce = [u8; 32];

/// What raised a finding. Every value is a finding, including those that a reader cannot name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub u16);

impl Source {
    /// The kernel's code differs from the reference.
    pub const KERNEL_CODE: Self = Self(1);
    /// The kernel's read-only data differs from the reference.
    pub const KERNEL_DATA: Self = Self(2);
    /// The watched domain faulted: [`AlarmSource::Fault`](crate::call::AlarmSource::Fault).
    pub const FAULT: Self = Self(3);
    /// The SMMU blocked a device: [`AlarmSource::Dma`](crate::call::AlarmSource::Dma).
    pub const DMA: Self = Self(4);
    /// The payload crashed or gave up.
    pub const PAYLOAD: Self = Self(5);
    /// The watched domain asked for a second reference in one boot.
    pub const SECOND_REFERENCE: Self = Self(6);
    /// The payload worked beyond its time limit.
    pub const HUNG: Self = Self(8);
    /// A write was kept from kernel code: [`AlarmSource::CodeWrite`](crate::call::AlarmSource::CodeWrite).
    pub const CODE_WRITE: Self = Self(9);
    /// Linux's measurer has gone: [`AlarmSource::Measurer`](crate::call::AlarmSource::Measurer).
    pub const MEASURER: Self = Self(10);
    /// The policy refused an action: [`AlarmSource::Denial`](crate::call::AlarmSource::Denial).
    pub const DENIAL: Self = Self(16);
    /// A paged domain's store was changed: [`AlarmSource::Pager`](crate::call::AlarmSource::Pager).
    /// The address is that domain's.
    pub const PAGER: Self = Self(7);
    /// The kernel's virtual addresses do not lead to its pages, or allow writes.
    pub const KERNEL_MAPPING: Self = Self(20);
    /// A core's vector base, translation base or MMU controls are not the kernel's.
    pub const CORE_REGISTER: Self = Self(21);
    /// A module's code differs from what it was when it was first seen.
    pub const MODULE_CODE: Self = Self(22);
    /// The kernel can execute memory that belongs to nothing known.
    pub const UNKNOWN_CODE: Self = Self(23);
    /// A running module is missing from one of the kernel's records.
    pub const HIDDEN_MODULE: Self = Self(24);
    /// Likewise a process.
    pub const HIDDEN_PROCESS: Self = Self(25);
    /// The system file forbids function tracing.
    pub const FUNCTION_TRACING: Self = Self(26);
    /// It forbids kprobes.
    pub const KPROBE: Self = Self(27);
    /// It forbids BPF.
    pub const BPF: Self = Self(28);
    /// It forbids modules.
    pub const MODULE_LOADED: Self = Self(29);

    /// The sources that are kept for users' own payloads.
    pub const fn custom(number: u8) -> Self {
        Self(0x100 | number as u16)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::KERNEL_CODE => "kernel code changed",
            Self::KERNEL_DATA => "kernel read-only data changed",
            Self::FAULT => "the watched domain faulted",
            Self::DMA => "a device's DMA was blocked",
            Self::PAYLOAD => "the monitor's payload failed",
            Self::SECOND_REFERENCE => "a second reference was requested",
            Self::DENIAL => "the policy denied an action",
            Self::PAGER => "a page was changed in the pager's store",
            Self::KERNEL_MAPPING => "a kernel mapping changed",
            Self::CORE_REGISTER => "a core's control register changed",
            Self::MODULE_CODE => "module code changed",
            Self::UNKNOWN_CODE => "unknown memory is executable",
            Self::HIDDEN_MODULE => "a module is hidden",
            Self::HIDDEN_PROCESS => "a process is hidden",
            Self::FUNCTION_TRACING => "function tracing is in use",
            Self::KPROBE => "a kprobe is in use",
            Self::BPF => "BPF is in use",
            Self::MODULE_LOADED => "a module was loaded",
            Self::CODE_WRITE => "a write to kernel code was blocked",
            Self::MEASURER => "programs are no longer measured",
            Self::HUNG => "the monitor's payload hung",
            Self(code @ 0x100..0x200) => {
                return write!(f, "the payload's check {} failed", code as u8);
            }
            Self(code) => return write!(f, "finding from source {code}"),
        })
    }
}

/// Evidence that the watched domain cannot be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What raised it.
    pub source: Source,
    /// The guest-physical address concerned, or 0 if there is none.
    pub address: u64,
}

impl Finding {
    /// One that `source` raised about `address`.
    pub const fn new(source: Source, address: u64) -> Self {
        Self { source, address }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, address {:#x}", self.source, self.address)
    }
}

/// The monitor's state. Every report carries all of it, so a relay cannot drop only the bad news.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The latched verdict: the first finding, if there has been one.
    pub finding: Option<Finding>,
    /// What the payload said of it.
    pub detail: Detail,
    /// Whether this boot's reference exists.
    pub reference: bool,
    /// Milliseconds since the start of the last check that ran to its end in this boot, if any.
    /// Taking the reference counts as one.
    pub check_age_ms: Option<u32>,
    /// The watched domain's [generation](crate::call::WATCH_GENERATION).
    pub generation: u64,
    /// The version of the payload that was loaded last.
    pub payload_version: u64,
}

/// If it has a finding, a byte for the detail's length follows, and then the detail.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawStatus {
    /// 0 is clean; anything else is a finding.
    verdict: u8,
    /// 1 if it exists.
    reference: u8,
    source: U16,
    /// [`RawStatus::NEVER`] if there has been no check.
    check_age_ms: U32,
    address: U64,
    generation: U64,
    payload_version: U64,
}

impl RawStatus {
    const NEVER: u32 = u32::MAX;
}

impl From<Status> for RawStatus {
    fn from(status: Status) -> Self {
        Self {
            verdict: status.finding.is_some().into(),
            reference: status.reference.into(),
            source: status.finding.map_or(0, |found| found.source.0).into(),
            check_age_ms: status.check_age_ms.unwrap_or(Self::NEVER).into(),
            address: status.finding.map_or(0, |found| found.address).into(),
            generation: status.generation.into(),
            payload_version: status.payload_version.into(),
        }
    }
}

impl From<RawStatus> for Status {
    fn from(raw: RawStatus) -> Self {
        Self {
            finding: (raw.verdict != 0).then_some(Finding {
                source: Source(raw.source.get()),
                address: raw.address.get(),
            }),
            detail: Detail::NONE,
            reference: raw.reference == 1,
            check_age_ms: Some(raw.check_age_ms.get()).filter(|&age| age != RawStatus::NEVER),
            generation: raw.generation.get(),
            payload_version: raw.payload_version.get(),
        }
    }
}

/// Part of a payload's file. The first has offset 0, and each waits for the last one's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// Where it goes.
    pub offset: u32,
    /// The length of the whole file.
    pub total: u32,
    /// At most [`Self::MAX`].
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
    /// Asks for an [`Answer`](crate::errand::Answer).
    Errand(Errand),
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
            _ => Errand::decode(kind, &mut body)?.map_or(Self::Unknown(kind), Self::Errand),
        })
    }

    /// Its first byte.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Challenge(_) => Self::CHALLENGE,
            Self::Start(_) => Self::START,
            Self::Payload(_) => Self::PAYLOAD,
            Self::Errand(errand) => errand.kind(),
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
            Self::Errand(errand) => errand.encode(out),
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
    /// A whole check has been made since then.
    End(Nonce, Status),
    /// Answers a [`Request::Payload`].
    Payload(Outcome, Status),
    /// Something for the log that is no finding.
    Notice(Detail),
    /// Boots have crashed since the last such report. That is no finding either.
    Crashes(Crashes),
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
    // `policy` has 16, and `errand` 17 to 24.

    /// The monitor's state, if it carries that.
    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Reply(_, status) | Self::Started(_, status) | Self::End(_, status) => {
                Some(status)
            }
            Self::Alert(status) | Self::Rejected(status) => Some(status),
            Self::Unsupported(_, status) | Self::Payload(_, status) => Some(status),
            Self::Notice(_) | Self::Crashes(_) | Self::Unknown(_) => None,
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
                let (count, text) = (count.to_le_bytes(), cause.as_str().as_bytes());
                return join(out, &[&[Self::CRASHES], &count, &[text.len() as u8], text]);
            }
            Self::Unknown(kind) => return join(out, &[&[*kind]]),
        };
        let (raw, text) = (RawStatus::from(*status), status.detail.as_str().as_bytes());
        let parts = [&[kind], fields, raw.as_bytes(), &[text.len() as u8], text];
        join(out, &parts[..if status.finding.is_some() { 5 } else { 3 }])
    }
}

/// Removes a `T` from the front of `bytes`.
pub(crate) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// Lays `parts` end to end in `out`, which the caller has sized for them.
pub(crate) fn join<'a>(out: &'a mut [u8], parts: &[&[u8]]) -> &'a [u8] {
    let mut length = 0;
    for part in parts {
        out[length..][..part.len()].copy_from_slice(part);
        length += part.len();
    }
    &out[..length]
}

#[cfg(test)]
mod tests;
