//! How a device reaches its proxy. It is the last part of the [identity](super::identity), and the
//! only part that Linux is told.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 1 | The [`kind`] |
//! | 1 | 1 | How many networks there are |
//! | 2 | 2 | The port of the proxy, or of its tunnel |
//! | 4 | 100 | Its host's name or address, padded with zeros |
//! | 104 | 32 | The device's WireGuard secret key |
//! | 136 | 32 | The host's WireGuard public key |
//! | 168 | 16 | The device's IPv6 address in the tunnel, which ends with its IPv4 address there |
//! | 184 | 153 | Up to nine [`Network`]s that lie through the tunnel |

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::identity::Key;

/// The longest name of a host.
pub const MAX_HOST: usize = 100;
/// The most networks that lie through a tunnel, its own two among them.
pub const MAX_NETWORKS: usize = 9;
/// The MTU inside a tunnel. It is IPv6's least, which leaves room for whatever a carrier wraps around it.
pub const MTU: u32 = 1280;
/// The seconds between WireGuard's keepalives. Some NATs forget a silent flow after 30.
pub const KEEPALIVE: u16 = 25;

/// The kinds of route.
pub mod kind {
    /// The proxy is on the device's own link.
    pub const LINK: u8 = 0;
    /// It listens at the host and the port.
    pub const DIRECT: u8 = 1;
    /// It is at the far end of a WireGuard tunnel to the host and the port.
    pub const TUNNEL: u8 = 2;
}

/// An IP network. One of IPv4 is stored as the IPv6 network that it maps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Network {
    address: [u8; 16],
    prefix: u8,
}

impl Network {
    const MAPPED_BITS: u8 = 96;

    /// The addresses that share their first `prefix` bits with `address`.
    pub fn new(address: IpAddr, prefix: u8) -> Self {
        let (address, prefix) = match address {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), prefix + Self::MAPPED_BITS),
            IpAddr::V6(address) => (address, prefix),
        };
        let address = address.octets();
        Self { address, prefix }
    }

    /// What [`Self::new`] was given.
    pub fn parts(self) -> (IpAddr, u8) {
        match Ipv6Addr::from(self.address).to_canonical() {
            address @ IpAddr::V4(_) => (address, self.prefix.saturating_sub(Self::MAPPED_BITS)),
            address => (address, self.prefix),
        }
    }

    /// Whether `address` is in it.
    pub fn contains(self, address: IpAddr) -> bool {
        let bits = |network: Self| u128::from_be_bytes(network.address);
        let common = (bits(self) ^ bits(Self::new(address, 0))).leading_zeros();
        address.is_ipv4() == self.parts().0.is_ipv4() && common >= self.prefix.into()
    }
}

/// One device's way to its proxy. It has no `Debug`, since it holds a secret.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Route {
    /// One of [`kind`].
    pub kind: u8,
    count: u8,
    port: U16,
    host: [u8; MAX_HOST],
    /// The device's end of the tunnel.
    pub secret: Key,
    /// The host's end.
    pub peer: Key,
    address: [u8; 16],
    networks: [Network; MAX_NETWORKS],
}

impl Route {
    /// That of a device on one of its proxy's own ports.
    pub const LINK: Self = transmute!([0_u8; size_of::<Route>()]);

    /// That to a proxy which listens at `host` and `port`. `None` if the name is too long.
    pub fn direct(host: &str, port: u16) -> Option<Self> {
        let mut route = Self {
            kind: kind::DIRECT,
            port: port.into(),
            ..Self::LINK
        };
        let room = route.host.get_mut(..host.len())?;
        room.copy_from_slice(host.as_bytes());
        Some(route)
    }

    /// Makes the host and the port those of a tunnel. `None` if there are too many `networks`.
    pub fn tunnelled(
        mut self,
        secret: Key,
        peer: Key,
        address: Ipv6Addr,
        networks: &[Network],
    ) -> Option<Self> {
        let room = self.networks.get_mut(..networks.len())?;
        room.copy_from_slice(networks);
        Some(Self {
            kind: kind::TUNNEL,
            count: networks.len() as u8,
            secret,
            peer,
            address: address.octets(),
            ..self
        })
    }

    /// The host and the port.
    pub fn endpoint(&self) -> (&str, u16) {
        let host = self.host.split(|&byte| byte == 0).next();
        let host = host.and_then(|host| str::from_utf8(host).ok());
        (host.unwrap_or_default(), self.port.get())
    }

    /// The device's two addresses in its tunnel.
    pub fn addresses(&self) -> (Ipv4Addr, Ipv6Addr) {
        let address = Ipv6Addr::from(self.address);
        (embedded(address), address)
    }

    /// What lies through the tunnel.
    pub fn networks(&self) -> &[Network] {
        &self.networks[..MAX_NETWORKS.min(self.count.into())]
    }
}

/// The IPv4 address that goes with an IPv6 address in a tunnel. The gate knows a device by these four
/// bytes, whichever protocol it speaks.
pub fn embedded(address: Ipv6Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(address.to_bits() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_holds_only_addresses_of_its_own_family_and_prefix() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        for (base, prefix, inside, outside) in [
            ("10.66.0.0", 16, "10.66.255.1", "10.67.0.0"),
            ("10.66.0.1", 32, "10.66.0.1", "10.66.0.0"),
            ("fd00::", 8, "fdff::1", "fe00::"),
            ("::", 1, "2001:db8::1", "10.66.0.1"),
        ] {
            let network = Network::new(ip(base), prefix);
            assert_eq!(network.parts(), (ip(base), prefix));
            assert!(network.contains(ip(inside)) && !network.contains(ip(outside)));
        }
    }

    #[test]
    fn the_layout_is_the_tables() {
        assert_eq!(core::mem::offset_of!(Route, secret), 104);
        assert_eq!(core::mem::offset_of!(Route, networks), 184);
        assert_eq!(size_of::<Route>(), 337);
    }
}
