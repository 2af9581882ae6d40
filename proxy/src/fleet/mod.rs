//! The devices of one proxy. Every change to one goes through [`Fleet::with`], which carries what
//! follows from it to the port and the journal.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bartizan_abi::identity::Key;
use bartizan_link::public_key;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::admin::webhook::Webhook;
use crate::config::{Config, Exceptions, Port, Rejected, Settings};
use crate::device::{Device, Memory, Pass};
use crate::journal::{Journal, Progress, Stored};
use crate::kernel::Kernel;
use crate::updates::Offer;
use crate::{bridge, lock, log};
use bartizan_keys::proxy_key::Keys;
use bartizan_proxy_api::{Event, Kind, Moment, Report, State, Summary, one_line};

/// One device, for as long as its name, keys and port stay as they are.
pub struct Member {
    pub name: String,
    pub keys: Keys,
    pub port: Port,
    seat: Mutex<Seat>,
    /// Rung when the device's deadline comes sooner.
    timer: Notify,
}

struct Seat {
    device: Device,
    /// The journal's write that holds the device's last change of state.
    barrier: u64,
    /// When the timer will next look.
    alarm: Option<Instant>,
    /// A reload has taken it out, and its port may be another's.
    is_removed: bool,
}

impl Member {
    /// Reads the device.
    pub fn look<T>(&self, read: impl FnOnce(&Device, Instant) -> T) -> T {
        read(&lock(&self.seat).device, Instant::now())
    }

    /// Whether a reload has taken it out.
    pub fn is_removed(&self) -> bool {
        lock(&self.seat).is_removed
    }

    /// A pass, if its door is open at this moment.
    pub fn pass(&self) -> Option<Pass> {
        self.look(|device, now| device.door.pass(now))
    }
}

/// How far the journal has got.
#[derive(Clone, Default)]
pub struct Storage {
    /// The last write that is stored.
    pub stored: u64,
    /// Why later ones are not, if the disk has failed.
    pub error: Option<String>,
}

#[derive(Default)]
pub struct Roster {
    /// Each with its tasks, which end when it goes.
    members: BTreeMap<String, (Arc<Member>, JoinSet<()>)>,
    by_key: HashMap<Key, Arc<Member>>,
    by_port: HashMap<Port, Arc<Member>>,
    /// The secret that goes with each of the proxy's public keys.
    secrets: HashMap<Key, Key>,
    /// The memories of devices that are not configured now, by name.
    absent: HashMap<String, Stored>,
    /// The entries that cannot be used, and since when.
    rejected: BTreeMap<String, (Rejected, Moment)>,
    pub offers: HashMap<PathBuf, Offer>,
    pub exceptions: Arc<Exceptions>,
}

impl Roster {
    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.members.values().map(|(member, _)| member)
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
}

pub struct Fleet {
    roster: Mutex<Roster>,
    pub journal: Journal,
    pub storage: watch::Sender<Storage>,
    pub kernel: Kernel,
    pub webhook: Webhook,
}

impl Fleet {
    pub fn new(journal: Journal, stored: Vec<Stored>, kernel: Kernel) -> Self {
        let absent = stored
            .into_iter()
            .map(|device| (device.name.clone(), device))
            .collect();
        let roster = Mutex::new(Roster {
            absent,
            ..Roster::default()
        });
        Self {
            roster,
            journal,
            storage: watch::Sender::default(),
            kernel,
            webhook: Webhook::default(),
        }
    }

