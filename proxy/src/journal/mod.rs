//! The journal: a thread that stores changes in order, so that no disk holds up a heartbeat.
//!
//! An event is logged and posted only once it is stored, and a gate opens only then. So whatever
//! anyone has seen survives a crash. While the disk fails or the database is lost, changes wait in
//! memory, and each quarantine has a [note](notes) that outlasts the proxy.

mod backup;
mod download;
mod file;
mod lists;
mod mirror;
mod notes;
mod rows;
mod schema;
mod store;
mod writer;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_proxy_api::{Event, Kind};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;

pub use self::backup::Contents;
pub(crate) use self::backup::{Backup, BackupChannel, Line, Replace, Snapshot};
pub use self::download::download_backup;
pub use self::rows::{Cursor, Query, Stored};
pub use self::store::Store;
use self::writer::Writer;
use crate::base::lock;

/// The most events that wait for a disk. Later ones are only counted.
const MAX_WAITING: usize = 100_000;
/// How many of them can be shown meanwhile.
const MAX_SHOWN: usize = 4096;
/// How long a proxy that stops waits for the disk. systemd gives it 90 s.
const CLOSING_TIME: Duration = Duration::from_secs(60);

/// What the thread has done.
pub enum Progress {
    /// Every write up to this number is stored, with these events and these devices' states.
    Stored(u64, Vec<Event>, Vec<String>),
    /// These events, which have not been shown before, could not be stored for this reason.
    Failed(String, Vec<Event>),
}

/// Writes that have yet to be stored. A device's state replaces its last.
#[derive(Default)]
struct Batch {
    number: u64,
    /// Each with the number of its write: a row also replaces any other with its key.
    devices: HashMap<String, (u64, Stored)>,
    /// The whole set of guarded ports, if it has changed.
    ports: Option<BTreeSet<String>>,
    /// How far the webhook has got, likewise.
    posted: Option<Option<i64>>,
    events: Vec<Event>,
    dropped: u64,
}

enum Request {
    Flush,
    /// Work for the thread, once every earlier write has been tried.
    Read(Box<dyn FnOnce(&mut Writer) + Send>),
    Close(oneshot::Sender<Result<()>>),
}

pub struct Journal {
    shared: Arc<Shared>,
    requests: mpsc::Sender<Request>,
}

struct Shared {
    batch: Mutex<Batch>,
    /// Copies of the last events that are not stored yet, each with the number of its write.
    unstored: Mutex<VecDeque<(u64, Event)>>,
    retention: AtomicU64,
}

impl Batch {
    fn add(&mut self, devices: impl IntoIterator<Item = (u64, Stored)>, events: Vec<Event>) {
        self.devices.extend(
            devices
                .into_iter()
                .map(|device| (device.1.name.clone(), device)),
        );
        let room = MAX_WAITING.saturating_sub(self.events.len());
        self.dropped += events.len().saturating_sub(room) as u64;
        self.events.extend(events.into_iter().take(room));
    }

    /// In the order of their writes.
    fn devices(&self) -> impl Iterator<Item = &Stored> + Clone {
        let mut devices = Vec::from_iter(self.devices.values());
        devices.sort_by_key(|(number, _)| number);
        devices.into_iter().map(|(_, device)| device)
    }

    fn is_empty(&self) -> bool {
        self.devices.is_empty()
            && self.ports.is_none()
            && self.posted.is_none()
            && self.events.is_empty()
    }
}

