//! The two things that the proxy asks of nftables too often to start `nft` for: changing leases, and
//! counting its rules. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! The kernel carries out a request while it is being sent, so the answers are there at once.

use std::io::{self, Read};
use std::time::Duration;

use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

use super::rules::{OPEN_PORTS, OPEN_VLANS};
use crate::config::BridgePort;

/// The most leases in one transaction, which has to fit the socket's buffer.
pub const MAX_LEASES: usize = 512;

const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const BATCH: [u16; 2] = [
    libc::NFNL_MSG_BATCH_BEGIN as u16,
    libc::NFNL_MSG_BATCH_END as u16,
];
const NEW_RULE: u16 = SUBSYSTEM << 8 | libc::NFT_MSG_NEWRULE as u16;
const GET_RULE: u16 = SUBSYSTEM << 8 | libc::NFT_MSG_GETRULE as u16;
const ADD: u16 = SUBSYSTEM << 8 | libc::NFT_MSG_NEWSETELEM as u16;
const DELETE: u16 = SUBSYSTEM << 8 | libc::NFT_MSG_DELSETELEM as u16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const HEADER: usize = 16;

mod attribute {
    pub const TABLE: u16 = 1;
    pub const SET: u16 = 2;
    pub const ELEMENTS: u16 = 3;
    pub const ELEMENT: u16 = 1;
    pub const KEY: u16 = 1;
    pub const VALUE: u16 = 1;
    pub const TIMEOUT: u16 = 4;
}

pub struct Netlink {
    socket: Socket,
    table: Vec<u8>,
}

fn put(out: &mut Vec<u8>, kind: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0, kind].map(u16::to_ne_bytes).as_flattened());
    fill(out);
    let length = (out.len() - start) as u16;
    out[start..][..2].copy_from_slice(&length.to_ne_bytes());
    out.resize(out.len().next_multiple_of(4), 0);
}

fn message(out: &mut Vec<u8>, kind: u16, flags: libc::c_int, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend(
        [0, 0, kind, (libc::NLM_F_REQUEST | flags) as u16, 0, 0, 0, 0]
            .map(u16::to_ne_bytes)
            .as_flattened(),
    );
    out.extend([libc::NFPROTO_BRIDGE as u8, 0]);
    out.extend(if BATCH.contains(&kind) { SUBSYSTEM } else { 0 }.to_be_bytes());
    fill(out);
    let length = (out.len() - start) as u32;
    out[start..][..4].copy_from_slice(&length.to_ne_bytes());
}

/// A name in 16 bytes, and then any VLAN in the first two of four.
fn key(port: &BridgePort, out: &mut Vec<u8>) {
    out.extend(
        port.interface
            .bytes()
            .chain(std::iter::repeat(0))
            .take(libc::IFNAMSIZ),
    );
    out.extend(
        port.vlan
            .iter()
            .flat_map(|&vlan| (u32::from(vlan) << 16).to_be_bytes()),
    );
}

