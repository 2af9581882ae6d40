//! Connections from agents, until their handshake ends.
//!
//! A peer is a stranger until it has proved a device's key. Nothing that a stranger does reaches a
//! gate or a session. Each listener has its own room for strangers and its own rate limit, so a
//! flood on one cannot crowd out another.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::Hello;
use bartizan_link::{Error, Responder};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio::time::{timeout, timeout_at};
use zerocopy::FromBytes;

use super::authenticated::Session;
use super::connection::{Stream, framed, prefixed, send};
use super::pacing::Queue;
use crate::base::RateLimiter;
use crate::base::framing::{End, Frames};
use crate::base::lock;
use crate::base::tcp::accept;
use crate::fleet::{Fleet, Member};
use crate::log::log;

/// The most handshakes in progress from one address. A further one displaces the oldest.
const PER_SOURCE: usize = 32;
/// Likewise on one listener. A further one displaces the oldest from the busiest address.
const PER_LISTENER: usize = 2048;
/// How long a handshake may take.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// One that has waited longer for its turn is dropped, since the work would be wasted on it.
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// The rate of handshakes on the TCP listener, and on a device's own link.
const LISTENER_RATE: RateLimiter = RateLimiter::new(128, Duration::from_micros(500));
/// Likewise from one address, so that none takes the whole of the listener's.
const SOURCE_RATE: RateLimiter = RateLimiter::new(32, Duration::from_millis(10));
const LINK_RATE: RateLimiter = RateLimiter::new(32, Duration::from_millis(100));

#[derive(Debug, thiserror::Error)]
enum HandshakeError {
    #[error("the peer left")]
    Left,
    #[error("the peer's key is not this device's")]
    UnknownDevice,
    #[error(transparent)]
    Link(#[from] Error),
}

impl From<End> for HandshakeError {
    fn from(end: End) -> Self {
        match end {
            End::Closed => Self::Left,
            End::BadLength => Error::Malformed.into(),
        }
    }
}

type SharedLimiter = Arc<Mutex<RateLimiter>>;

/// The handshakes from one address, oldest first.
struct Source {
    queue: VecDeque<AbortHandle>,
    limiter: SharedLimiter,
}

/// Turns one listener's connections into sessions.
pub struct Acceptor {
    fleet: Arc<Fleet>,
    strangers: HashMap<Option<IpAddr>, Source>,
    /// No fewer than there are.
    count: usize,
    limiter: SharedLimiter,
    waiting: Arc<Queue>,
}

impl Acceptor {
    /// That of one device's own link.
    pub fn for_one(fleet: Arc<Fleet>) -> Self {
        Self::new(fleet, LINK_RATE)
    }

    /// That of a listener which many devices share.
    pub fn for_many(fleet: Arc<Fleet>) -> Self {
        Self::new(fleet, LISTENER_RATE)
    }

    fn new(fleet: Arc<Fleet>, rate: RateLimiter) -> Self {
        Self {
            fleet,
            strangers: HashMap::new(),
            count: 0,
            limiter: Arc::new(Mutex::new(rate)),
            waiting: Arc::default(),
        }
    }

