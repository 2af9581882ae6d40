//! Requests to Linux's netlink, for the proxy's gate and the agent's tunnel.
//!
//! A caller decodes only the attributes that it needs, so nothing that a newer kernel adds to some
//! other interface can keep a port from being guarded.

#![forbid(unsafe_code)]

use std::io;

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
    NetlinkMessage, NetlinkPayload, NlasIterator,
};
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};

pub use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};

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

/// The value of the first of them.
pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes, kind).next()
}

/// A value as a 32-bit number.
pub fn number(value: &[u8]) -> Option<u32> {
    value.try_into().ok().map(u32::from_ne_bytes)
}

/// A value as a string.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value)
        .trim_end_matches('\0')
        .to_owned()
}

/// A socket for one request at a time. A request may wait for whoever else configures the network.
pub struct Netlink(Socket);

impl Netlink {
    /// One for links, addresses and tc.
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self)
    }

    /// One for generic netlink, and the kind of message that its `family` takes.
    pub fn generic(family: &str) -> Result<(Self, u16)> {
        // From `linux/genetlink.h`.
        const GENL_ID_CTRL: u16 = 0x10;
        const CTRL_CMD_GETFAMILY: [u8; 4] = [3, 1, 0, 0];
        const CTRL_ATTR_FAMILY_ID: u16 = 1;
        const CTRL_ATTR_FAMILY_NAME: u16 = 2;
        let netlink = Self(Socket::new(NETLINK_GENERIC)?);
        let name = encode(&[(CTRL_ATTR_FAMILY_NAME, format!("{family}\0").as_bytes())]);
        let request = [&CTRL_CMD_GETFAMILY[..], &name].concat();
        let answers = netlink.exchange(GENL_ID_CTRL, NLM_F_ACK, &request)?;
        let id = answers.iter().flatten().find_map(|body| {
            let attributes = body.get(CTRL_CMD_GETFAMILY.len()..)?;
            attribute(attributes, CTRL_ATTR_FAMILY_ID)?.try_into().ok()
        });
        let id = id.with_context(|| format!("the kernel gives no number for {family}"))?;
        Ok((netlink, u16::from_ne_bytes(id)))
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
