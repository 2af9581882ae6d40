//! Evidence for an operator, who chooses the nonce and judges the result elsewhere.
//!
//! Exports take turns, and have no bearing on the gate. The operator's receiver is closed if the
//! monitor refuses or its connection ends.

use std::collections::VecDeque;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::wire::Nonce;
use bartizan_proxy_api as api;
use bartizan_quote::PublicKey;
use tokio::sync::oneshot;

use super::evidence::{Error, Fetch};
use crate::device::Device;

/// The most operators who wait for one device's evidence.
const MAX_EXPORTS: usize = 2;

/// Why an export cannot begin.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("the device is not connected")]
    NotConnected,
    #[error("others are fetching this device's evidence")]
    Busy,
}

struct Export {
    fetch: Fetch,
    list: Vec<u8>,
    operator: oneshot::Sender<api::Evidence>,
}

/// Oldest first. Only the first has a request open.
#[derive(Default)]
pub struct Exports(VecDeque<Export>);

impl Exports {
    pub fn next_request(&self) -> Option<ManagementRequest> {
        let export = self.0.front()?;
        Some(export.fetch.next_request(export.list.len() as u64))
    }

    /// `key` is the device's, and goes to the operator with the evidence.
    pub fn take_response(
        &mut self,
        response: ManagementResponse<'_>,
        key: &PublicKey,
    ) -> Result<(), Error> {
        let Some(mut export) = self.0.pop_front() else {
            return Ok(());
        };
        if let ManagementResponse::Denied(_) = response {
            return Ok(());
        }
        let piece = export
            .fetch
            .take_response(response, export.list.len() as u64)?;
        export.list.extend(piece.bytes);
        match piece.complete {
            Some(evidence) => {
                // This fails only if the operator has hung up.
                let _ = export
                    .operator
                    .send(api::Evidence::new(key, &evidence, export.list));
            }
            None if export.operator.is_closed() => {}
            None => self.0.push_front(export),
        }
        Ok(())
    }

    pub fn abandon_all(&mut self) {
        self.0.clear();
    }
}

impl Device {
    /// Asks for a quote over `nonce` and the whole list.
    pub fn export(
        &mut self,
        nonce: Nonce,
    ) -> Result<oneshot::Receiver<api::Evidence>, Unavailable> {
        if !self.is_connected(0) {
            return Err(Unavailable::NotConnected);
        }
        let Exports(queue) = &mut self.protocols.exports;
        if queue.len() == MAX_EXPORTS {
            return Err(Unavailable::Busy);
        }
        let (operator, evidence) = oneshot::channel();
        queue.push_back(Export {
            fetch: Fetch::new(nonce),
            list: Vec::new(),
            operator,
        });
        self.wake_links();
        Ok(evidence)
    }
}
