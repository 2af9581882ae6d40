//! A packet socket on one interface, which gets the frames that are meant for the proxy.
//!
//! It gets its copy before the gate drops them, and what it sends has a mark that the gate lets by.

#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;

use bartizan_abi::wire::PROXY;
use nix::libc::{self, c_int};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use smoltcp::wire::{EthernetFrame, IpProtocol, Ipv4Packet, TcpPacket};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::ebpf::mark;
use crate::dataplane::filter::PROXY_MAC;

/// The longest frame, which offloads may have joined from several.
pub const MAX_FRAME: usize = 16 << 10;
/// The bytes that the kernel holds for the proxy: a round of replies from a full trunk.
const BACKLOG: usize = 4 << 20;
/// Where a VLAN tag goes in a frame.
const TAG_AT: usize = 12;
const TAG: u16 = 0x8100;

pub struct PacketSocket(AsyncFd<Socket>);

/// Classic BPF for frames to the proxy's Ethernet address, ARP for its IP address, DHCP requests
/// and the replies that the gate hands over. The kernel has taken any VLAN tag off by then, and
/// shows it at an offset of its own, as it does the mark.
fn filter(muted: &[u16]) -> Vec<SockFilter> {
    const WORD: u16 = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
    const HALF: u16 = (libc::BPF_LD | libc::BPF_H | libc::BPF_ABS) as u16;
    const BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
    const EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
    const RETURN: u16 = (libc::BPF_RET | libc::BPF_K) as u16;
    const AND: u16 = (libc::BPF_ALU | libc::BPF_AND | libc::BPF_K) as u16;
    const MARK: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_MARK) as u32;
    const VLAN_TAG: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG) as u32;
    let [a, b, c, d, e, f] = PROXY_MAC.0;
    // A comparison skips so many instructions if it holds, and so many if it does not.
    let wanted = [
        (WORD, 0, 0, MARK),
        (EQUAL, 15, 0, mark::FOR_PROXY),
        (EQUAL, 13, 0, mark::AS_DEVICE),
        // The destination.
        (WORD, 0, 0, 0),
        (EQUAL, 0, 2, u32::from_be_bytes([a, b, c, d])),
        (HALF, 0, 0, 4),
        (EQUAL, 10, 0, u32::from_be_bytes([0, 0, e, f])),
        // ARP's target.
        (HALF, 0, 0, TAG_AT as u32),
        (EQUAL, 0, 2, libc::ETH_P_ARP as u32),
        (WORD, 0, 0, 38),
        (EQUAL, 6, 5, PROXY.ip().to_bits()),
        // UDP's ports.
        (EQUAL, 0, 4, libc::ETH_P_IP as u32),
        (BYTE, 0, 0, 23),
        (EQUAL, 0, 2, libc::IPPROTO_UDP as u32),
        (WORD, 0, 0, 34),
        (EQUAL, 1, 0, u32::from_be_bytes([0, 68, 0, 67])),
        (RETURN, 0, 0, 0),
        (WORD, 0, 0, VLAN_TAG),
        (AND, 0, 0, 0xFFF),
    ];
    let muted = muted
        .iter()
        .flat_map(|&vlan| [(EQUAL, 0, 1, vlan.into()), (RETURN, 0, 0, 0)]);
    let program = wanted
        .into_iter()
        .chain(muted)
        .chain([(RETURN, 0, 0, MAX_FRAME as u32)]);
    program
        .map(|(code, yes, no, operand)| SockFilter::new(code, yes, no, operand))
        .collect()
}

fn check(result: c_int) -> io::Result<()> {
    nix::Error::result(result)
        .map(drop)
        .map_err(io::Error::from)
}

impl PacketSocket {
    /// Fails unless this process may open one.
    pub fn probe() -> io::Result<Socket> {
        // With no protocol it receives nothing until it is bound.
        Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
    }

