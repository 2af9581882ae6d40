//! The runtime's loop, which shares one core between the mailbox and the payload.
//!
//! Each gets a bounded slice in turn. So a payload that hangs cannot delay a heartbeat by more than
//! a slice, and a flood of messages cannot keep the payload from running.

use core::time::Duration;
use core::{fmt, mem};

use bartizan_abi::call::Error;
use bartizan_abi::errand::Answer;
use bartizan_abi::identity::{self, Identity};
use bartizan_abi::mailbox::{Buffer, ToAgent, ToMonitor};
use bartizan_abi::monitor::{Config, flag};
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, Outcome};
use bartizan_abi::policy::Piece;
use bartizan_abi::wire::{Introduction, MAX_MESSAGE, Report, Request};
use bartizan_link::{Device, Respond};
use zeroize::Zeroize;

use crate::errands::Errands;
use crate::loader::{Loader, Staging};
use crate::policy::{self, PolicyBuffer, audit_report};
use crate::watch::Watch;
use crate::{Instant, Machine};

const PAYLOAD_SLICE: Duration = Duration::from_millis(10);
/// The message in hand is always finished, so a handshake may overrun this.
const MAILBOX_SLICE: Duration = Duration::from_millis(2);
/// How long a farewell waits for the relay to replace a connection that has ended, as it has to
/// after a suspend. Unheard, the farewell would have the next boot quarantined.
const RECONNECTION: Duration = Duration::from_secs(5);

/// Why the runtime will not start.
#[derive(Debug)]
pub enum Refusal {
    /// The device has no usable keys.
    Identity(identity::Error),
    /// The link cannot be made safely.
    Link(bartizan_link::Error),
    /// The image is a release, and the identity is not.
    DevelopmentIdentity,
    /// The boot image's payload does not load.
    Payload(Outcome),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity(error) => error.fmt(f),
            Self::Link(error) => error.fmt(f),
            Self::DevelopmentIdentity => {
                f.write_str("a release image takes no development identity")
            }
            Self::Payload(why) => write!(f, "the payload is refused: {why}"),
        }
    }
}

/// A running monitor.
pub struct Monitor {
    watch: Watch,
    link: Device,
    loader: Loader,
    policies: policy::Loader,
    errands: Errands,
    /// A challenge has come since the proxy was last sent the audit log, so those pace the log.
    audit_due: bool,
    /// Likewise for a look at the list of measurements.
    growth_due: bool,
    outbox: Buffer,
    /// The length of a datagram in `outbox` that has yet to go. The proxy takes a gap for
    /// tampering, so no other is made until it has.
    unsent: Option<usize>,
    /// Datagrams may have been lost, and the agent has yet to be told to connect again.
    must_hang_up: bool,
    /// Until then, a session that has ended may soon be followed by another.
    reconnects_by: Instant,
}

impl Monitor {
    /// Takes the keys and the seed out of `config`, leaving zeros, and loads the payload that is in
    /// `staging`.
    pub fn new(
        config: &mut Config,
        policy: &'static mut PolicyBuffer,
        staging: &'static mut Staging,
        machine: &mut impl Machine,
    ) -> Result<Self, Refusal> {
        let (identity, seed) = (Identity::decode(&config.identity), config.seed);
        config.identity.zeroize();
        config.seed.zeroize();
        let identity = identity.map_err(Refusal::Identity)?;
        if config.flags & flag::RELEASE != 0 && identity.fleet_key == DEVELOPMENT_FLEET_KEY {
            return Err(Refusal::DevelopmentIdentity);
        }
        let mut link = Device::new(&identity, &seed).map_err(Refusal::Link)?;
        link.introduction = Introduction {
            boot: link.introduction.boot,
            ..config.introduction
        };
        let loader = Loader::boot(config, identity.fleet_key, staging, machine);
        let loader = loader.map_err(Refusal::Payload)?;
        Ok(Self {
            watch: Watch::new(config, &seed, loader.version()),
            link,
            loader,
            policies: policy::Loader::new(config, policy),
            errands: Errands::new(&identity.device_secret),
            audit_due: false,
            growth_due: false,
            outbox: [0; _],
            unsent: None,
            must_hang_up: false,
            reconnects_by: Instant::ZERO,
        })
    }

