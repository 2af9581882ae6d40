//! Where a device's update stands, and what it should be told next.
//!
//! The fleet says when a device may start, and when it may try. The device's session carries the
//! bytes. All else follows from the [`Standing`] that the monitor last gave, so an attempt goes on
//! after any connection, device or proxy has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::update::{Outcome, Stage, Standing};
use bartizan_bundle::Bundle;
use bartizan_proxy_api::{self as api, Kind, UpdateStage};

use super::Device;
use super::persistent::{Attempt, Phase};
use crate::gate::State;

/// A transfer that has not moved for so long makes way for another device's.
const STALL: Duration = Duration::from_secs(120);

/// How this proxy has seen a transfer go.
pub struct Transfer {
    /// The chunks that the device has, and the bytes of the next.
    position: (u32, u32),
    moved: Instant,
    /// How many connections have ended since then.
    breaks: u32,
    is_staged: bool,
}

impl Transfer {
    pub fn new(now: Instant) -> Self {
        Self {
            position: (0, 0),
            moved: now,
            breaks: 0,
            is_staged: false,
        }
    }
}

/// What a device's session is to do for its update.
pub enum Wanted {
    /// Get this bundle to the device, under this attempt's number.
    Deliver(Arc<Bundle>, u64),
    Try,
    Commit,
}

impl Device {
    /// The bundle that it is to run, unless it does.
    fn outstanding(&self) -> Option<&Arc<Bundle>> {
        let running = self.persistent.update.running;
        self.settings
            .target()
            .filter(|bundle| bundle.signed.version > running)
    }

    /// Its attempt at that bundle.
    fn attempt(&self) -> Option<&Attempt> {
        let version = self.outstanding()?.signed.version;
        let attempt = self.persistent.update.attempt.as_ref();
        attempt.filter(|attempt| attempt.version == version)
    }

    /// Whether a reset for a trial, or back from one, is to be expected.
    fn is_trying(&self) -> bool {
        let attempt = self.persistent.update.attempt.as_ref();
        attempt.is_some_and(|attempt| attempt.phase == Phase::Trying)
    }

    /// An update does not go to a quarantined device, or end its quarantine, unless an operator says so.
    fn is_held(&self) -> bool {
        self.persistent.quarantine.is_some() && !self.persistent.update.cures
    }

    /// Where it stands, if it has a bundle.
    pub fn update_stage(&self, now: Instant) -> Option<UpdateStage> {
        self.settings.target()?;
        let is_stalled = self.transfer.moved + STALL <= now;
        Some(match self.attempt().map(|attempt| &attempt.phase) {
            _ if self.is_trying() && !(self.is_held() && self.transfer.is_staged) => {
                UpdateStage::Trying
            }
            _ if self.outstanding().is_none() => UpdateStage::Updated,
            Some(Phase::FellBack(_)) => UpdateStage::FellBack,
            Some(Phase::Refused(_)) => UpdateStage::Refused,
            _ if self.is_held() => UpdateStage::Held,
            None | Some(Phase::Trying) => UpdateStage::Waiting,
            Some(Phase::Receiving) if self.transfer.is_staged && self.is_connected(0) => {
                UpdateStage::Staged
            }
            Some(Phase::Receiving) if is_stalled => UpdateStage::Stalled,
            Some(Phase::Receiving) => UpdateStage::Receiving,
        })
    }

    /// Whether it is there to start an update, and whether an operator has put it ahead of its group.
    pub fn readiness(&self) -> (bool, bool) {
        let update = &self.persistent.update;
        (
            self.is_connected(0) && update.running != 0,
            update.is_ordered,
        )
    }

    /// Whether it has ever fallen back from the bundle that it is still to run.
    pub fn has_fallen_back(&self) -> bool {
        let version = self.outstanding().map(|bundle| bundle.signed.version);
        version == Some(self.persistent.update.fell_back)
    }

    /// Starts an attempt at its bundle.
    pub fn begin_update(&mut self, now: Instant) {
        let Some(version) = self.outstanding().map(|bundle| bundle.signed.version) else {
            return;
        };
        self.persistent_mut().update.attempt = Some(Attempt {
            number: u64::from_ne_bytes(crate::base::random()),
            version,
            phase: Phase::Receiving,
        });
        self.transfer = Transfer::new(now);
        self.record(Kind::Update, format_args!("sending release {version}"));
        self.wake_links();
    }

