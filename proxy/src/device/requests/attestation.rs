//! The proxy's own attestation of a device, whose outcome goes to the gate.
//!
//! Each round has a fresh nonce, and fetches only the entries that are new since the last. A round
//! begins at most once for each heartbeat, so a device cannot make the proxy verify without pause.

use std::mem;
use std::time::{Duration, Instant};

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_attestation::{Evidence, Failure, Omissions, Verifier};
use bartizan_proxy_api::{self as api, Kind, Moment};

use super::evidence::{Error, Fetch};
use super::relisting::Relisting;
use crate::device::{Device, QuarantineReason};
use crate::gate::Event;

struct Round {
    fetch: Fetch,
    began: Instant,
    /// The same moment, by the calendar.
    asked: Moment,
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
    /// What the device has to do before a round can pass.
    pub(super) relisting: Relisting,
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
        self.relisting.reconnected();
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
                asked: Moment::now(),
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
            let round = state.round.take().expect("it has taken the response");
            self.conclude_attestation(&evidence, &round, now);
        }
        Ok(())
    }

    /// The release that the device passes under, or `None` if it has orders to carry out first.
    fn judge(&mut self, evidence: &Evidence, asked: Moment) -> Result<Option<String>, Failure> {
        let state = &mut self.protocols.attestations;
        let verifier = state.verifier.as_ref().expect("it has the round's entries");
        let verdict = verifier.conclude(&self.settings.keys.quote_public, evidence);
        let history = &mut self.persistent.lists;
        // Only with these two is the list known to be the device's, and whole.
        if let Ok(_) | Err(Failure::Program(_)) = verdict {
            let uptime = Duration::from_millis(evidence.quote.clock_ms());
            self.has_changed |= history.close(verifier.entries(), asked, uptime);
        }
        match verdict {
            Ok(_) if verifier.needs_each_path() && state.relisting.want_each_path() => {}
            Ok(release) => {
                self.has_changed |= history.forget_closed();
                return Ok(Some(release.to_owned()));
            }
            Err(Failure::Program(_)) => {
                let entries = verifier.excuse(|release, entry| history.allowed(release, entry))?;
                state.relisting.retire(entries);
            }
            Err(failure) => return Err(failure),
        }
        state.due = None;
        Ok(None)
    }

    fn conclude_attestation(&mut self, evidence: &Evidence, round: &Round, now: Instant) {
        let verdict = self.judge(evidence, round.asked);
        // Whatever the verdict is, it is stored together with this.
        if self.protocols.shutdowns.awaits_attestation() {
            self.accept_shutdown(0);
        }
        let release = match verdict {
            Ok(Some(release)) => release,
            Ok(None) => return,
            Err(failure) => {
                self.protocols.attestations.start_afresh();
                return self.quarantine_for(&QuarantineReason::Attestation(failure));
            }
        };
        let verifier = self.protocols.attestations.verifier.as_mut();
        let verifier = verifier.expect("it has been given the round's entries");
        let entries = verifier.entries();
        let omitted = verifier.omitted();
        let refusals = verifier.take_refusals();

        if self.protocols.attestations.passed.is_none() {
            let message = format_args!("attested: release {release}, {entries} entries");
            self.note(Kind::Attestation, message, now);
        }
        self.protocols.backlog.attested(evidence.state.bytes);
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
        self.apply(Event::Attested(round.began), now);
        self.announce_omissions();
    }
}
