//! How a ring's devices reach their proxy, and the WireGuard tunnels that some of them do it through.
//!
//! The host's end of a tunnel is a file for `wg-quick` that has no peers: the proxy adds those itself,
//! once its gate is on the interface. A device's end is in its identity.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::identity::{Identity, Key};
use bartizan_abi::payload::FleetKey;
use bartizan_abi::route::{MAX_HOST, MAX_NETWORKS, MTU, Network, Route};
use bartizan_link::public_key;
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::name::check_name;
use crate::proxy_key::{Keys, Peer};
use crate::register::{REGISTER, Register};
use crate::stored::{Date, Public};
use crate::{lifecycle, random};

/// The longest name of a tunnel, which is that of an interface.
pub const MAX_NAME: usize = 15;
/// The most networks that a tunnel routes beside its own.
const MAX_ROUTES: usize = MAX_NETWORKS - 2;

/// A key as WireGuard's tools write it.
pub fn encode_key(key: &Key) -> String {
    BASE64_STANDARD.encode(key)
}

/// A host's name or address, and a port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint {
    host: String,
    port: u16,
}

impl FromStr for Endpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str =
            "write it like gate.example.com:51820, 192.0.2.1:51820 or [2001:db8::1]:51820";
        let (host, port) = text.trim().rsplit_once(':').context(FORM)?;
        let port = port.parse().ok().filter(|&port| port != 0).context(FORM)?;
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let host = match bracketed {
            Some(address) => address.parse::<Ipv6Addr>().ok().context(FORM)?.to_string(),
            None => check_name(host, MAX_HOST)
                .ok()
                .map(|()| host.to_owned())
                .context(FORM)?,
        };
        let is_any = host.parse::<IpAddr>().is_ok_and(|it| it.is_unspecified());
        ensure!(
            !is_any,
            "give the address at which devices reach the host, not the one that it listens on"
        );
        Ok(Self { host, port })
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl TryFrom<String> for Endpoint {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Endpoint {
    fn route(&self) -> Route {
        Route::direct(&self.host, self.port).expect("the name's length has been checked")
    }
}

/// How a device reaches its proxy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Way {
    /// It is on one of the proxy's own ports.
    #[default]
    Link,
    /// The proxy listens there.
    Proxy(Endpoint),
    /// Through the tunnel of that name.
    Tunnel(String),
}

impl Way {
    pub(crate) fn is_link(&self) -> bool {
        *self == Self::Link
    }

    /// Fresh keys for such a device. A tunnel has yet to [admit](Tunnel::admit) it.
    pub(crate) fn generate(&self, fleet_key: FleetKey) -> Result<(Keys, Identity)> {
        let (keys, mut identity) = Keys::generate(fleet_key).context("cannot make keys")?;
        if let Self::Proxy(endpoint) = self {
            identity.route = endpoint.route();
        }
        Ok((keys, identity))
    }
}

/// What the register holds of a tunnel.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tunnel {
    /// The name of its interface.
    pub name: String,
    /// The host's public key.
    pub public: Public,
    /// When it was made.
    pub created: Date,
    /// Where devices reach the host.
    pub endpoint: Endpoint,
    /// The host has its first address.
    pub network: Ipv4Net,
    /// The first 96 bits of its IPv6 addresses, which end with those of `network`.
    prefix: Ipv6Addr,
    routes: Vec<IpNet>,
}

