//! The journal's thread: it commits batches, tries again when that fails, and watches the file.
//!
//! Only this thread touches the database. It reports a write as stored only after its commit, and
//! never drops a device's state, however long the disk fails.

use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bartizan_proxy_api::{Event, Kind};
use tokio::sync::mpsc::UnboundedSender;

use super::notes::Notes;
use super::schema::Lost;
use super::{
    Backup, BackupChannel, Batch, Cursor, Line, Progress, Replace, Request, Shared, Snapshot,
    Store, Stored, file,
};
use crate::base::lock;
use crate::log::log;

const RETRY: Duration = Duration::from_secs(1);
/// How often the file is looked at while nothing is written.
const WATCH: Duration = Duration::from_millis(250);

pub struct Writer {
    pub store: Store,
    shared: Arc<Shared>,
    progress: UnboundedSender<Progress>,
    batch: Batch,
    /// How many of the batch's events have been reported as not stored.
    shown: usize,
    /// When to try again, after a failure.
    retry: Option<(Instant, anyhow::Error)>,
    /// There may be [`Notes`] to remove after the next commit.
    has_notes: bool,
}

impl Writer {
    pub(super) fn new(
        store: Store,
        shared: Arc<Shared>,
        progress: UnboundedSender<Progress>,
    ) -> Self {
        Self {
            store,
            shared,
            progress,
            batch: Batch::default(),
            shown: 0,
            retry: None,
            has_notes: true,
        }
    }

