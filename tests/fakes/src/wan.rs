//! The internet between a site and its proxy's host, for UDP: a NAT that can change its address, with
//! delay and loss.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// What IPv4 and UDP add to a datagram, which a carrier bills too.
const HEADERS: u64 = 28;
const TICK: Duration = Duration::from_millis(1);

/// How the path behaves, and what it has carried.
#[derive(Default)]
pub struct Path {
    /// How long a datagram takes, each way.
    pub delay: Duration,
    /// Loses every so many datagrams.
    pub lose_every: Option<u64>,
    /// The datagrams so far, both ways.
    pub packets: u64,
    /// Their bytes, with their headers.
    pub bytes: u64,
    /// The NAT's outer side. What is sent to an earlier one is lost.
    outside: Option<UdpSocket>,
}

/// One site's way to one host. It ends when this is dropped.
pub struct Wan {
    /// Where the site is to send.
    pub address: SocketAddr,
    path: Arc<Mutex<Path>>,
}

fn bind(address: Ipv4Addr) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((address, 0))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl Wan {
    /// One that leads to `host`.
    pub fn to(host: SocketAddr) -> Result<Self> {
        let inside = bind(Ipv4Addr::LOCALHOST)?;
        let wan = Self {
            address: inside.local_addr()?,
            path: Arc::default(),
        };
        wan.renumber(1)?;
        let path = Arc::downgrade(&wan.path);
        thread::spawn(move || {
            let mut relay = Relay {
                inside,
                host,
                site: None,
                in_flight: VecDeque::new(),
            };
            while let Some(path) = path.upgrade() {
                let turn = relay.turn(&mut path.lock().expect("no holder panics"));
                turn.expect("loopback carries datagrams");
                thread::sleep(TICK);
            }
        });
        Ok(wan)
    }

    /// The path, which carries nothing while this is held.
    pub fn path(&self) -> MutexGuard<'_, Path> {
        self.path.lock().expect("no holder panics")
    }

    /// Gives the site the public address 127.0.9.`number`, and a new port.
    pub fn renumber(&self, number: u8) -> Result<()> {
        self.path().outside = Some(bind(Ipv4Addr::new(127, 0, 9, number))?);
        Ok(())
    }
}

struct Relay {
    inside: UdpSocket,
    host: SocketAddr,
    /// Whoever has spoken last from the inside.
    site: Option<SocketAddr>,
    /// When each arrives, and whether it is on its way out.
    in_flight: VecDeque<(Instant, bool, Vec<u8>)>,
}

impl Relay {
    fn turn(&mut self, path: &mut Path) -> Result<()> {
        let outside = path.outside.as_ref().expect("it has been numbered");
        let buffer = &mut [0; 2048];
        for (socket, is_outbound) in [(&self.inside, true), (outside, false)] {
            loop {
                let (length, from) = match socket.recv_from(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    received => received?,
                };
                if is_outbound {
                    self.site = Some(from);
                }
                path.packets += 1;
                path.bytes += length as u64 + HEADERS;
                if !(path.lose_every).is_some_and(|nth| path.packets.is_multiple_of(nth)) {
                    let due = Instant::now() + path.delay;
                    (self.in_flight).push_back((due, is_outbound, buffer[..length].into()));
                }
            }
        }
        while let Some((_, is_outbound, datagram)) =
            self.in_flight.pop_front_if(|it| it.0 <= Instant::now())
        {
            match (is_outbound, self.site) {
                (true, _) => outside.send_to(&datagram, self.host)?,
                (false, Some(site)) => self.inside.send_to(&datagram, site)?,
                (false, None) => 0,
            };
        }
        Ok(())
    }
}
