//! The gate itself: the program for frames from a device, and the one for frames to it.
//!
//! Each drops a frame unless it finds a reason to pass it:
//!
//! 1. The proxy sent it.
//! 2. Its port, or its VLAN, has a lease that has not run out by the kernel's clock.
//! 3. It comes under an exception, within that exception's rate.
//!
//! A frame is known by its interface and its VLAN alone, which no device can change. Heartbeats
//! need no hole: a packet socket gets its copy before tc runs.

mod tunnel;

use std::mem::offset_of;

use bartizan_abi::wire::PROXY;
use bartizan_ebpf::assembler::Register::{Frame, R0, R1, R2, R3, R4, R5};
use bartizan_ebpf::assembler::Size::{U8, U16, U32, U64};
use bartizan_ebpf::assembler::{
    Assembler, Helper, Instruction, Is, Label, Operand, Operation, Register, Size,
};
use nix::libc;

use super::maps::{Limiters, Maps, Rate, ShutState};
use super::{Direction, Medium, mark};
use crate::config::MAX_EXCEPTIONS;
use crate::dataplane::filter::{ARP_RATE, PROXY_MAC};

/// Registers that last across calls: the packet, the time, its VLAN, and its device's
/// [`ShutState`].
const SKB: Register = Register::R6;
const NOW: Register = Register::R7;
const VLAN: Register = Register::R8;
const DEVICE: Register = Register::R9;

/// Once the device has been found, several fields are joined in this.
const JOINED: Register = VLAN;

/// Places on the stack. Without `CAP_PERFMON`, the verifiers of many kernels refuse a narrow write
/// to a slot whose start was stored from a register. So a key is only written whole, and the four
/// bytes that fields are copied to are the second half of their slot.
const PORT_KEY: i16 = -8;
const SERVER_KEY: i16 = -16;
const SCRATCH: i16 = -20;

/// Offsets in `struct __sk_buff`.
mod skb {
    pub const MARK: i16 = 8;
    pub const PROTOCOL: i16 = 16;
    pub const VLAN_PRESENT: i16 = 20;
    pub const VLAN_TCI: i16 = 24;
    pub const VLAN_PROTO: i16 = 28;
    pub const INGRESS_IFINDEX: i16 = 36;
    pub const IFINDEX: i16 = 40;
    pub const TC_INDEX: i16 = 44;
}

/// Offsets in a frame. The kernel has taken its outer tag off, and an IP header has no options.
mod at {
    pub const DESTINATION: i32 = 0;
    pub const SOURCE: i32 = 6;
    pub const ETHERTYPE: i32 = 12;
    /// What a tunnel's packet starts with.
    pub const NETWORK: i32 = 14;
    pub const ARP_LENGTHS: i32 = 18;
    pub const ARP_SENDER_IP: i32 = 28;
    pub const ARP_TARGET_IP: i32 = 38;
    pub const IP_VERSION: i32 = 14;
    pub const IP_FRAGMENT: i32 = 20;
    pub const IP_PROTOCOL: i32 = 23;
    pub const IP_SOURCE: i32 = 26;
    pub const IP_DESTINATION: i32 = 30;
    pub const SOURCE_PORT: i32 = 34;
    pub const DESTINATION_PORT: i32 = 36;
    pub const DHCP_XID: i32 = 46;
}

/// What a frame's `tc_index` says on its way across the bridge, so that the port by which it leaves
/// knows that a device sent it. Unlike the mark, no firewall or route looks at that field.
const FROM_OPEN_GATE: u32 = 0xB2A0;
const FROM_SHUT_GATE: u32 = 0xB2A1;
/// The VLAN of a frame whose tag no device can have.
const NO_DEVICE: i32 = 0xFFFF;

/// How many VLAN tags a frame may have beside the outer one, which the kernel takes off.
const MAX_INNER_TAGS: i32 = 2;
const TAG_SIZE: i32 = 4;

/// Passing leaves the frame to the port's other filters.
const TC_ACT_UNSPEC: i32 = -1;
const TC_ACT_SHOT: i32 = 2;
const BPF_F_INGRESS: i32 = 1;

