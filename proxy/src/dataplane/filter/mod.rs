//! What becomes of each Ethernet frame between a device and its uplink.
//!
//! Heartbeats end at the proxy's own address, and behind a shut gate DHCP is read and written
//! afresh, so there is no header, tag or fragment to hide anything in. Only an operator's
//! exceptions cross as they came.

mod dhcp;
mod servers;

use std::sync::Arc;
use std::time::Instant;

use bartizan_abi::wire::PROXY;
use smoltcp::wire::{ArpPacket, EthernetAddress, EthernetFrame, EthernetProtocol, Ipv4Packet};

pub(crate) use self::servers::ARP_RATE;
use self::servers::{Servers, Way};
use crate::config::Exceptions;

/// The Ethernet address of the proxy's heartbeat port: unicast, and locally administered.
pub const PROXY_MAC: EthernetAddress = EthernetAddress([0x02, b'B', b'Z', 0, 0, 1]);
/// The longest frame that is forwarded.
pub const MAX_FRAME: usize = 9216;

/// Where a frame goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// To the other side, as it is, provided that the gate stays open until it is sent.
    Forward,
    /// To the other side, as it is, though the gate is shut.
    Exempt,
    /// To the proxy's heartbeat port.
    Heartbeat,
    /// Nowhere; this address set-up frame goes to the other side in its place.
    Replace(Vec<u8>),
    /// Nowhere.
    Drop,
}

/// The filter for one device.
#[derive(Debug, Default)]
pub struct Filter {
    dhcp: dhcp::Exchange,
    servers: Servers,
}

impl Filter {
    /// Says what passes a shut gate from now on. Until then, only DHCP does.
    pub fn except(&mut self, exceptions: &Arc<Exceptions>) {
        self.servers.follow(exceptions);
    }

    /// The ID of the last DHCP request that crossed.
    pub(crate) fn dhcp_transaction(&self) -> Option<u32> {
        self.dhcp.transaction()
    }

    /// Routes a frame that the device sent. `open` is the gate's position at `now`.
    pub fn outbound(&mut self, frame: &[u8], open: bool, now: Instant) -> Route {
        match Ends::of(frame) {
            None => Route::Drop,
            Some(ends) if ends.to_proxy => Route::Heartbeat,
            Some(_) if open => Route::Forward,
            Some(_) if self.servers.pass(frame, Way::Out, now) => Route::Exempt,
            Some(_) if !self.servers.allow_dhcp() => Route::Drop,
            Some(_) => self
                .dhcp
                .request(frame, now)
                .map_or(Route::Drop, Route::Replace),
        }
    }

    /// Routes a frame that came from the uplink.
    pub fn inbound(&mut self, frame: &[u8], open: bool, now: Instant) -> Route {
        match Ends::of(frame) {
            None => Route::Drop,
            // A stranger who could speak as the proxy could break the device's connection to it.
            Some(ends) if ends.from_proxy => Route::Drop,
            Some(_) if open => Route::Forward,
            Some(_) if self.servers.pass(frame, Way::In, now) => Route::Exempt,
            Some(_) => self.dhcp.reply(frame).map_or(Route::Drop, Route::Replace),
        }
    }
}

/// Whether a frame from the device is for the proxy's heartbeat port.
pub(crate) fn is_for_proxy(frame: &[u8]) -> bool {
    Ends::of(frame).is_some_and(|ends| ends.to_proxy)
}

/// Whether a frame names the proxy, by its Ethernet or its IP address.
struct Ends {
    from_proxy: bool,
    to_proxy: bool,
}

impl Ends {
    /// Returns `None` for a frame that is too long, or shorter than its headers say.
    fn of(frame: &[u8]) -> Option<Self> {
        if frame.len() > MAX_FRAME {
            return None;
        }
        let ethernet = EthernetFrame::new_checked(frame).ok()?;
        let proxy = PROXY.ip().octets();
        let (from, to) = match untagged(ethernet.ethertype(), ethernet.payload()) {
            (EthernetProtocol::Arp, payload) => ArpPacket::new_checked(payload).map(|arp| {
                (
                    arp.source_protocol_addr() == proxy,
                    arp.target_protocol_addr() == proxy,
                )
            }),
            (EthernetProtocol::Ipv4, payload) => Ipv4Packet::new_checked(payload)
                .map(|ip| (ip.src_addr() == *PROXY.ip(), ip.dst_addr() == *PROXY.ip())),
            _ => Ok((false, false)),
        }
        .ok()?;
        Some(Self {
            from_proxy: from || ethernet.src_addr() == PROXY_MAC,
            to_proxy: to || ethernet.dst_addr() == PROXY_MAC,
        })
    }
}

/// Looks behind VLAN tags, since Linux takes a frame tagged for VLAN 0 as its own.
fn untagged(mut protocol: EthernetProtocol, mut payload: &[u8]) -> (EthernetProtocol, &[u8]) {
    const CUSTOMER_TAG: u16 = 0x8100;
    const SERVICE_TAG: u16 = 0x88A8;
    while let (CUSTOMER_TAG | SERVICE_TAG, [_, _, high, low, rest @ ..]) =
        (protocol.into(), payload)
    {
        protocol = u16::from_be_bytes([*high, *low]).into();
        payload = rest;
    }
    (protocol, payload)
}
