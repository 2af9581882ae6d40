//! All that the proxy knows of one device, and what follows from it.
//!
//! The [`Gate`] says whether the monitors vouch for the device, and the [`PersistentState`] whether
//! it is in quarantine. The [`Lease`] is where that leaves its traffic.
//!
//! Nothing here does I/O. After each call, the owner takes the [`Changes`] to the journal and the
//! lease to the port. Whatever a monitor says has been authenticated before it gets here.

mod causes;
mod decode;
mod failures;
mod history;
mod lease;
mod links;
mod meanings;
mod omissions;
mod operator;
mod persistent;
mod reasons;
mod requests;
mod update;
mod view;

use std::fmt::Display;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::wire::{Introduction, Status};
use bartizan_attestation::Omissions;
use bartizan_proxy_api::{self as api, Kind, Moment};

pub use self::decode::padded;
pub use self::lease::{Lease, LeaseId};
use self::links::Link;
pub use self::links::{LinkId, LinkRole};
pub use self::persistent::{PersistentState, Quarantine};
pub use self::reasons::{QuarantineReason, Unexpected};
pub use self::requests::OpenRequest;
use self::requests::Protocols;
use self::update::Transfer;
pub use self::update::Wanted;
use crate::base::RateLimiter;
use crate::config::{Port, Settings};
use crate::gate::{Event, Gate, State};

/// The most findings that are remembered.
const MAX_FINDINGS: usize = 16;
/// How many lines a device can put in the journal by itself.
const LOG_RATE: RateLimiter = RateLimiter::new(256, Duration::from_millis(100));

/// What a monitor said last.
#[derive(Clone, Copy)]
struct LastReply {
    from: Introduction,
    status: Status,
    at: Instant,
    round_trip: Duration,
}

pub struct Device {
    pub settings: Arc<Settings>,
    gate: Gate,
    persistent: PersistentState,
    links: Vec<Link>,
    protocols: Protocols,
    transfer: Transfer,
    last_replies: [Option<Box<LastReply>>; MAX_MONITORS],
    /// The end of the maintenance window, on a clock that nobody can set back.
    held_until: Option<Instant>,
    pub lease: Lease,
    since: Moment,
    heartbeats: u64,
    /// The failed boots that it has told this proxy of.
    crashes: Option<Box<api::Crashes>>,
    /// Each domain's last, the latest first.
    failures: Vec<api::Failure>,
    failures_heard: u64,
    /// Why the last handshake on its own link failed.
    handshake_error: Option<Box<str>>,
    /// What the log has said that it does without, since its last boot or release.
    announced_omissions: Option<Omissions>,
    log_limiter: RateLimiter,
    unlogged: u64,
    /// What the journal has yet to be given.
    events: Vec<api::Event>,
    has_changed: bool,
    /// The journal has stored every change of state.
    pub is_recorded: bool,
}

/// What the journal is to store about one device.
pub struct Changes {
    pub events: Vec<api::Event>,
    /// Set if its state has changed. Its gate then does not open until this is stored.
    pub persistent: Option<PersistentState>,
}

impl Device {
    /// `is_known` if the journal has its `persistent` state under this name already.
    pub fn new(
        settings: Arc<Settings>,
        persistent: PersistentState,
        is_known: bool,
        now: Instant,
    ) -> Self {
        let mut gate = Gate::new(settings.timing);
        gate.configure(settings.timing, &settings.floors);
        let mut device = Self {
            gate,
            links: Vec::new(),
            protocols: Protocols::default(),
            transfer: Transfer::new(now),
            last_replies: Default::default(),
            held_until: persistent
                .maintenance
                .map(|end| now + end.left().min(operator::MAX_WINDOW)),
            persistent,
            settings,
            lease: Lease::default(),
            since: Moment::now(),
            heartbeats: 0,
            crashes: None,
            failures: Vec::new(),
            failures_heard: 0,
            handshake_error: None,
            announced_omissions: None,
            log_limiter: LOG_RATE,
            unlogged: 0,
            events: Vec::new(),
            has_changed: false,
            is_recorded: false,
        };
        device.follow_lists();
        match device.persistent.quarantine.clone().filter(|_| is_known) {
            // That is no change of state, and must not pass for a second order.
            Some(Quarantine { since, cause, .. }) => {
                device.record(
                    Kind::Notice,
                    format_args!("still quarantined: {cause} (since {since})"),
                );
            }
            None => device.announce(),
        }
        if device.settings.report_only {
            device.announce_mode();
        }
        device
    }