    pub(super) fn run(mut self, requests: &Receiver<Request>) {
        loop {
            let timeout = self.retry.as_ref().map_or(WATCH, |(when, _)| {
                when.saturating_duration_since(Instant::now())
            });
            match requests.recv_timeout(timeout) {
                Ok(Request::Read(work)) => {
                    // Reads wait for writes, and never the other way round.
                    self.flush();
                    work(&mut self);
                }
                Ok(Request::Close(caller)) => return drop(caller.send(self.close())),
                Err(RecvTimeoutError::Timeout)
                    if self.retry.is_none() && self.store.check().is_ok() => {}
                Ok(Request::Flush) | Err(RecvTimeoutError::Timeout) => self.flush(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn flush(&mut self) {
        self.take_new_writes();
        let now = Instant::now();
        if self.retry.as_ref().is_none_or(|(when, _)| *when <= now) {
            self.retry = self.commit().err().map(|error| (now + RETRY, error));
        }
        let progress = match &self.retry {
            Some((_, error)) => {
                // This comes first, so that a quarantine that is in the log is on the disk too.
                self.has_notes = true;
                let mut alarm = self.explain(error);
                if let Err(failure) = self.write_notes(error) {
                    alarm += &format!(". A restart may forget quarantines: {failure:#}");
                }
                let fresh = mem::replace(&mut self.shown, self.batch.events.len());
                Progress::Failed(alarm, self.batch.events[fresh..].to_vec())
            }
            None => {
                // This comes before any release is taken, which a note would undo.
                self.clear_notes();
                self.shown = 0;
                let batch = mem::take(&mut self.batch);
                lock(&self.shared.unstored).retain(|&(number, _)| number > batch.number);
                Progress::Stored(
                    batch.number,
                    batch.events,
                    batch.devices.into_keys().collect(),
                )
            }
        };
        let _ = self.progress.send(progress);
    }

    /// Notes each quarantine that the next start might not find, given that the database has
    /// `error`.
    fn write_notes(&self, error: &anyhow::Error) -> Result<()> {
        let Some(notes) = self.store.path().map(Notes::beside) else {
            return Ok(());
        };
        if error.is::<Lost>() {
            // Whatever takes its place may be older, and lack those that were stored too.
            let stored = self.store.snapshot().devices;
            let is_current = |device: &&Stored| !self.batch.devices.contains_key(&device.name);
            notes.write(stored.iter().map(Arc::as_ref).filter(is_current))?;
        }
        notes.write(self.batch.devices())
    }

    fn clear_notes(&mut self) {
        if mem::take(&mut self.has_notes)
            && let Some(notes) = self.store.path().map(Notes::beside)
            && let Err(error) = notes.clear()
        {
            log(format_args!(
                "cannot remove {}, so the next start quarantines those devices again: {error:#}",
                notes.path("*").display()
            ));
        }
    }

    fn take_new_writes(&mut self) {
        let mut new = lock(&self.shared.batch);
        self.batch.add(
            mem::take(&mut new.devices).into_values(),
            mem::take(&mut new.events),
        );
        self.batch.number = new.number;
        self.batch.dropped += mem::take(&mut new.dropped);
        self.store.new_posted = new.posted.take().or(self.store.new_posted);
        self.batch.ports = new.ports.take().or(self.batch.ports.take());
    }

    /// A failure leaves the batch as it was.
    fn commit(&mut self) -> Result<()> {
        let mut events = mem::take(&mut self.batch.events);
        let count = events.len();
        events.extend(self.dropped());
        let retention = self.shared.retention.load(Ordering::Relaxed);
        let ports = self.batch.ports.as_ref();
        let outcome = self
            .store
            .commit(self.batch.devices(), ports, &mut events, retention);
        if outcome.is_err() {
            events.truncate(count);
            events.iter_mut().for_each(|event| event.id = None);
        }
        self.batch.events = events;
        outcome
    }

    /// The event that stands for those for which there was no room.
    fn dropped(&self) -> Option<Event> {
        let count = self.batch.dropped;
        (count > 0).then(|| {
            Event::new(
                None,
                Kind::Service,
                format!("{count} events could not be stored"),
            )
        })
    }

    fn explain(&self, error: &anyhow::Error) -> String {
        match (error.downcast_ref(), self.store.path()) {
            (Some(Lost(fate)), Some(path)) => format!(
                "{} {fate}. This proxy still knows every quarantine: run `bartizan-proxy backup FILE`, \
                 stop the proxy, and put FILE in the database's place",
                path.display()
            ),
            _ => error.to_string(),
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.store.snapshot();
        snapshot
            .devices
            .extend(self.batch.devices().cloned().map(Arc::new));
        if let Some(ports) = &self.batch.ports {
            snapshot.ports.clone_from(ports);
        }
        snapshot.waiting_events.clone_from(&self.batch.events);
        snapshot.waiting_events.extend(self.dropped());
        snapshot
    }

    /// What cannot be stored would end with the process, so it goes into a backup if it can.
    fn close(mut self) -> Result<()> {
        self.retry = None;
        self.flush();
        let failure = self.retry.take().map(|(_, error)| error);
        let Some(error) = failure.or_else(|| self.store.check_in_full().err()) else {
            return self.store.close();
        };
        if let Err(failure) = self.write_notes(&error) {
            log(format_args!(
                "the next start may forget quarantines: {failure:#}"
            ));
        }
        let Some(path) = self.store.path().map(file::rescue) else {
            bail!("{error}");
        };
        match self.rescue(&path) {
            Ok(()) => bail!(
                "{error}. All that the proxy knew is in {}: put that in the database's place",
                path.display()
            ),
            Err(failure) => bail!(
                "{error}. The changes since are lost, but for quarantines, because {} cannot be written either: {failure}",
                path.display()
            ),
        }
    }

    fn rescue(&self, path: &Path) -> Result<()> {
        let mut rescue = Rescue {
            store: &self.store,
            backup: Backup::new(path, Replace::Backup)?,
        };
        self.snapshot().send(&mut rescue)?;
        rescue.backup.finish().map(drop)
    }
}

/// A backup that the proxy writes itself.
struct Rescue<'a> {
    store: &'a Store,
    backup: Backup,
}

impl BackupChannel for Rescue<'_> {
    fn next_events(&mut self, cursor: &mut Cursor) -> Result<Option<Vec<Event>>> {
        // There will be no second try, so no failure to read the log may cost the quarantines.
        self.store.advance(cursor).map_err(|error| {
            let unread = || Lost(format!("could not be read ({error})"));
            Lost::behind(&error).unwrap_or_else(unread).into()
        })
    }

    fn deliver(&mut self, line: Line) -> Result<()> {
        self.backup.add(line)
    }
}
