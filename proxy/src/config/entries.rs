//! What becomes of a device's entry that cannot be used. It never affects another device.
//!
//! Its port stays guarded. A device that is running goes on as it was, so that one slip in
//! `[defaults]` does not cut a fleet, but only for as long as its key file still vouches for it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail};
use bartizan_abi::identity::Key;
use bartizan_keys::proxy_key;

use super::{Config, Labels, MAX_NAME, Port, Seat, Settings, check_name};

/// The most faults that one message spells out.
const MAX_SHOWN: usize = 10;

/// An entry that is not in force.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    /// Its device's name, with `?` for whatever a name may not have.
    pub name: String,
    /// Its port, if that much can be understood.
    pub port: Option<Port>,
    /// Its group and its labels, likewise.
    pub group: Option<Arc<str>>,
    /// See `group`.
    pub labels: Labels,
    /// What is wrong with it.
    pub cause: String,
    /// Its key has been withdrawn, which is no mistake.
    pub is_revoked: bool,
    /// Its device goes on with the settings that it had.
    pub is_kept: bool,
}

impl Rejected {
    pub(super) fn new(name: &str, port: Option<Port>, error: &anyhow::Error) -> Self {
        Self {
            name: showable(name),
            port,
            group: None,
            labels: Labels::default(),
            cause: format!("{error:#}"),
            is_revoked: matches!(error.downcast_ref(), Some(proxy_key::Error::Revoked)),
            is_kept: false,
        }
    }

    fn of(settings: &Settings, error: &anyhow::Error) -> Self {
        Self {
            group: settings.group.clone(),
            labels: settings.labels.clone(),
            ..Self::new(&settings.name, Some(settings.port.clone()), error)
        }
    }
}

impl Config {
    /// Fails if an entry is wrong, and names it.
    pub fn require_sound_entries(&self) -> Result<()> {
        let faults = Vec::from_iter(self.rejected.iter().filter(|entry| !entry.is_revoked));
        let describe = |entry: &&Rejected| {
            let kept = if entry.is_kept {
                ", which keeps its old settings"
            } else {
                ""
            };
            format!("for the device {:?}{kept}: {}", entry.name, entry.cause)
        };
        let mut lines = Vec::from_iter(faults.iter().take(MAX_SHOWN).map(describe));
        if faults.len() > MAX_SHOWN {
            lines.push(format!("and for {} more", faults.len() - MAX_SHOWN));
        }
        if !lines.is_empty() {
            bail!("{}", lines.join("; "));
        }
        Ok(())
    }

    /// Rejects each device that has an old copy of a key which is `revoked` in the entry of that name.
    pub(super) fn reject_copies(&mut self, revoked: &HashMap<Key, String>) {
        self.devices.retain(|device| {
            let owner = revoked.get(&device.keys.device_public);
            self.rejected.extend(owner.map(|owner| {
                let error = anyhow::Error::from(proxy_key::Error::Revoked);
                Rejected::of(
                    device,
                    &error.context(format!("it has the key of {owner:?}")),
                )
            }));
            owner.is_none()
        });
    }

    /// Rejects all of any devices that share a key, or whose traffic could not be told apart.
    pub(super) fn reject_clashes(&mut self) {
        let mut claims = Claims::default();
        let mut causes = HashMap::new();
        for device in &self.devices {
            for (other, what) in claims.add(device) {
                let cause = if other == device.name {
                    "it names the same socket twice".to_owned()
                } else {
                    format!("the devices {other:?} and {:?} {what}", device.name)
                };
                causes.entry(other.to_owned()).or_insert(cause.clone());
                causes.entry(device.name.clone()).or_insert(cause);
            }
        }
        self.devices.retain(|device| {
            let rejection = causes
                .remove(&device.name)
                .map(|cause| Rejected::of(device, &anyhow::Error::msg(cause)));
            let stays = rejection.is_none();
            self.rejected.extend(rejection);
            stays
        });
    }

    /// Rejects each entry that has lost the reference values of the release that its device runs, as
    /// when a new bundle has taken the old one's place. The device would be quarantined before it had
    /// its update. `running` has the versions, by name.
    pub fn reject_lost_releases(&mut self, old: &Self, running: &HashMap<String, u64>) {
        let in_use = |device: &Arc<Settings>| {
            let version = *running.get(&device.name)?;
            let bundle = device
                .bundles
                .iter()
                .find(|it| it.signed.version == version)?;
            Some((device.name.clone(), bundle.clone()))
        };
        let in_use = HashMap::<_, _>::from_iter(old.devices.iter().filter_map(in_use));
        self.devices.retain(|device| {
            let Some((bundle, expected)) = in_use.get(&device.name).zip(device.expected.as_ref())
            else {
                return true;
            };
            let is_known = expected
                .releases
                .iter()
                .any(|(_, it)| it.boot == bundle.reference.boot);
            if !is_known {
                let version = bundle.signed.version;
                let error = anyhow::anyhow!(
                    "it runs release {version}, so `bundle` has to go on listing that"
                );
                self.rejected.push(Rejected::of(device, &error));
            }
            is_known
        });
    }

