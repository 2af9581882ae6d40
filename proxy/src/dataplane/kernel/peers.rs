//! Keeps a guarded tunnel's peers: one for each device in the file, with just that device's addresses.
//!
//! The gate knows a device by its address, so these are what keep one device from passing for
//! another. Everything here may block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bartizan_abi::identity::Key;
use bartizan_abi::route::{KEEPALIVE, embedded};
use bartizan_abi::wire::TUNNEL_PROXY;
use bartizan_keys::tunnel::encode_key;
use bartizan_netlink::Netlink;

use super::guard::Survey;
use super::host::links::{self, Link};
use super::host::wireguard::{self, Interface, Peer};
use crate::config::{Config, Port};

/// A peer that is alive is heard more often than this.
const SILENCE: Duration = Duration::from_secs(KEEPALIVE as u64 + 5);

/// What the file wants of each tunnel, by its name.
pub type Tunnels = BTreeMap<String, Arc<Peers>>;

/// The devices of one tunnel, by their public keys.
#[derive(Default)]
pub struct Peers(HashMap<String, Wanted>);

struct Wanted {
    name: String,
    /// The interface's key, as the device knows it.
    host: Key,
    address: Ipv6Addr,
    /// How long it can be silent, and still have a lease.
    timeout: Duration,
}

pub fn of(config: &Config) -> Tunnels {
    let mut tunnels = BTreeMap::<&str, Peers>::new();
    for port in config.ports() {
        if let Port::Tunnel(port) = port {
            tunnels.entry(&port.interface).or_default();
        }
    }
    // A wrong entry must not take an interface from those that name it as a port.
    for port in config.ports() {
        if let Port::Bridge(port) = port {
            tunnels.remove(&*port.interface);
        }
    }
    for device in &config.devices {
        if let (Port::Tunnel(port), Some(peer)) = (&device.port, &device.keys.peer) {
            let wanted = Wanted {
                name: device.name.clone(),
                host: peer.host,
                address: peer.address,
                timeout: device.timing.timeout,
            };
            let Peers(peers) = tunnels.entry(&port.interface).or_default();
            peers.insert(encode_key(&peer.public), wanted);
        }
    }
    let shared = |(name, peers): (&str, _)| (name.to_owned(), Arc::new(peers));
    tunnels.into_iter().map(shared).collect()
}

impl Peers {
    /// Fails unless `link` has the key that some device expects.
    pub fn check_host(&self, link: &Link) -> Result<()> {
        let found = wireguard::show(&link.name)?;
        ensure!(self.strangers(&found).len() < self.0.len(), OTHER_KEY);
        Ok(())
    }

    /// The devices that expect another key than the interface has.
    fn strangers(&self, found: &Interface) -> BTreeSet<&str> {
        let is_stranger = |wanted: &&Wanted| encode_key(&wanted.host) != found.public;
        let strangers = self.0.values().filter(is_stranger);
        strangers.map(|wanted| wanted.name.as_str()).collect()
    }
}

const OTHER_KEY: &str = "it lacks the key that its devices expect; start it from the file that `bartizan key tunnel` wrote";

impl Wanted {
    fn allowed(&self) -> BTreeSet<String> {
        let address = self.address;
        [
            format!("{}/32", embedded(address)),
            format!("{address}/128"),
        ]
        .into()
    }
}

/// What has to change. A peer that is in both lists starts afresh.
#[derive(Default)]
struct Plan {
    remove: Vec<String>,
    set: Vec<Peer>,
    /// Some of that is not just for silence.
    has_faults: bool,
}

/// One guarded tunnel.
#[derive(Default)]
pub struct Keeper {
    name: String,
    /// What the last round has put in force, unless it failed.
    peers: Option<Arc<Peers>>,
    /// How much had come from each peer when that last changed.
    heard: HashMap<String, (u64, Instant)>,
}

