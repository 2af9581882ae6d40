//! Address set-up behind a shut gate.
//!
//! Only the fields that a lease needs are copied, into a new broadcast frame. Requests are
//! rate-limited, and a reply crosses only if it answers the latest request.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType as Kind, DhcpPacket, DhcpRepr,
    EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket,
    UdpRepr,
};

use crate::base::RateLimiter;

/// How many requests may cross.
const REQUESTS: RateLimiter = RateLimiter::new(8, Duration::from_secs(1));
/// How many replies a request may get, since several servers may make offers.
const REPLIES: u8 = 4;
/// The options that every request asks for: subnet mask, router and name servers.
const WANTED: &[u8] = &[1, 3, 6];
/// BOOTP's message length, below which some servers drop a request.
const MIN_MESSAGE: usize = 300;

/// One device's dealings with DHCP servers.
#[derive(Debug)]
pub(super) struct Exchange {
    requests: RateLimiter,
    /// The latest request's transaction and client.
    latest: Option<(u32, EthernetAddress)>,
    replies_left: u8,
}

impl Default for Exchange {
    fn default() -> Self {
        Self {
            requests: REQUESTS,
            latest: None,
            replies_left: 0,
        }
    }
}

impl Exchange {
    pub fn transaction(&self) -> Option<u32> {
        self.latest.map(|(transaction, _)| transaction)
    }

    /// The frame to send in place of the device's, if that is a request that may cross.
    pub fn request(&mut self, frame: &[u8], now: Instant) -> Option<Vec<u8>> {
        let datagram = Datagram::parse(frame, DHCP_CLIENT_PORT, DHCP_SERVER_PORT)?;
        let packet = DhcpPacket::new_checked(datagram.message).ok()?;
        let asked = DhcpRepr::parse(&packet).ok()?;
        let client = asked.client_hardware_address;
        let sets_up = matches!(
            asked.message_type,
            Kind::Discover | Kind::Request | Kind::Decline
        );
        if !sets_up
            || client != datagram.sender
            || !client.is_unicast()
            || !self.requests.try_acquire(now)
        {
            return None;
        }
        self.latest = Some((asked.transaction_id, client));
        self.replies_left = REPLIES;
        let request = DhcpRepr {
            client_ip: asked.client_ip,
            requested_ip: asked.requested_ip,
            server_identifier: asked.server_identifier,
            client_identifier: asked.client_identifier.filter(|&id| id == client),
            parameter_request_list: Some(WANTED),
            ..outline(&asked)
        };
        broadcast(
            client,
            asked.client_ip,
            DHCP_CLIENT_PORT,
            DHCP_SERVER_PORT,
            &request,
        )
    }

    /// The frame to send in place of the uplink's, if that is a reply that may cross.
    pub fn reply(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        let datagram = Datagram::parse(frame, DHCP_SERVER_PORT, DHCP_CLIENT_PORT)?;
        let packet = DhcpPacket::new_checked(datagram.message).ok()?;
        let given = DhcpRepr::parse(&packet).ok()?;
        let answers = self.latest == Some((given.transaction_id, given.client_hardware_address));
        if !answers || !matches!(given.message_type, Kind::Offer | Kind::Ack | Kind::Nak) {
            return None;
        }
        self.replies_left = self.replies_left.checked_sub(1)?;
        let reply = DhcpRepr {
            your_ip: given.your_ip,
            server_identifier: given.server_identifier,
            subnet_mask: given.subnet_mask,
            router: given.router,
            dns_servers: given.dns_servers.clone(),
            lease_duration: given.lease_duration,
            ..outline(&given)
        };
        broadcast(
            datagram.sender,
            datagram.source,
            DHCP_SERVER_PORT,
            DHCP_CLIENT_PORT,
            &reply,
        )
    }
}

/// A whole, untagged UDP datagram.
struct Datagram<'a> {
    sender: EthernetAddress,
    source: Ipv4Addr,
    message: &'a [u8],
}

impl<'a> Datagram<'a> {
    fn parse(frame: &'a [u8], from_port: u16, to_port: u16) -> Option<Self> {
        let ethernet = EthernetFrame::new_checked(frame).ok()?;
        let ip = Ipv4Packet::new_checked(ethernet.payload()).ok()?;
        let udp = UdpPacket::new_checked(ip.payload()).ok()?;
        let fits = ethernet.ethertype() == EthernetProtocol::Ipv4
            && ip.version() == 4
            && !ip.more_frags()
            && ip.frag_offset() == 0
            && ip.next_header() == IpProtocol::Udp
            && (udp.src_port(), udp.dst_port()) == (from_port, to_port);
        fits.then(|| Self {
            sender: ethernet.src_addr(),
            source: ip.src_addr(),
            message: udp.payload(),
        })
    }
}

/// A message with the kind, transaction and client of `original`, and nothing else.
fn outline(original: &DhcpRepr<'_>) -> DhcpRepr<'static> {
    DhcpRepr {
        message_type: original.message_type,
        transaction_id: original.transaction_id,
        client_hardware_address: original.client_hardware_address,
        // Only an exception's ARP crosses a shut gate, so a server could not address the client.
        broadcast: true,
        secs: 0,
        client_ip: Ipv4Addr::UNSPECIFIED,
        your_ip: Ipv4Addr::UNSPECIFIED,
        server_ip: Ipv4Addr::UNSPECIFIED,
        relay_agent_ip: Ipv4Addr::UNSPECIFIED,
        router: None,
        subnet_mask: None,
        requested_ip: None,
        client_identifier: None,
        server_identifier: None,
        parameter_request_list: None,
        dns_servers: None,
        max_size: None,
        lease_duration: None,
        renew_duration: None,
        rebind_duration: None,
        additional_options: &[],
    }
}

/// A frame that carries `message` to every station on the link.
fn broadcast(
    sender: EthernetAddress,
    source: Ipv4Addr,
    src_port: u16,
    dst_port: u16,
    message: &DhcpRepr<'_>,
) -> Option<Vec<u8>> {
    let mut body = vec![0; message.buffer_len().max(MIN_MESSAGE)];
    message
        .emit(&mut DhcpPacket::new_unchecked(&mut body))
        .ok()?;

    let udp = UdpRepr { src_port, dst_port };
    let ip = Ipv4Repr {
        src_addr: source,
        dst_addr: Ipv4Addr::BROADCAST,
        next_header: IpProtocol::Udp,
        payload_len: udp.header_len() + body.len(),
        hop_limit: 64,
    };
    let length = EthernetFrame::<&[u8]>::buffer_len(ip.buffer_len() + ip.payload_len);
    let checksums = ChecksumCapabilities::default();

    let mut ethernet = EthernetFrame::new_unchecked(vec![0; length]);
    ethernet.set_src_addr(sender);
    ethernet.set_dst_addr(EthernetAddress::BROADCAST);
    ethernet.set_ethertype(EthernetProtocol::Ipv4);
    let mut packet = Ipv4Packet::new_unchecked(ethernet.payload_mut());
    ip.emit(&mut packet, &checksums);
    udp.emit(
        &mut UdpPacket::new_unchecked(packet.payload_mut()),
        &ip.src_addr.into(),
        &ip.dst_addr.into(),
        body.len(),
        |payload| payload.copy_from_slice(&body),
        &checksums,
    );
    Some(ethernet.into_inner())
}
