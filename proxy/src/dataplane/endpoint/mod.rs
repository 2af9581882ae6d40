//! The heartbeat port: a small TCP stack that gives the proxy an address on the device's own link.
//!
//! So heartbeats need no lease, no root and no uplink, and open no hole in the gate. The stack has no
//! task: whoever brings a frame runs it, as does a session that reads or writes its [`Stream`].

mod link;
mod stack;
mod stream;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use self::link::Link;
use self::stack::Stack;
use self::stream::Stream;
use crate::base::{RateLimiter, lock};
use crate::fleet::{Fleet, Member};
use crate::session::{Acceptor, HANDSHAKE_TIMEOUT, is_crowded};

/// How many frames one device may send here. Others are dropped, as by a busy link.
const FRAME_RATE: RateLimiter = RateLimiter::new(2000, Duration::from_micros(500));

/// One device's heartbeat port. Its connections end when this is dropped.
pub(super) struct Endpoint {
    stack: Arc<Mutex<Stack>>,
    limiter: RateLimiter,
    fleet: Arc<Fleet>,
    member: Arc<Member>,
    /// With the time of its last connection. It goes once that one's handshake is over.
    acceptor: Option<Box<(Acceptor, Instant)>>,
}

impl Endpoint {
    /// `transmit` sends a frame to the device, or loses it.
    pub fn new(
        fleet: &Arc<Fleet>,
        member: &Arc<Member>,
        transmit: impl Fn(Vec<u8>) + Send + 'static,
    ) -> Self {
        Self {
            stack: Arc::new(Mutex::new(Stack::new(Box::new(transmit)))),
            limiter: FRAME_RATE,
            fleet: fleet.clone(),
            member: member.clone(),
            acceptor: None,
        }
    }

    /// Takes a frame from the device. False if that sends too many.
    pub fn receive(&mut self, frame: Vec<u8>) -> bool {
        let now = Instant::now();
        if !self.limiter.try_acquire(now) {
            return false;
        }
        // The device tries again, as after any loss.
        if is_crowded() && stack::is_opening(&frame) {
            return true;
        }
        self.acceptor.take_if(|it| it.1 + HANDSHAKE_TIMEOUT < now);
        let opened = lock(&self.stack).receive(frame, now);
        if let Some(socket) = opened {
            let new = || Box::new((Acceptor::for_one(self.fleet.clone()), now));
            let (acceptor, last) = &mut **self.acceptor.get_or_insert_with(new);
            *last = now;
            let stream = Stream::new(self.stack.clone(), socket);
            acceptor.accept(Box::new(stream), None, Some(self.member.clone()));
        }
        true
    }

    /// Counts a frame that the proxy has to look at. False if the device sends too many.
    pub fn count_frame(&mut self) -> bool {
        self.limiter.try_acquire(Instant::now())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        lock(&self.stack).reset_all();
    }
}