    pub fn open(interface: u32) -> io::Result<Self> {
        let socket = Self::probe()?;
        socket.attach_filter(&filter(&[]))?;
        socket.set_mark(mark::TO_DEVICE)?;
        // Only the host's own root may go beyond the host's limit.
        setsockopt(&socket, sockopt::RcvBufForce, &BACKLOG)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BACKLOG))?;
        let fd = socket.as_raw_fd();
        let on: c_int = 1;
        for option in [libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING] {
            // SAFETY: the option is an integer, which outlives the call.
            check(unsafe {
                libc::setsockopt(
                    fd,
                    libc::SOL_PACKET,
                    option,
                    (&raw const on).cast(),
                    size_of_val(&on) as _,
                )
            })?;
        }
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface as c_int,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; _],
        };
        // SAFETY: the address has the length that is given, and outlives the call.
        check(unsafe { libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as _) })?;
        // SAFETY: a `Socket` owns its descriptor, and keeps it open for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    /// Has the kernel drop the frames of just these VLANs. 0 stands for none.
    /// If that fails, the last filter stays.
    pub fn mute(&self, vlans: &[u16]) -> io::Result<()> {
        self.0.get_ref().attach_filter(&filter(vlans))
    }

    /// The next frame, without its tag, and the VLAN that it came in. `buffer` has room for [`MAX_FRAME`].
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(Vec<u8>, Option<u16>)> {
        self.0
            .async_io(Interest::READABLE | Interest::ERROR, |socket| {
                let mut room = nix::cmsg_space!(libc::tpacket_auxdata);
                let parts = &mut [IoSliceMut::new(buffer)];
                let message = recvmsg::<()>(
                    socket.as_raw_fd(),
                    parts,
                    Some(&mut room),
                    MsgFlags::empty(),
                )?;
                let details = message.cmsgs()?.find_map(|control| match control {
                    ControlMessageOwned::Unknown(control) => {
                        control.data_bytes.first_chunk::<20>().copied()
                    }
                    _ => None,
                });
                // A `tpacket_auxdata` starts with its status, and ends with the tag's two halves.
                let [a, b, c, d, .., w, x, y, z] = details.unwrap_or_default();
                let status = u32::from_ne_bytes([a, b, c, d]);
                let length = message.bytes;
                let is_tagged =
                    status & libc::TP_STATUS_VLAN_VALID != 0 && u16::from_ne_bytes([y, z]) == TAG;
                let mut frame = buffer[..length].to_vec();
                if status & libc::TP_STATUS_CSUMNOTREADY != 0 {
                    finish_checksum(&mut frame);
                }
                Ok((frame, is_tagged.then(|| u16::from_ne_bytes([w, x]) & 0xFFF)))
            })
            .await
    }

    /// Sends a frame to the device, or loses it as a busy link would.
    pub fn send(&self, mut frame: Vec<u8>, vlan: Option<u16>) {
        frame.splice(
            TAG_AT..TAG_AT,
            vlan.iter()
                .flat_map(|&vlan| [TAG, vlan])
                .flat_map(u16::to_be_bytes),
        );
        let _ = self.0.get_ref().send(&frame);
    }

    /// Has a frame come in by this port, past the gate, or loses it.
    pub fn send_as_device(&self, frame: Vec<u8>, vlan: Option<u16>) {
        let mark = |mark| {
            self.0
                .get_ref()
                .set_mark(mark)
                .expect("it has been set before")
        };
        mark(mark::AS_DEVICE);
        self.send(frame, vlan);
        mark(mark::TO_DEVICE);
    }
}

/// A frame that has crossed no wire, or that the kernel has checked and joined, has no checksum.
fn finish_checksum(frame: &mut [u8]) -> Option<()> {
    let mut ethernet = EthernetFrame::new_checked(frame).ok()?;
    let mut ip = Ipv4Packet::new_checked(ethernet.payload_mut()).ok()?;
    // DHCP comes here too, and is written afresh whatever its checksum is.
    if ip.next_header() != IpProtocol::Tcp {
        return None;
    }
    let from = ip.src_addr().into();
    let to = ip.dst_addr().into();
    TcpPacket::new_checked(ip.payload_mut())
        .ok()?
        .fill_checksum(&from, &to);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An IPv4 packet of that protocol, whose 20 bytes of payload can pass for a TCP header.
    fn frame(protocol: IpProtocol) -> Vec<u8> {
        let mut frame = vec![0; 14 + 20 + 20];
        let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
        ip.set_header_len(20);
        ip.set_total_len(40);
        ip.set_next_header(protocol);
        TcpPacket::new_unchecked(ip.payload_mut()).set_header_len(20);
        frame
    }

    #[test]
    fn only_tcp_is_given_a_tcp_checksum() {
        for (protocol, is_changed) in [(IpProtocol::Tcp, true), (IpProtocol::Udp, false)] {
            let mut finished = frame(protocol);
            finish_checksum(&mut finished);
            assert_eq!(finished != frame(protocol), is_changed);
        }
    }
}
