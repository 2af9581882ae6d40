//! All that the proxy knows of one device, and what follows from it. Nothing here does I/O.
//!
//! The [`Gate`] says whether the monitors vouch for the device, and the [`Memory`] whether it is in
//! quarantine. The [`Door`] is where that leaves its traffic.

mod causes;
mod decode;
mod lease;
mod links;
mod operator;
mod persistent;
mod quarantine;
mod requests;
mod view;

use std::fmt::Display;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::wire::{Introduction, Status};

pub use self::decode::padded;
pub use self::lease::{Door, Pass};
use self::links::Link;
pub use self::links::{LinkId, Standing};
pub use self::persistent::Memory;
use self::persistent::Quarantine;
pub use self::quarantine::Offence;
use self::requests::Errands;
pub use self::requests::Task;
use crate::base::RateLimiter;
use crate::config::Settings;
use crate::gate::{Event, Gate, State};
use bartizan_proxy_api::{self as shown, Kind, Moment};

/// The most findings that are remembered.
const MAX_FINDINGS: usize = 16;
/// How many lines a device can put in the journal by itself.
const CHATTER: RateLimiter = RateLimiter::new(256, Duration::from_millis(100));

/// What a monitor said last.
#[derive(Clone, Copy)]
struct Heard {
    from: Introduction,
    status: Status,
    at: Instant,
    round_trip: Duration,
}

pub struct Device {
    pub settings: Arc<Settings>,
    gate: Gate,
    memory: Memory,
    links: Vec<Link>,
    errands: Errands,
    heard: [Option<Box<Heard>>; MAX_MONITORS],
    /// The end of the maintenance window, on a clock that nobody can set back.
    held_until: Option<Instant>,
    pub door: Door,
    since: Moment,
    heartbeats: u64,
    /// The failed boots that it has told this proxy of.
    crashes: Option<Box<shown::Crashes>>,
    /// Why the last handshake on its own link failed.
    refusal: Option<Box<str>>,
    chatter: RateLimiter,
    unlogged: u64,
    /// What the journal has yet to be given.
    news: Vec<shown::Event>,
    has_changed: bool,
    /// The journal has stored every change of state.
    pub is_recorded: bool,
}

/// What the journal is to store about one device.
pub struct News {
    pub events: Vec<shown::Event>,
    /// Set if its state has changed. Its gate then does not open until this is stored.
    pub memory: Option<Memory>,
}