impl Netlink {
    pub fn open(table: &str) -> io::Result<Self> {
        let socket = Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::RAW.nonblocking(),
            Some(Protocol::from(libc::NETLINK_NETFILTER)),
        )?;
        Ok(Self {
            socket,
            table: [table.as_bytes(), &[0]].concat(),
        })
    }

    /// Gives each port a lease for a time, or none, all at one instant.
    pub fn set(&self, leases: &[(&BridgePort, Option<Duration>)]) -> io::Result<()> {
        let mut out = Vec::new();
        message(&mut out, BATCH[0], 0, |_| ());
        for (set, is_vlan) in [(OPEN_PORTS, false), (OPEN_VLANS, true)] {
            let leases = || {
                leases
                    .iter()
                    .filter(|(port, _)| port.vlan.is_some() == is_vlan)
            };
            // Adding renews nothing, and deleting what has run out is an error. So each is added,
            // deleted, and added for good.
            let placeholders = || leases().map(|&(port, _)| (port, Some(Duration::from_secs(1))));
            self.elements(&mut out, ADD, set, placeholders());
            self.elements(
                &mut out,
                DELETE,
                set,
                placeholders().map(|(port, _)| (port, None)),
            );
            self.elements(
                &mut out,
                ADD,
                set,
                leases().copied().filter(|(_, time)| time.is_some()),
            );
        }
        message(&mut out, BATCH[1], 0, |_| ());
        self.exchange(&out).map(drop)
    }

    fn elements<'a>(
        &self,
        out: &mut Vec<u8>,
        kind: u16,
        set: &str,
        elements: impl Iterator<Item = (&'a BridgePort, Option<Duration>)>,
    ) {
        let mut elements = elements.peekable();
        // With none, a deletion would empty the set.
        if elements.peek().is_none() {
            return;
        }
        message(
            out,
            kind,
            if kind == ADD { libc::NLM_F_CREATE } else { 0 },
            |out| {
                put(out, attribute::TABLE, |out| out.extend(&self.table));
                put(out, attribute::SET, |out| {
                    out.extend(set.bytes().chain([0]))
                });
                put(out, NESTED | attribute::ELEMENTS, |out| {
                    for (port, time) in elements {
                        put(out, NESTED | attribute::ELEMENT, |out| {
                            put(out, NESTED | attribute::KEY, |out| {
                                put(out, attribute::VALUE, |out| key(port, out))
                            });
                            // Zero would mean for ever.
                            if let Some(milliseconds) =
                                time.map(|time| (time.as_millis() as u64).max(1))
                            {
                                put(out, attribute::TIMEOUT, |out| {
                                    out.extend(milliseconds.to_be_bytes())
                                });
                            }
                        });
                    }
                });
            },
        );
    }

    /// Ends every lease.
    pub fn clear(&self) -> io::Result<()> {
        let mut out = Vec::new();
        message(&mut out, BATCH[0], 0, |_| ());
        for set in [OPEN_PORTS, OPEN_VLANS] {
            message(&mut out, DELETE, 0, |out| {
                put(out, attribute::TABLE, |out| out.extend(&self.table));
                put(out, attribute::SET, |out| {
                    out.extend(set.bytes().chain([0]))
                });
            });
        }
        message(&mut out, BATCH[1], 0, |_| ());
        self.exchange(&out).map(drop)
    }

    pub fn count_rules(&self) -> io::Result<usize> {
        let mut out = Vec::new();
        message(&mut out, GET_RULE, libc::NLM_F_DUMP, |out| {
            put(out, attribute::TABLE, |out| out.extend(&self.table))
        });
        self.exchange(&out)
    }

    /// Sends a request, and returns how many rules come back, or the first error.
    fn exchange(&self, request: &[u8]) -> io::Result<usize> {
        self.socket.send(request)?;
        let (mut outcome, mut buffer) = (Ok(0), [0; 32 << 10]);
        loop {
            let mut answers = match (&self.socket).read(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return outcome,
                // Errors have overflowed the socket. The rest must not be left for the next request.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    outcome = Err(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            while let Some(&[a, b, c, d, e, f, .., w, x, y, z]) =
                answers.first_chunk::<{ HEADER + 4 }>()
            {
                let (length, code) = (
                    u32::from_ne_bytes([a, b, c, d]) as usize,
                    i32::from_ne_bytes([w, x, y, z]),
                );
                outcome = outcome.and_then(|rules| match u16::from_ne_bytes([e, f]) {
                    NEW_RULE => Ok(rules + 1),
                    kind if i32::from(kind) == libc::NLMSG_ERROR && code != 0 => {
                        Err(io::Error::from_raw_os_error(-code))
                    }
                    _ => Ok(rules),
                });
                answers = answers
                    .get(length.max(HEADER).next_multiple_of(4)..)
                    .unwrap_or_default();
            }
        }
    }
}
