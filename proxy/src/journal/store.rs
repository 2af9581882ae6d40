//! The SQLite database: each device's memory, the guarded ports, and the log of events, which only
//! grows at its end.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::identity::Key;
use rusqlite::{Connection, Row, params};

use crate::admin::view::Event;
use crate::device::Memory;

/// The version of the schema, in `PRAGMA user_version`.
const VERSION: i32 = MIGRATIONS.len() as i32;
const APPLICATION: i32 = i32::from_be_bytes(*b"BZPX");
/// The most old events that one commit removes, beyond as many as it adds.
const PRUNE_STEP: i64 = 10_000;
/// How many events a [`Cursor`] reads at once.
const PAGE: u32 = 256;

/// Each step takes the schema from the version that is its index to the next. A released step never
/// changes.
const MIGRATIONS: [&str; 2] = [VERSION_1, VERSION_2];

const VERSION_1: &str = "
    CREATE TABLE devices (name TEXT PRIMARY KEY, key TEXT NOT NULL UNIQUE, memory TEXT NOT NULL) STRICT;
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT, time TEXT NOT NULL, device TEXT, kind TEXT NOT NULL, message TEXT NOT NULL
    ) STRICT;
    CREATE INDEX events_by_device ON events (device, id);
    CREATE TABLE retention (through INTEGER NOT NULL) STRICT;
    INSERT INTO retention VALUES (0);
    CREATE TRIGGER events_stay BEFORE UPDATE ON events
        BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
    CREATE TRIGGER events_expire BEFORE DELETE ON events WHEN OLD.id > (SELECT through FROM retention)
        BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;";

const VERSION_2: &str = "CREATE TABLE ports (name TEXT PRIMARY KEY) STRICT;";

/// One device's row.
#[derive(Clone)]
pub struct Stored {
    pub name: String,
    pub key: Key,
    pub memory: Memory,
}

/// Which events to read.
#[derive(Clone, Default)]
pub struct Query {
    pub device: Option<String>,
    /// The first ones after this, in place of the last ones.
    pub after: Option<i64>,
    pub limit: u32,
}

/// A place in a run of events that is read a page at a time. Later events are not part of it.
#[derive(Clone, Default)]
pub struct Cursor {
    device: Option<String>,
    after: i64,
    through: i64,
}

impl Query {
    /// The statement, whose parameters are `device`, `after` or 0, and `limit`.
    fn select(&self, columns: &str) -> String {
        let device = if self.device.is_some() {
            "device = ?1"
        } else {
            "?1 IS NULL"
        };
        let order = if self.after.is_some() { "ASC" } else { "DESC" };
        format!(
            "SELECT {columns} FROM events WHERE {device} AND id > ?2 ORDER BY id {order} LIMIT ?3"
        )
    }
}

pub struct Store {
    connection: Connection,
    /// Keeps a second proxy out.
    _lock: Option<File>,
}