impl Device {
    pub fn new(settings: Arc<Settings>, memory: Memory, now: Instant) -> Self {
        let mut gate = Gate::new(settings.timing);
        gate.configure(settings.timing, &settings.floors);
        let mut device = Self {
            gate,
            links: Vec::new(),
            errands: Errands::default(),
            heard: Default::default(),
            held_until: memory
                .maintenance
                .map(|end| now + end.left().min(operator::MAX_WINDOW)),
            memory,
            settings,
            door: Door::default(),
            since: Moment::now(),
            heartbeats: 0,
            crashes: None,
            refusal: None,
            chatter: CHATTER,
            unlogged: 0,
            news: Vec::new(),
            has_changed: false,
            is_recorded: false,
        };
        device.announce();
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
        if old.stamps != self.settings.stamps {
            self.errands.start_afresh();
        }
        if old.report_only != self.settings.report_only {
            self.announce_mode();
        }
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The memory, for a change that has to be stored.
    fn remember(&mut self) -> &mut Memory {
        self.has_changed = true;
        &mut self.memory
    }

    fn record(&mut self, kind: Kind, message: impl Display) {
        self.news
            .push(shown::Event::new(Some(&self.settings.name), kind, message));
    }

    /// Records something that the device brought about, within a limit.
    pub fn note(&mut self, kind: Kind, message: impl Display, now: Instant) {
        if !self.chatter.spend(now) {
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
        (self.since, self.has_changed) = (Moment::now(), true);
        let (state, cause) = self.state();
        match cause {
            Some(cause) => self.record(state.into(), format_args!("{state}: {cause}")),
            None => self.record(state.into(), state),
        }
    }

    fn announce_mode(&mut self) {
        self.has_changed = true;
        self.record(
            Kind::Operator,
            match self.settings.report_only {
                true => "report-only mode is on: the gate stays open whatever is found",
                false => "report-only mode is off",
            },
        );
    }

    /// Where it stands, and why.
    pub fn state(&self) -> (shown::State, Option<String>) {
        let cause = |text: &str| Some(text.to_owned());
        match (&self.memory.quarantine, self.gate.state()) {
            (Some(quarantine), _) => (shown::State::Quarantined, cause(&quarantine.cause)),
            (None, State::Admitted(_)) => (shown::State::Admitted, None),
            (None, State::Unreachable(lapse)) => {
                (shown::State::Unreachable, Some(self.explain(lapse)))
            }
            (None, State::Waiting) if self.memory.release.is_some() => {
                (shown::State::Waiting, cause("the device is being released"))
            }
            (None, State::Waiting) => {
                (shown::State::Waiting, Some(self.gate.awaited().to_string()))
            }
        }
    }

    /// Gives the gate good news, which counts for nothing in quarantine or during a release.
    pub fn apply(&mut self, event: Event, now: Instant) {
        self.expire(now);
        if self.memory.quarantine.is_none()
            && self.memory.release.is_none()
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
            self.remember().maintenance = None;
            self.record(Kind::Operator, "the maintenance window has ended");
        }
    }

    /// Acts on the answer to a challenge that was `asked` then, once its finding has been heeded.
    pub fn reply(&mut self, from: Introduction, asked: Instant, status: Status, now: Instant) {
        let (index, round_trip) = (usize::from(from.index), now - asked);
        let heard = Heard {
            from,
            status,
            at: now,
            round_trip,
        };
        **self.heard[index].get_or_insert_with(|| Box::new(heard)) = heard;
        self.heartbeats += 1;
        if status.reference && !self.memory.boots[index].owes_farewell {
            self.remember().boots[index].owes_farewell = true;
        }
        if index == 0 {
            self.errands.may_attest = status.reference;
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
    pub fn heed(&mut self, from: &Introduction, status: &Status) {
        let is_stale =
            (self.memory.release).is_some_and(|release| !release.has_reached(from.index));
        if let Some(finding) = status.finding.filter(|_| !is_stale) {
            self.offend(&Offence::Finding(finding, status.detail));
        }
    }

    /// Puts it in quarantine. If it is there already, the first cause stands.
    pub fn offend(&mut self, offence: &Offence) {
        let cause = offence.to_string();
        let current = self
            .memory
            .quarantine
            .as_ref()
            .map(|quarantine| quarantine.since);
        let recent = || {
            self.memory
                .findings
                .iter()
                .filter(|found| current.is_some_and(|since| found.time >= since))
        };
        if recent().any(|found| found.cause == cause) || recent().count() == MAX_FINDINGS {
            return;
        }
        let (time, memory) = (Moment::now(), self.remember());
        memory
            .findings
            .drain(..memory.findings.len().saturating_sub(MAX_FINDINGS - 1));
        memory.findings.push(shown::Finding {
            time,
            cause: cause.clone(),
        });
        if current.is_some() {
            return self.record(Kind::Finding, format_args!("finding: {cause}"));
        }
        memory.release = None;
        memory.quarantine = Some(Quarantine {
            since: time,
            cause,
            is_ordered: false,
        });
        self.gate.reset();
        self.announce();
        self.want_overview();
    }

    /// Until when its traffic may pass.
    fn lease(&self, now: Instant) -> Option<Instant> {
        // Even a gate that is held open shuts when the proxy stops.
        let renewed = now + self.settings.timing.timeout;
        let is_ordered = self
            .memory
            .quarantine
            .as_ref()
            .is_some_and(|quarantine| quarantine.is_ordered);
        let mode = (self.settings.report_only && !is_ordered).then_some(renewed);
        (self.gate.lease(now))
            .max(mode)
            .max(self.held_until.map(|end| end.min(renewed)))
    }

    /// Brings the door into line with all else. It opens only on what the journal has stored.
    /// Returns whether its lease has changed.
    pub fn move_door(&mut self, now: Instant) -> bool {
        let may_pass = self.is_recorded || self.door.pass(now).is_some();
        self.door.set(self.lease(now).filter(|_| may_pass), now)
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

    pub fn take_news(&mut self) -> Option<News> {
        let memory = mem::take(&mut self.has_changed).then(|| self.memory.clone());
        (memory.is_some() || !self.news.is_empty()).then(|| News {
            events: mem::take(&mut self.news),
            memory,
        })
    }
}
