//! The open database. It refuses to start from, or to commit to, a file that may have lost a
//! quarantine, and it keeps enough in memory for a backup to do without that file.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use bartizan_proxy_api::Event;
use rusqlite::Connection;

use super::backup::Snapshot;
use super::file::{self, Fingerprint, StateFile};
use super::lists;
use super::mirror::Mirror;
use super::notes::Notes;
use super::rows::{self, Cursor, Query, Stored};
use super::schema::{self, Lost};

const CHANGED: &str = "has been changed by another program";
/// An audit follows a commit by this long, or by a hundred times as long as the last audit took.
const AUDIT_DELAY: Duration = Duration::from_secs(1);

pub struct Store {
    connection: Connection,
    /// Unless the database is in memory, its file and how this proxy last left it.
    file: Option<(StateFile, Fingerprint)>,
    /// Once the contents have been found wrong, nothing more is read or written.
    damage: OnceCell<Lost>,
    mirror: Mirror,
    /// What the next commit is to store as [`Self::posted`].
    pub(super) new_posted: Option<Option<i64>>,
    audit_delay: Duration,
    audit_due: Option<Instant>,
}

impl Store {
    /// Opens the database at `path`, or one in memory. It is made only at a first start.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::load(schema::in_memory()?, None);
        };
        let open = || {
            let file = StateFile::claim(path)?;
            let connection = schema::open(file.path())?;
            file.mark()?;
            let fingerprint = file.fingerprint()?;
            Self::load(connection, Some((file, fingerprint)))
        };
        open().map_err(|error| match Lost::behind(&error) {
            Some(lost) => anyhow!("{lost}. {}", file::remedy(path)),
            None => error,
        })
    }

    fn load(connection: Connection, file: Option<(StateFile, Fingerprint)>) -> Result<Self> {
        Ok(Self {
            mirror: Mirror::of(&connection)?,
            connection,
            file,
            damage: OnceCell::new(),
            new_posted: None,
            audit_delay: AUDIT_DELAY,
            audit_due: None,
        })
    }

    pub(super) fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|(file, _)| file.path())
    }

    /// Runs `work` unless the database is damaged, and remembers if it finds that it is.
    fn attempt<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        if let Some(lost) = self.damage.get() {
            bail!(lost.clone());
        }
        work(&self.connection).map_err(|error| match Lost::behind(&error) {
            Some(lost) => self.damage.get_or_init(|| lost).clone().into(),
            None => error,
        })
    }

    pub fn devices(&self) -> Result<Vec<Stored>> {
        self.attempt(lists::devices)
    }

    /// Rows for the quarantines that an earlier proxy has noted, and that the `stored` ones lack.
    pub fn restore_quarantines(&self, stored: &[Stored]) -> Result<Vec<Stored>> {
        match self.path() {
            Some(path) => Notes::beside(path).restore(stored),
            None => Ok(Vec::new()),
        }
    }

    /// The names of the interfaces that the proxy guards.
    pub fn ports(&self) -> Result<BTreeSet<String>> {
        self.attempt(rows::ports)
    }

    /// Oldest first.
    pub fn events(&self, query: &Query) -> Result<Vec<Event>> {
        self.attempt(|connection| rows::events(connection, query))
    }

    /// As [`rows::count_events`].
    pub fn count_events(&self, device: &str, id: i64) -> Result<(u32, u32)> {
        self.attempt(|connection| rows::count_events(connection, device, id))
    }

    /// The number of the last event, or 0.
    pub fn last_event(&self) -> i64 {
        self.mirror.last_event
    }

    /// As [`rows::posted`].
    pub fn posted(&self) -> Result<Option<i64>> {
        self.attempt(rows::posted)
    }

    /// The start of what `query` asks for.
    pub fn cursor(&self, query: Query) -> Result<Cursor> {
        self.attempt(|connection| Cursor::new(connection, query))
    }

    /// The next page of events, unless `cursor` is at its end.
    pub(super) fn advance(&self, cursor: &mut Cursor) -> Result<Option<Vec<Event>>> {
        self.attempt(|connection| cursor.advance(connection))
    }

    /// All that has been stored. This does not touch the file.
    pub(super) fn snapshot(&self) -> Snapshot {
        self.mirror.snapshot()
    }

    /// Fails if the file is not where and as this proxy left it. Unless something has written to
    /// the file, this takes three system calls or so.
    pub(super) fn check(&mut self) -> Result<()> {
        let Some((file, known)) = &self.file else {
            return Ok(());
        };
        let contents = self.attempt(|connection| {
            let found = file.fingerprint()?;
            if found == *known {
                return Ok(found);
            }
            ensure!(
                found.length >= known.length,
                Lost::from("has been cut short or overwritten")
            );
            // A `touch` is harmless. This also rolls back what a failed commit has left.
            schema::verify(connection)?;
            let found = file.fingerprint()?;
            let is_same = found.length == known.length && found.header == known.header;
            ensure!(is_same, Lost::from(CHANGED));
            Ok(found)
        });
        file.check_place()?;
        let found = contents?;
        if let Some((_, known)) = &mut self.file {
            *known = found;
        }
        if self.audit_due.is_some_and(|due| due <= Instant::now()) {
            self.audit()?;
        }
        Ok(())
    }

    /// Compares the file with what was written to it. A write by another program in the middle of a
    /// commit shows in nothing else.
    fn audit(&mut self) -> Result<()> {
        let start = Instant::now();
        self.attempt(|connection| {
            schema::forget_pages(connection)?;
            ensure!(self.mirror.matches(connection)?, Lost::from(CHANGED));
            Ok(())
        })?;
        self.audit_delay = AUDIT_DELAY.max(100 * start.elapsed());
        self.audit_due = None;
        Ok(())
    }

    /// Checks all that the next start would, and that nothing is missing.
    pub(super) fn check_in_full(&mut self) -> Result<()> {
        self.check()?;
        self.attempt(schema::verify)?;
        self.audit()
    }

    /// Stores all or nothing, numbers the events, and keeps the last `retention` of all. `ports`
    /// replaces the whole set.
    pub(super) fn commit<'a>(
        &mut self,
        devices: impl Iterator<Item = &'a Stored> + Clone,
        ports: Option<&BTreeSet<String>>,
        events: &mut [Event],
        retention: u64,
    ) -> Result<()> {
        self.check()?;
        let is_empty = devices.clone().next().is_none() && ports.is_none() && events.is_empty();
        if is_empty && self.new_posted.is_none() {
            return Ok(());
        }
        let written = self.attempt(|connection| {
            let change = connection.unchecked_transaction()?;
            for device in devices.clone() {
                rows::put_device(&change, device)?;
            }
            lists::follow(&change, devices.clone())?;
            if let Some(ports) = ports {
                rows::set_ports(&change, ports)?;
            }
            for event in &mut *events {
                event.id = Some(rows::add_event(&change, event)?);
            }
            if let Some(through) = self.new_posted {
                rows::set_posted(&change, through)?;
            }
            rows::prune(&change, events, retention)?;
            Ok(change.commit()?)
        });
        if written.is_ok() {
            self.new_posted = None;
            devices.for_each(|device| self.mirror.put(device.clone()));
            if let Some(ports) = ports {
                self.mirror.ports.clone_from(ports);
            }
            if let Some(last) = events.last().and_then(|event| event.id) {
                self.mirror.last_event = last;
            }
        }
        self.follow_own_write(written.is_ok())?;
        written
    }

    /// Takes note of how a commit has left the file. It fails if the file was lost meanwhile.
    fn follow_own_write(&mut self, is_committed: bool) -> Result<()> {
        let Some((file, known)) = &mut self.file else {
            return Ok(());
        };
        let found = file.fingerprint()?;
        self.audit_due
            .get_or_insert(Instant::now() + self.audit_delay);
        // A commit never shortens the file, and counts once. The check is left to find anything
        // else.
        let commits = schema::commits(&found.header).wrapping_sub(schema::commits(&known.header));
        if is_committed && found.length >= known.length && commits <= 1 {
            *known = found;
        } else {
            known.modified = found.modified;
        }
        self.check()
    }

    pub(super) fn close(self) -> Result<()> {
        schema::close(self.connection)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use bartizan_proxy_api::Kind;

    #[test]
    fn events_cannot_be_changed_and_only_the_oldest_go() -> Result<()> {
        let mut store = Store::open(None)?;
        for number in 1..=8 {
            let device = (number % 2 == 0).then_some("even");
            store.commit(
                [].iter(),
                None,
                &mut [Event::new(device, Kind::Notice, number)],
                5,
            )?;
        }
        let read = |device: Option<&str>, after, limit| -> Result<String> {
            let events = store.events(&Query {
                device: device.map(str::to_owned),
                after,
                before: None,
                limit,
            })?;
            Ok(events.into_iter().map(|event| event.message).collect())
        };
        assert_eq!(
            [
                read(None, None, 9)?,
                read(None, None, 2)?,
                read(Some("even"), Some(4), 1)?
            ],
            ["45678", "78", "6"]
        );
        for attempt in [
            "UPDATE events SET message = ''",
            "DELETE FROM events WHERE id = 6",
        ] {
            assert!(
                store
                    .connection
                    .execute(attempt, [])
                    .unwrap_err()
                    .to_string()
                    .contains("append-only")
            );
        }
        Ok(())
    }

    #[test]
    fn a_set_of_ports_replaces_the_last() -> Result<()> {
        let mut store = Store::open(None)?;
        let last = BTreeSet::from(["eth2".to_owned(), "eth3".to_owned()]);
        for ports in [Some(&BTreeSet::from(["eth1".into()])), Some(&last), None] {
            store.commit([].iter(), ports, &mut [], u64::MAX)?;
        }
        assert_eq!(store.ports()?, last);
        assert_eq!(store.snapshot().ports, last);
        Ok(())
    }

    #[test]
    fn a_snapshot_has_the_devices_that_the_table_has() -> Result<()> {
        let mut store = Store::open(None)?;
        let rows = |devices: Vec<Stored>| {
            BTreeSet::from_iter(devices.into_iter().map(|row| (row.name, row.key)))
        };
        for (name, key) in [("a", 1), ("b", 1), ("b", 2), ("a", 1), ("c", 3), ("a", 2)] {
            let device = Stored {
                name: name.into(),
                key: [key; _],
                persistent: Default::default(),
            };
            store.commit([device].iter(), None, &mut [], u64::MAX)?;
            let copied = store
                .snapshot()
                .devices
                .into_iter()
                .map(Arc::unwrap_or_clone);
            assert_eq!(rows(copied.collect()), rows(store.devices()?));
        }
        Ok(())
    }

    #[test]
    fn a_cursor_gives_what_its_query_would_and_nothing_later() -> Result<()> {
        let mut store = Store::open(None)?;
        let event = |number| Event::new((number % 2 == 0).then_some("even"), Kind::Notice, number);
        store.commit(
            [].iter(),
            None,
            &mut Vec::from_iter((0..1000).map(event)),
            u64::MAX,
        )?;
        let ids = |events: Vec<Event>| Vec::from_iter(events.iter().map(|event| event.id));
        for (device, after, limit) in [
            (None, None, 700),
            (Some("even"), Some(9), 300),
            (Some("even"), None, 9999),
            (Some("odd"), None, 5),
            (None, None, 0),
        ] {
            let query = Query {
                device: device.map(str::to_owned),
                after,
                before: None,
                limit,
            };
            let expected = ids(store.events(&query)?);
            let mut cursor = store.cursor(query)?;
            store.commit([].iter(), None, &mut [event(0)], u64::MAX)?;
            let mut read = Vec::new();
            while let Some(page) = store.advance(&mut cursor)? {
                read.extend(page);
            }
            assert_eq!(ids(read), expected);
        }
        Ok(())
    }

    #[test]
    fn a_change_that_passes_for_the_proxys_own_commit_is_found_by_the_audit() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("state.db");
        let mut store = Store::open(Some(&path))?;
        let device = Stored {
            name: "pump".into(),
            key: [1; _],
            persistent: Default::default(),
        };
        store.commit([device].iter(), None, &mut [], u64::MAX)?;
        store.check_in_full()?;

        Connection::open(&path)?.execute("DELETE FROM devices", [])?;
        store.audit_delay = Duration::ZERO;
        let error = store.follow_own_write(true).unwrap_err();
        assert!(error.to_string().contains(CHANGED), "{error}");
        assert_eq!(store.snapshot().devices.len(), 1);
        Ok(())
    }

    #[test]
    fn a_database_that_is_busy_newer_or_foreign_is_refused_and_left_alone() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("new/state.db");
        let refusal = || {
            Store::open(Some(&path))
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default()
        };
        let store = Store::open(Some(&path))?;
        assert_eq!(refusal(), "another proxy is using it");
        drop(store);
        for (pragma, cause) in [
            ("user_version", "it has version 99"),
            ("application_id", "another program's"),
        ] {
            Connection::open(&path)?.pragma_update(None, pragma, 99)?;
            let before = std::fs::read(&path)?;
            assert!(refusal().contains(cause));
            assert!(std::fs::read(&path)? == before);
        }
        Ok(())
    }
}
