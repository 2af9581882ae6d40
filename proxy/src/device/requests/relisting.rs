//! Has a device list again what it would list only once, wherever that could hide a program.
//!
//! An attestation that finds such a need does not pass. It leaves its orders here, and a later
//! round sees their effect. Orders that are lost with a connection are found again by that round.

use std::collections::HashSet;
use std::time::Instant;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_attestation::Fault;
use bartizan_proxy_api::Kind;

use crate::device::{Device, QuarantineReason};

#[derive(Debug, thiserror::Error)]
#[error("the response to an order to list programs again neither confirms nor denies it")]
pub struct NotRelisted;

#[derive(Default)]
pub struct Relisting {
    /// An entry for each digest that is to be retired. The last goes first.
    retiring: Vec<Fault>,
    /// How many have been retired since the log last said so.
    retired: usize,
    each_path: EachPath,
}

/// Where the order to list each path stands.
#[derive(Default, PartialEq)]
enum EachPath {
    #[default]
    Unasked,
    Due,
    Answered,
}

impl Relisting {
    /// Orders the digests of these `entries` retired.
    pub fn retire(&mut self, entries: &[Fault]) {
        let mut seen = HashSet::new();
        let firsts = entries.iter().filter(|entry| seen.insert(entry.digest));
        self.retiring = firsts.cloned().collect();
        self.retiring.reverse();
    }

    /// Orders each path listed, and returns whether that has yet to be answered.
    pub fn want_each_path(&mut self) -> bool {
        if self.each_path == EachPath::Unasked {
            self.each_path = EachPath::Due;
        }
        self.each_path == EachPath::Due
    }

    /// The device may have acted on an order whose response was lost.
    pub fn reconnected(&mut self) {
        self.retiring = Vec::new();
    }

    pub fn next_request(&self) -> Option<ManagementRequest> {
        let retire = |entry: &Fault| ManagementRequest::Retire(entry.digest);
        let each_path =
            (self.each_path == EachPath::Due).then_some(ManagementRequest::ListEachPath);
        self.retiring.last().map(retire).or(each_path)
    }
}

impl Device {
    pub(super) fn continue_relisting(
        &mut self,
        request: ManagementRequest,
        response: ManagementResponse<'_>,
        now: Instant,
    ) -> Result<(), NotRelisted> {
        let state = &mut self.protocols.attestations.relisting;
        // A reload or a release may have withdrawn the order.
        if state.next_request() != Some(request) {
            return Ok(());
        }
        match (state.retiring.pop(), response) {
            (Some(_), ManagementResponse::Retired) => {
                state.retired += 1;
                if state.retiring.is_empty() {
                    let count = std::mem::take(&mut state.retired);
                    let message = format_args!("retired {count} of the programs that it has run");
                    self.note(Kind::Attestation, message, now);
                }
            }
            (Some(entry), ManagementResponse::Denied(_)) => {
                *state = Relisting::default();
                self.quarantine_for(&QuarantineReason::NotRetired(entry));
            }
            (None, ManagementResponse::ListsEachPath) => state.each_path = EachPath::Answered,
            (None, ManagementResponse::Denied(_)) => {
                state.each_path = EachPath::Answered;
                let message = "its release is too old to list each path, so a program that has run \
                               under an excluded path may run unseen under another";
                self.note(Kind::Notice, message, now);
            }
            _ => return Err(NotRelisted),
        }
        Ok(())
    }
}
