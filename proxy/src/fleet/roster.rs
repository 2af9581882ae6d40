//! Which devices are in the fleet, and how a new configuration changes that.
//!
//! A device that leaves is cut first. Its persistent state is kept, so neither a new name nor a new
//! key ends a quarantine.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bartizan_abi::identity::Key;
use bartizan_link::public_key;
use bartizan_proxy_api::{Event, Kind, Moment};
use tokio::task::JoinSet;

use super::member::MemberState;
use super::{Fleet, Member, Offer};
use crate::base::lock;
use crate::config::{Config, Exceptions, Port, Rejected, Settings};
use crate::device::{Device, PersistentState};
use crate::journal::Stored;

#[derive(Default)]
pub struct Roster {
    /// Each with its tasks, which end when it goes.
    members: BTreeMap<String, (Arc<Member>, Option<JoinSet<()>>)>,
    /// The same by name, for a reader that goes through them all with no lock on the roster.
    pub all: Arc<[Arc<Member>]>,
    by_key: HashMap<Key, Arc<Member>>,
    by_port: HashMap<Port, Arc<Member>>,
    /// The secret that goes with each of the proxy's public keys.
    secrets: HashMap<Key, Key>,
    /// The persistent states of devices that are not configured now, by name.
    absent: HashMap<String, Stored>,
    /// The entries that cannot be used, and since when.
    rejected: BTreeMap<String, (Rejected, Moment)>,
    /// The members that have a bundle, by name.
    pub(super) with_bundles: Vec<Arc<Member>>,
    pub offers: HashMap<PathBuf, Offer>,
    pub exceptions: Arc<Exceptions>,
}

impl Roster {
    /// No device is a member yet. Of two `stored` ones with one name, the later counts.
    pub(super) fn new(stored: Vec<Stored>) -> Self {
        let by_name = stored
            .into_iter()
            .map(|device| (device.name.clone(), device));
        Self {
            absent: by_name.collect(),
            ..Self::default()
        }
    }

    pub fn named(&self, name: &str) -> Option<Arc<Member>> {
        self.members.get(name).map(|(member, _)| member.clone())
    }

    pub fn with_key(&self, device_public: &Key) -> Option<Arc<Member>> {
        self.by_key.get(device_public).cloned()
    }

    pub fn on_port(&self, port: &Port) -> Option<Arc<Member>> {
        self.by_port.get(port).cloned()
    }

    /// The devices that are not served, since their entries cannot be used.
    pub fn disabled(&self) -> impl Iterator<Item = &(Rejected, Moment)> {
        self.rejected.values().filter(|(entry, _)| !entry.is_kept)
    }

    pub fn secret(&self, proxy_public: &Key) -> Option<Key> {
        self.secrets.get(proxy_public).copied()
    }

    /// Rebuilds the ways of finding a member.
    fn reindex(&mut self) {
        // Deriving a public key is slow, so those that are known are kept.
        let known = self
            .secrets
            .drain()
            .map(|(public, secret)| (secret, public));
        let known: HashMap<_, _> = known.collect();
        self.by_key.clear();
        self.by_port.clear();
        self.with_bundles.clear();
        self.all = self
            .members
            .values()
            .map(|(member, _)| member.clone())
            .collect();
        for (member, _) in self.members.values() {
            if member.look(|device, _| device.settings.target().is_some()) {
                self.with_bundles.push(member.clone());
            }
            self.by_key
                .insert(member.keys.device_public, member.clone());
            self.by_port.insert(member.port.clone(), member.clone());
            let secret = member.keys.proxy_secret;
            let public = known.get(&secret).copied();
            self.secrets
                .insert(public.unwrap_or_else(|| public_key(&secret)), secret);
        }
    }
}