impl Journal {
    /// The `restored` rows, from [`Store::restore_quarantines`], are in the first commit.
    pub fn start(store: Store, restored: &[Stored]) -> (Self, UnboundedReceiver<Progress>) {
        let shared = Arc::new(Shared {
            batch: Mutex::default(),
            unstored: Mutex::default(),
            retention: AtomicU64::new(u64::MAX),
        });
        let (requests, waiting) = mpsc::channel();
        let (progress, reports) = unbounded_channel();
        let writer = Writer::new(store, shared.clone(), progress);
        let journal = Self { shared, requests };
        for device in restored {
            let message = "restored a quarantine that the database lacked";
            let mut events = vec![Event::new(Some(&device.name), Kind::Service, message)];
            // Nobody has been told of it, since it was never stored.
            events.extend(device.persistent.quarantine.iter().map(|quarantine| {
                let message = format_args!("quarantined: {}", quarantine.cause);
                Event::new(Some(&device.name), Kind::Quarantined, message)
            }));
            journal.write(Some(device.clone()), events);
        }
        thread::spawn(move || writer.run(&waiting));
        (journal, reports)
    }

    pub fn set_retention(&self, events: u64) {
        self.shared.retention.store(events, Ordering::Relaxed);
    }

    /// Returns the write's number.
    pub fn write(&self, device: Option<Stored>, events: Vec<Event>) -> u64 {
        let mut batch = self.next_batch();
        let number = batch.number;
        let mut unstored = lock(&self.shared.unstored);
        unstored.extend(events.iter().map(|event| (number, event.clone())));
        let surplus = unstored.len().saturating_sub(MAX_SHOWN);
        unstored.drain(..surplus);
        batch.add(device.map(|device| (number, device)), events);
        number
    }

    /// The events of `device` that wait for the disk, oldest first. This never waits itself.
    pub fn unstored(&self, device: &str) -> Vec<Event> {
        let unstored = lock(&self.shared.unstored);
        let events = unstored.iter().map(|(_, event)| event);
        events
            .filter(|event| event.device.as_deref() == Some(device))
            .cloned()
            .collect()
    }

    /// Replaces the set of guarded ports, in the next commit.
    pub fn set_ports(&self, ports: BTreeSet<String>) {
        self.next_batch().ports = Some(ports);
    }

    /// Likewise the number of the last event that the webhook has dealt with.
    pub fn set_posted(&self, through: Option<i64>) {
        self.next_batch().posted = Some(through);
    }

    /// The batch, with the number of one more write.
    fn next_batch(&self) -> MutexGuard<'_, Batch> {
        let mut batch = lock(&self.shared.batch);
        if batch.is_empty() {
            let _ = self.requests.send(Request::Flush);
        }
        batch.number += 1;
        batch
    }

    /// Records something about the proxy itself.
    pub fn record(&self, message: impl std::fmt::Display) {
        self.write(None, vec![Event::new(None, Kind::Service, message)]);
    }

    /// Reads the database, after the writes that came before.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ask(|writer| read(&writer.store)).await?
    }

    /// As [`Store::advance`]. It blocks, so it is not for the thread of the heartbeats.
    pub fn next_events(&self, cursor: &mut Cursor) -> Result<Option<Vec<Event>>> {
        let mut moved = cursor.clone();
        let response = self.ask(move |writer| Ok((writer.store.advance(&mut moved)?, moved)));
        let (events, moved) = response.blocking_recv()??;
        *cursor = moved;
        Ok(events)
    }

    /// The whole state, with every write that came before, stored or not.
    pub(crate) async fn snapshot(&self) -> Result<Snapshot> {
        self.ask(|writer| Ok(writer.snapshot())).await?
    }

    /// Stores what waits, and closes the database. Unless this fails, its file is the whole state.
    pub async fn close(&self) -> Result<()> {
        let (caller, response) = oneshot::channel();
        let _ = self.requests.send(Request::Close(caller));
        let closed = tokio::time::timeout(CLOSING_TIME, response).await;
        // The last events get to the log.
        tokio::task::yield_now().await;
        let closed = closed.context("the disk does not answer");
        closed
            .and_then(|response| response?)
            .context("the database does not hold the whole state")
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (caller, response) = oneshot::channel();
        let _ = self.requests.send(Request::Read(Box::new(move |writer| {
            if !caller.is_closed() {
                drop(caller.send(work(writer)));
            }
        })));
        response
    }
}
