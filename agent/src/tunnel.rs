//! The device's end of its WireGuard tunnel, in Linux's own driver. The numbers are those of
//! `linux/wireguard.h`.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use bartizan_abi::route::{KEEPALIVE, MTU, Network, Route};
use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_netlink::{NLA_F_NESTED, Netlink, encode};
use nix::libc::{AF_INET, AF_INET6};
use zerocopy::IntoBytes;

use crate::init::{ip, modprobe};

const INTERFACE: &str = "bartizan";

const WG_CMD_SET_DEVICE: [u8; 4] = [1, 1, 0, 0];
const WGDEVICE_A_IFNAME: u16 = 2;
const WGDEVICE_A_PRIVATE_KEY: u16 = 3;
const WGDEVICE_A_PEERS: u16 = 8 | NLA_F_NESTED;
const WGPEER_A_PUBLIC_KEY: u16 = 1;
const WGPEER_A_ENDPOINT: u16 = 4;
const WGPEER_A_PERSISTENT_KEEPALIVE_INTERVAL: u16 = 5;
const WGPEER_A_ALLOWEDIPS: u16 = 9 | NLA_F_NESTED;
const WGALLOWEDIP_A_FAMILY: u16 = 1;
const WGALLOWEDIP_A_IPADDR: u16 = 2;
const WGALLOWEDIP_A_CIDR_MASK: u16 = 3;

/// Makes the interface lead to `endpoint`, and mends whatever else of it has been undone. A session
/// that is in order goes on.
pub fn bring_up(route: &Route, endpoint: SocketAddr) -> Result<()> {
    /// Each monitor has a thread that calls this.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    let proxy = Network::new((*TUNNEL_PROXY.ip()).into(), 32);
    let networks = [&[proxy], route.networks()].concat();
    ensure!(
        networks
            .iter()
            .all(|network| !network.contains(endpoint.ip())),
        "its address, {}, lies among the networks that the tunnel itself leads to",
        endpoint.ip()
    );
    if !Path::new("/sys/class/net").join(INTERFACE).exists() {
        // A driver that is built in needs no module.
        let loaded = modprobe("wireguard");
        let added = ip(&format!("link add name {INTERFACE} type wireguard"));
        added
            .or_else(|error| loaded.and(Err(error)))
            .context("this Linux needs CONFIG_WIREGUARD")?;
    }
    configure(route, endpoint, &networks).context("cannot configure WireGuard")?;

    let (own, own6) = route.addresses();
    ip(&format!("link set {INTERFACE} mtu {MTU} up"))?;
    ip(&format!("address replace {own}/32 dev {INTERFACE}"))?;
    let switch = Path::new("/proc/sys/net/ipv6/conf")
        .join(INTERFACE)
        .join("disable_ipv6");
    let has_ipv6 = std::fs::read(switch).is_ok_and(|value| value.starts_with(b"0"));
    if has_ipv6 {
        ip(&format!("address replace {own6}/128 dev {INTERFACE}"))?;
    }
    networks
        .iter()
        .try_for_each(|network| match network.parts() {
            (IpAddr::V4(net), bits) => ip(&format!(
                "route replace {net}/{bits} dev {INTERFACE} src {own}"
            )),
            (IpAddr::V6(net), bits) if has_ipv6 => {
                ip(&format!("-6 route replace {net}/{bits} dev {INTERFACE}"))
            }
            (IpAddr::V6(_), _) => Ok(()),
        })
}

fn configure(route: &Route, endpoint: SocketAddr, networks: &[Network]) -> Result<()> {
    let allowed = |network: &Network| {
        let (address, bits) = network.parts();
        let (family, address) = family_and_octets(address);
        let fields = encode(&[
            (WGALLOWEDIP_A_FAMILY, family.as_bytes()),
            (WGALLOWEDIP_A_IPADDR, &address),
            (WGALLOWEDIP_A_CIDR_MASK, &[bits]),
        ]);
        encode(&[(NLA_F_NESTED, &fields)])
    };
    let peer = encode(&[
        (WGPEER_A_PUBLIC_KEY, &route.peer),
        (WGPEER_A_ENDPOINT, &socket_address(endpoint)),
        (WGPEER_A_PERSISTENT_KEEPALIVE_INTERVAL, KEEPALIVE.as_bytes()),
        (
            WGPEER_A_ALLOWEDIPS,
            &Vec::from_iter(networks.iter().flat_map(allowed)),
        ),
    ]);
    let device = encode(&[
        (WGDEVICE_A_IFNAME, format!("{INTERFACE}\0").as_bytes()),
        (WGDEVICE_A_PRIVATE_KEY, &route.secret),
        (WGDEVICE_A_PEERS, &encode(&[(NLA_F_NESTED, &peer)])),
    ]);
    let (netlink, family) = Netlink::generic("wireguard")?;
    netlink.change(family, 0, &[&WG_CMD_SET_DEVICE[..], &device].concat())
}

fn family_and_octets(address: IpAddr) -> (u16, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (AF_INET as u16, address.octets().into()),
        IpAddr::V6(address) => (AF_INET6 as u16, address.octets().into()),
    }
}

/// A `sockaddr_in` or a `sockaddr_in6`.
fn socket_address(endpoint: SocketAddr) -> Vec<u8> {
    let (family, address) = family_and_octets(endpoint.ip());
    let start = [family.to_ne_bytes(), endpoint.port().to_be_bytes()].concat();
    match endpoint {
        SocketAddr::V4(_) => [&start[..], &address, &[0; 8]].concat(),
        SocketAddr::V6(_) => [&start[..], &[0; 4], &address, &[0; 4]].concat(),
    }
}
