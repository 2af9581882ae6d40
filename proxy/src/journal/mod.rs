//! The journal: a thread that stores changes in order, so that no disk holds up a heartbeat.
//!
//! An event is logged and posted only once it is stored, and a gate opens only then. So whatever
//! anyone has seen survives a crash. While the disk fails, changes wait in memory.

mod store;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::Result;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

pub use self::store::{Cursor, Query, Store, Stored};
use crate::admin::view::{Event, Kind};
use crate::lock;

/// The most events that wait for a disk. Later ones are only counted.
const MAX_WAITING: usize = 100_000;
const RETRY: Duration = Duration::from_secs(1);

/// What the thread has done.
pub enum Progress {
    /// Every write up to this number is stored, with these events and these devices' memories.
    Stored(u64, Vec<Event>, Vec<String>),
    /// These events, which have not been shown before, could not be stored for this reason.
    Failed(String, Vec<Event>),
}

/// Writes that have yet to be stored. A device's memory replaces its last.
#[derive(Default)]
struct Batch {
    number: u64,
    /// Each with the number of its write: a row also replaces any other with its key.
    devices: HashMap<String, (u64, Stored)>,
    /// The whole set of guarded ports, if it has changed.
    ports: Option<BTreeSet<String>>,
    events: Vec<Event>,
    dropped: u64,
}

enum Request {
    Flush,
    /// Work for the thread, once every earlier write has been tried.
    Read(Box<dyn FnOnce(&mut Writer) + Send>),
}

pub struct Journal {
    shared: Arc<Shared>,
    requests: mpsc::Sender<Request>,
}

struct Shared {
    batch: Mutex<Batch>,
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

    fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.ports.is_none() && self.events.is_empty()
    }
}

impl Journal {
    pub fn start(store: Store) -> (Self, UnboundedReceiver<Progress>) {
        let shared = Arc::new(Shared {
            batch: Mutex::default(),
            retention: AtomicU64::new(u64::MAX),
        });
        let ((requests, waiting), (progress, reports)) = (mpsc::channel(), unbounded_channel());
        let writer = Writer {
            store,
            shared: shared.clone(),
            progress,
            batch: Batch::default(),
            shown: 0,
            retry: None,
        };
        thread::spawn(move || writer.run(&waiting));
        (Self { shared, requests }, reports)
    }

    pub fn set_retention(&self, events: u64) {
        self.shared.retention.store(events, Ordering::Relaxed);
    }

    /// Returns the write's number.
    pub fn write(&self, device: Option<Stored>, events: Vec<Event>) -> u64 {
        let mut batch = lock(&self.shared.batch);
        if batch.is_empty() {
            let _ = self.requests.send(Request::Flush);
        }
        batch.number += 1;
        let number = batch.number;
        batch.add(device.map(|device| (number, device)), events);
        number
    }

    /// Replaces the set of guarded ports, in the next commit.
    #[allow(dead_code)]
    pub fn set_ports(&self, ports: BTreeSet<String>) {
        let mut batch = lock(&self.shared.batch);
        if batch.is_empty() {
            let _ = self.requests.send(Request::Flush);
        }
        batch.number += 1;
        batch.ports = Some(ports);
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
        let answer = self.ask(move |writer| Ok((writer.store.advance(&mut moved)?, moved)));
        let (events, moved) = answer.blocking_recv()??;
        *cursor = moved;
        Ok(events)
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (asker, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Read(Box::new(move |writer| {
            if !asker.is_closed() {
                drop(asker.send(work(writer)));
            }
        })));
        answer
    }
}

struct Writer {
    store: Store,
    shared: Arc<Shared>,
    progress: UnboundedSender<Progress>,
    batch: Batch,
    /// How many of the batch's events have been reported as not stored.
    shown: usize,
    /// When to try again, after a failure.
    retry: Option<(Instant, String)>,
}

impl Writer {
    fn run(mut self, requests: &mpsc::Receiver<Request>) {
        loop {
            let patience = self.retry.as_ref().map_or(Duration::MAX, |(when, _)| {
                when.saturating_duration_since(Instant::now())
            });
            match requests.recv_timeout(patience) {
                Ok(Request::Read(work)) => {
                    // Reads wait for writes, and never the other way round.
                    self.flush();
                    work(&mut self);
                }
                Ok(Request::Flush) | Err(RecvTimeoutError::Timeout) => self.flush(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn flush(&mut self) {
        let mut new = lock(&self.shared.batch);
        self.batch.add(
            mem::take(&mut new.devices).into_values(),
            mem::take(&mut new.events),
        );
        (self.batch.number, self.batch.dropped) =
            (new.number, self.batch.dropped + mem::take(&mut new.dropped));
        self.batch.ports = new.ports.take().or(self.batch.ports.take());
        drop(new);

        let (batch, now) = (&mut self.batch, Instant::now());
        if self.retry.as_ref().is_none_or(|(when, _)| *when <= now) {
            let count = batch.events.len();
            if batch.dropped > 0 {
                batch.events.push(Event::new(
                    None,
                    Kind::Service,
                    format_args!("{} events could not be stored", batch.dropped),
                ));
            }
            let retention = self.shared.retention.load(Ordering::Relaxed);
            let mut devices = Vec::from_iter(batch.devices.values());
            devices.sort_by_key(|(number, _)| number);
            self.retry = self
                .store
                .commit(
                    devices.into_iter().map(|(_, device)| device),
                    batch.ports.as_ref(),
                    &mut batch.events,
                    retention,
                )
                .err()
                .map(|error| {
                    batch.events.truncate(count);
                    batch.events.iter_mut().for_each(|event| event.id = None);
                    (now + RETRY, error.to_string())
                });
        }
        let _ = self.progress.send(match &self.retry {
            Some((_, error)) => {
                let fresh = mem::replace(&mut self.shown, batch.events.len());
                Progress::Failed(error.clone(), batch.events[fresh..].to_vec())
            }
            None => {
                let (
                    Batch {
                        number,
                        devices,
                        events,
                        ..
                    },
                    _,
                ) = (mem::take(batch), mem::take(&mut self.shown));
                Progress::Stored(number, events, devices.into_keys().collect())
            }
        });
    }
}
