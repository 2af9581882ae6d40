//! The heartbeat port: a small TCP stack that gives the proxy an address on the device's own link.
//!
//! So heartbeats need no lease, no root and no uplink, and open no hole in the gate.

mod link;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bartizan_abi::wire::PROXY;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant as Timestamp;
use smoltcp::wire::{EthernetFrame, IpCidr, Ipv4Packet, TcpPacket};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::sync::mpsc::{Receiver, Sender, channel};

pub use self::link::Link;
use crate::base::RateLimiter;
use crate::dataplane::filter::PROXY_MAC;
use crate::fleet::{Fleet, Member};
use crate::session::Acceptor;

/// The proxy answers any link-local address.
const LINK_LOCAL_PREFIX: u8 = 16;
/// What a connection buffers each way. It is more than one segment, so that the device acknowledges
/// a full buffer without delay.
const BUFFER: usize = 2048;
/// The most connections that may be half open. A further one displaces the oldest.
const MAX_HALF_OPEN: usize = 16;
/// The most frames that wait for the stack.
const QUEUE: usize = 128;
/// How many frames one device may send here. Others are dropped, as by a busy link.
const FRAME_RATE: RateLimiter = RateLimiter::new(2000, Duration::from_micros(500));

/// Sends a frame to the device, or loses it.
type Transmit = Box<dyn Fn(Vec<u8>) + Send>;

/// One device's heartbeat port. It ends when this is dropped.
pub(super) struct Endpoint {
    frames: Sender<Vec<u8>>,
    limiter: RateLimiter,
}

impl Endpoint {
    pub fn start(
        fleet: &Arc<Fleet>,
        member: &Arc<Member>,
        transmit: impl Fn(Vec<u8>) + Send + 'static,
    ) -> Self {
        let (frames, received) = channel(QUEUE);
        let acceptor = Acceptor::new(fleet.clone(), Some(member.clone()));
        let stack = Box::new(Stack::new(Box::new(transmit), acceptor));
        tokio::spawn(run(received, stack));
        Self {
            frames,
            limiter: FRAME_RATE,
        }
    }

    /// Takes a frame from the device. False if that sends too many.
    pub fn receive(&mut self, frame: Vec<u8>) -> bool {
        let is_within_rate = self.count_frame();
        if is_within_rate {
            let _ = self.frames.try_send(frame);
        }
        is_within_rate
    }

    /// Counts a frame that the proxy has to look at. False if the device sends too many.
    pub fn count_frame(&mut self) -> bool {
        self.limiter.try_acquire(Instant::now())
    }
}

async fn run(mut frames: Receiver<Vec<u8>>, mut stack: Box<Stack>) {
    let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
    poll_fn(|context| {
        loop {
            match frames.poll_recv(context) {
                Poll::Ready(None) => return Poll::Ready(()),
                Poll::Ready(frame) => stack.link.received = frame,
                Poll::Pending => {}
            }
            if stack.step(context) {
                continue;
            }
            let Some(delay) = stack.delay() else {
                return Poll::Pending;
            };
            timer.as_mut().reset((Instant::now() + delay).into());
            std::task::ready!(timer.as_mut().poll(context));
        }
    })
    .await
}

struct Stack {
    started: Instant,
    link: Link,
    interface: Interface,
    sockets: SocketSet<'static>,
    transmit: Transmit,
    /// Oldest first. One that is half open has no pipe yet.
    connections: Vec<(SocketHandle, Option<DuplexStream>)>,
    acceptor: Acceptor,
}

impl Stack {
    fn new(transmit: Transmit, acceptor: Acceptor) -> Self {
        let mut link = Link::default();
        let mut config = Config::new(PROXY_MAC.into());
        config.random_seed = u64::from_ne_bytes(crate::base::random());
        let mut interface = Interface::new(config, &mut link, Timestamp::ZERO);
        let address = IpCidr::new((*PROXY.ip()).into(), LINK_LOCAL_PREFIX);
        interface.update_ip_addrs(|addresses| addresses.extend([address]));
        Self {
            started: Instant::now(),
            link,
            interface,
            transmit,
            sockets: SocketSet::new(Vec::with_capacity(1)),
            connections: Vec::with_capacity(1),
            acceptor,
        }
    }

