//! The operator's exceptions: traffic with one port of one server, and the ARP that it needs.
//!
//! This is the userspace gate's check. The kernel gate's programs make the same one, and
//! `tests/suites/fleet/gates.rs` holds both to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::wire::{ArpPacket, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet};

use crate::base::RateLimiter;
use crate::config::{Exception, Exceptions, Protocol};

/// ARP packets a second, each way.
pub const ARP_RATE: u32 = 5;

/// From the device, or to it.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Out,
    In,
}

#[derive(Debug, Default)]
pub(super) struct Servers {
    exceptions: Option<Arc<Exceptions>>,
    /// Each way's limiter for each server, and last for ARP.
    limiters: Vec<[RateLimiter; 2]>,
}

impl Servers {
    pub fn follow(&mut self, exceptions: &Arc<Exceptions>) {
        if self.exceptions.as_ref() != Some(exceptions) {
            let rates = exceptions
                .servers
                .iter()
                .map(|server| server.rate)
                .chain([ARP_RATE]);
            self.limiters = rates
                .map(|rate| [(); 2].map(|()| RateLimiter::new(rate, Duration::from_secs(1) / rate)))
                .collect();
            self.exceptions = Some(exceptions.clone());
        }
    }

    pub fn allow_dhcp(&self) -> bool {
        self.exceptions
            .as_ref()
            .is_none_or(|exceptions| exceptions.dhcp)
    }

    /// Whether `frame` may cross a shut gate.
    pub fn pass(&mut self, frame: &[u8], way: Way, now: Instant) -> bool {
        let servers = self
            .exceptions
            .as_ref()
            .map_or(&[][..], |exceptions| &exceptions.servers);
        find(servers, frame, way)
            .is_some_and(|index| self.limiters[index][way as usize].try_acquire(now))
    }
}

/// The index of the limiter that `frame` comes under, if any.
fn find(servers: &[Exception], frame: &[u8], way: Way) -> Option<usize> {
    let ethernet = EthernetFrame::new_checked(frame).ok()?;
    if ethernet.ethertype() == EthernetProtocol::Arp {
        let arp = ArpPacket::new_checked(ethernet.payload()).ok()?;
        let far = [arp.target_protocol_addr(), arp.source_protocol_addr()][way as usize];
        return servers
            .iter()
            .any(|server| server.next_hop().octets() == far)
            .then_some(servers.len());
    }
    let ip = Ipv4Packet::new_checked(ethernet.payload()).ok()?;
    let is_whole = ethernet.ethertype() == EthernetProtocol::Ipv4
        && ip.version() == 4
        && !ip.more_frags()
        && ip.frag_offset() == 0;
    let &[a, b, c, d] = ip.payload().first_chunk().filter(|_| is_whole)?;
    let (address, port) = [(ip.dst_addr(), [c, d]), (ip.src_addr(), [a, b])][way as usize];
    let protocol = match ip.next_header() {
        IpProtocol::Tcp => Protocol::Tcp,
        IpProtocol::Udp => Protocol::Udp,
        _ => return None,
    };
    servers.iter().position(|server| {
        (server.address, server.port.to_be_bytes(), server.protocol) == (address, port, protocol)
    })
}
