//! Carries one session's part of an [update](bartizan_abi::update).
//!
//! Steps go one at a time, but for a chunk's data. Heartbeats queue behind that, so no more of it is on
//! its way than the link carries in a small part of their time-out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::bundle::CHUNK;
use bartizan_abi::update::{MAX_DATA, Outcome, Stage, Standing, Step};
use bartizan_bundle::Bundle;

use crate::base::RateLimiter;
use crate::device::{Device, Wanted};

/// The most steps that await their responses. Linux's mailbox has room for as many.
const MAX_WINDOW: usize = 16;
/// Each step brings about three frames from the device, and its port lets 2,000 a second through.
const STEP_PERIOD: Duration = Duration::from_millis(2);
const STEP_RATE: RateLimiter = RateLimiter::new(MAX_WINDOW as u32, STEP_PERIOD);
/// The pauses after a step that has to be sent again, and after one that has failed.
const SHORT_PAUSE: Duration = Duration::from_millis(20);
const LONG_PAUSE: Duration = Duration::from_secs(10);

pub struct Delivery {
    /// The response to the last step that was no data.
    standing: Option<Standing>,
    /// When each open step was sent, and what it was.
    open: VecDeque<(Instant, Sent)>,
    bundle: Option<Arc<Bundle>>,
    /// The chunk that is being sent, and how much of it has gone.
    data: Option<(Vec<u8>, usize)>,
    window: usize,
    shortest_trip: Duration,
    rate: RateLimiter,
    not_before: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Sent {
    Data,
    Commit,
    Other,
}

/// What a session is to do for its delivery.
pub enum Next<'a> {
    Send(Step<'a>),
    /// Read this chunk, which may block, and pass it to [`Delivery::take_chunk`].
    Read(Arc<Bundle>, usize),
    /// Nothing, until then or until something else happens.
    Wait(Option<Instant>),
}

impl Delivery {
    pub fn new() -> Self {
        Self {
            standing: None,
            open: VecDeque::new(),
            bundle: None,
            data: None,
            window: 1,
            shortest_trip: Duration::MAX,
            rate: STEP_RATE,
            not_before: None,
        }
    }

    /// Whether the monitor has been asked where it stands.
    pub fn has_begun(&self) -> bool {
        self.standing.is_some() || !self.open.is_empty()
    }

    pub fn next(&mut self, device: &Device, now: Instant) -> Next<'_> {
        let window = if self.data.is_some() { self.window } else { 1 };
        if self.open.len() >= window {
            return Next::Wait(None);
        }
        if let Some(later) = self.not_before.filter(|&it| it > now) {
            return Next::Wait(Some(later));
        }
        let wanted = self.standing.as_ref().map(|it| device.next_in_update(it));
        if let Some(None) = wanted {
            self.data = None;
            return Next::Wait(None);
        }
        if !self.rate.try_acquire(now) {
            return Next::Wait(Some(now + STEP_PERIOD));
        }
        let (step, sent) = match self.standing.zip(wanted.flatten()) {
            Some((standing, Wanted::Deliver(bundle, attempt))) => {
                return self.deliver(&standing, bundle, attempt, now);
            }
            Some((_, Wanted::Try)) => (Step::Try, Sent::Other),
            Some((_, Wanted::Commit)) => (Step::Commit, Sent::Commit),
            None => (Step::Query, Sent::Other),
        };
        self.data = None;
        self.open.push_back((now, sent));
        Next::Send(step)
    }

    fn deliver(
        &mut self,
        standing: &Standing,
        bundle: Arc<Bundle>,
        attempt: u64,
        now: Instant,
    ) -> Next<'_> {
        let is_begun = standing.stage == Stage::RECEIVING
            && standing.attempt == attempt
            && self
                .bundle
                .as_ref()
                .is_some_and(|last| last.head == bundle.head);
        let index = standing.written.get() as usize;
        let chunk = bundle.step(index).filter(|_| is_begun);
        let had_data = self.data.is_some();
        self.data
            .take_if(|(_, sent)| *sent >= CHUNK || chunk.is_none());
        if chunk.is_some() && !had_data && standing.outcome == Outcome::NEEDS_DATA {
            return Next::Read(bundle, index);
        }
        let head = &self.bundle.insert(bundle).head;
        let (step, sent) = match (chunk, &mut self.data) {
            (None, _) => (Step::Begin { attempt, head }, Sent::Other),
            (Some([digest, next]), None) => (Step::Chunk { digest, next }, Sent::Other),
            (Some(_), Some((bytes, sent))) => {
                let start = *sent;
                *sent = CHUNK.min(start + MAX_DATA);
                (Step::Data(start as u32, &bytes[start..*sent]), Sent::Data)
            }
        };
        self.open.push_back((now, sent));
        Next::Send(step)
    }

    /// Takes the chunk that [`Next::Read`] asked for.
    pub fn take_chunk(&mut self, bytes: Vec<u8>) {
        let received = self.standing.map_or(0, |standing| standing.received.get());
        self.data = Some((bytes, received as usize));
    }

    /// Acts on a response. `None` if no step awaited one.
    pub fn answered(
        &mut self,
        standing: Standing,
        device: &mut Device,
        now: Instant,
    ) -> Option<()> {
        let (asked, sent) = self.open.pop_front()?;
        device.take_standing(&standing, now);
        if sent == Sent::Data {
            self.shortest_trip = self.shortest_trip.min(now - asked);
            let is_queueing = now - asked > self.shortest_trip + device.settings.timing.timeout / 8;
            self.window = if is_queueing {
                self.window / 2
            } else {
                self.window + 1
            }
            .clamp(1, MAX_WINDOW);
            return Some(());
        }
        self.standing = Some(standing);
        self.not_before = match standing.outcome {
            Outcome::DONE | Outcome::NEEDS_DATA => None,
            Outcome::BUSY | Outcome::OUT_OF_ORDER => Some(now + SHORT_PAUSE),
            failure => {
                device.step_failed(failure, sent == Sent::Commit, now);
                (sent == Sent::Commit).then_some(now + LONG_PAUSE)
            }
        };
        Some(())
    }
}
