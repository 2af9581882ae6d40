//! What the proxy asks of a device beside heartbeats: attestation, evidence for an operator, an
//! overview, and releases. Each monitor has one errand open at a time.

#![expect(clippy::result_large_err, reason = "a session has one offence at most")]

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use bartizan_abi::errand::{Answer, Errand};
use bartizan_abi::wire::{Introduction, Nonce};
use bartizan_attestation::{Evidence, Failure, Verifier};
use bartizan_quote::Quote;
use tokio::sync::oneshot;

use super::{Device, Offence};
use crate::gate::Event;
use bartizan_proxy_api::{self as shown, Kind, Moment};

/// The longest list that is fetched: the most that a system file can ask for.
const MAX_LIST: u64 = 256 << 20;
/// The most operators who wait for one device's evidence.
const MAX_EXPORTS: usize = 2;

/// Why an errand was sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Attest,
    Export,
    Other,
}

/// One quote, and then the list up to where it ends.
struct Round {
    nonce: Nonce,
    evidence: Option<Evidence>,
}

impl Round {
    fn next(&self, fetched: u64) -> Errand {
        self.evidence
            .map_or(Errand::Quote(self.nonce), |_| Errand::Fetch(fetched))
    }

    /// Takes an answer, and returns the list's next bytes and whether that is the end. The list may
    /// have grown since the quote.
    fn take<'a>(
        &mut self,
        answer: Answer<'a>,
        fetched: u64,
    ) -> Result<(&'a [u8], Option<Evidence>), Offence> {
        let (evidence, bytes) = match (answer, self.evidence) {
            (Answer::Quote(state, message, signature), None) if state.bytes <= MAX_LIST => {
                let quote = Quote::new(message, signature)
                    .map_err(|error| Offence::Attestation(error.into()))?;
                (
                    *self.evidence.insert(Evidence {
                        nonce: self.nonce,
                        state,
                        quote,
                    }),
                    &[][..],
                )
            }
            (Answer::Entries([]), Some(_)) => return Err(Offence::Attestation(Failure::Altered)),
            (Answer::Entries(bytes), Some(evidence)) => (evidence, bytes),
            _ => return Err(Offence::WrongNonce),
        };
        let wanted = evidence.state.bytes.saturating_sub(fetched) as usize;
        Ok((
            &bytes[..bytes.len().min(wanted)],
            (bytes.len() >= wanted).then_some(evidence),
        ))
    }
}

struct Export {
    round: Round,
    list: Vec<u8>,
    asker: oneshot::Sender<shown::Evidence>,
}

#[derive(Default)]
pub struct Errands {
    verifier: Option<Box<Verifier>>,
    /// The attestation in hand, and when it began.
    round: Option<Box<(Round, Instant)>>,
    /// When the next one is due, unless that is at once.
    due: Option<Instant>,
    /// A heartbeat has come since the last one began, so those pace them.
    pub may_attest: bool,
    pub attested: Option<shown::Attestation>,
    exports: VecDeque<Export>,
    wants_overview: bool,
    pub overview: Option<Box<shown::Overview>>,
    /// A bit for each monitor whose farewell has yet to be answered.
    leaving: u8,
    /// The first monitor has taken its leave. That counts once an attestation that began later has
    /// passed, since the list goes with the power.
    owes_last_quote: bool,
}

impl Errands {
    /// Has the whole list judged again.
    pub fn start_afresh(&mut self) {
        (self.verifier, self.round, self.due, self.attested) = (None, None, None, None);
    }

    /// What was open on a monitor's last connection is lost.
    pub fn reconnected(&mut self, monitor: u8) {
        self.leaving &= !(1 << monitor);
        if monitor == 0 {
            (self.round, self.due, self.may_attest) = (None, None, false);
            self.owes_last_quote = false;
            self.exports.clear();
        }
    }
}

impl Device {
    pub fn want_overview(&mut self) {
        self.errands.wants_overview = true;
        self.wake_links();
    }