    /// Takes up new settings for the same key and port, without a cut.
    pub fn reconfigure(&mut self, settings: Arc<Settings>) {
        let old = mem::replace(&mut self.settings, settings);
        self.gate
            .configure(self.settings.timing, &self.settings.floors);
        if self.follow_lists() || old.stamps != self.settings.stamps {
            self.protocols.attestations.start_afresh();
            self.wake_links();
        }
        if old.report_only != self.settings.report_only {
            self.announce_mode();
        }
        self.announce_omissions();
    }

    /// Notes the allow-lists in its settings, and returns whether they have changed.
    fn follow_lists(&mut self) -> bool {
        let lists = &mut self.persistent.lists;
        let has_changed = lists.follow(&self.settings.editions, Moment::now());
        self.has_changed |= has_changed;
        has_changed
    }

    pub fn persistent(&self) -> &PersistentState {
        &self.persistent
    }

    /// The persistent state, for a change that has to be stored.
    fn persistent_mut(&mut self) -> &mut PersistentState {
        self.has_changed = true;
        &mut self.persistent
    }

    fn record(&mut self, kind: Kind, message: impl Display) {
        self.events
            .push(api::Event::new(Some(&self.settings.name), kind, message));
    }

    /// Records something that the device brought about, within a limit.
    pub fn note(&mut self, kind: Kind, message: impl Display, now: Instant) {
        if !self.log_limiter.try_acquire(now) {
            self.unlogged += 1;
            return;
        }
        if let count @ 1.. = mem::take(&mut self.unlogged) {
            self.record(
                Kind::Notice,
                format_args!("{count} lines from this device were dropped"),
            );
        }
        self.record(kind, message);
    }

    /// Records the state that it has come to.
    fn announce(&mut self) {
        self.since = Moment::now();
        self.has_changed = true;
        self.announce_omissions();
        let (state, cause) = self.state();
        let aside = match self.settings.port {
            Port::None => " (verified only: it has no gate)",
            _ => "",
        };
        match cause {
            Some(cause) => self.record(state.into(), format_args!("{state}: {cause}{aside}")),
            None => self.record(state.into(), format_args!("{state}{aside}")),
        }
    }

    fn announce_mode(&mut self) {
        self.has_changed = true;
        let message = if self.settings.report_only {
            "report-only mode is on: the gate stays open whatever is found"
        } else {
            "report-only mode is off"
        };
        self.record(Kind::Operator, message);
    }

    /// Where it stands.
    pub fn standing(&self) -> api::State {
        match (&self.persistent.quarantine, self.gate.state()) {
            (Some(_), _) => api::State::Quarantined,
            (None, State::Admitted(_)) => api::State::Admitted,
            (None, State::Unreachable(_)) => api::State::Unreachable,
            (None, State::Waiting) => api::State::Waiting,
        }
    }

    /// Where it stands, and why.
    pub fn state(&self) -> (api::State, Option<String>) {
        let cause = match (&self.persistent.quarantine, self.gate.state()) {
            (Some(quarantine), _) => Some(quarantine.cause.clone()),
            (None, State::Admitted(_)) => None,
            (None, State::Unreachable(lapse)) => Some(self.explain(lapse)),
            (None, State::Waiting) if self.persistent.release.is_some() => {
                Some("the device is being released".into())
            }
            (None, State::Waiting) => Some(self.gate.awaited().to_string()),
        };
        (self.standing(), cause)
    }

    /// Gives the gate an event, which counts for nothing in quarantine or during a release.
    pub fn apply(&mut self, event: Event, now: Instant) {
        self.expire(now);
        if self.persistent.quarantine.is_none()
            && self.persistent.release.is_none()
            && self.gate.apply(event, now).count() > 0
        {
            self.announce();
        }
    }

