//! Whether a device's traffic may pass: a pure state machine over its monitors' replies.
//!
//! An open gate is a lease. It runs out unless something renews it, so a proxy that stalls
//! passes nothing when it wakes.

use std::fmt;
use std::time::{Duration, Instant};

use bartizan_abi::detail::Detail;
use bartizan_abi::payload::Name;
use bartizan_abi::wire::{Finding, Introduction, Status};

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
    /// The longest that a scheduled run may take, from the START to its END.
    pub run_timeout: Duration,
}

/// Where a device stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Shut: the monitor has not answered yet.
    Waiting,
    /// Open until that instant.
    Admitted(Instant),
    /// Shut until the next good reply.
    Unreachable(Lapse),
    /// Shut for good.
    Quarantined(Offence),
}

/// Why nothing is known about a device for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lapse {
    /// No challenge was answered within that time.
    Silence(Duration),
    /// The monitor has no reference for this boot.
    NoReference,
    /// The monitor has finished no check within that time.
    StaleCheck(Duration),
    /// A scheduled run did not end within that time.
    LateRun(Duration),
    /// The monitor's payload is older than that version.
    OldPayload(u64),
}

/// Why a device is known to be bad.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offence {
    /// Its monitor says so.
    Finding(Finding, Detail),
    /// A frame in an authenticated connection was altered, repeated or out of order.
    Forged,
    /// A frame or message in an authenticated connection had the wrong form.
    Malformed,
    /// An authentic reply did not answer the open challenge.
    WrongNonce,
    /// The monitor got a frame that the proxy did not send.
    Rejected,
}

impl Offence {
    /// The one that `status` tells of, if any.
    pub fn found_in(status: &Status) -> Option<Self> {
        Some(Self::Finding(status.finding?, status.detail))
    }
}

/// What an authenticated connection brings. Strangers cause no events.
#[derive(Clone, Copy, Debug)]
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
    /// Anything that latches.
    Offence(Offence),
}

/// Proof that the gate was open. It is void once the gate shuts, even if the gate opens again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass(u64);

/// Until when something is vouched for, or why it is not. `None` until there is word.
type Lease = Option<Result<Instant, Lapse>>;

/// What one monitor has said.
#[derive(Clone, Copy, Debug, Default)]
struct Witness {
    is_scheduled: bool,
    replies: Lease,
    runs: Lease,
}

/// One device's gate. It is open while all of the device's monitors vouch for it.
#[derive(Debug)]
pub struct Gate {
    timing: Timing,
    /// The least version of each payload that has one.
    floors: Vec<(Name, u64)>,
    monitors: Vec<Witness>,
    state: State,
    admissions: u64,
}

