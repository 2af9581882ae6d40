//! The gate's programs for a WireGuard interface, which see each packet in clear.
//!
//! A device is known by its address there. WireGuard passes a packet only if that address belongs to
//! the peer whose key it came under, or is to go under, and the proxy keeps those peers. A peer's two
//! addresses end alike, so their last four bytes are the key to its lease.
//!
//! The host's own TCP takes the heartbeats, so these programs leave a hole for them.

use std::mem::offset_of;

use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_ebpf::assembler::Register::R0;
use bartizan_ebpf::assembler::Size::{U8, U16, U32, U64};
use bartizan_ebpf::assembler::{Helper, Is, Label};
use nix::libc;

use super::{
    FROM_OPEN_GATE, FROM_SHUT_GATE, NOW, PORT_KEY, SKB, ShutState, VLAN, Writer, at, skb, wire,
};

/// Where the last four bytes of IPv6's addresses are.
const IPV6_SOURCE_END: i32 = at::NETWORK + 20;
const IPV6_DESTINATION_END: i32 = at::NETWORK + 36;
const PROXY_ADDRESS: u32 = u32::from_ne_bytes(TUNNEL_PROXY.ip().octets());
/// Packets a second that a shut device can send to the proxy.
const HEARTBEAT_RATE: u32 = 2000;

impl Writer<'_> {
    /// A packet from the device.
    pub(super) fn tunnel_ingress(&mut self) {
        let [open, no_heartbeat, admitted] = [(); 3].map(|()| self.code.label());
        self.jump_if_peer_leased([at::IP_SOURCE, IPV6_SOURCE_END], open);
        self.find_device();
        self.match_heartbeat([at::IP_DESTINATION, at::DESTINATION_PORT], no_heartbeat);
        self.limit_to(offset_of!(ShutState, heartbeats), HEARTBEAT_RATE);
        self.code.jump(admitted);
        self.code.place(no_heartbeat);
        self.match_exception(admitted, self.drop);

        self.code.place(admitted);
        self.set_field(skb::TC_INDEX, FROM_SHUT_GATE);
        self.code.jump(self.pass);
        self.code.place(open);
        self.set_field(skb::TC_INDEX, FROM_OPEN_GATE);
    }

    /// A packet to the device.
    pub(super) fn tunnel_egress(&mut self) {
        let [innocent, no_heartbeat] = [(); 2].map(|()| self.code.label());
        // A stranger who could speak as the proxy could break the device's connection to it. What the
        // host itself sends has come in by no interface.
        self.code.load(U32, R0, SKB, skb::INGRESS_IFINDEX);
        self.code.jump_if(R0, Is::Equal, 0, innocent);
        self.code.load(U32, R0, SKB, skb::PROTOCOL);
        self.code
            .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_IP), innocent);
        self.read(at::IP_SOURCE, U32);
        self.code
            .jump_if_word(R0, Is::Equal, PROXY_ADDRESS, self.drop);
        self.code.place(innocent);

        // No exception leads from one device to another: both gates must be open.
        self.drop_if_field(skb::TC_INDEX, FROM_SHUT_GATE);
        self.jump_if_peer_leased([at::IP_DESTINATION, IPV6_DESTINATION_END], self.pass);
        self.drop_if_field(skb::TC_INDEX, FROM_OPEN_GATE);

        self.find_device();
        self.match_heartbeat([at::IP_SOURCE, at::SOURCE_PORT], no_heartbeat);
        self.code.jump(self.pass);
        self.code.place(no_heartbeat);
        self.match_exception(self.pass, self.drop);
    }

    /// Sets [`NOW`], and [`VLAN`] to the four bytes at the offset for IPv4 or at that for IPv6.
    fn jump_if_peer_leased(&mut self, [ipv4, ipv6]: [i32; 2], leased: Label) {
        let [is_ipv4, known, shut] = [(); 3].map(|()| self.code.label());
        self.code.call(Helper::KtimeGetNs);
        self.code.set(NOW, R0);

        self.code.load(U32, R0, SKB, skb::PROTOCOL);
        self.code
            .jump_if_word(R0, Is::Equal, wire(libc::ETH_P_IP), is_ipv4);
        self.code
            .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_IPV6), self.drop);
        self.read(ipv6, U32);
        self.code.jump(known);
        self.code.place(is_ipv4);
        self.read(ipv4, U32);
        self.code.place(known);
        self.code.set(VLAN, R0);

        self.set_port_key(VLAN);
        self.look_up(self.maps.leases.fd(), PORT_KEY, shut);
        self.code.load(U64, R0, R0, 0);
        self.code.jump_if(R0, Is::Above, NOW, leased);
        self.code.place(shut);
    }

    /// Goes to `other` unless the packet has the proxy's address at the first offset. It is then
    /// dropped unless it is TCP, with the proxy's port at the second.
    fn match_heartbeat(&mut self, [address, port]: [i32; 2], other: Label) {
        self.require_whole_ip();
        self.read(address, U32);
        self.code
            .jump_if_word(R0, Is::Unequal, PROXY_ADDRESS, other);
        self.require(at::IP_PROTOCOL, U8, libc::IPPROTO_TCP as u32);
        self.require(port, U16, wire(TUNNEL_PROXY.port().into()));
    }
}
