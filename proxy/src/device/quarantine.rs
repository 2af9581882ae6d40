//! Why a device is known, or has to be taken, to be bad.

use bartizan_abi::detail::Detail;
use bartizan_abi::wire::Finding;
use bartizan_attestation::Failure;

#[derive(Debug, thiserror::Error)]
pub enum Offence {
    /// Its monitor says so.
    #[error("{0}{aside}", aside = .1.aside())]
    Finding(Finding, Detail),
    #[error("bad reply: a frame was altered, replayed or dropped")]
    Forged,
    #[error("bad reply: a frame is malformed")]
    Malformed,
    #[error("bad reply: it does not answer what was asked")]
    WrongNonce,
    #[error("bad reply: a challenge was altered or replayed on its way to the monitor")]
    Rejected,
    #[error("attestation failed: {0}")]
    Attestation(Failure),
    #[error("a clone: two live connections have this device's key")]
    Clone,
    #[error("a new boot followed no clean shutdown, so a finding may have been lost")]
    UncleanBoot,
    #[error("the monitor refused the release; does its policy allow `domain restart`?")]
    ReleaseRefused,
    #[error("by an operator: {0}")]
    Ordered(String),
}
