//! Whether a device's monitors vouch for it: a pure state machine over their replies.
//!
//! An open gate is a lease. It runs out unless something renews it, so a proxy that stalls
//! passes nothing when it wakes.

mod causes;
mod periodic;

use std::time::{Duration, Instant};

use bartizan_abi::payload::Name;
use bartizan_abi::wire::{Introduction, Status};

pub use self::causes::{Awaited, Lapse};
use self::periodic::PeriodicTask;

/// How often to ask, and how long to believe an answer.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The time from one challenge to the next.
    pub interval: Duration,
    /// How long a good reply holds the gate open. It counts from when the challenge was sent, so
    /// a relay gains nothing by holding a reply back.
    pub timeout: Duration,
    /// The oldest that the last full check may be when a reply arrives, beyond a scheduled
    /// monitor's time between runs.
    pub max_check_age: Duration,
    /// The longest that a scheduled run or an attestation may take.
    pub run_timeout: Duration,
    /// The time from one attestation to the next, if the device is attested.
    pub attest_every: Option<Duration>,
}

/// Where a device stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Shut, with nothing wrong so far: see [`Gate::awaited`].
    Waiting,
    /// Open until that instant.
    Admitted(Instant),
    /// Shut until the next good reply.
    Unreachable(Lapse),
}

/// What an authenticated connection brings, short of a reason for quarantine. Strangers cause no
/// events.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "most events are replies")]
pub enum Event {
    /// The answer to a challenge.
    Reply {
        /// Which monitor.
        from: Introduction,
        /// When the challenge was sent.
        asked: Instant,
        /// What the monitor said.
        status: Status,
    },
    /// The end of a scheduled run, with no finding.
    Run {
        /// Which monitor.
        from: Introduction,
        /// When its START was sent.
        asked: Instant,
    },
    /// An attestation that began then has passed.
    Attested(Instant),
    /// The monitor has refused to quote.
    NoQuote,
    /// This monitor vouches no more for this boot.
    Left(Introduction),
}

/// Until when something is vouched for, or why it is not. `None` until there is word.
type Validity = Option<Result<Instant, Lapse>>;

/// What one monitor has said.
#[derive(Clone, Copy, Debug, Default)]
struct MonitorState {
    is_scheduled: bool,
    replies: Validity,
    /// Set for as long as its last reply counts.
    answered: Option<Answered>,
    /// Since when it has had a baseline but no check.
    unchecked_since: Option<Instant>,
    runs: PeriodicTask,
}

/// The times that follow from a monitor's reply.
#[derive(Clone, Copy, Debug)]
struct Answered {
    /// When the next challenge goes out.
    next: Instant,
    /// When the monitor counts as silent.
    until: Instant,
}

/// One device's gate. It is open while all of the device's monitors vouch for it.
#[derive(Debug)]
pub struct Gate {
    timing: Timing,
    /// The least version of each payload that has one.
    floors: Vec<(Name, u64)>,
    monitors: Vec<MonitorState>,
    attestation: PeriodicTask,
    state: State,
    awaited: Awaited,
}

