//! Requests to the kernel's routing netlink, and word of changes to links, tc and nftables.
//!
//! Only the attributes that the gate needs are decoded, so nothing that a newer kernel adds to some
//! other interface can keep a port from being guarded.

use std::io;

use anyhow::{Result, ensure};
use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
    NetlinkMessage, NetlinkPayload, NlasIterator,
};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use netlink_sys::{AsyncSocket, AsyncSocketExt, Socket, TokioSocket};
use nix::libc;

/// Encodes attributes, given by kind and value.
pub fn encode(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes = Vec::from_iter(
        attributes
            .iter()
            .map(|&(kind, value)| DefaultNla::new(kind, value.into())),
    );
    let mut bytes = Vec::new();
    attributes
        .emit(&mut bytes)
        .expect("none of ours is near 64 KiB");
    bytes
}

/// The values of the attributes of one kind.
pub fn attributes(bytes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let all = NlasIterator::new(bytes).into_iter().flatten();
    all.filter(move |attribute| attribute.kind_bare() == kind)
        .map(|attribute| attribute.value())
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes, kind).next()
}

pub fn number(value: &[u8]) -> Option<u32> {
    value.try_into().ok().map(u32::from_ne_bytes)
}

pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value)
        .trim_end_matches('\0')
        .to_owned()
}

/// A socket for one request at a time. A request may wait for whoever else configures the network.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self)
    }

    /// Asks for a change.
    pub fn change(&self, kind: u16, flags: u16, body: &[u8]) -> Result<()> {
        self.exchange(kind, NLM_F_ACK | flags, body).map(drop)
    }

    /// Asks for a list, and returns the body of each entry.
    pub fn dump(&self, kind: u16, body: &[u8]) -> Result<Vec<Vec<u8>>> {
        const ATTEMPTS: usize = 16;
        for _ in 0..ATTEMPTS {
            if let Some(entries) = self.exchange(kind, NLM_F_DUMP, body)? {
                return Ok(entries);
            }
        }
        anyhow::bail!("the host's interfaces do not stop changing")
    }

    /// `None` if a list changed while it was being read, and so may lack an entry.
    fn exchange(&self, kind: u16, flags: u16, body: &[u8]) -> Result<Option<Vec<Vec<u8>>>> {
        let mut message = NetlinkMessage::from(DefaultMessage::new(kind, body.into()));
        message.header.flags = NLM_F_REQUEST | flags;
        let mut request = Vec::new();
        message.emit(&mut request)?;
        self.0.send(&request, 0)?;

        let mut entries = Vec::new();
        let mut is_whole = true;
        loop {
            let (datagram, sender) = self.0.recv_from_full()?;
            ensure!(
                sender.port_number() == 0,
                "a process answered in the kernel's place"
            );
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let (header, payload) =
                    NetlinkMessage::<DefaultMessage>::deserialize(rest)?.into_parts();
                is_whole &= header.flags & NLM_F_DUMP_INTR == 0;
                let code = match payload {
                    NetlinkPayload::InnerMessage(entry) => {
                        entries.push(entry.payload().to_vec());
                        None
                    }
                    NetlinkPayload::Done(done) => Some(done.code.unwrap_or(0)),
                    NetlinkPayload::Error(error) => Some(error.code),
                    _ => None,
                };
                match code {
                    Some(0) => return Ok(is_whole.then_some(entries)),
                    Some(code) => return Err(io::Error::from_raw_os_error(-code).into()),
                    None => {}
                }
                let length = (header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
            }
        }
    }
}

/// Tells when an interface, a tc filter or an nftables table may have changed.
pub struct Changes([TokioSocket; 2]);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let join = |protocol, groups: &[u32]| {
            let mut socket = TokioSocket::new(protocol)?;
            socket.socket_mut().bind_auto()?;
            for &group in groups {
                socket.socket_ref().add_membership(group)?;
            }
            io::Result::Ok(socket)
        };
        Ok(Self([
            join(NETLINK_ROUTE, &[libc::RTNLGRP_LINK, libc::RTNLGRP_TC])?,
            join(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?,
        ]))
    }

    /// Waits for one change or more. An overflow of the socket is an error, and counts as a change.
    pub async fn wait(&self) {
        let [route, netfilter] = &self.0;
        tokio::select! {
            _ = route.recv_from_full() => {}
            _ = netfilter.recv_from_full() => {}
        }
        for socket in &self.0 {
            let is_empty = |error: io::Error| error.raw_os_error() != Some(libc::ENOBUFS);
            while !socket.socket_ref().recv_from_full().is_err_and(is_empty) {}
        }
    }
}
