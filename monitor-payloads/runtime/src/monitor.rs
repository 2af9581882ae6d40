//! The runtime's loop, which shares one core between the mailbox and the payload.
//!
//! Each gets a bounded slice in turn. So a payload that hangs cannot delay a heartbeat by more than
//! a slice, and a flood of messages cannot keep the payload from running.

use core::time::Duration;
use core::{fmt, mem};

use bartizan_abi::call::Error;
use bartizan_abi::identity::{self, Identity};
use bartizan_abi::mailbox::{Buffer, ToAgent, ToMonitor};
use bartizan_abi::monitor::Config;
use bartizan_abi::policy::Piece;
use bartizan_link::Device;
use zeroize::Zeroize;

use crate::Machine;
use crate::policy::{Loader, PolicyBuffer, audit_report};
use crate::watch::Watch;

const PAYLOAD_SLICE: Duration = Duration::from_millis(10);
/// The message in hand is always finished, so a handshake may overrun this.
const MAILBOX_SLICE: Duration = Duration::from_millis(2);

/// Why the runtime will not start.
#[derive(Debug)]
pub enum Refusal {
    /// The device has no usable keys.
    Identity(identity::Error),
    /// The link cannot be made safely.
    Link(bartizan_link::Error),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity(error) => error.fmt(f),
            Self::Link(error) => error.fmt(f),
        }
    }
}

/// A running monitor.
pub struct Monitor {
    watch: Watch,
    link: Device,
    loader: Loader,
    /// The proxy has spoken since it was last sent the audit log. So its challenges pace the log.
    audit_due: bool,
    outbox: Buffer,
    /// The length of a datagram in `outbox` that has yet to go. The proxy takes a gap for
    /// tampering, so no other is made until it has.
    unsent: Option<usize>,
}

impl Monitor {
    /// Takes the keys and the seed out of `config`, leaving zeros.
    pub fn new(config: &mut Config, buffer: &'static mut PolicyBuffer) -> Result<Self, Refusal> {
        let link = Identity::decode(&config.identity)
            .map_err(Refusal::Identity)
            .and_then(|identity| Device::new(&identity, &config.seed).map_err(Refusal::Link));
        config.identity.zeroize();
        config.seed.zeroize();
        Ok(Self {
            watch: Watch::new(Duration::from_millis(config.period_ms)),
            link: link?,
            loader: Loader::new(config, buffer),
            audit_due: false,
            outbox: [0; _],
            unsent: None,
        })
    }

    /// Serves the mailbox, then runs the payload or sleeps. To be called for ever.
    pub fn turn(&mut self, machine: &mut impl Machine) {
        let alarm = machine.take_alarm();
        if let Some(finding) = alarm {
            self.watch.latch(finding, machine);
        }
        self.observe_generation(machine);

        let deadline = machine.now() + MAILBOX_SLICE;
        let mut backlog = self.serve_mailbox(machine);
        while backlog && machine.now() < deadline {
            backlog = self.serve_mailbox(machine);
        }

        if self.watch.schedule(machine) {
            let exit = machine.run_payload(machine.now() + PAYLOAD_SLICE);
            self.observe_generation(machine);
            self.watch.payload_exited(exit, machine);
        } else if !backlog && alarm.is_none() {
            machine.sleep(self.watch.next_check());
        }
    }

    fn observe_generation(&mut self, machine: &mut impl Machine) {
        if self.watch.observe(machine.generation()) {
            self.link.disconnect();
            self.unsent = None;
        }
    }

    /// Moves at most one datagram each way. Returns false when only the doorbell can bring more.
    fn serve_mailbox(&mut self, machine: &mut impl Machine) -> bool {
        if !self.flush(machine) {
            return false;
        }
        let status = self.watch.status(machine.now());
        self.unsent = match self.watch.take_answer() {
            Some((tag, answer)) => Some(ToAgent::Reference(tag, answer).encode(&mut self.outbox)),
            None => self.link.alert(&status, &mut self.outbox),
        }
        .map(<[u8]>::len);

        if self.unsent.is_none() && mem::take(&mut self.audit_due) && self.link.is_open() {
            let mut report = [0; _];
            let report = audit_report(machine, &mut report);
            let datagram = report.and_then(|report| self.link.tell(report, &mut self.outbox));
            self.unsent = datagram.map(<[u8]>::len);
        }
        if self.unsent.is_none() {
            let mut inbox = [0; _];
            match machine.receive(&mut inbox) {
                Ok(length) => self.handle(&inbox[..length], machine),
                Err(Error::Invalid) => {}
                Err(_) => return false,
            }
        }
        self.flush(machine)
    }

    fn handle(&mut self, datagram: &[u8], machine: &mut impl Machine) {
        // The sender may belong to a boot that began a moment ago.
        self.observe_generation(machine);
        let reply = match ToMonitor::decode(datagram) {
            Some(ToMonitor::TakeReference(tag)) => {
                let answer = self.watch.request_reference(tag, machine);
                answer.map(|answer| ToAgent::Reference(tag, answer).encode(&mut self.outbox))
            }
            Some(message) => {
                let status = self.watch.status(machine.now());
                self.audit_due = true;
                self.link.handle(message, &status, &mut self.outbox)
            }
            None => Piece::decode(datagram).and_then(|piece| {
                let outcome = self.loader.receive(piece, machine)?;
                Some(outcome.encode(piece.tag, &mut self.outbox))
            }),
        };
        self.unsent = reply.map(<[u8]>::len);
    }

    /// Tries to empty the outbox, and returns whether it is empty.
    fn flush(&mut self, machine: &mut impl Machine) -> bool {
        let outbox = &self.outbox;
        self.unsent
            .take_if(|&mut length| machine.send(&outbox[..length]) != Err(Error::Again));
        self.unsent.is_none()
    }
}
