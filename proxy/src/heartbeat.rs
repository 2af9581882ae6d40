//! Connections from the agent: the handshake, then challenges and their replies.
//!
//! A peer is a stranger until its handshake ends with the device's key. Nothing that a stranger
//! does reaches the gate or the device's session.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::mailbox::Frame;
use bartizan_abi::policy::AUDIT_REPORT;
use bartizan_abi::wire::{Nonce, Report, Request};
use bartizan_link::{Channel, Responder};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep_until, timeout};

use crate::framing::{End, Frames};
use crate::gate::{Event, Offence};
use crate::keys::Keys;
use crate::random;
use crate::service::{Shared, log};

/// The most handshakes in progress on one listener. A further one displaces the oldest.
const MAX_STRANGERS: usize = 32;
/// How long a handshake may take.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The least time between two log lines about strangers.
const COMPLAINT_SPACING: Duration = Duration::from_secs(10);

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

type Connection = Frames<Box<dyn Stream>, 2>;

/// A connection whose peer holds the device's key.
pub struct Session {
    connection: Connection,
    channel: Channel,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the peer left")]
    Left,
    #[error("the peer's key is not this device's")]
    UnknownDevice,
    #[error(transparent)]
    Link(#[from] bartizan_link::Error),
    #[error(transparent)]
    Entropy(#[from] io::Error),
}

impl From<End> for Refusal {
    fn from(end: End) -> Self {
        match end {
            End::Closed => Self::Left,
            End::BadLength => bartizan_link::Error::Malformed.into(),
        }
    }
}

/// Turns one listener's connections into sessions.
pub async fn greet(
    mut arrivals: Receiver<Box<dyn Stream>>,
    keys: Keys,
    sessions: Sender<Session>,
) -> io::Result<Infallible> {
    let mut handshakes = JoinSet::new();
    let mut strangers = VecDeque::<AbortHandle>::new();
    let mut quiet_until = Instant::now();
    loop {
        tokio::select! {
            Some(stream) = arrivals.recv() => {
                strangers.retain(|stranger| !stranger.is_finished());
                if strangers.len() == MAX_STRANGERS && let Some(oldest) = strangers.pop_front() {
                    oldest.abort();
                }
                let handshake = timeout(HANDSHAKE_TIME, handshake(stream, keys.clone()));
                strangers.push_back(handshakes.spawn(handshake));
            }
            Some(ended) = handshakes.join_next() => match ended {
                Ok(Ok(Ok(session))) => drop(sessions.send(session).await),
                Ok(Ok(Err(Refusal::Entropy(error)))) => return Err(error),
                Ok(Ok(Err(Refusal::Left)) | Err(_)) | Err(_) => {}
                Ok(Ok(Err(refusal))) => if Instant::now() >= quiet_until {
                    quiet_until = Instant::now() + COMPLAINT_SPACING;
                    log(format_args!("ignored a connection: {refusal}"));
                }
            },
            else => return Err(io::Error::other("a heartbeat listener ended")),
        }
    }
}

async fn handshake(stream: Box<dyn Stream>, keys: Keys) -> Result<Session, Refusal> {
    let mut connection = Frames::new(stream, Frame::length);
    let first = connection.next().await?;
    let mut out = [0; _];
    let (responder, answer) =
        Responder::start(&keys.proxy_secret, random()?, framed(&first), &mut out)?;
    send(&mut connection, answer).await?;
    let (channel, peer) = responder.finish(framed(&connection.next().await?))?;
    if peer != keys.device_public {
        return Err(Refusal::UnknownDevice);
    }
    Ok(Session {
        connection,
        channel,
    })
}

/// Challenges the device on its newest session. An older one is left over from before a restart.
pub async fn challenge(
    mut sessions: Receiver<Session>,
    interval: Duration,
    shared: Arc<Shared>,
) -> io::Result<Infallible> {
    let mut next = None;
    loop {
        let session = match next.take() {
            None => sessions.recv().await,
            waiting => waiting,
        };
        let mut session = session.ok_or_else(|| io::Error::other("every listener ended"))?;
        tokio::select! {
            biased;
            offence = session.run(interval, &shared) => if let Some(offence) = offence? {
                shared.apply(Event::Offence(offence));
            },
            newer = sessions.recv() => next = newer,
        }
    }
}

impl Session {
    /// Runs until the connection ends, and returns the offence that ended it, if one did.
    async fn run(&mut self, interval: Duration, shared: &Shared) -> io::Result<Option<Offence>> {
        let mut due = Instant::now();
        let mut open: Option<(Nonce, Instant)> = None;
        loop {
            let frame = tokio::select! {
                biased;
                frame = self.connection.next() => frame,
                () = sleep_until(due.into()), if open.is_none() => {
                    let (nonce, asked) = (random()?, Instant::now());
                    (open, due) = (Some((nonce, asked)), asked + interval);
                    match self.ask(Request::Challenge(nonce)).await {
                        Ok(()) => continue,
                        Err(end) => Err(end),
                    }
                }
            };
            let event = match frame {
                Ok(frame) => self.read(&frame, &mut open),
                Err(End::BadLength) => Err(Offence::Malformed),
                Err(End::Closed) => return Ok(None),
            };
            match event {
                Ok(Some(event)) => shared.apply(event),
                Ok(None) => {}
                Err(offence) => return Ok(Some(offence)),
            }
        }
    }

    async fn ask(&mut self, request: Request) -> Result<(), End> {
        let mut out = [0; _];
        let frame = self.channel.seal(request.encode(&mut [0; _]), &mut out);
        send(&mut self.connection, frame).await
    }

    /// What `frame` means for the gate, given the `open` challenge. An error ends the session.
    fn read(
        &mut self,
        frame: &[u8],
        open: &mut Option<(Nonce, Instant)>,
    ) -> Result<Option<Event>, Offence> {
        let mut message = [0; _];
        let message = self.channel.open(framed(frame), &mut message);
        let message = message.or(Err(Offence::Forged))?;
        if let [AUDIT_REPORT, lines @ ..] = message {
            let lines = lines
                .split(|&byte| byte == b'\n')
                .filter(|line| !line.is_empty());
            lines.for_each(|line| log(line.escape_ascii()));
            return Ok(None);
        }
        match Report::decode(message).ok_or(Offence::Malformed)? {
            Report::Reply(nonce, status) => match open.take() {
                Some((sent, asked)) if sent == nonce => Ok(Some(Event::Reply { asked, status })),
                _ => Err(Offence::WrongNonce),
            },
            Report::Alert(status) | Report::Unsupported(_, status) => {
                Ok(status.finding.map(Offence::Finding).map(Event::Offence))
            }
            Report::Rejected(status) => {
                Err(status.finding.map_or(Offence::Rejected, Offence::Finding))
            }
            Report::Unknown(_) => Ok(None),
        }
    }
}

fn framed(bytes: &[u8]) -> Frame<'_> {
    Frame::new(bytes).expect("its length was checked when it was read")
}

async fn send(connection: &mut Connection, frame: Frame<'_>) -> Result<(), End> {
    let bytes = [&frame.prefix(), frame.bytes()].concat();
    connection
        .stream()
        .write_all(&bytes)
        .await
        .or(Err(End::Closed))
}
