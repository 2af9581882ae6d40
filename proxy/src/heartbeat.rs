//! Connections from the agent: the handshake, and which session counts for each monitor.
//!
//! A peer is a stranger until its handshake ends with the device's key. Nothing that a stranger
//! does reaches the gate or the device's session.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::mailbox::Frame;
use bartizan_link::Responder;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::framing::{End, Frames};
use crate::gate::Event;
use crate::keys::Keys;
use crate::random;
use crate::service::{Shared, log};
use crate::session::Session;

/// The most handshakes in progress on one listener. A further one displaces the oldest.
const MAX_STRANGERS: usize = 32;
/// How long a handshake may take.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The least time between two log lines about strangers.
const COMPLAINT_SPACING: Duration = Duration::from_secs(10);

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Frames over any kind of connection.
pub type Connection = Frames<Box<dyn Stream>, 2>;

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
    if peer.key != keys.device_public {
        return Err(Refusal::UnknownDevice);
    }
    Ok(Session::new(connection, channel, peer.introduction))
}

/// Questions each monitor on its newest session. An older one is left over from before a restart.
pub async fn challenge(
    mut sessions: Receiver<Session>,
    shared: Arc<Shared>,
) -> io::Result<Infallible> {
    let mut running = JoinSet::new();
    let mut newest: [Option<AbortHandle>; MAX_MONITORS] = Default::default();
    loop {
        tokio::select! {
            biased;
            Some(ended) = running.join_next() => match ended {
                Err(error) if error.is_cancelled() => {}
                ended => ended??,
            },
            session = sessions.recv() => {
                let session = session.ok_or_else(|| io::Error::other("every listener ended"))?;
                let (index, shared) = (session.index(), shared.clone());
                let task = running.spawn(async move {
                    let offence = session.run(&shared).await?;
                    offence.into_iter().for_each(|offence| shared.apply(Event::Offence(offence)));
                    io::Result::Ok(())
                });
                newest[index].replace(task).inspect(AbortHandle::abort);
            }
        }
    }
}

/// A frame as [`Connection`] has read it.
pub fn framed(bytes: &[u8]) -> Frame<'_> {
    Frame::new(bytes).expect("its length was checked when it was read")
}

/// Writes one frame.
pub async fn send(connection: &mut Connection, frame: Frame<'_>) -> Result<(), End> {
    let bytes = [&frame.prefix(), frame.bytes()].concat();
    connection
        .stream()
        .write_all(&bytes)
        .await
        .or(Err(End::Closed))
}
