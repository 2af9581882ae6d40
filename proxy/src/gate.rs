//! Whether a device's monitors vouch for it: a pure state machine over their replies.
//!
//! An open gate is a lease. It runs out unless something renews it, so a proxy that stalls
//! passes nothing when it wakes.

use std::fmt;
use std::time::{Duration, Instant};

use bartizan_abi::payload::Name;
use bartizan_abi::wire::{Introduction, Status};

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
    /// Shut: the monitor has not answered yet.
    Waiting,
    /// Open until that instant.
    Admitted(Instant),
    /// Shut until the next good reply.
    Unreachable(Lapse),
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
    /// An attestation did not end within that time.
    LateAttestation(Duration),
    /// The monitor cannot or may not quote.
    NoQuote,
    /// The device has said that it is shutting down.
    Left,
}

/// What an authenticated connection brings, short of an offence. Strangers cause no events.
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
    attestation: Lease,
    state: State,
}

impl Gate {
    /// A shut gate.
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            floors: Vec::new(),
            monitors: Vec::new(),
            attestation: None,
            state: State::Waiting,
        }
    }

    /// Applies to the replies from now on. It keeps the gate shut while a payload that has a name in
    /// `floors` is older than the version beside it.
    pub fn configure(&mut self, timing: Timing, floors: &[(Name, u64)]) {
        // An admitted device has as long to meet a new demand as it would have for a late one.
        if let (State::Admitted(until), None) = (self.state, self.timing.attest_every) {
            self.attestation = Some(Ok(until + timing.run_timeout));
        }
        (self.timing, self.floors) = (timing, floors.to_vec());
    }

    /// Forgets all that the device has said.
    pub fn reset(&mut self) {
        (self.monitors, self.attestation, self.state) = (Vec::new(), None, State::Waiting);
    }

    /// Forgets what one monitor has said, and any attestation.
    pub fn forget(&mut self, monitor: &Introduction) {
        let witness = self.witness(monitor);
        (witness.replies, witness.runs) = (None, None);
        self.attestation = None;
        if let State::Admitted(_) = self.state {
            self.state = State::Waiting;
        }
    }

    /// Whether the gate waits for an attestation, among other things.
    pub fn needs_attestation(&self) -> bool {
        self.timing.attest_every.is_some() && !matches!(self.attestation, Some(Ok(_)))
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
        let limit = self.timing.run_timeout;
        match event {
            Event::Reply {
                from,
                asked,
                status,
            } => {
                let lease = match (
                    self.judge(&from, asked, status, now),
                    self.witness(&from).replies,
                ) {
                    (Err(Lapse::NoReference), Some(Err(Lapse::Left))) => Err(Lapse::Left),
                    (lease, _) => lease,
                };
                self.witness(&from).replies = Some(lease);
            }
            Event::Run { from, asked } => {
                self.witness(&from).runs = Some(match now < asked + limit {
                    true => Ok(now + from.every().unwrap_or_default() + limit),
                    false => Err(Lapse::LateRun(limit)),
                });
            }
            Event::Attested(asked) => {
                let next = self.timing.attest_every.unwrap_or_default() + self.timing.interval;
                self.attestation = Some(match now < asked + limit {
                    true => Ok(now + next + limit),
                    false => Err(Lapse::LateAttestation(limit)),
                });
            }
            Event::NoQuote => self.attestation = Some(Err(Lapse::NoQuote)),
            Event::Left(from) => self.witness(&from).replies = Some(Err(Lapse::Left)),
        }
        expired.into_iter().chain(self.enter(self.verdict(now)))
    }

    /// A device that has another number of monitors has been given a new image, and starts afresh.
    fn witness(&mut self, monitor: &Introduction) -> &mut Witness {
        if self.monitors.len() != usize::from(monitor.count) {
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
        let attestation = (self.timing.attest_every).map(|_| {
            (
                self.attestation,
                Lapse::LateAttestation(self.timing.run_timeout),
            )
        });
        let unheard = self.monitors.is_empty().then_some((None, silence));
        for (lease, run_out) in replies
            .chain(scheduled.map(|m| (m.runs, late)))
            .chain(attestation)
            .chain(unheard)
        {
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
            (State::Admitted(_), State::Admitted(_)) => false,
            // It is on its way back.
            (State::Unreachable(_), State::Waiting) => return None,
            (State::Admitted(_), _) => {
                // Every admission has an attestation of its own.
                self.attestation = self.attestation.filter(Result::is_err);
                true
            }
            (previous, _) => previous != next,
        };
        self.state = next;
        news.then_some(next)
    }
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence(timeout) => write!(f, "no reply within {timeout:?}"),
            Self::LateRun(limit) => write!(f, "a scheduled run did not end within {limit:?}"),
            Self::OldPayload(least) => write!(f, "the payload is older than version {least}"),
            Self::LateAttestation(limit) => {
                write!(f, "an attestation did not end within {limit:?}")
            }
            Self::NoQuote => f.write_str(
                "the monitor gives no quote; does its policy allow `measurement quote`?",
            ),
            Self::Left => f.write_str("the device has shut down"),
            Self::NoReference => f.write_str("the monitor has no reference"),
            Self::StaleCheck(limit) => write!(f, "the last full check is older than {limit:?}"),
        }
    }
}
