//! What the proxy tells the gate's programs. With every map empty, they drop every frame.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use bartizan_ebpf::Map;
use nix::libc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::config::{Exceptions, MAX_DEVICES, MAX_EXCEPTIONS, Protocol};

/// One device's place. Each key is one word, which a program puts together in a register.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortKey(u64);

impl PortKey {
    /// An interface's index, and the device's [slot](crate::config::Seat::slot) there.
    pub fn new(index: u32, slot: u32) -> Self {
        Self(u64::from(index) << 32 | u64::from(slot))
    }
}

/// When a rate limiter will allow its whole burst again, for frames from the device and to it.
pub type Limiters = [u64; 2];

/// What the programs keep about a device while its gate is shut.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ShutState {
    /// The Ethernet address that its frames leave with, in the first six bytes.
    pub stand_in: [u8; 8],
    /// The one that its last frame came with, as a number, or zero.
    pub source: u64,
    pub arp: Limiters,
    pub dhcp: Limiters,
    /// Only in a tunnel do those pass the filters.
    pub heartbeats: Limiters,
    pub servers: [Limiters; MAX_EXCEPTIONS],
}

/// The far end of an exception, from fields as they are on the wire. A next hop has neither port
/// nor protocol.
#[derive(Clone, Copy, PartialEq, IntoBytes, Immutable)]
#[repr(C)]
pub struct ServerKey(u64);

impl ServerKey {
    fn new(address: Ipv4Addr, port: u16, protocol: libc::c_int) -> Self {
        let address = u64::from(address.to_bits().to_be());
        Self(address << 32 | u64::from(port.to_be()) << 16 | protocol as u64)
    }
}

/// How many of an exception's packets pass.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rate {
    /// Which of [`ShutState::servers`] counts them.
    pub limiter: u64,
    /// The nanoseconds between two. A second's worth may come at once.
    pub spacing: u64,
}

pub struct Maps {
    /// When each lease ends, in nanoseconds of `CLOCK_MONOTONIC`.
    ///
    /// The kernel may reuse the memory of a replaced entry while a program still reads it. So the
    /// entry changes only as its gate opens, is renewed or is cut, and holds nothing else.
    pub leases: Map<PortKey, u64>,
    /// An entry for each device in the file. Without one, not even an exception passes.
    pub devices: Map<PortKey, ShutState>,
    /// The ID of each device's latest DHCP request, as it is on the wire.
    pub transactions: Map<PortKey, [u8; 4]>,
    pub servers: Map<ServerKey, Rate>,
}

impl Maps {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            leases: Map::new(MAX_DEVICES)?,
            devices: Map::new(MAX_DEVICES)?,
            transactions: Map::new(MAX_DEVICES)?,
            // Each has an entry, and one for its next hop.
            servers: Map::new(2 * MAX_EXCEPTIONS)?,
        })
    }

    /// Puts `new` in the place of `old`. What is in both passes throughout.
    pub fn replace_exceptions(&self, old: &Exceptions, new: &Exceptions) -> io::Result<()> {
        let wanted = entries(new);
        for (key, _) in entries(old) {
            if !wanted.iter().any(|(other, _)| *other == key) {
                self.servers.remove(&key)?;
            }
        }
        // Of two for one server the first counts, as it does in the userspace gate.
        let mut wanted = wanted.iter().rev();
        wanted.try_for_each(|(key, rate)| self.servers.insert(key, rate))
    }
}

fn entries(exceptions: &Exceptions) -> Vec<(ServerKey, Rate)> {
    let mut entries = Vec::new();
    for (limiter, server) in (0..).zip(&exceptions.servers) {
        let protocol = match server.protocol {
            Protocol::Tcp => libc::IPPROTO_TCP,
            Protocol::Udp => libc::IPPROTO_UDP,
        };
        let spacing = (Duration::from_secs(1) / server.rate).as_nanos() as u64;
        let key = ServerKey::new(server.address, server.port, protocol);
        entries.push((key, Rate { limiter, spacing }));
        entries.push((ServerKey::new(server.next_hop(), 0, 0), Rate::default()));
    }
    entries
}
