//! Simulated devices on trunks, each with a VLAN and a TCP stack of its own. They dial, probe and give up
//! as the agent does.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::{DEVICE, PREFIX, PROXY};
use bartizan_fakes::device::Simulated;
use bartizan_fakes::wire::{End, tagged};
use bartizan_proxy::dataplane::endpoint::Link;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::{Duration as Span, Instant as Timestamp};
use smoltcp::wire::{EthernetAddress, IpCidr};

pub const PER_TRUNK: usize = 4000;
/// The rest between rounds in which no frame came.
const REST: Duration = Duration::from_micros(500);
/// The most frames that one trunk has taken in a round, and the most timers that are looked at.
const BURST: usize = 64;
const SWEEP: usize = 1000;
const FIRST_PORT: u16 = 49152;
/// The agent's times, for a proxy on its own link.
const CONNECT: Span = Span::from_secs(2);
const PROBE: Span = Span::from_secs(2);
const SILENCE: Span = Span::from_secs(10);
const LASTING: Span = Span::from_secs(2);
const PAUSES: [Span; 2] = [Span::from_millis(100), Span::from_secs(2)];

pub struct Crowd {
    trunks: Vec<End>,
    devices: Vec<Member>,
    /// When each next needs a turn.
    due: Vec<Timestamp>,
}

struct Member {
    device: Simulated,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    unread: Vec<u8>,
    /// Its own TCP port, which is new for each connection.
    port: u16,
    /// When it dialled, unless it is between connections.
    dialled: Option<Timestamp>,
    /// When it gives that connection up, or else dials.
    deadline: Timestamp,
    pause: Span,
}

impl Member {
    fn new(identity: &Identity, index: u16) -> Result<Self> {
        let [high, low] = index.to_be_bytes();
        let config = Config::new(EthernetAddress([2, 1, 0, 0, high, low]).into());
        let mut interface = Interface::new(config, &mut Link::default(), Timestamp::ZERO);
        interface
            .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(DEVICE.into(), PREFIX)]));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let buffer = || SocketBuffer::new(vec![0; 2048]);
        Ok(Self {
            device: Simulated::boot(identity, 1)?,
            interface,
            socket: sockets.add(Socket::new(buffer(), buffer())),
            sockets,
            unread: Vec::new(),
            port: FIRST_PORT,
            dialled: None,
            // Boards that get their power together boot within some seconds of each other.
            deadline: Timestamp::from_micros(i64::from(index) * 100),
            pause: PAUSES[0],
        })
    }

    fn redial(&mut self, now: Timestamp) -> Result<()> {
        let socket = self.sockets.get_mut::<Socket>(self.socket);
        let has_ended = matches!(socket.state(), State::CloseWait | State::Closed);
        match self.dialled {
            Some(dialled) if has_ended || self.deadline <= now => {
                socket.abort();
                if now - dialled > LASTING + CONNECT {
                    self.pause = PAUSES[0];
                }
                self.dialled = None;
                self.deadline = now + self.pause;
                self.pause = (self.pause * 2).min(PAUSES[1]);
            }
            None if self.deadline <= now => {
                self.unread.clear();
                self.port += 1;
                socket.connect(self.interface.context(), PROXY, self.port)?;
                socket.set_nagle_enabled(false);
                self.dialled = Some(now);
                self.deadline = now + CONNECT;
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns when it next needs a turn.
    fn turn(&mut self, link: &mut Link, now: Timestamp) -> Result<Timestamp> {
        let was_connected = self.sockets.get::<Socket>(self.socket).may_send();
        (self.interface).poll_ingress_single(now, link, &mut self.sockets);
        let socket = self.sockets.get_mut::<Socket>(self.socket);
        if socket.may_send() && !was_connected {
            socket.send_slice(&self.device.greet().unwrap_or_default())?;
            socket.set_keep_alive(Some(PROBE));
            self.deadline = now + SILENCE;
        }
        while socket.can_recv() {
            socket.recv(|bytes| (bytes.len(), self.unread.extend_from_slice(bytes)))?;
        }
        while let Some((&prefix, rest)) = self.unread.split_first_chunk()
            && let Some(frame) = Frame::length(prefix).and_then(|length| rest.get(..length))
        {
            socket.send_slice(&self.device.answer(frame).unwrap_or_default())?;
            self.unread.drain(..prefix.len() + frame.len());
            self.deadline = now + SILENCE;
        }
        self.redial(now)?;
        self.interface.poll_egress(now, link, &mut self.sockets);
        let timer = self.interface.poll_at(now, &self.sockets);
        Ok(timer.map_or(self.deadline, |timer| timer.min(self.deadline)))
    }
}

impl Crowd {
    pub fn new(trunks: &[String], identities: &[Identity]) -> Result<Self> {
        let end = |trunk| {
            let end = End::interface(&format!("{trunk}-end"))?;
            end.hurry(REST)?;
            end.never_wait().map(|()| end)
        };
        let member = |(identity, index)| Member::new(identity, index);
        let devices = identities.iter().zip(0..).map(member);
        let devices = devices.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            trunks: trunks.iter().map(end).collect::<Result<_>>()?,
            due: Vec::from_iter(devices.iter().map(|member| member.deadline)),
            devices,
        })
    }

    /// Answers for all until `stop`.
    pub fn run(mut self, stop: &AtomicBool) -> Result<()> {
        let start = Instant::now();
        let now = || Timestamp::ZERO + start.elapsed().into();
        let mut sweep = (0..self.devices.len()).cycle();
        let buffer = &mut [0; 2048];
        while !stop.load(Ordering::Relaxed) {
            let mut is_behind = false;
            for trunk in 0..self.trunks.len() {
                let mut count = 0;
                while count < BURST
                    && let Some(frame) = self.trunks[trunk].take(buffer)?
                {
                    if let [2, 1, 0, 0, high, low, ..] = *frame {
                        let index = u16::from_be_bytes([high, low]).into();
                        self.turn(index, Some(frame.into()), now())?;
                    }
                    count += 1;
                }
                is_behind |= count == BURST;
            }
            let time = now();
            for index in sweep.by_ref().take(SWEEP) {
                // Real devices have a core each, so one's handshake delays no other's reply.
                let may_wait = || is_behind && self.devices[index].dialled.is_none();
                if self.due[index] <= time && !may_wait() {
                    self.turn(index, None, time)?;
                }
            }
            if !is_behind {
                thread::sleep(REST);
            }
        }
        Ok(())
    }

    fn turn(&mut self, index: usize, received: Option<Vec<u8>>, now: Timestamp) -> Result<()> {
        let link = &mut Link {
            received,
            sent: Vec::new(),
        };
        self.due[index] = self.devices[index].turn(link, now)?;
        let trunk = &mut self.trunks[index / PER_TRUNK];
        let vlan = (1 + index % PER_TRUNK) as u16;
        (link.sent.iter()).try_for_each(|frame| trunk.send(&tagged(frame, vlan)))
    }
}