impl Gate {
    /// A shut gate.
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            floors: Vec::new(),
            monitors: Vec::new(),
            state: State::Waiting,
            admissions: 0,
        }
    }

    /// Keeps it shut while a payload of one of these names is older than the version beside it.
    pub fn requiring(self, floors: Vec<(Name, u64)>) -> Self {
        Self { floors, ..self }
    }

    /// The state as of the last call that could change it.
    pub fn state(&self) -> State {
        self.state
    }

    /// A pass, if the gate is open at `now`.
    pub fn pass(&self, now: Instant) -> Option<Pass> {
        matches!(self.state, State::Admitted(until) if now < until).then_some(Pass(self.admissions))
    }

    /// Notices a lease that has run out, and returns the new state if so.
    pub fn expire(&mut self, now: Instant) -> Option<State> {
        match self.state {
            State::Admitted(until) if now >= until => self.enter(self.verdict(now)),
            _ => None,
        }
    }

    /// Acts on `event`, and returns the states that the device went through, in order.
    /// A renewed lease is not a change.
    pub fn apply(&mut self, event: Event, now: Instant) -> impl Iterator<Item = State> + use<> {
        let expired = self.expire(now);
        let next = match event {
            Event::Offence(offence) => State::Quarantined(offence),
            Event::Reply {
                status:
                    Status {
                        finding: Some(finding),
                        detail,
                        ..
                    },
                ..
            } => State::Quarantined(Offence::Finding(finding, detail)),
            Event::Reply {
                from,
                asked,
                status,
            } => {
                self.witness(&from).replies = Some(self.judge(&from, asked, status, now));
                self.verdict(now)
            }
            Event::Run { from, asked } => {
                let limit = self.timing.run_timeout;
                self.witness(&from).runs = Some(match now < asked + limit {
                    true => Ok(now + from.every().unwrap_or_default() + limit),
                    false => Err(Lapse::LateRun(limit)),
                });
                self.verdict(now)
            }
        };
        expired.into_iter().chain(self.enter(next))
    }

    /// A device that has another number of monitors has been given a new image, and starts afresh.
    fn witness(&mut self, monitor: &Introduction) -> &mut Witness {
        if self.monitors.len() != monitor.count.into() {
            self.monitors = vec![Witness::default(); monitor.count.into()];
        }
        let witness = &mut self.monitors[usize::from(monitor.index)];
        witness.is_scheduled = monitor.every().is_some();
        witness
    }

    fn judge(
        &self,
        from: &Introduction,
        asked: Instant,
        status: Status,
        now: Instant,
    ) -> Result<Instant, Lapse> {
        let until = asked + self.timing.timeout;
        // The monitor may have answered at once, so the whole round trip counts towards the age.
        let age = |ms: u32| Duration::from_millis(ms.into()) + now.duration_since(asked);
        let limit = self.timing.max_check_age + from.every().unwrap_or_default();
        let is_above =
            |(name, least): &&(Name, u64)| *name == from.payload && *least > status.payload_version;
        if now >= until {
            Err(Lapse::Silence(self.timing.timeout))
        } else if !status.reference {
            Err(Lapse::NoReference)
        } else if status.check_age_ms.is_none_or(|ms| age(ms) > limit) {
            Err(Lapse::StaleCheck(limit))
        } else if let Some(&(_, least)) = self.floors.iter().find(is_above) {
            Err(Lapse::OldPayload(least))
        } else {
            Ok(until)
        }
    }

    /// What the leases come to.
    fn verdict(&self, now: Instant) -> State {
        let (silence, late) = (
            Lapse::Silence(self.timing.timeout),
            Lapse::LateRun(self.timing.run_timeout),
        );
        let replies = self.monitors.iter().map(|m| (m.replies, silence));
        let scheduled = self.monitors.iter().filter(|m| m.is_scheduled);
        let mut ends = Vec::new();
        for (lease, run_out) in replies.chain(scheduled.map(|m| (m.runs, late))) {
            match lease {
                Some(Err(lapse)) => return State::Unreachable(lapse),
                Some(Ok(until)) if now >= until => return State::Unreachable(run_out),
                other => ends.push(other.and_then(Result::ok)),
            }
        }
        // `None` is the least.
        ends.into_iter()
            .min()
            .flatten()
            .map_or(State::Waiting, State::Admitted)
    }

    fn enter(&mut self, next: State) -> Option<State> {
        let news = match (self.state, next) {
            (State::Quarantined(_), _) => return None,
            (State::Admitted(_), State::Admitted(_)) => false,
            (_, State::Admitted(_)) => {
                self.admissions += 1;
                true
            }
            (previous, _) => previous != next,
        };
        self.state = next;
        news.then_some(next)
    }
}

/// The state's line in the log.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting => f.write_str("waiting: the gate is shut until the monitor answers"),
            Self::Admitted(_) => f.write_str("admitted"),
            Self::Unreachable(lapse) => write!(f, "unreachable: {lapse}"),
            Self::Quarantined(offence) => write!(f, "quarantined: {offence}"),
        }
    }
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence(timeout) => write!(f, "no reply within {timeout:?}"),
            Self::LateRun(limit) => write!(f, "a scheduled run did not end within {limit:?}"),
            Self::OldPayload(least) => write!(f, "the payload is older than version {least}"),
            Self::NoReference => f.write_str("the monitor has no reference"),
            Self::StaleCheck(limit) => write!(f, "the last full check is older than {limit:?}"),
        }
    }
}

impl fmt::Display for Offence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault = match self {
            Self::Finding(finding, detail) => return write!(f, "{finding}{}", detail.aside()),
            Self::Forged => "a frame was altered, replayed or dropped",
            Self::Malformed => "a frame is malformed",
            Self::WrongNonce => "it does not answer what was asked",
            Self::Rejected => "a challenge was altered or replayed on its way to the monitor",
        };
        write!(f, "bad reply: {fault}")
    }
}