    /// Serves the mailbox, then runs the payload or sleeps. To be called for ever.
    pub fn turn(&mut self, machine: &mut impl Machine) {
        let alarm = machine.take_alarm();
        if let Some((finding, detail)) = alarm {
            self.watch.alarm(finding, detail, machine);
        }
        self.observe_generation(machine);

        let deadline = machine.now() + MAILBOX_SLICE;
        let mut backlog = self.serve_mailbox(machine);
        while backlog && machine.now() < deadline {
            backlog = self.serve_mailbox(machine);
        }

        if self.watch.schedule(machine) {
            self.run_payload(machine);
        } else if !backlog && alarm.is_none() {
            let gives_up = Some(self.reconnects_by)
                .filter(|_| self.watch.farewell.is_awaited() && !self.link.is_open())
                .filter(|_| self.unsent.is_none());
            machine.sleep(self.watch.next_check().into_iter().chain(gives_up).min());
            // The watched domain can see its queue move, so a check that is due begins first.
            self.observe_generation(machine);
            if self.watch.schedule(machine) {
                self.run_payload(machine);
            }
        }
    }

    fn run_payload(&mut self, machine: &mut impl Machine) {
        let began = machine.now();
        let exit = machine.run_payload(began + PAYLOAD_SLICE);
        // A machine that stalls, or a core that is away for long, is not the payload's doing.
        (self.watch).charge((machine.now() - began).min(PAYLOAD_SLICE));
        self.observe_generation(machine);
        self.watch.payload_exited(exit, machine);
    }

    fn observe_generation(&mut self, machine: &mut impl Machine) {
        if self.watch.observe(machine) {
            self.link.disconnect();
            (self.unsent, self.reconnects_by) = (None, Instant::ZERO);
        }
    }

    /// Ends the session after a suspend, before either end can take a lost frame for tampering.
    fn abandon_session(&mut self, now: Instant) {
        self.note_session(now);
        self.link.disconnect();
        self.must_hang_up = true;
        let outbox = &self.outbox;
        self.unsent.take_if(|&mut length| {
            matches!(ToAgent::decode(&outbox[..length]), Some(ToAgent::Frame(..)))
        });
    }

    fn note_session(&mut self, now: Instant) {
        if self.link.is_open() {
            self.reconnects_by = now + RECONNECTION;
        }
    }

    /// Moves at most one datagram each way. Returns false when only the doorbell can bring more.
    fn serve_mailbox(&mut self, machine: &mut impl Machine) -> bool {
        if !self.flush(machine) {
            return false;
        }
        self.unsent = self.compose(machine);
        if self.unsent.is_none() {
            let mut inbox = [0; _];
            match machine.receive(&mut inbox) {
                Ok(length) => self.handle(&inbox[..length], machine),
                Err(Error::Invalid) => {}
                Err(Error::Lost) => self.abandon_session(machine.now()),
                Err(_) => return false,
            }
        }
        self.flush(machine)
    }

