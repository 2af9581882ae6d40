//! What the proxy asks of a device beside heartbeats.
//!
//! Each file is one protocol, with its own state and its own error. This one only chooses which of
//! them speaks next, and gives each response to the protocol that asked for it. A monitor has at
//! most one of these requests open, and all but releases and shutdowns go to its first monitor.

mod attestation;
mod backlog;
mod evidence;
mod export;
mod overview;
mod release;
mod relisting;
mod shutdown;

use std::time::Instant;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::wire::Introduction;
use bartizan_attestation::Failure;

use self::attestation::Attestations;
use self::backlog::Backlog;
use self::export::Exports;
use self::overview::Overviews;
use self::shutdown::Shutdowns;
use super::Device;

/// The state of each protocol. That of a release outlasts the proxy, so it is in
/// [`PersistentState`](super::PersistentState).
#[derive(Default)]
pub struct Protocols {
    pub attestations: Attestations,
    backlog: Backlog,
    exports: Exports,
    pub overviews: Overviews,
    shutdowns: Shutdowns,
}

impl Protocols {
    /// Forgets what was open on a monitor's last connection, since no response to it will come.
    pub fn reconnected(&mut self, monitor: u8) {
        self.shutdowns.forget(monitor);
        if monitor == 0 {
            self.attestations.reconnected();
            self.backlog = Backlog::default();
            self.exports.abandon_all();
        }
    }
}

/// A request that has been sent, and the protocol that waits for its response.
#[derive(Clone, Copy)]
pub struct OpenRequest {
    pub message: ManagementRequest,
    protocol: Protocol,
}

#[derive(Clone, Copy)]
enum Protocol {
    Attestation,
    Backlog,
    Export,
    Overview,
    Release(release::Request),
    Relisting,
    Shutdown,
}

impl OpenRequest {
    fn new(protocol: Protocol, message: ManagementRequest) -> Self {
        Self { message, protocol }
    }
}

/// Why a protocol refuses a response.
#[derive(Debug, thiserror::Error)]
pub enum ResponseError {
    #[error("in an attestation, {0}")]
    Attestation(evidence::Error),
    #[error(transparent)]
    Backlog(#[from] backlog::NotABacklog),
    #[error("in an export of evidence, {0}")]
    Export(evidence::Error),
    #[error(transparent)]
    Overview(#[from] overview::NotAnOverview),
    #[error(transparent)]
    Release(#[from] release::NotReleased),
    #[error(transparent)]
    Relisting(#[from] relisting::NotRelisted),
    #[error(transparent)]
    Shutdown(#[from] shutdown::NotAcknowledged),
}

impl ResponseError {
    /// What is wrong with the evidence, if the response was of the right kind but failed a check.
    pub fn into_failure(self) -> Result<Failure, Self> {
        match self {
            Self::Attestation(evidence::Error::Invalid(failure))
            | Self::Export(evidence::Error::Invalid(failure)) => Ok(*failure),
            other => Err(other),
        }
    }
}

impl Device {
    /// The most urgent request for a monitor that has none open.
    pub fn next_request(&mut self, monitor: u8, now: Instant) -> Option<OpenRequest> {
        match self.next_in_release(monitor) {
            release::Next::Send(request) => {
                return Some(OpenRequest::new(
                    Protocol::Release(request),
                    request.message(),
                ));
            }
            release::Next::WaitForJournal => return None,
            release::Next::Nothing => {}
        }
        if monitor == 0
            && let Some(message) = self.next_in_backlog()
        {
            return Some(OpenRequest::new(Protocol::Backlog, message));
        }
        if let Some(message) = self.next_in_shutdown(monitor) {
            return Some(OpenRequest::new(Protocol::Shutdown, message));
        }
        if monitor != 0 {
            return None;
        }
        if let Some(message) = self.protocols.attestations.relisting.next_request() {
            return Some(OpenRequest::new(Protocol::Relisting, message));
        }
        if let Some(message) = self.next_in_attestation(now) {
            return Some(OpenRequest::new(Protocol::Attestation, message));
        }
        if let Some(message) = self.protocols.exports.next_request() {
            return Some(OpenRequest::new(Protocol::Export, message));
        }
        let message = self.protocols.overviews.next_request()?;
        Some(OpenRequest::new(Protocol::Overview, message))
    }

    /// Acts on the response to `request`. An error ends the session.
    pub fn take_response(
        &mut self,
        from: Introduction,
        request: OpenRequest,
        response: ManagementResponse<'_>,
        now: Instant,
    ) -> Result<(), ResponseError> {
        match request.protocol {
            Protocol::Attestation => self
                .continue_attestation(response, now)
                .map_err(ResponseError::Attestation),
            Protocol::Backlog => Ok(self.continue_backlog(request.message, response, now)?),
            Protocol::Export => {
                let key = &self.settings.keys.quote_public;
                let taken = self.protocols.exports.take_response(response, key);
                taken.map_err(ResponseError::Export)
            }
            Protocol::Overview => Ok(self.take_overview(response)?),
            Protocol::Release(request) => Ok(self.continue_release(from, request, response)?),
            Protocol::Relisting => Ok(self.continue_relisting(request.message, response, now)?),
            Protocol::Shutdown => Ok(shutdown::check_response(response)?),
        }
    }
}