    /// Asks for a quote over `nonce` and the whole list.
    pub fn export(
        &mut self,
        nonce: Nonce,
    ) -> Result<oneshot::Receiver<shown::Evidence>, &'static str> {
        if !self.is_connected(0) {
            return Err("the device is not connected");
        }
        if self.errands.exports.len() == MAX_EXPORTS {
            return Err("others are fetching this device's evidence");
        }
        let (asker, answer) = oneshot::channel();
        let round = Round {
            nonce,
            evidence: None,
        };
        self.errands.exports.push_back(Export {
            round,
            list: Vec::new(),
            asker,
        });
        self.wake_links();
        Ok(answer)
    }

    /// The most urgent errand for a monitor that has none open.
    pub fn next_errand(&mut self, monitor: u8, now: Instant) -> Option<(Errand, Task)> {
        // The first monitor goes first, since it is the one that restarts Linux.
        if let Some(release) = self.memory.release.filter(|_| self.is_recorded)
            && !release.has_reached(monitor)
            && (monitor == 0 || release.has_reached(0))
        {
            // What the monitor finds after this must not go with the power.
            if !self.memory.boots[usize::from(monitor)].owes_farewell {
                self.remember().boots[usize::from(monitor)].owes_farewell = true;
                return None;
            }
            let restart = release.restart && monitor == 0;
            return Some((
                Errand::Release {
                    id: release.id,
                    restart,
                },
                Task::Other,
            ));
        }
        if self.is_recorded && self.errands.leaving & 1 << monitor != 0 {
            self.errands.leaving &= !(1 << monitor);
            return Some((Errand::Dismiss, Task::Other));
        }
        if monitor != 0 {
            return None;
        }
        if let Some(errand) = self.next_in_attestation(now) {
            return Some((errand, Task::Attest));
        }
        if let Some(export) = self.errands.exports.front() {
            return Some((export.round.next(export.list.len() as u64), Task::Export));
        }
        mem::take(&mut self.errands.wants_overview).then_some((Errand::Describe, Task::Other))
    }

    fn next_in_attestation(&mut self, now: Instant) -> Option<Errand> {
        let (errands, expected) = (&mut self.errands, self.settings.expected.as_ref()?);
        if errands.round.is_none() {
            let is_due = self.gate.needs_attestation() || errands.due.is_none_or(|due| due <= now);
            let is_free = self.memory.quarantine.is_none() && self.memory.release.is_none();
            (is_free && (errands.owes_last_quote || is_due && mem::take(&mut errands.may_attest)))
                .then_some(())?;
            errands.round = Some(Box::new((
                Round {
                    nonce: crate::base::random(),
                    evidence: None,
                },
                now,
            )));
        }
        let verifier = errands
            .verifier
            .get_or_insert_with(|| Box::new(Verifier::new(expected.clone(), self.memory.pardoned)));
        Some(errands.round.as_ref()?.0.next(verifier.offset()))
    }

    /// Acts on what a monitor says unasked.
    pub fn hear(&mut self, from: Introduction, news: Answer<'_>, now: Instant) {
        match news {
            Answer::Leaving => {
                match from.index == 0
                    && self.settings.expected.is_some()
                    && self.memory.quarantine.is_none()
                {
                    true => (self.errands.owes_last_quote, self.errands.round) = (true, None),
                    false => self.accept_farewell(from.index),
                }
                self.apply(Event::Left(from), now);
            }
            _ => self.errands.due = None,
        }
    }

    fn accept_farewell(&mut self, monitor: u8) {
        self.remember().boots[usize::from(monitor)].owes_farewell = false;
        self.errands.leaving |= 1 << monitor;
    }

    /// Acts on the answer to an errand. An error ends the session.
    pub fn answered(
        &mut self,
        from: Introduction,
        (errand, task): (Errand, Task),
        answer: Answer<'_>,
        now: Instant,
    ) -> Result<(), Offence> {
        match (errand, task, answer) {
            (_, Task::Attest, Answer::Denied(_)) => {
                (self.errands.round, self.errands.owes_last_quote) = (None, false);
                self.apply(Event::NoQuote, now);
            }
            (_, Task::Export, Answer::Denied(_)) => drop(self.errands.exports.pop_front()),
            (_, Task::Attest, _) => self.continue_attestation(answer, now)?,
            (_, Task::Export, _) => self.continue_export(answer)?,
            (Errand::Release { id, .. }, ..)
                if self.memory.release.is_none_or(|release| release.id != id) => {}
            (Errand::Release { .. }, _, Answer::Denied(_)) => self.offend(&Offence::ReleaseRefused),
            (Errand::Release { restart, .. }, _, Answer::Released(entries)) => {
                self.released(from, restart.then_some(entries))
            }
            (Errand::Describe, _, Answer::Overview(overview)) => {
                self.errands.overview = Some(Box::new(super::decode::overview(overview)));
                let stored = self.memory.overview.as_ref().map(|overview| overview.time);
                if (self.memory.quarantine.as_ref())
                    .is_some_and(|quarantine| stored < Some(quarantine.since))
                {
                    self.remember().overview = self.errands.overview.clone();
                }
            }
            (Errand::Dismiss, _, Answer::Dismissed) | (.., Answer::Denied(_)) => {}
            _ => return Err(Offence::WrongNonce),
        }
        Ok(())
    }

    fn released(&mut self, from: Introduction, pardoned: Option<u64>) {
        let memory = self.remember();
        memory.pardoned = pardoned.unwrap_or(memory.pardoned);
        memory
            .release
            .iter_mut()
            .for_each(|release| release.reached |= 1 << from.index);
        if memory
            .release
            .take_if(|release| (0..from.count).all(|monitor| release.has_reached(monitor)))
            .is_some()
        {
            self.record(Kind::Operator, "the device has cleared its verdict");
        }
        self.wake_links();
    }

    fn continue_export(&mut self, answer: Answer<'_>) -> Result<(), Offence> {
        let Some(mut export) = self.errands.exports.pop_front() else {
            return Ok(());
        };
        let (bytes, end) = export.round.take(answer, export.list.len() as u64)?;
        export.list.extend(bytes);
        match end {
            Some(evidence) => drop(export.asker.send(shown::Evidence::new(
                &self.settings.keys.quote_public,
                &evidence,
                export.list,
            ))),
            None if export.asker.is_closed() => {}
            None => self.errands.exports.push_front(export),
        }
        Ok(())
    }

    fn continue_attestation(&mut self, answer: Answer<'_>, now: Instant) -> Result<(), Offence> {
        let errands = &mut self.errands;
        let (Some((round, began)), Some(verifier)) =
            (errands.round.as_deref_mut(), &mut errands.verifier)
        else {
            // It has been started afresh meanwhile.
            return Ok(());
        };
        if let Answer::Quote(..) = answer {
            errands.due = self.settings.timing.attest_every.map(|every| now + every);
        }
        let (began, (bytes, end)) = (*began, round.take(answer, verifier.offset())?);
        verifier.feed(bytes);
        let Some(evidence) = end else {
            return Ok(());
        };
        let verdict = verifier
            .conclude(&self.settings.keys.quote_public, &evidence)
            .map(str::to_owned);
        let (entries, refusals) = (verifier.entries(), verifier.take_refusals());
        errands.round = None;
        // A failure is stored together with this.
        if mem::take(&mut errands.owes_last_quote) {
            self.accept_farewell(0);
        }
        let release = match verdict {
            Ok(release) => release,
            Err(failure) => {
                self.errands.attested = None;
                self.offend(&Offence::Attestation(failure));
                return Ok(());
            }
        };

        let attestation = shown::Attestation {
            time: Moment::now(),
            release: release.clone(),
            entries,
            register: evidence.state.register,
        };
        if self.errands.attested.replace(attestation).is_none() {
            self.note(
                Kind::Attestation,
                format_args!("attested: release {release}, {entries} entries"),
                now,
            );
        }
        for refusal in refusals {
            if refusal.index >= self.memory.searched {
                self.note(
                    Kind::Attestation,
                    format_args!(
                        "the device did not start a program: {refusal} is not in its allow-list"
                    ),
                    now,
                );
                self.remember().searched = refusal.index + 1;
            }
        }
        self.apply(Event::Attested(began), now);
        Ok(())
    }
}
