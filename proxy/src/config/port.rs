//! Where a device's traffic passes.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use bartizan_proxy_api::GateKind;

/// One device's gate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    /// The userspace gate: between the two sockets that QEMU listens on.
    Sockets {
        /// The netdev of the device's network card.
        device: PathBuf,
        /// The netdev that leads to the rest of the network.
        uplink: PathBuf,
    },
    /// The kernel gate, on a bridge.
    Bridge(BridgePort),
    /// The kernel gate, on a WireGuard interface.
    Tunnel(TunnelPort),
    /// The device is only verified.
    None,
}

/// A port of a Linux bridge, or one VLAN on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BridgePort {
    /// The interface's name.
    pub interface: String,
    /// The VLAN, if the interface is a trunk.
    pub vlan: Option<u16>,
}

/// One peer of a WireGuard interface.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TunnelPort {
    /// The interface's name.
    pub interface: String,
    /// The device's address there. It is unspecified if the key file cannot be used.
    pub address: Ipv4Addr,
}

/// Either of those, as the kernel gate tells devices apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Seat<'a> {
    /// The interface's name.
    pub interface: &'a str,
    /// A VLAN, an address as it is on the wire, or 0 for the whole interface.
    pub slot: u32,
}

impl BridgePort {
    /// Its place in the kernel gate.
    pub fn seat(&self) -> Seat<'_> {
        Seat {
            interface: &self.interface,
            slot: self.vlan.unwrap_or(0).into(),
        }
    }
}

impl Port {
    /// Its place, if it has the kernel gate.
    pub fn seat(&self) -> Option<Seat<'_>> {
        match self {
            Self::Sockets { .. } | Self::None => None,
            Self::Bridge(port) => Some(port.seat()),
            Self::Tunnel(port) => Some(Seat {
                interface: &port.interface,
                slot: u32::from_ne_bytes(port.address.octets()),
            }),
        }
    }

    /// What the API calls it.
    pub fn kind(&self) -> GateKind {
        match self {
            Self::Sockets { .. } => GateKind::Sockets,
            Self::Bridge(_) => GateKind::Bridge,
            Self::Tunnel(_) => GateKind::Tunnel,
            Self::None => GateKind::None,
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sockets { device, .. } => device.display().fmt(f),
            Self::Bridge(BridgePort { interface, vlan }) => match vlan {
                Some(vlan) => write!(f, "{interface}, VLAN {vlan}"),
                None => f.write_str(interface),
            },
            Self::Tunnel(TunnelPort { interface, address }) if address.is_unspecified() => {
                f.write_str(interface)
            }
            Self::Tunnel(TunnelPort { interface, address }) => write!(f, "{interface}, {address}"),
            Self::None => f.write_str("no gate"),
        }
    }
}