impl Tunnel {
    fn host(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.network.network().to_bits() + 1)
    }

    /// The IPv6 address that goes with `address`, in its network.
    fn twin(&self, address: Ipv4Addr) -> Ipv6Net {
        let bits = self.prefix.to_bits() >> 32 << 32 | u128::from(address.to_bits());
        Ipv6Net::new_assert(Ipv6Addr::from_bits(bits), 96 + self.network.prefix_len())
    }

    /// The next device's address, after the `highest` so far.
    pub(crate) fn address_after(&self, highest: Option<Ipv4Addr>) -> Result<Ipv4Addr> {
        let next = Ipv4Addr::from_bits(highest.unwrap_or(self.host()).to_bits().saturating_add(1));
        let Self { name, network, .. } = self;
        ensure!(
            next < network.broadcast(),
            "the tunnel {name} has no address left in {network}; make another"
        );
        Ok(next)
    }

    /// Gives a new device its keys for this tunnel, and `address`.
    pub(crate) fn admit(
        &self,
        (keys, identity): &mut (Keys, Identity),
        address: Ipv4Addr,
    ) -> Result<()> {
        let secret = random()?;
        let twin = self.twin(address);
        let own = [self.network.into(), twin.trunc().into()];
        let network = |net: &IpNet| Network::new(net.network(), net.prefix_len());
        let networks = Vec::from_iter(own.iter().chain(&self.routes).map(network));
        let route =
            (self.endpoint.route()).tunnelled(secret, self.public.0, twin.addr(), &networks);
        identity.route =
            route.with_context(|| format!("a tunnel has at most {MAX_ROUTES} routes"))?;
        keys.peer = Some(Box::new(Peer {
            tunnel: self.name.clone(),
            host: self.public.0,
            public: public_key(&secret),
            address: twin.addr(),
        }));
        Ok(())
    }

    fn check(&self, others: &[Self]) -> Result<()> {
        let Self {
            network, routes, ..
        } = self;
        let first = network.network();
        ensure!(
            network.prefix_len() <= 30
                && !(first.is_link_local() || first.is_loopback() || first.is_multicast()),
            "{network} cannot hold a host and its devices"
        );
        ensure!(
            routes.len() <= MAX_ROUTES,
            "a tunnel has at most {MAX_ROUTES} routes"
        );
        let endpoint = self.endpoint.host.parse::<IpAddr>().ok();
        for net in routes.iter().chain([&(*network).into()]) {
            ensure!(
                *net == net.trunc(),
                "{net} is an address; its network is {}",
                net.trunc()
            );
            ensure!(
                net.prefix_len() >= 8,
                "{net} is too wide: a device needs its site's own routes to reach the tunnel. Name your networks"
            );
            ensure!(
                endpoint.is_none_or(|endpoint| !net.contains(&endpoint)),
                "{net} holds the tunnel's own endpoint, which cannot be reached through it"
            );
        }
        for other in others {
            ensure!(
                other.name != self.name,
                "the ring has that tunnel, and keys are never replaced"
            );
            ensure!(
                other.endpoint != self.endpoint,
                "the tunnel {} has that endpoint; give this one another port",
                other.name
            );
            if overlap(network, &other.network) {
                bail!(
                    "{network} overlaps {}, of the tunnel {}",
                    other.network,
                    other.name
                );
            }
        }
        Ok(())
    }

    /// The host's file.
    fn file(&self, secret: &Key) -> String {
        format!(
            "# The host's end of the Bartizan tunnel {}, for wg-quick. Keep this file secret.\n\
             # bartizan-proxy adds a peer for each of its devices, and removes any other.\n\
             [Interface]\n\
             PrivateKey = {}\n\
             ListenPort = {}\n\
             Address = {}/{}, {}\n\
             MTU = {MTU}\n",
            self.name,
            encode_key(secret),
            self.endpoint.port,
            self.host(),
            self.network.prefix_len(),
            self.twin(self.host()),
        )
    }
}

fn overlap(one: &Ipv4Net, other: &Ipv4Net) -> bool {
    one.contains(other) || other.contains(one)
}

/// Adds a tunnel to the ring in `folder`, and returns the path of the host's file.
pub fn create(
    folder: &Path,
    name: &str,
    endpoint: Endpoint,
    network: Option<Ipv4Net>,
    routes: Vec<IpNet>,
) -> Result<PathBuf> {
    check_name(name, MAX_NAME)?;
    let (mut store, ring) = lifecycle::lock(folder)?;
    let mut register = Register::load(&ring)?;
    let mut spare = (66..=255).map(|n| Ipv4Net::new_assert(Ipv4Addr::new(10, n, 0, 0), 16));
    let is_free = |net: &Ipv4Net| register.tunnels.iter().all(|it| !overlap(net, &it.network));
    let network = network.or_else(|| spare.find(is_free));

    // A unique local prefix, as in RFC 4193.
    let mut prefix = [0; 16];
    prefix[..6].copy_from_slice(&random::<6>()?);
    prefix[0] = 0xFD;
    let secret = random()?;
    let tunnel = Tunnel {
        name: name.to_owned(),
        public: Public(public_key(&secret)),
        created: Date::now(),
        endpoint,
        network: network.context("choose its addresses with --network")?,
        prefix: prefix.into(),
        routes,
    };
    tunnel.check(&register.tunnels)?;
    let path = Path::new("tunnels").join(format!("{name}.conf"));
    store.add(&path, tunnel.file(&secret))?;
    register.tunnels.push(tunnel);
    store.replace(REGISTER, register.file());
    store.commit().map(|()| folder.join(path))
}
