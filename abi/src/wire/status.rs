//! The monitor's state, as reports carry it.
//!
//! Decoding fails closed: any verdict but zero is a finding, even from a source that this build
//! cannot name.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::finding::{Finding, Source};
use crate::base::detail::Detail;

/// The monitor's state. Every report carries all of it, so a relay cannot drop only the bad news.
///
/// | Offset | Bytes | Field |
/// |---|---|---|
/// | 0 | 1 | The verdict: 0 is clean, and anything else is a finding |
/// | 1 | 1 | 1 if this boot's baseline exists |
/// | 2 | 2 | The finding's [`Source`] |
/// | 4 | 4 | Milliseconds since the last complete check began, or all ones if there has been none |
/// | 8 | 8 | The finding's address, or 0 |
/// | 16 | 8 | The watched domain's generation, which changes at each boot |
/// | 24 | 8 | The version of the payload that made the last check |
/// | 32 | 1 | Only with a finding: the length of its [`Detail`], up to 160 |
/// | 33 | That many | The detail. The reader escapes whatever is not printable ASCII |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The latched verdict: the first finding, if there has been one.
    pub finding: Option<Finding>,
    /// What the payload said of it.
    pub detail: Detail,
    /// Whether this boot's baseline exists.
    pub reference: bool,
    /// Milliseconds since the start of the last check that ran to its end in this boot, if any.
    /// Taking the baseline counts as one.
    pub check_age_ms: Option<u32>,
    /// The watched domain's [generation](crate::call::WATCH_GENERATION).
    pub generation: u64,
    /// The version of the payload that made the last check.
    pub payload_version: u64,
}

/// The first 32 bytes of a [`Status`].
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RawStatus {
    /// 0 is clean; anything else is a finding.
    verdict: u8,
    /// 1 if the baseline exists.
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
