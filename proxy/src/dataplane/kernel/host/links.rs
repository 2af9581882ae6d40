//! The host's network interfaces, as far as they matter to a gate.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use bartizan_netlink::{self as netlink, Netlink, attribute, attributes, text};
use nix::libc;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const IFLA_PHYS_SWITCH_ID: u16 = 36;
const IFLA_PROP_LIST: u16 = 52;
const IFLA_ALT_IFNAME: u16 = 53;

/// `struct ifinfomsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    change: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    /// Its Ethernet address. Loopback and most tunnels have none.
    pub address: Option<[u8; 6]>,
    /// It carries bare IP packets, as WireGuard does in the kernel and in user space.
    pub is_tunnel: bool,
    pub is_bridge: bool,
    pub is_in_bridge: bool,
    /// It is a port of a switch chip, which forwards frames that Linux never sees.
    pub is_switched: bool,
}

impl Link {
    pub fn is_called(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.alternative_names)
    }

    fn decode(body: &[u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(body).ok()?;
        let properties = attribute(rest, IFLA_PROP_LIST).unwrap_or_default();
        let info = attribute(rest, libc::IFLA_LINKINFO).unwrap_or_default();
        let is_bridge = |kind| attribute(info, kind).is_some_and(|kind| text(kind) == "bridge");
        let address = attribute(rest, libc::IFLA_ADDRESS).and_then(|it| it.try_into().ok());
        Some(Self {
            index: header.index,
            name: text(attribute(rest, libc::IFLA_IFNAME)?),
            alternative_names: attributes(properties, IFLA_ALT_IFNAME).map(text).collect(),
            address: address.filter(|_| header.hardware == libc::ARPHRD_ETHER),
            is_tunnel: header.hardware == libc::ARPHRD_NONE,
            is_bridge: is_bridge(libc::IFLA_INFO_KIND),
            is_in_bridge: is_bridge(libc::IFLA_INFO_SLAVE_KIND),
            is_switched: attribute(rest, IFLA_PHYS_SWITCH_ID).is_some(),
        })
    }
}

pub fn list(netlink: &Netlink) -> Result<Vec<Link>> {
    const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
    // With a mask, the kernel also sizes its answers for an interface with many names.
    let mask = netlink::encode(&[(libc::IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS.as_bytes())]);
    let request = [Header::new_zeroed().as_bytes(), &mask].concat();
    let entries = netlink.dump(libc::RTM_GETLINK, &request)?;
    let decode = |body: &Vec<u8>| Link::decode(body).context("an interface has no name");
    entries.iter().map(decode).collect()
}

/// Gives the interface `index` a link-local `address` of its own, unless it has that.
pub fn add_address(netlink: &Netlink, index: u32, address: Ipv4Addr) -> Result<()> {
    // `struct ifaddrmsg`: the family, the prefix's length, flags, the scope and the interface.
    let header = [
        [libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_LINK],
        index.to_ne_bytes(),
    ];
    let local = netlink::encode(&[(libc::IFA_LOCAL, &address.octets())]);
    let flags = netlink::NLM_F_CREATE | netlink::NLM_F_REPLACE;
    let added = netlink.change(
        libc::RTM_NEWADDR,
        flags,
        &[header.as_flattened(), &local].concat(),
    );
    added.with_context(|| format!("cannot give it the address {address}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_of_a_switch_chip_is_told_by_its_switch_id() {
        let link = |more: &[(u16, &[u8])]| {
            let attributes =
                netlink::encode(&[&[(libc::IFLA_IFNAME, &b"lan1\0"[..])], more].concat());
            Link::decode(&[Header::new_zeroed().as_bytes(), &attributes].concat()).unwrap()
        };
        assert!(!link(&[]).is_switched);
        assert!(link(&[(IFLA_PHYS_SWITCH_ID, &[0; 4])]).is_switched);
    }
}
