//! The devices of one proxy, while it runs.
//!
//! Every change to a device goes through [`Fleet::with`], which carries what follows from it to the
//! [`Dataplane`] and the journal. A cut takes effect before that returns. A gate opens only once
//! the journal has stored the change that opens it.

mod clock;
mod member;
mod offers;
mod rollout;
mod roster;
mod view;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bartizan_proxy_api::{Event, Kind, Rollout};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::clock::Clock;
pub use self::member::Member;
pub use self::offers::{Offer, Update};
use self::roster::Roster;
use crate::base::lock;
use crate::config::Port;
use crate::device::Device;
use crate::journal::{Journal, Progress, Stored};
use crate::log;
use crate::webhook::{self, Webhook};

/// What the fleet needs of whatever carries its devices' traffic. The fleet may hold its locks
/// during a call, so none may call back into it.
pub trait Dataplane: Send + Sync {
    /// Starts any tasks that a new member's port needs. They end when it leaves the fleet.
    fn attach(&self, fleet: &Arc<Fleet>, member: &Arc<Member>) -> Option<JoinSet<()>>;

    /// Gives `port` a lease, or cuts it. That is in force when this returns.
    fn set_lease(&self, port: &Port, until: Option<Instant>);

    /// False if frames may get past the gate of `port`. It is quicker than [`Self::gate_status`].
    fn is_guarded(&self, port: &Port) -> bool;

    /// Where the gate of `port` really stands, if that can differ from its device's lease.
    fn gate_status(&self, port: &Port) -> Option<GateStatus>;
}

/// Where a gate stands in its dataplane.
pub struct GateStatus {
    /// Every frame of the port goes through the gate.
    pub is_guarded: bool,
    /// False only if its frames are being dropped.
    pub is_open: bool,
    /// What an operator should know of the port.
    pub problem: Option<String>,
}

/// How far the journal has got.
#[derive(Clone, Default)]
struct Storage {
    /// The last write that is stored.
    stored: u64,
    /// Why later ones are not, if the disk has failed.
    error: Option<String>,
}

pub struct Fleet {
    roster: Mutex<Roster>,
    clock: Clock,
    pub journal: Journal,
    storage: watch::Sender<Storage>,
    dataplane: Box<dyn Dataplane>,
    pub webhook: Webhook,
    rollouts: Mutex<Vec<Rollout>>,
}

impl Fleet {
    pub fn new(
        journal: Journal,
        stored: Vec<Stored>,
        dataplane: Box<dyn Dataplane>,
        webhook: Webhook,
    ) -> Self {
        let roster = Mutex::new(Roster::new(stored));
        Self {
            roster,
            clock: Clock::default(),
            journal,
            storage: watch::Sender::default(),
            dataplane,
            webhook,
            rollouts: Mutex::default(),
        }
    }

    /// The caller must not have a member locked.
    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        lock(&self.roster)
    }

    /// Changes a device. A cut has happened by the time that this returns.
    pub fn with<T>(&self, member: &Member, change: impl FnOnce(&mut Device, Instant) -> T) -> T {
        let state = &mut *lock(&member.state);
        let now = Instant::now();
        let stored = self.storage.borrow().stored;
        state.device.is_recorded = stored >= state.barrier;
        let result = change(&mut state.device, now);
        if member.is_removed() {
            return result;
        }
        state.device.expire(now);
        let changes = state.device.take_changes();
        state.device.is_recorded &= changes
            .as_ref()
            .is_none_or(|changes| changes.persistent.is_none());
        if state.device.update_lease(now) {
            self.dataplane
                .set_lease(&member.port, state.device.lease.until());
        }
        if let Some(changes) = changes {
            let row = changes.persistent.map(|persistent| Stored {
                name: member.name.clone(),
                key: member.keys.device_public,
                persistent,
            });
            let is_change = row.is_some();
            let number = self.journal.write(row, changes.events);
            if is_change {
                state.barrier = number;
            }
        }
        if let Some(deadline) = state.device.deadline(now)
            && state.alarm.is_none_or(|alarm| deadline < alarm)
        {
            state.alarm = Some(deadline);
            self.clock.set(deadline, member);
        }
        result
    }

    /// Why the database cannot be written, if it cannot.
    pub fn storage_error(&self) -> Option<String> {
        self.storage.borrow().error.clone()
    }

    /// Waits until everything that has been written is stored, or cannot be.
    pub async fn stored(&self) -> Result<(), String> {
        let number = self.journal.write(None, Vec::new());
        let mut storage = self.storage.subscribe();
        let done = storage
            .wait_for(|storage| storage.stored >= number || storage.error.is_some())
            .await;
        done.ok()
            .and_then(|storage| storage.error.clone())
            .map_or(Ok(()), Err)
    }

    /// Sends the webhook's posts, for as long as the proxy runs.
    pub async fn deliver_webhooks(self: Arc<Self>) {
        webhook::deliver(&self.webhook, &self.journal).await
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
                    for member in members {
                        self.with(&member, |device, _| device.wake_links());
                    }
                    events.iter().for_each(log::print);
                    self.webhook.stored(&events);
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