impl Store {
    /// Opens or creates the database at `path`, or one in memory.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let (mut connection, lock) = match path {
            Some(path) => {
                let lock = claim(path)?;
                (Connection::open(path)?, Some(lock))
            }
            None => (Connection::open_in_memory()?, None),
        };
        let number = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let found = (
            number("application_id")?,
            number("user_version")?,
            number("schema_version")?,
        );
        match found {
            (0, 0, 0) | (APPLICATION, 1..=VERSION, _) => {}
            (APPLICATION, version, _) => {
                bail!("it has version {version}, and this proxy reads up to {VERSION}")
            }
            _ => bail!("it is another program's database"),
        }
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        if found.1 < VERSION {
            let creation = connection.transaction()?;
            for step in &MIGRATIONS[found.1 as usize..] {
                creation.execute_batch(step)?;
            }
            creation.pragma_update(None, "application_id", APPLICATION)?;
            creation.pragma_update(None, "user_version", VERSION)?;
            creation.commit()?;
        }
        Ok(Self {
            connection,
            _lock: lock,
        })
    }

    /// A row that cannot be read is an error, since it may hold a quarantine.
    pub fn devices(&self) -> Result<Vec<Stored>> {
        let read = |row: &Row<'_>| {
            let (name, key, memory): (String, String, String) = row.try_into()?;
            let damaged = || format!("its record of the device {name:?} is damaged");
            let key = hex::FromHex::from_hex(key).with_context(damaged)?;
            let memory = serde_json::from_str(&memory).with_context(damaged)?;
            Ok(Stored { name, key, memory })
        };
        self.connection
            .prepare("SELECT name, key, memory FROM devices")?
            .query_and_then([], read)?
            .collect()
    }

    /// The names of the interfaces that the proxy guards.
    #[allow(dead_code)]
    pub fn ports(&self) -> Result<BTreeSet<String>> {
        let mut select = self.connection.prepare("SELECT name FROM ports")?;
        let names = select.query_map([], |row| row.get(0))?;
        Ok(names.collect::<Result<_, _>>()?)
    }

    /// Stores all or nothing, numbers the events, and keeps the last `retention` of all. `ports`
    /// replaces the whole set.
    pub fn commit<'a>(
        &mut self,
        devices: impl Iterator<Item = &'a Stored>,
        ports: Option<&BTreeSet<String>>,
        events: &mut [Event],
        retention: u64,
    ) -> Result<()> {
        let change = self.connection.transaction()?;
        for Stored { name, key, memory } in devices {
            let key = hex::encode(key);
            let mut replace =
                change.prepare_cached("INSERT OR REPLACE INTO devices VALUES (?, ?, ?)")?;
            replace.execute(params![name, key, serde_json::to_string(memory)?])?;
        }
        if let Some(ports) = ports {
            change.execute("DELETE FROM ports", [])?;
            let mut insert = change.prepare_cached("INSERT INTO ports VALUES (?)")?;
            for name in ports {
                insert.execute([name])?;
            }
        }
        for event in &mut *events {
            let mut insert =
                change.prepare_cached("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)")?;
            event.id = Some(insert.insert(params![
                event.time.to_string(),
                event.device,
                event.kind.to_string(),
                event.message
            ])?);
        }
        let last = events.last().and_then(|event| event.id).unwrap_or(0);
        if let through @ 1.. = last.saturating_sub_unsigned(retention) {
            let step = PRUNE_STEP + events.len() as i64;
            change.execute(
                "UPDATE retention SET through = max(through, min(?, through + ?))",
                [through, step],
            )?;
            change.execute(
                "DELETE FROM events WHERE id <= (SELECT through FROM retention)",
                [],
            )?;
        }
        Ok(change.commit()?)
    }

    /// The start of what `query` asks for.
    pub fn cursor(&self, query: Query) -> Result<Cursor> {
        let text = format!(
            "SELECT ifnull(min(id) - 1, 0), ifnull(max(id), 0) FROM ({})",
            query.select("id")
        );
        let parameters = params![query.device, query.after.unwrap_or(0), query.limit];
        let (after, through) =
            (self.connection).query_row(&text, parameters, |row| row.try_into())?;
        Ok(Cursor {
            device: query.device,
            after,
            through,
        })
    }

    /// The next page of events, unless `cursor` is at its end.
    pub fn advance(&self, cursor: &mut Cursor) -> Result<Option<Vec<Event>>> {
        if cursor.after >= cursor.through {
            return Ok(None);
        }
        let mut events = self.events(&Query {
            device: cursor.device.clone(),
            after: Some(cursor.after),
            limit: PAGE,
        })?;
        events.retain(|event| event.id <= Some(cursor.through));
        cursor.after = (events.last().and_then(|event| event.id)).unwrap_or(cursor.through);
        Ok(Some(events))
    }

    /// Oldest first.
    pub fn events(&self, query: &Query) -> Result<Vec<Event>> {
        let text = query.select("id, time, device, kind, message");
        let read = |row: &Row<'_>| {
            let (id, time, device, kind, message): (_, String, _, String, _) = row.try_into()?;
            Ok(Event {
                id,
                time: time.try_into()?,
                device,
                kind: serde_json::from_value(kind.into())?,
                message,
            })
        };
        let mut select = self.connection.prepare_cached(&text)?;
        let events = select.query_and_then(
            params![query.device, query.after.unwrap_or(0), query.limit],
            read,
        )?;
        let mut events: Vec<_> = events.collect::<Result<_>>()?;
        events.sort_by_key(|event| event.id);
        Ok(events)
    }
}

/// Creates the file for its owner alone, and locks it.
fn claim(path: &Path) -> Result<File> {
    if let Some(folder) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
    }
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    ensure!(file.try_lock().is_ok(), "another proxy is using it");
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::view::Kind;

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
    fn version_1_keeps_its_events_and_gains_ports() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("state.db");
        let old = Connection::open(&path)?;
        old.execute_batch(VERSION_1)?;
        old.execute_batch(&format!(
            "PRAGMA application_id = {APPLICATION}; PRAGMA user_version = 1;
            INSERT INTO events VALUES (7, '2026-01-01T00:00:00.000Z', NULL, 'notice', 'old');"
        ))?;
        drop(old);

        let mut store = Store::open(Some(&path))?;
        assert!(store.ports()?.is_empty());
        let last = BTreeSet::from(["eth2".to_owned(), "eth3".to_owned()]);
        for ports in [Some(&BTreeSet::from(["eth1".into()])), Some(&last), None] {
            store.commit([].iter(), ports, &mut [], u64::MAX)?;
        }
        drop(store);

        let store = Store::open(Some(&path))?;
        assert_eq!(store.ports()?, last);
        let query = Query {
            limit: 9,
            ..Query::default()
        };
        assert_eq!(store.events(&query)?[0].message, "old");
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