    /// If the connection has an `owner`, no other device's key is taken on it.
    pub fn accept(
        &mut self,
        stream: Box<dyn Stream>,
        source: Option<IpAddr>,
        owner: Option<Arc<Member>>,
    ) {
        let prune = |source: &mut Source| source.queue.retain(|stranger| !stranger.is_finished());
        if self.count >= PER_LISTENER {
            self.strangers.values_mut().for_each(prune);
            self.strangers.retain(|_, source| !source.queue.is_empty());
            self.count = self
                .strangers
                .values()
                .map(|source| source.queue.len())
                .sum();
            let queues = self.strangers.values_mut().map(|source| &mut source.queue);
            let busiest = queues
                .max_by_key(|queue| queue.len())
                .filter(|_| self.count >= PER_LISTENER);
            busiest
                .and_then(VecDeque::pop_front)
                .inspect(AbortHandle::abort);
        }
        let source = self.strangers.entry(source).or_insert_with(|| Source {
            queue: VecDeque::new(),
            limiter: Arc::new(Mutex::new(SOURCE_RATE)),
        });
        prune(source);
        let limiters = [source.limiter.clone(), self.limiter.clone()];
        let queue = &mut source.queue;
        if queue.len() == PER_SOURCE {
            queue.pop_front().inspect(AbortHandle::abort);
        }
        let fleet = self.fleet.clone();
        let waiting = self.waiting.clone();
        let task = tokio::spawn(async move {
            // The task's own memory lasts as long as its handle in the queue, and this does not.
            let handshake = Box::pin(handshake(
                stream,
                fleet.clone(),
                owner.clone(),
                limiters,
                &waiting,
            ));
            match timeout(HANDSHAKE_TIMEOUT, handshake).await {
                Ok(Ok(session)) => drop(tokio::spawn(session.run())),
                Ok(Err(HandshakeError::Left)) | Err(_) => {}
                Ok(Err(error)) => {
                    complain(&error);
                    if let Some(owner) = owner {
                        fleet.with(&owner, |device, _| device.handshake_failed(error));
                    }
                }
            }
        });
        queue.push_back(task.abort_handle());
        self.count += 1;
    }
}

/// Takes heartbeats on an address of this host.
pub async fn listen(listener: TcpListener, fleet: Arc<Fleet>) {
    let mut acceptor = Acceptor::for_many(fleet);
    loop {
        let (stream, peer) = accept(&listener).await;
        acceptor.accept(Box::new(stream), Some(peer.ip()), None);
    }
}

fn complain(error: &HandshakeError) {
    static COMPLAINTS: Mutex<RateLimiter> =
        Mutex::new(RateLimiter::new(1, Duration::from_secs(10)));
    if lock(&COMPLAINTS).try_acquire(Instant::now()) {
        log(format_args!("ignored a connection: {error}"));
    }
}

async fn handshake(
    stream: Box<dyn Stream>,
    fleet: Arc<Fleet>,
    owner: Option<Arc<Member>>,
    limiters: [SharedLimiter; 2],
    waiting: &Queue,
) -> Result<Box<Session>, HandshakeError> {
    /// How often a handshake that is held back asks again.
    const RETRY: Duration = Duration::from_millis(50);
    let last_start = Instant::now() + LONGEST_WAIT;
    let mut connection = Frames::new(stream, Frame::length);
    let first = connection.next().await?;
    let (hello, _) = Hello::read_from_prefix(&first).or(Err(Error::Malformed))?;
    hello
        .check()
        .map_err(|version| version.map_or(Error::Malformed, Error::Version))?;
    let secret = fleet
        .roster()
        .secret(&hello.proxy_public)
        .ok_or(Error::WrongProxy)?;
    for limiter in limiters {
        while !lock(&limiter).try_acquire(Instant::now()) {
            tokio::time::sleep(RETRY).await;
        }
    }
    let turn = timeout_at(last_start.into(), waiting.turn()).await;
    turn.or(Err(HandshakeError::Left))?;
    let greeted = Instant::now();
    let (responder, response) =
        Responder::start(&secret, crate::base::random(), framed(&first), &mut [0; _])
            .map(|(responder, response)| (responder, prefixed(response)))?;
    send(&mut connection, &response).await?;
    let (channel, peer) = responder.finish(framed(&connection.next().await?))?;
    let member = fleet.roster().with_key(&peer.key).filter(|member| {
        member.keys.proxy_secret == secret && owner.is_none_or(|owner| Arc::ptr_eq(&owner, member))
    });
    Ok(Box::new(Session::new(
        fleet.clone(),
        member.ok_or(HandshakeError::UnknownDevice)?,
        connection,
        channel,
        peer.introduction,
        greeted,
    )))
}