    /// No member may be locked meanwhile.
    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        lock(&self.roster)
    }

    /// Changes a device. A cut has happened by the time that this returns.
    pub fn with<T>(&self, member: &Member, change: impl FnOnce(&mut Device, Instant) -> T) -> T {
        let (seat, now) = (&mut *lock(&member.seat), Instant::now());
        let stored = self.storage.borrow().stored;
        seat.device.is_recorded = stored >= seat.barrier;
        let result = change(&mut seat.device, now);
        if seat.is_removed {
            return result;
        }
        seat.device.expire(now);
        let news = seat.device.take_news();
        seat.device.is_recorded &= news.as_ref().is_none_or(|news| news.memory.is_none());
        if seat.device.move_door(now)
            && let Port::Bridge(port) = &member.port
        {
            self.kernel.set_lease(port, seat.device.door.until());
        }
        if let Some(news) = news {
            let row = news.memory.map(|memory| Stored {
                name: member.name.clone(),
                key: member.keys.device_public,
                memory,
            });
            let is_change = row.is_some();
            let number = self.journal.write(row, news.events);
            seat.barrier = if is_change { number } else { seat.barrier };
        }
        if (seat.device.deadline(now))
            .is_some_and(|deadline| seat.alarm.is_none_or(|alarm| deadline < alarm))
        {
            member.timer.notify_one();
        }
        result
    }

    /// Where `member` stands, with its gate as the kernel has it.
    pub fn summary(&self, member: &Member) -> Summary {
        self.with_gate(member.look(Device::summary), &member.port)
    }

    pub fn report(&self, member: &Member) -> Report {
        Report {
            summary: self.summary(member),
            ..member.look(Device::report)
        }
    }

    /// As [`Self::summary`], for one of [`Roster::disabled`].
    pub fn summary_of_disabled(&self, (entry, since): &(Rejected, Moment)) -> Summary {
        let summary = disabled_summary(entry, *since);
        match &entry.port {
            Some(port) => self.with_gate(summary, port),
            None => summary,
        }
    }

    fn with_gate(&self, summary: Summary, port: &Port) -> Summary {
        let Port::Bridge(port) = port else {
            return summary;
        };
        let standing = self.kernel.standing(port);
        Summary {
            open: standing.is_open,
            guarded: standing.is_guarded,
            port_problem: standing.problem,
            ..summary
        }
    }

    /// Waits until everything that has been written is stored, or cannot be.
    pub async fn stored(&self) -> Result<(), String> {
        let (number, mut storage) = (
            self.journal.write(None, Vec::new()),
            self.storage.subscribe(),
        );
        let done = storage
            .wait_for(|storage| storage.stored >= number || storage.error.is_some())
            .await;
        done.ok()
            .and_then(|storage| storage.error.clone())
            .map_or(Ok(()), Err)
    }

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
            let is_quarantined = |stored: &&Stored| stored.memory.quarantine.is_some();
            let (named, keyed) = (
                roster.absent.get(&settings.name),
                by_key.get(&settings.keys.device_public).copied(),
            );
            let memory = (keyed
                .filter(is_quarantined)
                .or(named.filter(is_quarantined))
                .or(keyed))
            .map(|stored| stored.memory.clone());
            roster.members.insert(
                settings.name.clone(),
                self.add(settings.clone(), memory.unwrap_or_default()),
            );
        }
        roster.rejected = self.announce_rejections(config, &roster.rejected);
        let members = Vec::from_iter(roster.members().cloned());
        roster.by_key = members
            .iter()
            .map(|member| (member.keys.device_public, member.clone()))
            .collect();
        roster.absent.retain(|name, stored| {
            !wanted.contains_key(name) && !roster.by_key.contains_key(&stored.key)
        });
        roster.by_port = members
            .iter()
            .map(|member| (member.port.clone(), member.clone()))
            .collect();
        let known: HashMap<_, _> = roster
            .secrets
            .drain()
            .map(|(public, secret)| (secret, public))
            .collect();
        let public = |secret: &Key| {
            known
                .get(secret)
                .copied()
                .unwrap_or_else(|| public_key(secret))
        };
        roster.secrets = members
            .iter()
            .map(|member| (public(&member.keys.proxy_secret), member.keys.proxy_secret))
            .collect();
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
        memory: Memory,
    ) -> (Arc<Member>, JoinSet<()>) {
        let member = Arc::new(Member {
            name: settings.name.clone(),
            keys: settings.keys.clone(),
            port: settings.port.clone(),
            seat: Mutex::new(Seat {
                device: Device::new(settings, memory, Instant::now()),
                barrier: 0,
                alarm: None,
                is_removed: false,
            }),
            timer: Notify::new(),
        });
        self.with(&member, |_, _| ());
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().keep_time(member.clone()));
        if let Port::Sockets { device, uplink } = &member.port {
            bridge::start(&mut tasks, [device, uplink], self, &member);
        }
        (member, tasks)
    }

    fn remove(&self, member: &Member) -> Stored {
        let (seat, now) = (&mut *lock(&member.seat), Instant::now());
        seat.is_removed = true;
        seat.device.disconnect_all();
        seat.device.door.set(None, now);
        if let Port::Bridge(port) = &member.port {
            self.kernel.set_lease(port, None);
        }
        let message =
            "its entry has gone, is wrong, or has another key or port; its old port stays shut";
        self.journal.write(
            None,
            vec![Event::new(Some(&member.name), Kind::Service, message)],
        );
        Stored {
            name: member.name.clone(),
            key: member.keys.device_public,
            memory: seat.device.memory().clone(),
        }
    }

    /// Records the end of a lease, and renews a gate that is held open. A gate shuts on time
    /// without this.
    async fn keep_time(self: Arc<Self>, member: Arc<Member>) {
        loop {
            let alarm = member.look(Device::deadline);
            lock(&member.seat).alarm = alarm;
            match alarm {
                Some(alarm) => {
                    drop(tokio::time::timeout_at(alarm.into(), member.timer.notified()).await)
                }
                None => member.timer.notified().await,
            }
            self.with(&member, |_, _| ());
        }
    }

    /// Opens the gates that waited for the journal, and then tells of what it has stored.
    pub async fn follow_journal(self: Arc<Self>, mut progress: UnboundedReceiver<Progress>) {
        while let Some(step) = progress.recv().await {
            let was_failing = self.storage.borrow().error.is_some();
            match step {
                Progress::Stored(stored, events, devices) => {
                    self.storage.send_replace(Storage {
                        stored,
                        error: None,
                    });
                    let members =
                        Vec::from_iter(devices.iter().filter_map(|name| self.roster().named(name)));
                    members
                        .iter()
                        .for_each(|member| self.with(member, |device, _| device.wake_links()));
                    for event in events {
                        log::print(&event);
                        self.webhook.post(event);
                    }
                    if was_failing {
                        self.journal.record("the database can be written again");
                    }
                }
                Progress::Failed(error, events) => {
                    if self.storage.borrow().error.as_ref() != Some(&error) {
                        let alarm = Event::new(
                            None,
                            Kind::Service,
                            format_args!(
                                "the database cannot be written, so no gate will open: {error}"
                            ),
                        );
                        log::print(&alarm);
                        self.webhook.alarm(alarm);
                    }
                    for event in events {
                        log::print(&Event {
                            message: format!("not stored yet: {}", event.message),
                            ..event
                        });
                    }
                    self.storage
                        .send_modify(|storage| storage.error = Some(error));
                }
            }
        }
    }
}

/// The summary of a device whose entry cannot be used. If the entry names no port, nothing guards it.
fn disabled_summary(entry: &Rejected, since: Moment) -> Summary {
    Summary {
        name: entry.name.clone(),
        state: State::Disabled,
        cause: Some(one_line(&entry.cause)),
        since,
        open: entry.port.is_none(),
        guarded: entry.port.is_some(),
        port: entry.port.as_ref().map_or("none".into(), Port::to_string),
        port_problem: None,
        report_only: false,
        maintenance_until: None,
        heartbeats: 0,
        heartbeat_age_ms: None,
        openings: 0,
        attestation: None,
    }
}
