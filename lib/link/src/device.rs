//! The runtime's end of the link: one session at a time, over whatever the agent relays.
//!
//! The agent is hostile. It can end a session at will, which only makes the device silent. A frame
//! that fails inside a session gets one last report, and ends the session.

use core::mem;

use bartizan_abi::identity::{Identity, Key};
use bartizan_abi::mailbox::{Buffer, Frame, ToAgent, ToMonitor};
use bartizan_abi::wire::{Introduction, MAX_MESSAGE, Report, Request, Status};
use noise_protocol::Hash;
use zerocopy::transmute_ref;

use crate::suite::Sha256;
use crate::{Channel, Error, FrameBuffer, Initiator};

#[expect(clippy::large_enum_variant, reason = "there is one, and no heap")]
enum Session {
    None,
    Greeting(Initiator),
    Open { channel: Channel, alerted: bool },
}

/// Answers the proxy.
pub trait Respond {
    /// Encodes the response to a request, or to a frame that holds none and so ends the session, and
    /// returns its length.
    fn respond(self, request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]) -> usize;
}

impl<F: FnOnce(Option<Request<'_>>, &mut [u8; MAX_MESSAGE]) -> usize> Respond for F {
    fn respond(self, request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]) -> usize {
        self(request, out)
    }
}

/// A status is enough to answer challenges.
impl Respond for &Status {
    fn respond(self, request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]) -> usize {
        let report = match request {
            Some(Request::Challenge(nonce)) => Report::Reply(nonce, *self),
            Some(other) => Report::Unsupported(other.kind(), *self),
            None => Report::Rejected(*self),
        };
        report.encode(out).len()
    }
}

/// A device's keys and its session with the proxy.
///
/// Every datagram that it returns must reach the agent, in order. The proxy takes a gap for
/// tampering, so a caller whose mailbox is full keeps the datagram and makes no other until then.
pub struct DeviceLink {
    identity: Identity,
    /// What each new session is told.
    pub introduction: Introduction,
    /// The HKDF chain that ephemeral keys come from.
    chain: Key,
    /// The agent's tag for the connection that `session` is on.
    connection: u32,
    session: Session,
}

impl DeviceLink {
    /// `seed` is 32 random bytes that no other boot shares. An unfilled one is refused.
    pub fn new(identity: &Identity, seed: &[u8; 32]) -> Result<Self, Error> {
        if seed.iter().all(|&byte| byte == seed[0]) {
            return Err(Error::NoEntropy);
        }
        let mut introduction = Introduction::SOLE;
        introduction
            .boot
            .copy_from_slice(&Sha256::hkdf(seed, b"boot").0[..16]);
        Ok(Self {
            identity: identity.clone(),
            introduction,
            chain: Sha256::hkdf(seed, &identity.device_secret).0,
            connection: 0,
            session: Session::None,
        })
    }

    /// Acts on a datagram from the agent, and returns the one to send back, if any.
    /// Those about the watched domain are the caller's business, and are ignored.
    pub fn handle<'a>(
        &mut self,
        datagram: ToMonitor<'_>,
        respond: impl Respond,
        out: &'a mut Buffer,
    ) -> Option<&'a [u8]> {
        let mut scratch = [0; _];
        let (tag, frame) = match datagram {
            ToMonitor::Opened(tag) => (tag, self.greet(tag, &mut scratch)),
            ToMonitor::Frame(tag, frame) if tag == self.connection => {
                (tag, self.on_frame(frame, respond, &mut scratch))
            }
            ToMonitor::Frame(tag, _) => (tag, None),
            ToMonitor::Closed(tag) if tag == self.connection => {
                self.disconnect();
                return None;
            }
            ToMonitor::AskRoute(_) => {
                return Some(ToAgent::Route(transmute_ref!(&self.identity.route)).encode(out));
            }
            ToMonitor::Closed(_) | ToMonitor::TakeBaseline(_) | ToMonitor::ShuttingDown(_) => {
                return None;
            }
        };
        let response = frame.map_or(ToAgent::Close(tag), |frame| ToAgent::Frame(tag, frame));
        Some(response.encode(out))
    }

    /// Returns a datagram that tells the proxy of the finding in `status` ahead of its next
    /// challenge: once in a session for each time that there comes to be one.
    pub fn alert<'a>(&mut self, status: &Status, out: &'a mut Buffer) -> Option<&'a [u8]> {
        let Session::Open { alerted, .. } = &mut self.session else {
            return None;
        };
        if mem::replace(alerted, status.finding.is_some()) || status.finding.is_none() {
            return None;
        }
        self.tell(Report::Alert(*status).encode(&mut [0; _]), out)
    }

    /// Whether there is a session.
    pub fn is_open(&self) -> bool {
        matches!(self.session, Session::Open { .. })
    }

    /// Returns a datagram that carries an encoded report to the proxy, if there is a session.
    pub fn tell<'a>(&mut self, report: &[u8], out: &'a mut Buffer) -> Option<&'a [u8]> {
        let Session::Open { channel, .. } = &mut self.session else {
            return None;
        };
        let mut scratch = [0; _];
        Some(ToAgent::Frame(self.connection, channel.seal(report, &mut scratch)).encode(out))
    }

    /// Forgets the session, after which an unsent datagram may be thrown away.
    pub fn disconnect(&mut self) {
        self.session = Session::None;
    }

    /// Forgets the session, and returns the datagram that has the agent make a new connection.
    pub fn hang_up<'a>(&mut self, out: &'a mut Buffer) -> &'a [u8] {
        self.disconnect();
        ToAgent::Close(self.connection).encode(out)
    }

    fn greet<'a>(&mut self, connection: u32, out: &'a mut FrameBuffer) -> Option<Frame<'a>> {
        self.disconnect();
        self.connection = connection;
        let ephemeral;
        (self.chain, ephemeral) = Sha256::hkdf(&self.chain, b"ephemeral");
        let (initiator, frame) = Initiator::start(&self.identity, ephemeral, out).ok()?;
        self.session = Session::Greeting(initiator);
        Some(frame)
    }

    fn on_frame<'a>(
        &mut self,
        frame: Frame<'_>,
        respond: impl Respond,
        out: &'a mut FrameBuffer,
    ) -> Option<Frame<'a>> {
        match mem::replace(&mut self.session, Session::None) {
            Session::None => None,
            Session::Greeting(initiator) => {
                let (channel, last) = initiator.finish(frame, &self.introduction, out).ok()?;
                let alerted = false;
                self.session = Session::Open { channel, alerted };
                Some(last)
            }
            Session::Open {
                mut channel,
                alerted,
            } => {
                let mut message = [0; _];
                let opened = channel.open(frame, &mut message).ok();
                let request = opened.and_then(Request::decode);
                let is_sound = request.is_some();
                let mut response = [0; _];
                let length = respond.respond(request, &mut response);
                let sealed = channel.seal(&response[..length], out);
                if is_sound {
                    self.session = Session::Open { channel, alerted };
                }
                Some(sealed)
            }
        }
    }
}
