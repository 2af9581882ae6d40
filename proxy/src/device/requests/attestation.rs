//! The proxy's own attestation of a device, whose outcome goes to the gate.
//!
//! Each round has a fresh nonce, and fetches only the entries that are new since the last. A round
//! begins at most once for each heartbeat, so a device cannot make the proxy verify without pause.

use std::mem;
use std::time::Instant;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_attestation::{Evidence, Omissions, Verifier};
use bartizan_proxy_api::{self as api, Kind, Moment};

use super::evidence::{Error, Fetch};
use crate::device::{Device, QuarantineReason};
use crate::gate::Event;

struct Round {
    fetch: Fetch,
    began: Instant,
}

#[derive(Default)]
pub struct Attestations {
    /// What earlier rounds have seen of this boot's list.
    verifier: Option<Box<Verifier>>,
    round: Option<Box<Round>>,
    /// When the next round is due, unless that is at once.
    due: Option<Instant>,
    /// A heartbeat has come since the last round began, from a monitor that has its baseline.
    may_begin: bool,
    /// The last round, if it passed and still counts.
    pub passed: Option<api::Attestation>,
    /// What that round showed the device to do without.
    omitted: Omissions,
}

impl Attestations {
    /// Has the whole list judged again.
    pub fn start_afresh(&mut self) {
        *self = Self {
            may_begin: self.may_begin,
            ..Self::default()
        };
    }

    /// The checks that the attested release does without, while an attestation counts.
    pub fn omitted(&self) -> Option<Omissions> {
        self.passed.is_some().then_some(self.omitted)
    }

    /// Notes a heartbeat from the first monitor.
    pub fn heartbeat(&mut self, has_baseline: bool) {
        self.may_begin = has_baseline;
    }

    pub(super) fn reconnected(&mut self) {
        self.round = None;
        self.due = None;
        self.may_begin = false;
    }

    /// Has any response to the round in hand ignored.
    pub(super) fn abandon_round(&mut self) {
        self.round = None;
    }

    /// Whether a round may begin, as scheduled or because the gate `is_waiting` for one.
    fn take_turn(&mut self, is_waiting: bool, now: Instant) -> bool {
        let is_due = is_waiting || self.due.is_none_or(|due| due <= now);
        is_due && mem::take(&mut self.may_begin)
    }
}

impl Device {
    /// Acts on a monitor's notice that its list has entries that no quote has covered.
    pub fn take_growth_notice(&mut self) {
        self.protocols.attestations.due = None;
    }

    pub(super) fn next_in_attestation(&mut self, now: Instant) -> Option<ManagementRequest> {
        let expected = self.settings.expected.as_ref()?;
        let state = &mut self.protocols.attestations;
        if state.round.is_none() {
            if self.persistent.quarantine.is_some() || self.persistent.release.is_some() {
                return None;
            }
            let is_last = self.protocols.shutdowns.awaits_attestation();
            if !is_last && !state.take_turn(self.gate.needs_attestation(), now) {
                return None;
            }
        }
        let round = state.round.get_or_insert_with(|| {
            Box::new(Round {
                fetch: Fetch::new(crate::base::random()),
                began: now,
            })
        });
        let verifier = state.verifier.get_or_insert_with(|| {
            Box::new(Verifier::new(expected.clone(), self.persistent.pardoned))
        });
        Some(round.fetch.next_request(verifier.offset()))
    }

    pub(super) fn continue_attestation(
        &mut self,
        response: ManagementResponse<'_>,
        now: Instant,
    ) -> Result<(), Error> {
        let state = &mut self.protocols.attestations;
        if let ManagementResponse::Denied(_) = response {
            state.abandon_round();
            if self.protocols.shutdowns.awaits_attestation() {
                self.protocols.shutdowns.forget(0);
            }
            self.apply(Event::NoQuote, now);
            return Ok(());
        }
        let (Some(round), Some(verifier)) = (&mut state.round, &mut state.verifier) else {
            // The round has been abandoned since this request was sent.
            return Ok(());
        };
        if let ManagementResponse::Quote(..) = response {
            state.due = self.settings.timing.attest_every.map(|every| now + every);
        }
        let piece = round.fetch.take_response(response, verifier.offset())?;
        verifier.feed(piece.bytes);
        if let Some(evidence) = piece.complete {
            let began = round.began;
            state.round = None;
            self.conclude_attestation(&evidence, began, now);
        }
        Ok(())
    }

    fn conclude_attestation(&mut self, evidence: &Evidence, began: Instant, now: Instant) {
        let verifier = self.protocols.attestations.verifier.as_mut();
        let verifier = verifier.expect("it has been given the round's entries");
        let key = &self.settings.keys.quote_public;
        let verdict = verifier.conclude(key, evidence).map(str::to_owned);
        let entries = verifier.entries();
        let omitted = verifier.omitted();
        let refusals = verifier.take_refusals();
        // Whatever the verdict is, it is stored together with this.
        if self.protocols.shutdowns.awaits_attestation() {
            self.accept_shutdown(0);
        }
        let release = match verdict {
            Ok(release) => release,
            Err(failure) => {
                self.protocols.attestations.passed = None;
                return self.quarantine_for(&QuarantineReason::Attestation(failure));
            }
        };

        if self.protocols.attestations.passed.is_none() {
            let message = format_args!("attested: release {release}, {entries} entries");
            self.note(Kind::Attestation, message, now);
        }
        self.protocols.attestations.omitted = omitted;
        self.protocols.attestations.passed = Some(api::Attestation {
            time: Moment::now(),
            release,
            entries,
            register: evidence.state.register,
        });
        for refusal in refusals {
            if refusal.index >= self.persistent.searched {
                let message = format_args!(
                    "the device did not start a program: {refusal} is not in its allow-list"
                );
                self.note(Kind::Attestation, message, now);
                self.persistent_mut().searched = refusal.index + 1;
            }
        }
        self.apply(Event::Attested(began), now);
        self.announce_omissions();
    }
}
