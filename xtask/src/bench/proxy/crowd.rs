//! Simulated devices on one trunk, each with a VLAN and a TCP stack of its own.

use std::sync::atomic::{AtomicBool, Ordering};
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
use smoltcp::time::Instant as Timestamp;
use smoltcp::wire::{EthernetAddress, IpCidr};

pub const PER_TRUNK: usize = 4000;
/// The time between two devices' first connections, and between two turns of the TCP timers.
const STEP: Duration = Duration::from_millis(4);
/// How many devices' timers get a look in each step.
const SWEEP: usize = 40;
const FIRST_PORT: u16 = 49152;

pub struct Crowd {
    trunk: End,
    devices: Vec<Member>,
}

struct Member {
    device: Simulated,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    unread: Vec<u8>,
    /// Its own TCP port, which is new for each connection.
    port: u16,
}

impl Member {
    fn connect(&mut self) -> Result<()> {
        let socket = self.sockets.get_mut::<Socket>(self.socket);
        socket.abort();
        socket.set_nagle_enabled(false);
        self.unread.clear();
        self.port += 1;
        Ok(socket.connect(self.interface.context(), PROXY, self.port)?)
    }
}

impl Crowd {
    pub fn new(trunk: &str, identities: &[Identity]) -> Result<Self> {
        let trunk = End::interface(&format!("{trunk}-end"))?;
        trunk.hurry(STEP)?;
        let member = |(identity, index): (_, u16)| {
            let [high, low] = index.to_be_bytes();
            let config = Config::new(EthernetAddress([2, 1, 0, 0, high, low]).into());
            let mut interface = Interface::new(config, &mut Link::default(), Timestamp::ZERO);
            interface.update_ip_addrs(|addresses| {
                addresses.extend([IpCidr::new(DEVICE.into(), PREFIX)])
            });
            let mut sockets = SocketSet::new(Vec::new());
            let buffer = || SocketBuffer::new(vec![0; 4096]);
            let socket = sockets.add(Socket::new(buffer(), buffer()));
            Ok(Member {
                device: Simulated::boot(identity, 1)?,
                interface,
                sockets,
                socket,
                unread: Vec::new(),
                port: FIRST_PORT,
            })
        };
        Ok(Self {
            trunk,
            devices: identities
                .iter()
                .zip(0..)
                .map(member)
                .collect::<Result<_>>()?,
        })
    }

    /// Connects each device, again if the proxy hangs up, and answers for all until `stop`.
    pub fn run(mut self, stop: &AtomicBool) -> Result<()> {
        let start = Instant::now();
        let mut steps = 0;
        while !stop.load(Ordering::Relaxed) {
            if let Ok(frame) = self.trunk.receive()
                && let [2, 1, 0, 0, high, low, ..] = frame[..]
            {
                self.turn(u16::from_be_bytes([high, low]).into(), Some(frame), start)?;
            }
            if start.elapsed() < STEP * steps as u32 {
                continue;
            }
            if let Some(member) = self.devices.get_mut(steps) {
                member.connect()?;
                self.turn(steps, None, start)?;
            }
            let count = self.devices.len();
            (0..SWEEP)
                .try_for_each(|offset| self.turn((steps * SWEEP + offset) % count, None, start))?;
            steps += 1;
        }
        Ok(())
    }

    fn turn(&mut self, index: usize, received: Option<Vec<u8>>, start: Instant) -> Result<()> {
        let member = &mut self.devices[index];
        let state = member.sockets.get::<Socket>(member.socket).state();
        if member.port != FIRST_PORT && matches!(state, State::CloseWait | State::Closed) {
            member.connect()?;
        }
        let Member {
            device,
            interface,
            sockets,
            socket,
            unread,
            ..
        } = &mut self.devices[index];
        let link = &mut Link {
            received,
            sent: Vec::new(),
        };
        let now = Timestamp::ZERO + start.elapsed().into();
        let was_connected = sockets.get::<Socket>(*socket).may_send();
        interface.poll(now, link, sockets);
        let socket = sockets.get_mut::<Socket>(*socket);
        if socket.may_send() && !was_connected {
            socket.send_slice(&device.greet().unwrap_or_default())?;
        }
        while socket.can_recv() {
            socket.recv(|bytes| (bytes.len(), unread.extend_from_slice(bytes)))?;
        }
        while let Some((&prefix, rest)) = unread.split_first_chunk()
            && let Some(frame) = Frame::length(prefix).and_then(|length| rest.get(..length))
        {
            socket.send_slice(&device.answer(frame).unwrap_or_default())?;
            unread.drain(..prefix.len() + frame.len());
        }
        interface.poll(now, link, sockets);
        link.sent
            .iter()
            .try_for_each(|frame| self.trunk.send(&tagged(frame, index as u16 + 1)))
    }
}
