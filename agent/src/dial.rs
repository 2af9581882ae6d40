//! Finds the proxy and connects to it: on the device's own link, across a network, or through a tunnel.
//!
//! A proxy on the link answers in a millisecond, and costs nothing to ask. One at another site may take
//! seconds, be heard from once a minute, and be paid for by the byte.

use std::fmt::{self, Display};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use bartizan_abi::route::{Route, kind};
use bartizan_abi::wire::{PROXY, TUNNEL_PROXY};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use zerocopy::transmute;

use crate::mailbox::Mailbox;
use crate::tunnel;

/// How long one attempt waits for the monitor to say where the proxy is.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Patience {
    connect: Duration,
    longest_pause: Duration,
    /// A proxy that has said nothing for this long may have gone without closing the connection.
    silence: Option<Duration>,
    /// After this many seconds of silence TCP probes the proxy, and again as often. One that has been
    /// restarted answers with a reset.
    probe: u32,
    /// How long TCP goes on without an acknowledgement.
    unacknowledged: Duration,
}

const NEARBY: Patience = Patience {
    // Short, because TCP's own retries soon come too far apart.
    connect: Duration::from_secs(2),
    longest_pause: Duration::from_secs(2),
    silence: Some(Duration::from_secs(10)),
    probe: 2,
    unacknowledged: Duration::from_secs(10),
};

const REMOTE: Patience = Patience {
    connect: Duration::from_secs(10),
    longest_pause: Duration::from_secs(15),
    // The proxy's interval is not known here.
    silence: None,
    probe: 10,
    unacknowledged: Duration::from_secs(45),
};

pub struct Dialler {
    /// The address that the user has given, which overrides the route.
    given: Option<SocketAddr>,
    /// `None` until the monitor has answered. One of an earlier release never does.
    route: Option<Route>,
    patience: Patience,
}

impl Dialler {
    pub fn new(given: Option<SocketAddr>) -> Self {
        Self {
            given,
            route: None,
            patience: NEARBY,
        }
    }

    #[cfg(test)]
    pub fn nearby(proxy: SocketAddr, silence: Duration) -> Self {
        let silence = Some(silence);
        Self {
            patience: Patience { silence, ..NEARBY },
            ..Self::new(Some(proxy))
        }
    }

    /// Asks the monitor where the proxy is, unless that is known.
    pub fn learn_route(&mut self, mailbox: &mut Mailbox) -> Result<()> {
        if self.given.is_some() || self.route.is_some() {
            return Ok(());
        }
        mailbox.send(ToMonitor::AskRoute(0))?;
        let timeout = PollTimeout::try_from(ROUTE_TIMEOUT)?;
        while self.route.is_none()
            && poll(
                &mut [PollFd::new(mailbox.as_fd(), PollFlags::POLLIN)],
                timeout,
            ) == Ok(1)
        {
            if let Some(ToAgent::Route(&bytes)) = mailbox.receive(&mut [0; _])? {
                self.route = Some(transmute!(bytes));
            }
        }
        if self.route.is_some_and(|route| route.kind != kind::LINK) {
            self.patience = REMOTE;
        }
        Ok(())
    }

    pub fn longest_pause(&self) -> Duration {
        self.patience.longest_pause
    }

    /// A name is looked up at each attempt, so that a standby can take it over.
    pub fn connect(&mut self) -> Result<Connection> {
        let route = self.route.unwrap_or(Route::LINK);
        let dial = |address| Connection::open(address, self.patience);
        if let Some(address) = self.given {
            return dial(address);
        }
        if route.kind == kind::LINK {
            return dial(PROXY.into());
        }
        let addresses = route.endpoint().to_socket_addrs();
        let addresses = match addresses.context("cannot look up its name") {
            // A tunnel that is up needs no name server.
            Err(error) if route.kind == kind::TUNNEL => {
                return dial(TUNNEL_PROXY.into()).or(Err(error));
            }
            addresses => addresses?,
        };
        let mut outcome = None;
        for address in addresses {
            let attempt = match route.kind {
                kind::DIRECT => dial(address),
                kind::TUNNEL => {
                    tunnel::bring_up(&route, address).and_then(|()| dial(TUNNEL_PROXY.into()))
                }
                _ => bail!("the device's identity is newer than this agent"),
            };
            if outcome.insert(attempt).is_ok() {
                break;
            }
        }
        outcome.context("its name has no address")?
    }
}

impl Display for Dialler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let route = self.route.unwrap_or(Route::LINK);
        let (host, port) = route.endpoint();
        match (self.given, route.kind) {
            (Some(address), _) => write!(f, "at {address}"),
            (None, kind::LINK) => write!(f, "at {PROXY}"),
            (None, kind::TUNNEL) => write!(f, "through the tunnel to {host}, UDP port {port}"),
            (None, _) => write!(f, "at {host}, port {port}"),
        }
    }
}

pub struct Connection {
    pub stream: TcpStream,
    patience: Patience,
    last_heard: Instant,
}

impl Connection {
    fn open(proxy: SocketAddr, patience: Patience) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&proxy, patience.connect)?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(patience.unacknowledged))?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &patience.probe)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &patience.probe)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        if patience.silence.is_none() {
            let milliseconds = patience.unacknowledged.as_millis() as u32;
            setsockopt(&stream, sockopt::TcpUserTimeout, &milliseconds)?;
        }
        Ok(Self {
            stream,
            patience,
            last_heard: Instant::now(),
        })
    }

    /// How much longer the proxy may stay silent. A remote one has a limit too, since a forwarder on the
    /// way may answer the probes for a proxy that has gone.
    pub fn time_left(&self) -> Duration {
        const SHORTEST_REMOTE: u64 = 300;
        let remote = Duration::from_secs(SHORTEST_REMOTE.max(3 * u64::from(self.patience.probe)));
        let limit = self.patience.silence.unwrap_or(remote);
        limit.saturating_sub(self.last_heard.elapsed())
    }

    /// Notes a frame from the proxy. A remote one is probed only once it is later than it has ever been.
    pub fn heard(&mut self) -> Result<()> {
        /// Linux takes no more.
        const LONGEST_IDLE: u64 = 32_767;
        let gap = std::mem::replace(&mut self.last_heard, Instant::now()).elapsed();
        let idle = (gap.as_secs() * 5 / 4).min(LONGEST_IDLE) as u32;
        if self.patience.silence.is_none() && idle > self.patience.probe {
            self.patience.probe = idle;
            setsockopt(&self.stream, sockopt::TcpKeepIdle, &idle)?;
        }
        Ok(())
    }
}