    /// Lets it try the release that it has staged.
    pub fn allow_trial(&mut self) {
        self.set_phase(Phase::Trying, "is written, and is to be tried");
    }

    /// An operator's order to update it now, ahead of its group, whatever became of the last attempt.
    pub fn order_update(&mut self, reason: &str) -> Result<(), &'static str> {
        self.settings.target().ok_or("the device has no `bundle`")?;
        self.outstanding()
            .ok_or("the device runs its newest bundle already")?;
        if self.is_trying() && !self.transfer.is_staged {
            return Err("the device is trying an update already");
        }
        let cures = self.persistent.quarantine.is_some();
        let update = &mut self.persistent_mut().update;
        update.attempt = None;
        update.is_ordered = true;
        update.cures = cures;
        let cure = if cures {
            ", which is to end its quarantine"
        } else {
            ""
        };
        self.record(
            Kind::Operator,
            format_args!("an operator ordered an update{cure}: {reason}"),
        );
        Ok(())
    }

    fn set_phase(&mut self, phase: Phase, news: impl std::fmt::Display) {
        let update = &mut self.persistent_mut().update;
        if matches!(phase, Phase::FellBack(_) | Phase::Refused(_)) {
            update.is_ordered = false;
            update.cures = false;
        }
        if let Some(attempt) = &mut update.attempt {
            attempt.phase = phase;
            let version = attempt.version;
            self.record(Kind::Update, format_args!("release {version} {news}"));
        }
        self.wake_links();
    }

    /// Ends the attempt, until an operator orders another.
    pub fn refuse_update(&mut self, cause: impl std::fmt::Display) {
        self.set_phase(
            Phase::Refused(cause.to_string()),
            format_args!("is refused: {cause}"),
        );
    }

    /// Notes that a connection has ended. Linux can withhold an update only in that way, or by silence.
    pub fn transfer_broke(&mut self, now: Instant) {
        if let Some(update) = self.update_summary(now)
            && matches!(update.stage, UpdateStage::Receiving | UpdateStage::Stalled)
        {
            self.transfer.breaks += 1;
            let api::Update {
                version, percent, ..
            } = update;
            self.note(
                Kind::Update,
                format_args!("release {version} was cut off at {percent}%"),
                now,
            );
        }
    }

    /// What to do next, for a monitor that has last said `standing`.
    pub fn next_in_update(&self, standing: &Standing) -> Option<Wanted> {
        let is_attested =
            self.settings.expected.is_none() || self.protocols.attestations.passed.is_some();
        let is_admitted =
            matches!(self.gate.state(), State::Admitted(_)) && is_attested && self.is_recorded;
        if is_admitted && (standing.stage == Stage::TRIAL || standing.counter < standing.security) {
            return Some(Wanted::Commit);
        }
        let attempt = self.attempt().filter(|_| !self.is_held())?;
        let is_staged = standing.stage == Stage::STAGED && standing.attempt == attempt.number;
        match attempt.phase {
            _ if matches!(standing.stage, Stage::RESTARTING | Stage::TRIAL) => None,
            Phase::Receiving if !is_staged => {
                Some(Wanted::Deliver(self.outstanding()?.clone(), attempt.number))
            }
            // The reset must not come before its excuse is stored.
            Phase::Trying if is_staged && self.is_recorded => Some(Wanted::Try),
            _ => None,
        }
    }

    /// Acts on what the monitor has said.
    pub fn take_standing(&mut self, standing: &Standing, now: Instant) {
        let running = standing.running.get();
        let update = &self.persistent.update;
        let own = update
            .attempt
            .as_ref()
            .filter(|it| standing.attempt == it.number);
        let phase = own.map(|attempt| attempt.phase.clone());
        let was_on_trial = self.persistent.boots[0].is_trial;
        if was_on_trial != (standing.stage == Stage::TRIAL) {
            self.persistent_mut().boots[0].is_trial = !was_on_trial;
        }
        self.transfer.is_staged = phase.is_some() && standing.stage == Stage::STAGED;
        match (standing.stage, phase) {
            (Stage::TRIAL, _) if was_on_trial => {}
            (Stage::TRIAL, phase) => self.trial_began(running, phase.is_some(), now),
            _ if running != self.persistent.update.running => self.runs(running),
            (Stage::FELL_BACK, Some(Phase::Receiving | Phase::Trying)) => self.fell_back(standing),
            (Stage::RECEIVING, Some(Phase::Receiving)) => {
                let position = (standing.written.get(), standing.received.get());
                if std::mem::replace(&mut self.transfer.position, position) != position {
                    self.transfer.moved = now;
                    self.transfer.breaks = 0;
                }
            }
            (Stage::RESTARTING, Some(_)) => {}
            (Stage::STAGED, Some(_)) if self.attempt().is_some() => {}
            _ if self.is_trying() => self.set_phase(Phase::Receiving, "was not tried"),
            _ => {}
        }
    }

    fn trial_began(&mut self, version: u64, is_own: bool, now: Instant) {
        self.note(
            Kind::Update,
            format_args!("release {version} is on trial"),
            now,
        );
        if is_own && std::mem::take(&mut self.persistent_mut().update.cures) {
            let quarantine = self.persistent.quarantine.clone();
            if self
                .release(false, "it has booted the update that was ordered")
                .is_ok()
            {
                self.persistent_mut().update.cured = quarantine;
            }
        }
    }

    /// Notes the version that it boots, which is another than before.
    fn runs(&mut self, version: u64) {
        let old = std::mem::take(&mut self.persistent_mut().update);
        self.persistent.update.running = version;
        match old.attempt {
            Some(attempt) if attempt.version == version => {
                self.record(Kind::Update, format_args!("release {version} is committed"));
            }
            _ => self.record(Kind::Update, format_args!("it runs release {version}")),
        }
    }

    fn fell_back(&mut self, standing: &Standing) {
        let cause = standing.cause.get();
        self.persistent_mut().update.fell_back = standing.version.get();
        self.set_phase(
            Phase::FellBack(cause.to_string()),
            format_args!("fell back: {cause}"),
        );
        // The release that was quarantined is running again.
        if let Some(quarantine) = self.persistent_mut().update.cured.take()
            && self.persistent.restore_quarantine(quarantine)
        {
            self.gate.reset();
            self.announce();
        }
    }

    /// Acts on a step that the monitor did not carry out.
    pub fn step_failed(&mut self, outcome: Outcome, was_commit: bool, now: Instant) {
        if was_commit {
            self.note(
                Kind::Update,
                format_args!("the commit has failed: {outcome}"),
                now,
            );
        } else {
            self.refuse_update(outcome);
        }
    }

    pub(super) fn update_summary(&self, now: Instant) -> Option<api::Update> {
        let stage = self.update_stage(now)?;
        let bundle = self.settings.target()?;
        let running = self.persistent.update.running;
        let cause = match (stage, self.attempt().map(|attempt| &attempt.phase)) {
            (_, Some(Phase::FellBack(cause) | Phase::Refused(cause))) => Some(cause.clone()),
            (UpdateStage::Held, _) => {
                Some("it is quarantined; `bartizan-proxy update` sends it all the same".into())
            }
            (UpdateStage::Waiting, _) if !self.is_connected(0) => {
                Some("it is not connected".into())
            }
            (UpdateStage::Waiting, _) if running == 0 => Some("its system has no [release]".into()),
            (UpdateStage::Stalled, _) if self.transfer.breaks > 1 => Some(format!(
                "its Linux or its link has broken off {} times",
                self.transfer.breaks
            )),
            (UpdateStage::Stalled, _) => {
                Some("nothing has reached its monitor for two minutes".into())
            }
            _ => None,
        };
        let written = match stage {
            UpdateStage::Receiving | UpdateStage::Stalled => self.transfer.position.0 as usize,
            UpdateStage::Waiting | UpdateStage::Held | UpdateStage::Refused => 0,
            _ => bundle.chunks(),
        };
        Some(api::Update {
            running: (running != 0).then_some(running),
            version: bundle.signed.version,
            stage,
            percent: (100 * written / bundle.chunks().max(1)).min(100) as u8,
            cause,
        })
    }
}
