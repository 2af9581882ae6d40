//! Ethernet frames, and the places beside a gate at which a test sends and counts them.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{
    AddressFamily, SockFlag, SockProtocol, SockType, bind, setsockopt, socket, sockopt,
};
use nix::sys::time::TimeVal;

/// The longest that an interface waits for a frame.
const TIMEOUT: Duration = Duration::from_secs(60);

/// One end of a link.
pub enum End {
    /// Where QEMU's `stream` netdev would be.
    Socket(UnixStream),
    /// A network interface. A frame that it receives has lost any VLAN tag.
    Interface(File),
}

impl End {
    /// The interface called `name`.
    pub fn interface(name: &str) -> Result<Self> {
        let mut addresses =
            nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == name);
        let address = addresses
            .find_map(|entry| entry.address?.as_link_addr().copied())
            .context("no such interface")?;
        let socket = socket(
            AddressFamily::Packet,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::EthAll,
        )?;
        bind(socket.as_raw_fd(), &address)?;
        setsockopt(
            &socket,
            sockopt::ReceiveTimeout,
            &TimeVal::new(TIMEOUT.as_secs() as _, 0),
        )?;
        Ok(Self::Interface(socket.into()))
    }

    /// Has an interface wait no longer than `time` for a frame, and hold many.
    pub fn hurry(&self, time: Duration) -> Result<()> {
        if let Self::Interface(socket) = self {
            setsockopt(
                socket,
                sockopt::ReceiveTimeout,
                &TimeVal::new(0, time.as_micros() as _),
            )?;
            setsockopt(socket, sockopt::RcvBufForce, &(16 << 20))
                .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &(16 << 20)))?;
        }
        Ok(())
    }

    /// Has an interface never wait for a frame.
    pub fn never_wait(&self) -> Result<()> {
        if let Self::Interface(socket) = self {
            fcntl(socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(())
    }

    /// A frame that is waiting at an interface that [never waits](Self::never_wait).
    pub fn take<'a>(&mut self, buffer: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let Self::Interface(socket) = self else {
            return Ok(None);
        };
        match socket.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            length => Ok(Some(&buffer[..length?])),
        }
    }

    /// Sends a frame.
    pub fn send(&mut self, frame: &[u8]) -> Result<()> {
        Ok(match self {
            Self::Socket(stream) => {
                stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
            }
            Self::Interface(socket) => socket.write_all(frame),
        }?)
    }

    /// Waits for a frame.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let mut frame = vec![0; 2048];
        let length = match self {
            Self::Socket(stream) => {
                let mut length = [0; 4];
                stream.read_exact(&mut length).context("no frame came")?;
                let length = u32::from_be_bytes(length) as usize;
                stream.read_exact(&mut frame[..length]).map(|()| length)?
            }
            Self::Interface(socket) => socket.read(&mut frame).context("no frame came")?,
        };
        frame.truncate(length);
        Ok(frame)
    }
}

/// A broadcast frame from the Ethernet address that ends in `sender`.
pub fn ethernet(sender: u8, protocol: u16, payload: &[u8]) -> Vec<u8> {
    [
        &[0xFF; 6][..],
        &[2, 0, 0, 0, 0, sender],
        &protocol.to_be_bytes(),
        payload,
    ]
    .concat()
}

/// `frame`, in a VLAN.
pub fn tagged(frame: &[u8], vlan: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &vlan.to_be_bytes(), &frame[12..]].concat()
}

/// An IPv4 packet of TCP (6) or UDP (17), from an address and a port to another.
pub fn ipv4(
    protocol: u8,
    (from, source): ([u8; 4], u16),
    (to, destination): ([u8; 4], u16),
    payload: &[u8],
) -> Vec<u8> {
    let rest = match protocol {
        17 => [(8 + payload.len() as u16).to_be_bytes(), [0, 0]].concat(),
        // An acknowledgement in an established flow.
        _ => vec![0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 0, 0, 0, 0],
    };
    let length = (24 + rest.len() + payload.len()) as u16;
    let mut header = [
        &[0x45, 0][..],
        &length.to_be_bytes(),
        &[0, 0, 0, 0, 64, protocol, 0, 0],
        &from,
        &to,
    ]
    .concat();
    let sum: u32 = header
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    header[10..12].copy_from_slice(&(!((sum % 0xFFFF) as u16)).to_be_bytes());
    [
        &header[..],
        &source.to_be_bytes(),
        &destination.to_be_bytes(),
        &rest,
        payload,
    ]
    .concat()
}

/// An ARP request.
pub fn arp(sender: u8, from: [u8; 4], to: [u8; 4]) -> Vec<u8> {
    [
        &[0, 1, 8, 0, 6, 4, 0, 1][..],
        &[2, 0, 0, 0, 0, sender],
        &from,
        &[0; 6],
        &to,
    ]
    .concat()
}