impl Keeper {
    /// Gives `link` the proxy's address and just these `peers`.
    pub fn enforce(
        &mut self,
        netlink: &Netlink,
        link: &Link,
        peers: Arc<Peers>,
        survey: &mut Survey,
    ) -> Result<()> {
        let was_in_force = self
            .peers
            .take()
            .is_some_and(|old| Arc::ptr_eq(&old, &peers));
        self.name.clone_from(&link.name);
        let name = &link.name;
        let found = wireguard::show(name)?;
        let strangers = peers.strangers(&found);
        let plan = self.plan(&peers, found, Instant::now());
        wireguard::remove(name, &plan.remove)?;
        wireguard::set(name, &plan.set)?;
        links::add_address(netlink, link.index, *TUNNEL_PROXY.ip())?;
        if let Some(first) = strangers.first() {
            let count = strangers.len();
            ensure!(count < peers.0.len(), OTHER_KEY);
            let error = format!(
                "{count} of the devices of {name} were provisioned for another tunnel, such as {first}"
            );
            survey.errors.push(error);
        }
        if was_in_force && plan.has_faults {
            survey.repairs.push(format!(
                "the peers of {name} had been changed, and are back"
            ));
        }
        self.peers = Some(peers);
        Ok(())
    }

    /// Whether [`Self::enforce`] has anything to do.
    pub fn has_work(&mut self) -> bool {
        let (Some(peers), Ok(found)) = (self.peers.clone(), wireguard::show(&self.name)) else {
            return true;
        };
        let plan = self.plan(&peers, found, Instant::now());
        !plan.remove.is_empty() || !plan.set.is_empty()
    }

    fn plan(&mut self, Peers(peers): &Peers, found: Interface, now: Instant) -> Plan {
        let mut plan = Plan::default();
        let mut missing: HashMap<_, _> = peers.iter().collect();
        let before = std::mem::take(&mut self.heard);
        for peer in found.peers {
            let Some(wanted) = missing.remove(&peer.public) else {
                plan.remove.push(peer.public);
                plan.has_faults = true;
                continue;
            };
            let last = before
                .get(&peer.public)
                .filter(|last| last.0 == peer.received);
            let since = last.map_or(now, |last| last.1);
            self.heard
                .insert(peer.public.clone(), (peer.received, since));
            // WireGuard takes a handshake only if its time is later than the last one's, and a board with
            // no clock boots in the past. A peer that is made anew has forgotten that time.
            let is_stale = peer.received > 0 && now - since > wanted.timeout.max(SILENCE);
            let allowed = wanted.allowed();
            let is_wrong = peer.allowed != allowed;
            plan.has_faults |= is_wrong;
            plan.remove.extend(is_stale.then(|| peer.public.clone()));
            plan.set
                .extend((is_stale || is_wrong).then_some(Peer { allowed, ..peer }));
        }
        plan.has_faults |= !missing.is_empty();
        plan.set
            .extend(missing.into_iter().map(|(public, wanted)| Peer {
                public: public.clone(),
                endpoint: None,
                allowed: wanted.allowed(),
                received: 0,
            }));
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_starts_afresh_only_once_it_has_been_silent_beyond_its_lease() {
        let wanted = Wanted {
            name: "pump".into(),
            host: [0; _],
            address: "fd00::a42:2".parse().unwrap(),
            timeout: Duration::from_secs(180),
        };
        let allowed = wanted.allowed();
        assert_eq!(
            Vec::from_iter(&allowed),
            ["10.66.0.2/32", "fd00::a42:2/128"]
        );
        let peers = Peers([("key".into(), wanted)].into());
        let mut keeper = Keeper::default();
        let start = Instant::now();
        for (second, received, is_renewed) in [
            (0, 0, false),
            (500, 0, false),
            (501, 148, false),
            (680, 148, false),
            (681, 180, false),
            (861, 180, false),
            (862, 180, true),
        ] {
            let peer = Peer {
                public: "key".into(),
                endpoint: Some("192.0.2.1:9".into()),
                allowed: allowed.clone(),
                received,
            };
            let found = Interface {
                public: String::new(),
                peers: vec![peer],
            };
            let plan = keeper.plan(&peers, found, start + Duration::from_secs(second));
            assert_eq!(
                [plan.remove.len(), plan.set.len()],
                [usize::from(is_renewed); 2],
                "{second}"
            );
            assert!(!plan.has_faults && plan.set.iter().all(|peer| peer.endpoint.is_some()));
        }
    }
}
