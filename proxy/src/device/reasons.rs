//! Why a device is known, or has to be taken, to be bad.
//!
//! A reason's text is the `cause` that the database stores and the API shows.

use bartizan_abi::detail::Detail;
use bartizan_abi::wire::Finding;
use bartizan_attestation::{Failure, Fault};

use super::requests::ResponseError;

#[derive(Debug, thiserror::Error)]
pub enum QuarantineReason {
    /// Its monitor says so.
    #[error("{0}{aside}", aside = .1.aside())]
    Finding(Finding, Detail),
    #[error("bad reply: a frame was altered, replayed or dropped")]
    Forged,
    #[error("bad reply: a frame is malformed")]
    Malformed,
    #[error("bad reply: it does not answer what was asked")]
    Unexpected(Unexpected),
    #[error("bad reply: a challenge was altered or replayed on its way to the monitor")]
    Rejected,
    #[error("attestation failed: {0}")]
    Attestation(Failure),
    #[error(
        "attestation failed: {0} has left the allow-list, and the device's release is too old to \
         retire it"
    )]
    NotRetired(Fault),
    #[error("attestation failed: an earlier boot ran {0}, which is not in the allow-list")]
    EarlierProgram(String),
    #[error("attestation failed: the card cannot show all the programs that earlier boots ran")]
    BacklogGap,
    #[error("a clone: two live connections have this device's key")]
    Clone,
    #[error("a new boot followed no clean shutdown, so a finding may have been lost")]
    UncleanBoot,
    #[error("the monitor refused the release; does its policy allow `domain restart`?")]
    ReleaseRefused,
    #[error("by an operator: {0}")]
    Ordered(String),
}

/// An authentic message that does not answer what was asked. The log says which of these it was.
#[derive(Debug, thiserror::Error)]
pub enum Unexpected {
    #[error("a reply does not have the nonce of the open challenge")]
    Reply,
    #[error("a report of a scheduled run is out of turn, or has another nonce")]
    RunReport,
    #[error("a piece of a payload is answered, and none was sent")]
    PayloadOutcome,
    #[error("a response has come, and no request is open")]
    Response,
    #[error(transparent)]
    Content(ResponseError),
}

impl From<Unexpected> for QuarantineReason {
    fn from(message: Unexpected) -> Self {
        Self::Unexpected(message)
    }
}

impl From<ResponseError> for QuarantineReason {
    fn from(error: ResponseError) -> Self {
        match error.into_failure() {
            Ok(failure) => Self::Attestation(failure),
            Err(error) => Unexpected::Content(error).into(),
        }
    }
}