    /// Notices whatever has run out.
    pub fn expire(&mut self, now: Instant) {
        if self.gate.expire(now).is_some() {
            self.announce();
        }
        if self.held_until.take_if(|end| *end <= now).is_some() {
            self.persistent_mut().maintenance = None;
            self.record(Kind::Operator, "the maintenance window has ended");
        }
    }

    /// Acts on the answer to a challenge that was `asked` then, after [`Self::take_finding`].
    pub fn reply(&mut self, from: Introduction, asked: Instant, status: Status, now: Instant) {
        let index = usize::from(from.index);
        let reply = LastReply {
            from,
            status,
            at: now,
            round_trip: now - asked,
        };
        **self.last_replies[index].get_or_insert_with(|| Box::new(reply)) = reply;
        self.heartbeats += 1;
        if status.reference && !self.persistent.boots[index].owes_shutdown_notice {
            self.persistent_mut().boots[index].owes_shutdown_notice = true;
        }
        if index == 0 {
            self.protocols.attestations.heartbeat(status.reference);
        }
        self.apply(
            Event::Reply {
                from,
                asked,
                status,
            },
            now,
        );
    }

    /// Acts on the finding in `status`, unless a release that is on its way is to clear it.
    pub fn take_finding(&mut self, from: &Introduction, status: &Status) {
        let release = self.persistent.release;
        let is_stale = release.is_some_and(|release| !release.has_reached(from.index));
        if let Some(finding) = status.finding.filter(|_| !is_stale) {
            self.quarantine_for(&QuarantineReason::Finding(finding, status.detail));
        }
    }

    /// Puts it in quarantine. If it is there already, the first cause stands.
    pub fn quarantine_for(&mut self, reason: &QuarantineReason) {
        let cause = reason.to_string();
        let current = self
            .persistent
            .quarantine
            .as_ref()
            .map(|quarantine| quarantine.since);
        let recent = || {
            self.persistent
                .findings
                .iter()
                .filter(|found| current.is_some_and(|since| found.time >= since))
        };
        if recent().any(|found| found.cause == cause) || recent().count() == MAX_FINDINGS {
            return;
        }
        let time = Moment::now();
        let persistent = self.persistent_mut();
        persistent
            .findings
            .drain(..persistent.findings.len().saturating_sub(MAX_FINDINGS - 1));
        persistent.findings.push(api::Finding {
            time,
            cause: cause.clone(),
        });
        if current.is_some() {
            return self.record(Kind::Finding, format_args!("finding: {cause}"));
        }
        persistent.release = None;
        persistent.quarantine = Some(Quarantine {
            since: time,
            cause,
            is_ordered: false,
        });
        self.gate.reset();
        self.announce();
        self.want_overview();
    }

    /// Until when its traffic may pass.
    fn lease_end(&self, now: Instant) -> Option<Instant> {
        // Even a gate that is held open shuts when the proxy stops.
        let renewed = now + self.settings.timing.timeout;
        let is_ordered = self
            .persistent
            .quarantine
            .as_ref()
            .is_some_and(|quarantine| quarantine.is_ordered);
        let mode = (self.settings.report_only && !is_ordered).then_some(renewed);
        let window = self.held_until.map(|end| end.min(renewed));
        self.gate.lease(now).max(mode).max(window)
    }

    /// Brings the lease into line with all else, and returns whether it has changed. A live lease
    /// is renewed whatever the journal does, but a new one begins only on what that has stored.
    pub fn update_lease(&mut self, now: Instant) -> bool {
        let may_pass = self.is_recorded || self.lease.id(now).is_some();
        self.lease
            .set(self.lease_end(now).filter(|_| may_pass), now)
    }

    /// When something will next change by itself.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let is_held = self.settings.report_only || self.held_until.is_some();
        let renewal = is_held.then(|| now + self.settings.timing.interval);
        [self.gate.deadline(now), renewal, self.held_until]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn take_changes(&mut self) -> Option<Changes> {
        let persistent = mem::take(&mut self.has_changed).then(|| self.persistent.clone());
        (persistent.is_some() || !self.events.is_empty()).then(|| Changes {
            events: mem::take(&mut self.events),
            persistent,
        })
    }
}
