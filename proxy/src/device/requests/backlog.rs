//! The programs that earlier boots ran and no proxy has judged, which a release keeps on its card.
//!
//! They are judged before a new boot is attested, so that a power cut hides none. Each attestation
//! that passes then lets the card drop what it has covered. The entries come from the monitor over its
//! own link, and so need no quote.

use std::time::Instant;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::measure::Entry;
use bartizan_attestation::printable;
use bartizan_proxy_api::Kind;

use crate::device::{Device, QuarantineReason};

#[derive(Debug, thiserror::Error)]
#[error("the response to a request about the card's backlog is of another kind, or out of order")]
pub struct NotABacklog;

/// Where one connection stands.
#[derive(Default)]
pub struct Backlog {
    /// The place to read from.
    next: u32,
    /// The length of the list at the last attestation that passed, and the length that the monitor has
    /// been told.
    attested: Option<u64>,
    told: Option<u64>,
}

impl Backlog {
    pub(super) fn attested(&mut self, length: u64) {
        self.attested = Some(length);
    }
}

impl Device {
    pub(super) fn next_in_backlog(&mut self) -> Option<ManagementRequest> {
        let boot = self.persistent.boots[0];
        let is_held = self.persistent.quarantine.is_some() || self.persistent.release.is_some();
        if !boot.keeps_backlog || is_held {
            return None;
        }
        let state = &mut self.protocols.backlog;
        if boot.owes_backlog && self.settings.expected.is_some() {
            return Some(ManagementRequest::Backlog(state.next));
        }
        // A device that is not attested need keep nothing.
        let judged = match self.settings.expected {
            Some(_) => state.attested?,
            None => u64::MAX,
        };
        (state.told.replace(judged) != Some(judged)).then_some(ManagementRequest::Judged(judged))
    }

    pub(super) fn continue_backlog(
        &mut self,
        request: ManagementRequest,
        response: ManagementResponse<'_>,
        now: Instant,
    ) -> Result<(), NotABacklog> {
        let follows_cut = self.persistent.boots[0].follows_cut;
        match (request, response) {
            (ManagementRequest::Backlog(from), ManagementResponse::Backlog(next, entries)) => {
                if let Some(program) = self.unknown_among(entries)? {
                    self.quarantine_for(&QuarantineReason::EarlierProgram(program));
                    return Ok(());
                }
                if let Some(next) = next {
                    self.protocols.backlog.next = next;
                    return (next >= from).then_some(()).ok_or(NotABacklog);
                }
                if follows_cut {
                    self.note(
                        Kind::Notice,
                        "its card shows no unknown program from before the cut",
                        now,
                    );
                }
            }
            // The last boot that the proxy saw may have ended cleanly, and Linux have hidden a later one.
            (ManagementRequest::Backlog(_), ManagementResponse::Denied(_)) => {
                let reason = QuarantineReason::BacklogGap;
                if !self.excuses_new_boots() {
                    self.quarantine_for(&reason);
                    return Ok(());
                }
                self.note(Kind::Notice, reason, now);
            }
            (ManagementRequest::Judged(u64::MAX), ManagementResponse::Judged) => {}
            (ManagementRequest::Judged(_), ManagementResponse::Judged) => return Ok(()),
            _ => return Err(NotABacklog),
        }
        if self.persistent.boots[0].owes_backlog {
            let boot = &mut self.persistent_mut().boots[0];
            boot.owes_backlog = false;
            boot.follows_cut = false;
        }
        Ok(())
    }

    /// The first of `entries` that the device may not have run. Nothing says under which release they
    /// ran or when, so any that is accepted will do, and any list that has been in force since it was
    /// last attested.
    fn unknown_among(&self, mut entries: &[u8]) -> Result<Option<String>, NotABacklog> {
        let Some(expected) = &self.settings.expected else {
            return Ok(None);
        };
        while !entries.is_empty() {
            let entry = Entry::take(&mut entries).ok_or(NotABacklog)?;
            if !expected.may_run(&entry) && !self.persistent.lists.has_allowed(&entry) {
                let digest = hex::encode(entry.digest);
                return Ok(Some(format!("{} (sha256 {digest})", printable(entry.name))));
            }
        }
        Ok(None)
    }
}