    /// Lets each device whose entry has gone wrong keep the settings that it has in `old`.
    pub fn inherit(&mut self, old: &Self) {
        let running: HashMap<_, _> = old
            .devices
            .iter()
            .map(|device| (&device.name, device))
            .collect();
        let mut claims = Claims::default();
        // These have been checked against each other already.
        for device in &self.devices {
            claims.add(device);
        }
        let mut kept: Vec<Arc<Settings>> = Vec::new();
        for entry in self.rejected.iter_mut().filter(|entry| !entry.is_revoked) {
            let Some(&settings) = running.get(&entry.name) else {
                continue;
            };
            entry.is_kept = check_keys(settings).is_ok() && claims.add(settings).is_empty();
            kept.extend(entry.is_kept.then(|| settings.clone()));
        }
        self.devices.extend(kept);
    }

    /// Rejects each device whose key file has been revoked, replaced or removed. This is all that
    /// changes at a reload whose file cannot be used.
    pub fn reject_withdrawn_keys(&mut self) {
        let mut withdrawn = Vec::new();
        self.devices.retain(|device| {
            let checked = check_keys(device);
            checked
                .map_err(|error| withdrawn.push(Rejected::of(device, &error)))
                .is_ok()
        });
        let names = HashSet::<_>::from_iter(withdrawn.iter().map(|entry| entry.name.clone()));
        self.rejected.retain(|entry| !names.contains(&entry.name));
        self.rejected.extend(withdrawn);
    }
}

/// Names go into metrics and addresses unescaped.
fn showable(name: &str) -> String {
    if check_name(name, MAX_NAME).is_ok() {
        return name.to_owned();
    }
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '?' };
    name.chars()
        .take(MAX_NAME)
        .map(plain)
        .chain(['?'])
        .collect()
}

fn check_keys(settings: &Settings) -> Result<()> {
    let path = &settings.key_file;
    if super::load::keys(path)? != settings.keys {
        bail!("the key file {} has been replaced", path.display());
    }
    Ok(())
}

/// Something that only one device may have.
#[derive(PartialEq, Eq, Hash)]
enum Claim<'a> {
    Key(&'a [u8]),
    Socket(&'a std::path::Path),
    Seat(Seat<'a>),
    Interface(&'a str, Use),
}

/// What an interface is used as.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Whole,
    Trunk,
    Tunnel,
}

/// The first device to make each claim.
#[derive(Default)]
struct Claims<'a>(HashMap<Claim<'a>, &'a str>);

impl<'a> Claims<'a> {
    /// Returns the devices that `device` clashes with, and how.
    fn add(&mut self, device: &'a Settings) -> Vec<(&'a str, &'static str)> {
        let mut claims = vec![(Claim::Key(&device.keys.device_public), "have the same key")];
        let mut clashes = Vec::new();
        let usage = match &device.port {
            Port::Sockets { device, uplink } => {
                claims
                    .extend([device, uplink].map(|it| (Claim::Socket(it), "have the same socket")));
                None
            }
            Port::Bridge(port) if port.vlan.is_some() => Some(Use::Trunk),
            Port::Bridge(_) => Some(Use::Whole),
            Port::Tunnel(_) => Some(Use::Tunnel),
            Port::None => None,
        };
        if let Some(peer) = &device.keys.peer {
            claims.push((Claim::Key(&peer.public), "have the same WireGuard key"));
        }
        if let Some((seat, usage)) = device.port.seat().zip(usage) {
            claims.push((Claim::Seat(seat), "have the same port"));
            let claim = |usage| Claim::Interface(seat.interface, usage);
            self.0.entry(claim(usage)).or_insert(&device.name);
            for other in [Use::Whole, Use::Trunk, Use::Tunnel] {
                let what = if [usage, other].contains(&Use::Tunnel) {
                    "use one interface as a tunnel and as a port"
                } else {
                    "use one port as a trunk and as a whole"
                };
                let rival = self.0.get(&claim(other)).filter(|_| other != usage);
                clashes.extend(rival.map(|&rival| (rival, what)));
            }
        }
        for (claim, what) in claims {
            match self.0.get(&claim) {
                Some(&other) => clashes.push((other, what)),
                None => _ = self.0.insert(claim, &device.name),
            }
        }
        clashes
    }
}