    fn now(&self) -> Timestamp {
        Timestamp::ZERO + self.started.elapsed().into()
    }

    /// How long until a TCP timer is due, if one is running.
    fn delay(&mut self) -> Option<Duration> {
        let delay = self.interface.poll_delay(self.now(), &self.sockets);
        delay.map(Duration::from)
    }

    /// Does what can be done at once, and returns whether there may be more.
    fn step(&mut self, context: &mut Context<'_>) -> bool {
        let mut progress = self.link.received.is_some();
        // A socket is made only when it is asked for, since a fleet has many of these stacks.
        if self.link.received.as_deref().is_some_and(is_opening) {
            self.connections.push((self.sockets.add(listener()), None));
        }
        self.interface
            .poll(self.now(), &mut self.link, &mut self.sockets);
        self.link.sent.drain(..).for_each(&self.transmit);

        let mut half_open = self
            .connections
            .iter()
            .filter(|(_, pipe)| pipe.is_none())
            .count();
        self.connections.retain_mut(|(handle, pipe)| {
            let socket = self.sockets.get_mut::<Socket>(*handle);
            let keep = match socket.state() {
                State::Closed | State::Listen => false,
                State::SynReceived if half_open > MAX_HALF_OPEN => {
                    half_open -= 1;
                    false
                }
                State::SynReceived => true,
                _ => {
                    let pipe = pipe.get_or_insert_with(|| hand_over(&mut self.acceptor));
                    progress |= pump(socket, pipe, context);
                    true
                }
            };
            if !keep {
                self.sockets.remove(*handle);
            }
            keep
        });
        progress
    }
}

/// Whether `frame` could be a TCP SYN.
fn is_opening(frame: &[u8]) -> bool {
    let ip = EthernetFrame::new_checked(frame)
        .and_then(|frame| Ipv4Packet::new_checked(frame.payload()));
    ip.and_then(|ip| TcpPacket::new_checked(ip.payload()))
        .is_ok_and(|tcp| tcp.syn())
}

fn listener() -> Socket<'static> {
    let [receiving, sending] = [(); 2].map(|()| SocketBuffer::new(vec![0; BUFFER]));
    let mut socket = Socket::new(receiving, sending);
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket
        .listen(PROXY.port())
        .expect("the socket is new and the port is not 0");
    socket
}

/// Makes a connection's pipe.
fn hand_over(acceptor: &mut Acceptor) -> DuplexStream {
    let (near, far) = tokio::io::duplex(BUFFER);
    acceptor.accept(Box::new(far), None);
    near
}

/// Moves bytes both ways, resets the connection if either end has left, and returns whether it
/// did any of that.
fn pump(socket: &mut Socket<'_>, pipe: &mut DuplexStream, context: &mut Context<'_>) -> bool {
    let mut pipe = Pin::new(pipe);
    let count = |moved: Poll<io::Result<usize>>| match moved {
        Poll::Pending => (0, Some(0)),
        Poll::Ready(Ok(0) | Err(_)) => (0, None),
        Poll::Ready(Ok(count)) => (count, Some(count)),
    };
    let received = socket.recv(|bytes| match bytes {
        [] => (0, Some(0)),
        _ => count(pipe.as_mut().poll_write(context, bytes)),
    });
    let sent = socket.send(|room| match room {
        [] => (0, Some(0)),
        _ => {
            let mut room = ReadBuf::new(room);
            let read = pipe.as_mut().poll_read(context, &mut room);
            count(read.map_ok(|()| room.filled().len()))
        }
    });
    match (received, sent) {
        (Ok(Some(received)), Ok(Some(sent))) => received + sent > 0,
        _ => {
            socket.abort();
            true
        }
    }
}