const SECOND: u64 = 1_000_000_000;
/// DHCP replies a second that the proxy is shown for one device.
const DHCP_REPLY_RATE: u32 = 8;

/// A 16-bit number on the wire, as a load sees it.
fn wire(number: libc::c_int) -> u32 {
    (number as u16).to_be().into()
}

struct Writer<'a> {
    code: Assembler,
    maps: &'a Maps,
    medium: Medium,
    direction: Direction,
    pass: Label,
    drop: Label,
}

pub fn assemble(maps: &Maps, medium: Medium, direction: Direction) -> Vec<Instruction> {
    let mut code = Assembler::default();
    let mut writer = Writer {
        pass: code.label(),
        drop: code.label(),
        code,
        maps,
        medium,
        direction,
    };
    writer.code.set(SKB, R1);
    // Without `CAP_PERFMON`, the verifier does not count a helper's write as the first.
    writer.code.set(R0, 0);
    writer.code.store(U32, Frame, SCRATCH, R0);
    match (medium, direction) {
        (Medium::Ethernet, Direction::Ingress) => writer.ingress(),
        (Medium::Ethernet, Direction::Egress) => writer.egress(),
        (Medium::Tunnel, Direction::Ingress) => writer.tunnel_ingress(),
        (Medium::Tunnel, Direction::Egress) => writer.tunnel_egress(),
    }
    let mut code = writer.code;
    for (label, verdict) in [(writer.pass, TC_ACT_UNSPEC), (writer.drop, TC_ACT_SHOT)] {
        code.place(label);
        code.set(R0, verdict);
        code.exit();
    }
    code.finish()
}