impl Fleet {
    /// Puts `config`'s devices in force. One whose name, keys and port are as before keeps its
    /// sessions and its gate.
    pub fn configure(self: &Arc<Self>, config: &Config) {
        let roster = &mut *self.roster();
        let wanted: HashMap<_, _> = config
            .devices
            .iter()
            .map(|device| (&device.name, device))
            .collect();
        let stays = |member: &Member| {
            wanted
                .get(&member.name)
                .is_some_and(|new| new.keys == member.keys && new.port == member.port)
        };
        for (name, (member, _)) in roster
            .members
            .extract_if(.., |_, (member, _)| !stays(member))
        {
            roster.absent.insert(name, self.remove(&member));
        }
        let by_key: HashMap<_, _> = roster
            .absent
            .values()
            .map(|stored| (stored.key, stored))
            .collect();
        roster.exceptions = config.exceptions.clone();
        for settings in &config.devices {
            if let Some((member, _)) = roster.members.get(&settings.name) {
                self.with(member, |device, _| device.reconfigure(settings.clone()));
                continue;
            }
            // Neither a new name nor a new key frees a device.
            let is_quarantined = |stored: &&Stored| stored.persistent.quarantine.is_some();
            let named = roster.absent.get(&settings.name);
            let keyed = by_key.get(&settings.keys.device_public).copied();
            let quarantined = [keyed, named].into_iter().flatten().find(is_quarantined);
            let stored = quarantined.or(keyed);
            let is_known = stored.is_some_and(|it| {
                it.name == settings.name && it.key == settings.keys.device_public
            });
            let persistent = stored.map(|stored| stored.persistent.clone());
            roster.members.insert(
                settings.name.clone(),
                self.add(settings.clone(), persistent.unwrap_or_default(), is_known),
            );
        }
        roster.rejected = self.announce_rejections(config, &roster.rejected);
        roster.reindex();
        roster.absent.retain(|name, stored| {
            !wanted.contains_key(name) && !roster.by_key.contains_key(&stored.key)
        });
        roster.offers.retain(|path, _| {
            config
                .devices
                .iter()
                .any(|device| device.payloads.contains(path))
        });
    }

    /// Records each of `config`'s rejected entries that is not among the `known`.
    fn announce_rejections(
        &self,
        config: &Config,
        known: &BTreeMap<String, (Rejected, Moment)>,
    ) -> BTreeMap<String, (Rejected, Moment)> {
        let announce = |entry: &Rejected| {
            let (kind, start) = if entry.is_kept {
                (Kind::Service, "it keeps its old settings")
            } else {
                (Kind::Disabled, "disabled")
            };
            let event = Event::new(
                Some(&entry.name),
                kind,
                format_args!("{start}: {}", entry.cause),
            );
            let since = event.time;
            self.journal.write(None, vec![event]);
            since
        };
        let stamp = |entry: &Rejected| {
            let earlier = known
                .get(&entry.name)
                .filter(|(earlier, _)| earlier == entry);
            let since = earlier.map_or_else(|| announce(entry), |&(_, since)| since);
            (entry.name.clone(), (entry.clone(), since))
        };
        config.rejected.iter().map(stamp).collect()
    }

    fn add(
        self: &Arc<Self>,
        settings: Arc<Settings>,
        persistent: PersistentState,
        is_known: bool,
    ) -> (Arc<Member>, Option<JoinSet<()>>) {
        let member = Arc::new_cyclic(|itself| Member {
            name: settings.name.clone(),
            keys: settings.keys.clone(),
            port: settings.port.clone(),
            state: Mutex::new(MemberState {
                device: Device::new(settings, persistent, is_known, Instant::now()),
                barrier: 0,
                alarm: None,
            }),
            is_removed: false.into(),
            itself: itself.clone(),
        });
        self.with(&member, |_, _| ());
        let tasks = self.dataplane.attach(self, &member);
        (member, tasks)
    }

    fn remove(&self, member: &Member) -> Stored {
        let state = &mut *lock(&member.state);
        let now = Instant::now();
        member.is_removed.store(true, Ordering::Relaxed);
        state.device.disconnect_all();
        state.device.lease.set(None, now);
        self.dataplane.set_lease(&member.port, None);
        let message =
            "its entry has gone, is wrong, or has another key or port; its old port stays shut";
        self.journal.write(
            None,
            vec![Event::new(Some(&member.name), Kind::Service, message)],
        );
        Stored {
            name: member.name.clone(),
            key: member.keys.device_public,
            persistent: state.device.persistent().clone(),
        }
    }
}
