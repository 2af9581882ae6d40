//! One device's TCP stack. A socket is its own while it is half open, and then a stream's.

use std::time::Instant;

use bartizan_abi::wire::PROXY;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant as Timestamp;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IpCidr,
    Ipv4Packet, TcpPacket,
};

use super::Link;
use crate::dataplane::filter::PROXY_MAC;

/// The proxy answers any link-local address.
const LINK_LOCAL_PREFIX: u8 = 16;
/// What a connection buffers to send. It is more than one segment, so that the device acknowledges a
/// full buffer without delay.
const SENDING: usize = 2048;
/// What it buffers for a session to read, which that does at once.
const RECEIVING: usize = 768;
/// The most connections that may be half open. A further one displaces the oldest.
const MAX_HALF_OPEN: usize = 16;

type Transmit = Box<dyn Fn(Vec<u8>) + Send>;

pub struct Stack {
    started: Instant,
    interface: Interface,
    sockets: SocketSet<'static>,
    transmit: Transmit,
    /// Oldest first.
    half_open: Vec<SocketHandle>,
}

impl Stack {
    pub fn new(transmit: Transmit) -> Self {
        let mut config = Config::new(PROXY_MAC.into());
        config.random_seed = u64::from_ne_bytes(crate::base::random());
        let mut interface = Interface::new(config, &mut Link::default(), Timestamp::ZERO);
        let address = IpCidr::new((*PROXY.ip()).into(), LINK_LOCAL_PREFIX);
        interface.update_ip_addrs(|addresses| addresses.extend([address]));
        Self {
            started: Instant::now(),
            interface,
            transmit,
            sockets: SocketSet::new(Vec::with_capacity(1)),
            half_open: Vec::new(),
        }
    }

    fn timestamp(&self, now: Instant) -> Timestamp {
        Timestamp::ZERO + now.saturating_duration_since(self.started).into()
    }

    pub fn socket(&mut self, handle: SocketHandle) -> &mut Socket<'static> {
        self.sockets.get_mut(handle)
    }

    /// Takes a frame, and returns the connection that it has opened, if any.
    pub fn receive(&mut self, frame: Vec<u8>, now: Instant) -> Option<SocketHandle> {
        if self.sockets.iter().next().is_none() {
            self.meet(&frame, now);
        }
        // A socket is made only when it is asked for, since a fleet has many of these stacks.
        if is_opening(&frame) {
            self.half_open.push(self.sockets.add(listener()));
        }
        self.turn(Some(frame), now);

        let mut opened = None;
        let mut surplus = self.half_open.len().saturating_sub(MAX_HALF_OPEN);
        self.half_open.retain(|&handle| {
            match self.sockets.get::<Socket>(handle).state() {
                State::SynReceived if surplus == 0 => return true,
                State::SynReceived | State::Closed | State::Listen => {
                    surplus = surplus.saturating_sub(1);
                    self.sockets.remove(handle);
                }
                // One frame ends no more than one handshake.
                _ => opened = Some(handle),
            }
            false
        });
        opened
    }

    /// Learns the Ethernet address of `frame`'s sender, as if that had asked for the proxy's. A device
    /// that knew the last proxy does not ask, and the answer to it would be lost to a round of ARP.
    fn meet(&mut self, frame: &[u8], now: Instant) -> Option<()> {
        let ethernet = EthernetFrame::new_checked(frame).ok()?;
        let is_ip = ethernet.ethertype() == EthernetProtocol::Ipv4;
        let ip = Ipv4Packet::new_checked(ethernet.payload())
            .ok()
            .filter(|_| is_ip)?;
        let request = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr: ethernet.src_addr(),
            source_protocol_addr: ip.src_addr(),
            target_hardware_addr: PROXY_MAC,
            target_protocol_addr: *PROXY.ip(),
        };
        let mut made =
            EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER_LEN + request.buffer_len()]);
        made.set_dst_addr(PROXY_MAC);
        made.set_src_addr(ethernet.src_addr());
        made.set_ethertype(EthernetProtocol::Arp);
        request.emit(&mut ArpPacket::new_unchecked(made.payload_mut()));
        let link = &mut Link {
            received: Some(made.into_inner()),
            sent: Vec::new(),
        };
        self.interface
            .poll_ingress_single(self.timestamp(now), link, &mut self.sockets);
        Some(())
    }

    /// Sends whatever is due, after taking any frame that has been `received`.
    pub fn turn(&mut self, received: Option<Vec<u8>>, now: Instant) {
        let now = self.timestamp(now);
        let link = &mut Link {
            received,
            sent: Vec::new(),
        };
        self.interface
            .poll_ingress_single(now, link, &mut self.sockets);
        while self.interface.poll_egress(now, link, &mut self.sockets)
            == PollResult::SocketStateChanged
        {}
        link.sent.drain(..).for_each(&self.transmit);
    }

    /// When a turn is next due, if one of TCP's timers is running.
    pub fn due(&mut self, now: Instant) -> Option<Instant> {
        let delay = self
            .interface
            .poll_delay(self.timestamp(now), &self.sockets)?;
        Some(now + delay.into())
    }

    /// Resets a stream's connection, and frees its socket.
    pub fn close(&mut self, handle: SocketHandle) {
        self.socket(handle).abort();
        self.turn(None, Instant::now());
        self.sockets.remove(handle);
    }

    pub fn reset_all(&mut self) {
        for (_, smoltcp::socket::Socket::Tcp(socket)) in self.sockets.iter_mut() {
            socket.abort();
        }
    }
}

/// Whether `frame` could be a TCP SYN.
pub fn is_opening(frame: &[u8]) -> bool {
    let ip = EthernetFrame::new_checked(frame)
        .and_then(|frame| Ipv4Packet::new_checked(frame.payload()));
    ip.and_then(|ip| TcpPacket::new_checked(ip.payload()))
        .is_ok_and(|tcp| tcp.syn())
}

fn listener() -> Socket<'static> {
    let [receiving, sending] = [RECEIVING, SENDING].map(|size| SocketBuffer::new(vec![0; size]));
    let mut socket = Socket::new(receiving, sending);
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket
        .listen(PROXY.port())
        .expect("the socket is new and the port is not 0");
    socket
}