impl Writer<'_> {
    /// A frame from the device.
    fn ingress(&mut self) {
        let [open, excepted, injected, admitted] = [(); 4].map(|()| self.code.label());
        self.code.load(U32, R0, SKB, skb::MARK);
        self.code
            .jump_if_word(R0, Is::Equal, mark::AS_DEVICE, injected);
        self.code
            .jump_if_word(R0, Is::Equal, mark::FOR_PROXY, self.drop);

        // Heartbeats end here, even through an open gate.
        self.drop_proxy_mac(at::DESTINATION);
        self.drop_proxy_ip(&[(libc::ETH_P_ARP, at::ARP_TARGET_IP)]);
        self.jump_if_leased(open);

        self.find_device();
        self.match_exception(excepted, self.drop);

        // A bridge learns every source address. So this one is swapped for one that the device
        // cannot choose, and only kept to know the answers by.
        self.code.place(excepted);
        self.read_mac(at::SOURCE);
        self.code
            .store(U64, DEVICE, offset_of!(ShutState, source) as i16, R0);
        self.code.set(R1, SKB);
        self.code.set(R2, at::SOURCE);
        self.code
            .point(R3, DEVICE, offset_of!(ShutState, stand_in) as i16);
        self.code.set(R4, 6);
        self.code.set(R5, 0);
        self.code.call(Helper::SkbStoreBytes);
        self.code.jump_if_word(R0, Is::Unequal, 0, self.drop);
        self.code.jump(admitted);

        self.code.place(injected);
        self.set_field(skb::MARK, 0);
        self.code.place(admitted);
        self.set_field(skb::TC_INDEX, FROM_SHUT_GATE);
        self.code.jump(self.pass);

        self.code.place(open);
        self.set_field(skb::TC_INDEX, FROM_OPEN_GATE);
    }

    /// A frame to the device.
    fn egress(&mut self) {
        let [addressed, unexcepted, turn_back] = [(); 3].map(|()| self.code.label());
        self.code.load(U32, R0, SKB, skb::MARK);
        self.code
            .jump_if_word(R0, Is::Equal, mark::TO_DEVICE, self.pass);
        self.code
            .jump_if_word(R0, Is::Equal, mark::AS_DEVICE, turn_back);

        // A stranger who could speak as the proxy could break the device's connection to it.
        self.drop_proxy_mac(at::SOURCE);
        self.drop_proxy_ip(&[
            (libc::ETH_P_IP, at::IP_SOURCE),
            (libc::ETH_P_ARP, at::ARP_SENDER_IP),
        ]);

        // No exception leads from one device to another: both gates must be open.
        self.drop_if_field(skb::TC_INDEX, FROM_SHUT_GATE);
        self.jump_if_leased(self.pass);
        self.drop_if_field(skb::TC_INDEX, FROM_OPEN_GATE);

        // The bridge floods what is meant for any shut device. That must not use up this one's
        // rate.
        self.find_device();
        self.read(at::DESTINATION, U8);
        self.code.jump_if_word(R0, Is::Overlapping, 1, addressed);
        self.read_mac(at::DESTINATION);
        self.code
            .load(U64, R1, DEVICE, offset_of!(ShutState, source) as i16);
        self.code.jump_if(R1, Is::Equal, 0, addressed);
        self.code.jump_if(R1, Is::Unequal, R0, unexcepted);
        self.code.place(addressed);
        self.match_exception(self.pass, unexcepted);

        // The answer to the device's DHCP request goes to the proxy, which writes it afresh.
        self.code.place(unexcepted);
        self.require_whole_ip();
        self.require(at::IP_PROTOCOL, U8, libc::IPPROTO_UDP as u32);
        self.require(at::SOURCE_PORT, U32, u32::from_ne_bytes([0, 67, 0, 68]));
        self.read(at::DHCP_XID, U32);
        self.look_up(self.maps.transactions.fd(), PORT_KEY, self.drop);
        self.code.load(U32, R0, R0, 0);
        self.code.load(U32, R1, Frame, SCRATCH);
        self.code.jump_if(R0, Is::Unequal, R1, self.drop);
        self.limit_to(offset_of!(ShutState, dhcp), DHCP_REPLY_RATE);
        self.set_field(skb::MARK, mark::FOR_PROXY);

        // The frame comes in by this port instead, with its mark.
        self.code.place(turn_back);
        self.code.load(U32, R1, SKB, skb::IFINDEX);
        self.code.set(R2, BPF_F_INGRESS);
        self.code.call(Helper::Redirect);
        self.code.exit();
    }

    /// Also sets [`NOW`] and [`VLAN`].
    fn jump_if_leased(&mut self, leased: Label) {
        let [tag_is_known, not_whole, found, shut] = [(); 4].map(|()| self.code.label());
        self.code.call(Helper::KtimeGetNs);
        self.code.set(NOW, R0);

        self.code.set(VLAN, 0);
        self.code.load(U32, R0, SKB, skb::VLAN_PRESENT);
        self.code.jump_if(R0, Is::Equal, 0, tag_is_known);
        self.code.set(VLAN, NO_DEVICE);
        self.code.load(U32, R0, SKB, skb::VLAN_PROTO);
        self.code
            .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_8021Q), tag_is_known);
        self.code.load(U32, R0, SKB, skb::VLAN_TCI);
        self.code.apply(Operation::And, R0, 0xFFF);
        self.code.jump_if(R0, Is::Equal, 0, tag_is_known);
        self.code.set(VLAN, R0);
        self.code.place(tag_is_known);

        // The lease of a whole port covers any tag.
        self.set_port_key(0);
        self.look_up(self.maps.leases.fd(), PORT_KEY, not_whole);
        self.code.jump(found);
        self.code.place(not_whole);
        self.set_port_key(VLAN);
        self.look_up(self.maps.leases.fd(), PORT_KEY, shut);

        self.code.place(found);
        self.code.load(U64, R0, R0, 0);
        self.code.jump_if(R0, Is::Above, NOW, leased);
        self.code.place(shut);
    }

    fn set_port_key(&mut self, vlan: impl Into<Operand>) {
        self.code.load(U32, R0, SKB, skb::IFINDEX);
        self.code.apply(Operation::ShiftLeft, R0, 32);
        self.code.apply(Operation::Or, R0, vlan);
        self.code.store(U64, Frame, PORT_KEY, R0);
    }

    /// Sets [`DEVICE`], or drops the frame. On a whole port it must have no tag.
    fn find_device(&mut self) {
        self.set_port_key(VLAN);
        self.look_up(self.maps.devices.fd(), PORT_KEY, self.drop);
        self.code.set(DEVICE, R0);
    }

    /// Goes to `matched` within an exception's rate, and to `unmatched` with any other IP packet.
    fn match_exception(&mut self, matched: Label, unmatched: Label) {
        let (arp_address, address, port) = match self.direction {
            Direction::Ingress => (at::ARP_TARGET_IP, at::IP_DESTINATION, at::DESTINATION_PORT),
            Direction::Egress => (at::ARP_SENDER_IP, at::IP_SOURCE, at::SOURCE_PORT),
        };
        let not_arp = self.code.label();
        self.code.load(U32, R0, SKB, skb::PROTOCOL);
        self.code
            .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_ARP), not_arp);
        self.require(at::ARP_LENGTHS, U16, u16::from_ne_bytes([6, 4]).into());
        self.read(arp_address, U32);
        self.code.apply(Operation::ShiftLeft, R0, 32);
        self.code.store(U64, Frame, SERVER_KEY, R0);
        self.look_up(self.maps.servers.fd(), SERVER_KEY, self.drop);
        self.limit_to(offset_of!(ShutState, arp), ARP_RATE);
        self.code.jump(matched);

        self.code.place(not_arp);
        self.require_whole_ip();
        self.read(address, U32);
        self.code.set(JOINED, R0);
        self.join(port, U16);
        self.join(at::IP_PROTOCOL, U8);
        // With protocol 0, the key could be a next hop's.
        self.code.jump_if(R0, Is::Equal, 0, self.drop);
        self.code.store(U64, Frame, SERVER_KEY, JOINED);
        self.look_up(self.maps.servers.fd(), SERVER_KEY, unmatched);

        // A mask, unlike a branch, convinces the verifier for speculated paths too.
        const { assert!(MAX_EXCEPTIONS.is_power_of_two()) };
        self.code
            .load(U64, R3, R0, offset_of!(Rate, limiter) as i16);
        self.code
            .apply(Operation::And, R3, MAX_EXCEPTIONS as i32 - 1);
        self.code.apply(
            Operation::ShiftLeft,
            R3,
            size_of::<Limiters>().ilog2() as i32,
        );
        self.code.set(R1, DEVICE);
        self.code.apply(Operation::Add, R1, R3);
        self.code
            .load(U64, R2, R0, offset_of!(Rate, spacing) as i16);
        self.limit(offset_of!(ShutState, servers));
        self.code.jump(matched);
    }

    /// Drops all but IPv4 without options that is no fragment.
    fn require_whole_ip(&mut self) {
        self.code.load(U32, R0, SKB, skb::PROTOCOL);
        self.code
            .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_IP), self.drop);
        self.require(at::IP_VERSION, U8, 0x45);
        self.read(at::IP_FRAGMENT, U16);
        self.code
            .jump_if_word(R0, Is::Overlapping, wire(0x3FFF), self.drop);
    }

    /// Drops the frame if it exceeds `rate`, by the [`Limiters`] at that offset in [`DEVICE`].
    fn limit_to(&mut self, limiters: usize, rate: u32) {
        self.code.set(R1, DEVICE);
        self.code.set_wide(R2, SECOND / u64::from(rate));
        self.limit(limiters);
    }

    /// The generic cell rate algorithm, for the [`Limiters`] at `R1 + limiters`, with the spacing
    /// in R2. Two processors at the same instant may count as one.
    fn limit(&mut self, limiters: usize) {
        let limiter = (limiters + self.direction as usize * size_of::<u64>()) as i16;
        let is_busy = self.code.label();
        self.code.load(U64, R3, R1, limiter);
        self.code.jump_if(R3, Is::Above, NOW, is_busy);
        self.code.set(R3, NOW);
        self.code.place(is_busy);
        self.code.apply(Operation::Add, R3, R2);
        self.code.set(R4, NOW);
        self.code.apply(Operation::Add, R4, SECOND as i32);
        self.code.jump_if(R3, Is::Above, R4, self.drop);
        self.code.store(U64, R1, limiter, R3);
    }

    fn drop_proxy_mac(&mut self, offset: i32) {
        let [a, b, c, d, e, f] = PROXY_MAC.0;
        let other = self.code.label();
        self.read(offset, U32);
        self.code
            .jump_if_word(R0, Is::Unequal, u32::from_ne_bytes([a, b, c, d]), other);
        self.read(offset + 4, U16);
        self.code
            .jump_if_word(R0, Is::Equal, u16::from_ne_bytes([e, f]).into(), self.drop);
        self.code.place(other);
    }

    /// Drops a frame that has one of these EtherTypes, and the proxy's address at that one's offset.
    ///
    /// It looks behind VLAN tags, since Linux strips any number of tags for VLAN 0 and takes the
    /// frame as its own. A frame with more than [`MAX_INNER_TAGS`] is dropped unread.
    fn drop_proxy_ip(&mut self, fields: &[(libc::c_int, i32)]) {
        let proxy = u32::from_ne_bytes(PROXY.ip().octets());
        let innocent = self.code.label();
        for tags in 0..=MAX_INNER_TAGS {
            let shift = tags * TAG_SIZE;
            if tags == 0 {
                self.code.load(U32, R0, SKB, skb::PROTOCOL);
            } else {
                self.read(at::ETHERTYPE + shift, U16);
            }
            for &(ethertype, offset) in fields {
                let other = self.code.label();
                self.code
                    .jump_if_word(R0, Is::Unequal, wire(ethertype), other);
                self.read(offset + shift, U32);
                self.code.jump_if_word(R0, Is::Equal, proxy, self.drop);
                self.code.jump(innocent);
                self.code.place(other);
            }
            let is_tag = self.code.label();
            self.code
                .jump_if_word(R0, Is::Equal, wire(libc::ETH_P_8021Q), is_tag);
            self.code
                .jump_if_word(R0, Is::Unequal, wire(libc::ETH_P_8021AD), innocent);
            self.code.place(is_tag);
        }
        self.code.jump(self.drop);
        self.code.place(innocent);
    }

    fn drop_if_field(&mut self, field: i16, value: u32) {
        self.code.load(U32, R0, SKB, field);
        self.code.jump_if_word(R0, Is::Equal, value, self.drop);
    }

    fn set_field(&mut self, field: i16, value: u32) {
        self.code.set(R0, value.cast_signed());
        self.code.store(U32, SKB, field, R0);
    }

    /// Leaves the entry's address in R0, or goes to `missing`.
    fn look_up(&mut self, map: i32, key: i16, missing: Label) {
        self.code.set_map(R1, map);
        self.code.point(R2, Frame, key);
        self.code.call(Helper::MapLookupElem);
        self.code.jump_if(R0, Is::Equal, 0, missing);
    }

    /// Drops the frame unless it has `value` at `offset`.
    fn require(&mut self, offset: i32, size: Size, value: u32) {
        self.read(offset, size);
        self.code.jump_if_word(R0, Is::Unequal, value, self.drop);
    }

    /// Leaves a field of the frame in R0 and in [`SCRATCH`], or drops a frame that is too short.
    /// Reading the frame in place would take `CAP_PERFMON` on older kernels.
    fn read(&mut self, offset: i32, size: Size) {
        let length = match size {
            U8 => 1,
            U16 => 2,
            U32 => 4,
            U64 => unreachable!("the scratch has four bytes"),
        };
        self.code.set(R1, SKB);
        match self.medium {
            Medium::Ethernet => self.code.set(R2, offset),
            Medium::Tunnel => self.code.set(R2, offset - at::NETWORK),
        }
        self.code.point(R3, Frame, SCRATCH);
        self.code.set(R4, length);
        self.code.call(Helper::SkbLoadBytes);
        self.code.jump_if_word(R0, Is::Unequal, 0, self.drop);
        self.code.load(size, R0, Frame, SCRATCH);
    }

    /// Reads a field of up to 16 bits, and shifts it into [`JOINED`].
    fn join(&mut self, offset: i32, size: Size) {
        self.read(offset, size);
        self.code.apply(Operation::ShiftLeft, JOINED, 16);
        self.code.apply(Operation::Or, JOINED, R0);
    }

    /// Leaves an Ethernet address in R0.
    fn read_mac(&mut self, offset: i32) {
        self.read(offset, U32);
        self.code.set(JOINED, R0);
        self.join(offset + 4, U16);
        self.code.set(R0, JOINED);
    }
}