    /// Puts in the outbox the most urgent datagram that answers nothing just received.
    fn compose(&mut self, machine: &mut impl Machine) -> Option<usize> {
        if mem::take(&mut self.must_hang_up) {
            return Some(self.link.hang_up(&mut self.outbox).len());
        }
        let now = machine.now();
        self.note_session(now);
        let status = self.watch.status(now);
        if let Some((tag, answer)) = self.watch.take_answer() {
            return Some(
                ToAgent::Reference(tag, answer)
                    .encode(&mut self.outbox)
                    .len(),
            );
        }
        if let Some(alert) = self.link.alert(&status, &mut self.outbox) {
            return Some(alert.len());
        }
        let hopeless = self.reconnects_by <= now || status.finding.is_some();
        if let Some((tag, heard)) = self.watch.farewell.take_answer(hopeless) {
            return Some(ToAgent::Farewell(tag, heard).encode(&mut self.outbox).len());
        }
        if !self.link.is_open() {
            return None;
        }
        let out = &mut [0; _];
        let report = if let Some(nonce) = self.watch.take_ended_run() {
            Report::End(nonce, status).encode(out)
        } else if let Some(crashes) = self.watch.crashes.take_news() {
            Report::Crashes(crashes).encode(out)
        } else if let Some(notice) = self.watch.take_notice() {
            Report::Notice(notice).encode(out)
        } else if !hopeless && self.watch.farewell.take_news() {
            Answer::Leaving.encode(out)
        } else if mem::take(&mut self.growth_due) && self.errands.take_growth(machine) {
            Answer::Grown.encode(out)
        } else if mem::take(&mut self.audit_due) {
            audit_report(machine, out)?
        } else {
            return None;
        };
        self.link.tell(report, &mut self.outbox).map(<[u8]>::len)
    }

    fn handle(&mut self, datagram: &[u8], machine: &mut impl Machine) {
        // The sender may belong to a boot that began a moment ago.
        self.observe_generation(machine);
        let reply = match ToMonitor::decode(datagram) {
            Some(ToMonitor::TakeReference(tag)) => {
                let answer = self.watch.request_reference(tag, machine);
                answer.map(|answer| ToAgent::Reference(tag, answer).encode(&mut self.outbox))
            }
            Some(ToMonitor::Farewell(tag)) => {
                self.watch.take_leave(tag, machine.now());
                None
            }
            Some(message) => {
                if let ToMonitor::Opened(_) = message {
                    self.watch.forget_run();
                    self.watch.farewell.reconnected();
                }
                let respond = |request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]| {
                    let (watch, is_challenge) = (
                        &mut self.watch,
                        matches!(request, Some(Request::Challenge(_))),
                    );
                    self.audit_due |= is_challenge;
                    self.growth_due |= is_challenge;
                    match request {
                        Some(Request::Errand(errand)) => {
                            self.errands.run(errand, watch, machine, out)
                        }
                        other => respond(other, watch, &mut self.loader, machine, out),
                    }
                };
                self.link.handle(message, respond, &mut self.outbox)
            }
            None => Piece::decode(datagram).and_then(|piece| {
                let outcome = self.policies.receive(piece, machine)?;
                Some(outcome.encode(piece.tag, &mut self.outbox))
            }),
        };
        self.unsent = reply.map(<[u8]>::len);
    }

    /// Tries to empty the outbox, and returns whether it is empty.
    fn flush(&mut self, machine: &mut impl Machine) -> bool {
        while let Some(length) = self.unsent {
            match machine.send(&self.outbox[..length]) {
                Err(Error::Again) => return false,
                Err(Error::Lost) => self.abandon_session(machine.now()),
                _ => self.unsent = None,
            }
        }
        true
    }
}

fn respond(
    request: Option<Request<'_>>,
    watch: &mut Watch,
    loader: &mut Loader,
    machine: &mut impl Machine,
    out: &mut [u8; MAX_MESSAGE],
) -> usize {
    let report = match request {
        Some(Request::Start(nonce)) => {
            watch.start_run(nonce);
            Report::Started(nonce, watch.status(machine.now()))
        }
        Some(Request::Payload(piece)) => {
            let outcome = loader.receive(piece, machine);
            if outcome == Outcome::LOADED {
                watch.payload_replaced(loader.version());
            }
            Report::Payload(outcome, watch.status(machine.now()))
        }
        other => return watch.status(machine.now()).respond(other, out),
    };
    report.encode(out).len()
}