impl Gate {
    /// A shut gate.
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            floors: Vec::new(),
            monitors: Vec::new(),
            attestation: PeriodicTask::default(),
            state: State::Waiting,
            awaited: Awaited::Reply,
        }
    }

    /// Applies to the replies from now on. It keeps the gate shut while a payload that has a name
    /// in `floors` is older than the version beside it.
    pub fn configure(&mut self, timing: Timing, floors: &[(Name, u64)]) {
        // An admitted device has as long to meet a new demand as it would have for a late one.
        if let (State::Admitted(until), None) = (self.state, self.timing.attest_every) {
            self.attestation.lease = Some(Ok(until + timing.run_timeout));
            self.attestation.expect(until + timing.run_timeout);
        }
        self.timing = timing;
        self.floors = floors.to_vec();
    }

    /// Forgets all that the device has said.
    pub fn reset(&mut self) {
        self.monitors = Vec::new();
        self.attestation = PeriodicTask::default();
        self.state = State::Waiting;
        self.awaited = Awaited::Reply;
    }

    /// Forgets what one monitor has said, and any attestation.
    pub fn forget(&mut self, monitor: &Introduction) {
        let state = self.monitor_mut(monitor);
        *state = MonitorState {
            is_scheduled: state.is_scheduled,
            ..MonitorState::default()
        };
        self.attestation = PeriodicTask::default();
        self.awaited = Awaited::Reply;
        if let State::Admitted(_) = self.state {
            self.state = State::Waiting;
        }
    }

    /// Notes a break in a monitor's answers, such as a new connection. It opens nothing, but what
    /// was missed meanwhile is not called late.
    pub fn excuse(&mut self, monitor: &Introduction) {
        if let Some(state) = self.monitors.get_mut(usize::from(monitor.index)) {
            state.runs.excuse();
        }
        if monitor.index == 0 {
            self.attestation.excuse();
        }
    }

    /// What a gate that is [waiting](State::Waiting) needs next.
    pub fn awaited(&self) -> Awaited {
        self.awaited
    }

    /// Whether the gate waits for an attestation, among other things.
    pub fn needs_attestation(&self) -> bool {
        self.timing.attest_every.is_some() && !matches!(self.attestation.lease, Some(Ok(_)))
    }

    /// The state as of the last call that could change it.
    pub fn state(&self) -> State {
        self.state
    }

    /// Until when the gate is open, if it is at `now`.
    pub fn lease(&self, now: Instant) -> Option<Instant> {
        match self.state {
            State::Admitted(until) if now < until => Some(until),
            _ => None,
        }
    }

    /// When [`expire`](Self::expire) may next have something to notice.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let answers = self.monitors.iter().filter_map(|state| state.answered);
        answers
            .map(|answer| answer.until)
            .chain(self.lease(now))
            .filter(|&until| now < until)
            .min()
    }

    /// Notices a lease that has run out or a monitor that has fallen silent, and returns the new
    /// state if so. Silence replaces whatever the monitor's last reply had against it.
    pub fn expire(&mut self, now: Instant) -> Option<State> {
        let mut has_changed = matches!(self.state, State::Admitted(until) if now >= until);
        for state in &mut self.monitors {
            if state.answered.take_if(|it| now >= it.until).is_some() {
                state.replies = Some(Err(Lapse::Silence(self.timing.timeout)));
                has_changed = true;
            }
        }
        has_changed.then(|| self.decide(now))?
    }

    /// Acts on `event`, and returns the states that the device went through, in order.
    /// A renewed lease is not a change.
    pub fn apply(&mut self, event: Event, now: Instant) -> impl Iterator<Item = State> + use<> {
        let expired = self.expire(now);
        let limit = self.timing.run_timeout;
        match event {
            Event::Reply {
                from,
                asked,
                status,
            } => self.take_reply(&from, asked, status, now),
            Event::Run { from, asked } => {
                self.monitor_mut(&from).runs.lease = Some(if now < asked + limit {
                    Ok(now + from.every().unwrap_or_default() + limit)
                } else {
                    Err(Lapse::LateRun(limit))
                });
            }
            Event::Attested(asked) => {
                let next = self.timing.attest_every.unwrap_or_default() + self.timing.interval;
                self.attestation.lease = Some(if now < asked + limit {
                    Ok(now + next + limit)
                } else {
                    Err(Lapse::LateAttestation(limit))
                });
            }
            Event::NoQuote => self.attestation.lease = Some(Err(Lapse::NoQuote)),
            Event::Left(from) => {
                let state = self.monitor_mut(&from);
                state.replies = Some(Err(Lapse::Left));
                state.answered = None;
            }
        }
        expired.into_iter().chain(self.decide(now))
    }

    fn take_reply(&mut self, from: &Introduction, asked: Instant, status: Status, now: Instant) {
        let timing = self.timing;
        let before = *self.monitor_mut(from);
        if before.replies == Some(Err(Lapse::Left)) && !status.reference {
            return;
        }
        if !matches!(before.replies, Some(Ok(_))) || self.silence(&before, now).is_some() {
            self.excuse(from);
        }
        let is_unchecked = status.reference && status.check_age_ms.is_none();
        let unchecked_since = is_unchecked.then(|| before.unchecked_since.unwrap_or(asked));
        let lease = self.judge(from, asked, status, unchecked_since, now);

        let state = self.monitor_mut(from);
        state.replies = lease;
        state.unchecked_since = unchecked_since;
        state.answered = Some(Answered {
            next: now.max(asked + timing.interval),
            until: asked + timing.timeout,
        });
        if let Some(Ok(_)) = lease {
            let limit = now + timing.run_timeout;
            state.runs.expect(limit + from.every().unwrap_or_default());
            if from.index == 0 && timing.attest_every.is_some() {
                self.attestation.expect(limit + timing.interval);
            }
        }
    }

    /// Set if the monitor has left a challenge open for so long that no run or attestation could be
    /// expected of it either. That matters where `timeout` is the longer limit.
    fn silence(&self, state: &MonitorState, now: Instant) -> Option<Lapse> {
        let limit = self.timing.run_timeout / 2;
        (now > state.answered?.next + limit).then_some(Lapse::Silence(limit))
    }

    /// A device that has another number of monitors has been given a new image, and starts afresh.
    fn monitor_mut(&mut self, monitor: &Introduction) -> &mut MonitorState {
        if self.monitors.len() != usize::from(monitor.count) {
            self.monitors = vec![MonitorState::default(); monitor.count.into()];
        }
        let state = &mut self.monitors[usize::from(monitor.index)];
        state.is_scheduled = monitor.every().is_some();
        state
    }

    fn judge(
        &self,
        from: &Introduction,
        asked: Instant,
        status: Status,
        unchecked_since: Option<Instant>,
        now: Instant,
    ) -> Validity {
        let until = asked + self.timing.timeout;
        // The monitor may have answered at once, so the whole round trip counts towards the age.
        let age = |ms: u32| Duration::from_millis(ms.into()) + now.duration_since(asked);
        let limit = self.timing.max_check_age + from.every().unwrap_or_default();
        let is_above =
            |(name, least): &&(Name, u64)| *name == from.payload && *least > status.payload_version;
        Some(if now >= until {
            Err(Lapse::Silence(self.timing.timeout))
        } else if !status.reference {
            Err(Lapse::NoBaseline)
        } else if unchecked_since.is_some_and(|since| now <= since + limit) {
            // A release voids the checks before it, and the next one has as long as any.
            return None;
        } else if status.check_age_ms.is_none_or(|ms| age(ms) > limit) {
            Err(Lapse::StaleCheck(limit))
        } else if let Some(&(_, least)) = self.floors.iter().find(is_above) {
            Err(Lapse::OldPayload(least))
        } else {
            Ok(until)
        })
    }

    /// Everything that has to be vouched for, with the most basic first.
    fn leases(&self, now: Instant) -> impl Iterator<Item = (Validity, Awaited)> {
        let limit = self.timing.run_timeout;
        let unheard = self.monitors.is_empty().then_some((None, Awaited::Reply));
        let replies = self.monitors.iter().map(|it| match it.unchecked_since {
            Some(_) => (it.replies, Awaited::Check),
            None => (it.replies, Awaited::Reply),
        });
        let scheduled = self.monitors.iter().filter(|it| it.is_scheduled);
        let runs = scheduled.map(move |it| {
            let lease = it
                .runs
                .validity(now, Lapse::LateRun(limit), self.silence(it, now));
            (lease, Awaited::Run)
        });
        let attestation = self.timing.attest_every.map(|_| {
            let silence = self.monitors.first().and_then(|it| self.silence(it, now));
            let lease = self
                .attestation
                .validity(now, Lapse::LateAttestation(limit), silence);
            (lease, Awaited::Attestation)
        });
        unheard
            .into_iter()
            .chain(replies)
            .chain(runs)
            .chain(attestation)
    }

    /// Enters the state that the leases come to.
    fn decide(&mut self, now: Instant) -> Option<State> {
        let lapse = self.leases(now).find_map(|(lease, _)| lease?.err());
        let awaited = self.leases(now).find(|(lease, _)| lease.is_none());
        // `None` is the least.
        let until = self.leases(now).map(|(lease, _)| lease?.ok()).min();
        self.awaited = awaited.map_or(Awaited::Reply, |(_, awaited)| awaited);
        self.enter(match (lapse, until.flatten()) {
            (Some(lapse), _) => State::Unreachable(lapse),
            (None, Some(until)) => State::Admitted(until),
            (None, None) => State::Waiting,
        })
    }

    fn enter(&mut self, next: State) -> Option<State> {
        let news = match (self.state, next) {
            (State::Admitted(_), State::Admitted(_)) => false,
            // It is on its way back.
            (State::Unreachable(_), State::Waiting) => return None,
            (State::Admitted(_), _) => {
                // Every admission has an attestation of its own.
                self.attestation.withdraw();
                true
            }
            (previous, _) => previous != next,
        };
        self.state = next;
        news.then_some(next)
    }
}
