//! Why a gate is shut, in the operator's words.

use std::fmt;
use std::time::Duration;

/// Why nothing is known about a device for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lapse {
    /// No challenge was answered within that time.
    Silence(Duration),
    /// The monitor has no baseline for this boot.
    NoBaseline,
    /// The monitor has finished no check within that time.
    StaleCheck(Duration),
    /// A scheduled run did not end within that time.
    LateRun(Duration),
    /// The monitor's payload is older than that version.
    OldPayload(u64),
    /// An attestation did not end within that time.
    LateAttestation(Duration),
    /// The monitor cannot or may not quote.
    NoQuote,
    /// The device has said that it is shutting down.
    Left,
}

/// What a gate waits for while nothing is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// A monitor's first reply.
    Reply,
    /// Its first check since a release.
    Check,
    /// A scheduled run.
    Run,
    /// An attestation.
    Attestation,
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence(timeout) => write!(f, "no reply within {timeout:?}"),
            Self::LateRun(limit) => write!(f, "a scheduled run did not end within {limit:?}"),
            Self::OldPayload(least) => write!(f, "the payload is older than version {least}"),
            Self::LateAttestation(limit) => {
                write!(f, "an attestation did not end within {limit:?}")
            }
            Self::NoQuote => f.write_str(
                "the monitor gives no quote; does its policy allow `measurement quote`?",
            ),
            Self::Left => f.write_str("the device has shut down"),
            Self::NoBaseline => f.write_str("the monitor has no reference"),
            Self::StaleCheck(limit) => write!(f, "the last full check is older than {limit:?}"),
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reply => "the monitor has yet to answer",
            Self::Check => "the monitor has yet to check afresh",
            Self::Run => "a scheduled run has yet to end",
            Self::Attestation => "the device has yet to be attested",
        })
    }
}
