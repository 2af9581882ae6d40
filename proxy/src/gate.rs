//! Whether a device's traffic may pass: a pure state machine over its monitor's replies.
//!
//! An open gate is a lease. It runs out unless something renews it, so a proxy that stalls
//! passes nothing when it wakes.

use std::fmt;
use std::time::{Duration, Instant};

use bartizan_abi::wire::{Finding, Status};

/// How often to ask, and how long to believe an answer.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The time from one challenge to the next.
    pub interval: Duration,
    /// How long a good reply holds the gate open. It counts from when the challenge was sent, so
    /// a relay gains nothing by holding a reply back.
    pub timeout: Duration,
    /// The oldest that the last full check may be when a reply arrives.
    pub max_check_age: Duration,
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
}

/// Why a device is known to be bad.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offence {
    /// Its monitor says so.
    Finding(Finding),
    /// A frame in an authenticated connection was altered, repeated or out of order.
    Forged,
    /// A frame or message in an authenticated connection had the wrong form.
    Malformed,
    /// An authentic reply did not answer the open challenge.
    WrongNonce,
    /// The monitor got a frame that the proxy did not send.
    Rejected,
}

/// What an authenticated connection brings. Strangers cause no events.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The answer to a challenge.
    Reply {
        /// When the challenge was sent.
        asked: Instant,
        /// What the monitor said.
        status: Status,
    },
    /// Anything that latches.
    Offence(Offence),
}

/// Proof that the gate was open. It is void once the gate shuts, even if the gate opens again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass(u64);

/// One device's gate.
#[derive(Debug)]
pub struct Gate {
    timing: Timing,
    state: State,
    admissions: u64,
}

impl Gate {
    /// A shut gate.
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            state: State::Waiting,
            admissions: 0,
        }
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
            State::Admitted(until) if now >= until => self.enter(self.silence()),
            _ => None,
        }
    }

    /// Acts on `event`, and returns the states that the device went through, in order.
    /// A renewed lease is not a change.
    pub fn apply(&mut self, event: Event, now: Instant) -> impl Iterator<Item = State> + use<> {
        let expired = self.expire(now);
        let judged = self.enter(match event {
            Event::Reply { asked, status } => self.judge(asked, status, now),
            Event::Offence(offence) => State::Quarantined(offence),
        });
        expired.into_iter().chain(judged)
    }

    fn judge(&self, asked: Instant, status: Status, now: Instant) -> State {
        let until = asked + self.timing.timeout;
        // The monitor may have answered at once, so the whole round trip counts towards the age.
        let age = |ms: u32| Duration::from_millis(ms.into()) + now.duration_since(asked);
        let limit = self.timing.max_check_age;
        if let Some(finding) = status.finding {
            State::Quarantined(Offence::Finding(finding))
        } else if now >= until {
            self.silence()
        } else if !status.reference {
            State::Unreachable(Lapse::NoReference)
        } else if status.check_age_ms.is_none_or(|ms| age(ms) > limit) {
            State::Unreachable(Lapse::StaleCheck(limit))
        } else {
            State::Admitted(until)
        }
    }

    fn silence(&self) -> State {
        State::Unreachable(Lapse::Silence(self.timing.timeout))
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
            Self::NoReference => f.write_str("the monitor has no reference"),
            Self::StaleCheck(limit) => write!(f, "the last full check is older than {limit:?}"),
        }
    }
}

impl fmt::Display for Offence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault = match self {
            Self::Finding(finding) => return finding.fmt(f),
            Self::Forged => "a frame was altered, replayed or dropped",
            Self::Malformed => "a frame is malformed",
            Self::WrongNonce => "it does not answer the challenge",
            Self::Rejected => "a challenge was altered or replayed on its way to the monitor",
        };
        write!(f, "bad reply: {fault}")
    }
}
