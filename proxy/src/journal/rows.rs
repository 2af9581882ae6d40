//! The database's rows, and the statements that read and write them.
//!
//! The caller owns the transaction. A row that cannot be decoded counts as damage, and is never
//! skipped.

use std::collections::BTreeSet;

use anyhow::Result;
use bartizan_abi::identity::Key;
use bartizan_proxy_api::Event;
use rusqlite::{Connection, Params, Row, params};
use serde::{Deserialize, Serialize};

use super::schema::Lost;
use crate::device::PersistentState;

/// The most old events that one commit removes, beyond as many as it adds.
const PRUNE_STEP: i64 = 10_000;
/// How many events a [`Cursor`] reads at once.
const PAGE: u32 = 256;

/// One device's row.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    #[serde(with = "hex")]
    pub key: Key,
    #[serde(rename = "memory")]
    pub persistent: PersistentState,
}

/// Which events to read.
#[derive(Clone, Default)]
pub struct Query {
    pub device: Option<String>,
    /// The first ones after this, in place of the last ones.
    pub after: Option<i64>,
    /// Only those before this.
    pub before: Option<i64>,
    pub limit: u32,
}

/// A place in a run of events that is read a page at a time. Later events are not part of it.
#[derive(Clone, Default)]
pub struct Cursor {
    device: Option<String>,
    after: i64,
    pub(super) through: i64,
}

impl Query {
    fn parameters(&self) -> impl Params {
        let [after, before] = [self.after.unwrap_or(0), self.before.unwrap_or(i64::MAX)];
        (self.device.clone(), after, self.limit, before)
    }

    /// The statement, whose parameters are `device`, `after`, `limit` and `before`.
    fn select(&self, columns: &str) -> String {
        let device = if self.device.is_some() {
            "device = ?1"
        } else {
            "?1 IS NULL"
        };
        let order = if self.after.is_some() { "ASC" } else { "DESC" };
        format!(
            "SELECT {columns} FROM events WHERE {device} AND id > ?2 AND id < ?4 ORDER BY id {order} LIMIT ?3"
        )
    }
}

impl Cursor {
    /// The start of what `query` asks for.
    pub(super) fn new(connection: &Connection, query: Query) -> Result<Self> {
        let text = format!(
            "SELECT ifnull(min(id) - 1, 0), ifnull(max(id), 0) FROM ({})",
            query.select("id")
        );
        let (after, through) =
            connection.query_row(&text, query.parameters(), |row| row.try_into())?;
        Ok(Self {
            device: query.device,
            after,
            through,
        })
    }

    /// The start of all events up to the one numbered `last`.
    pub(super) fn through(last: i64) -> Self {
        Self {
            through: last,
            ..Self::default()
        }
    }

    /// The next page of events, unless this is at its end.
    pub(super) fn advance(&mut self, connection: &Connection) -> Result<Option<Vec<Event>>> {
        if self.after >= self.through {
            return Ok(None);
        }
        let mut events = events(
            connection,
            &Query {
                device: self.device.clone(),
                after: Some(self.after),
                before: None,
                limit: PAGE,
            },
        )?;
        events.retain(|event| event.id <= Some(self.through));
        self.after = (events.last().and_then(|event| event.id)).unwrap_or(self.through);
        Ok(Some(events))
    }
}

/// Oldest first.
pub fn events(connection: &Connection, query: &Query) -> Result<Vec<Event>> {
    let decode = |row: &Row<'_>| -> Result<Event> {
        let (id, time, device, kind, message, by): (_, String, _, String, _, _) = row.try_into()?;
        Ok(Event {
            id,
            time: time.try_into()?,
            device,
            kind: serde_json::from_value(kind.into())?,
            message,
            by,
        })
    };
    let read = |row: &Row<'_>| decode(row).map_err(|error| unreadable("an event", &error));
    let mut select =
        connection.prepare_cached(&query.select("id, time, device, kind, message, actor"))?;
    let events = select.query_and_then(query.parameters(), read)?;
    let mut events: Vec<_> = events.collect::<Result<_>>()?;
    events.sort_by_key(|event| event.id);
    Ok(events)
}

/// How many events `device` has, and how many of those come before the one numbered `id`.
pub fn count_events(connection: &Connection, device: &str, id: i64) -> Result<(u32, u32)> {
    let text = "SELECT count(*), count(*) FILTER (WHERE id < ?) FROM events WHERE device = ?";
    Ok(connection.query_row(text, params![id, device], |row| row.try_into())?)
}

/// The last event that the webhook has dealt with, if there is a webhook.
pub fn posted(connection: &Connection) -> Result<Option<i64>> {
    Ok(connection.query_row("SELECT through FROM webhook", [], |row| row.get(0))?)
}

pub fn set_posted(connection: &Connection, through: Option<i64>) -> Result<()> {
    connection.execute("UPDATE webhook SET through = ?", [through])?;
    Ok(())
}

/// The number of the last event, or 0.
pub fn last_event(connection: &Connection) -> Result<i64> {
    let text = "SELECT ifnull(max(id), 0) FROM events";
    Ok(connection.query_row(text, [], |row| row.get(0))?)
}

/// A row that cannot be read is an error, since it may hold a quarantine.
pub fn devices(connection: &Connection) -> Result<Vec<Stored>> {
    let decode = |row: &Row<'_>| -> Result<Stored> {
        let (name, key, memory): (String, String, String) = row.try_into()?;
        let key = hex::FromHex::from_hex(key)?;
        let persistent = serde_json::from_str(&memory)?;
        Ok(Stored {
            name,
            key,
            persistent,
        })
    };
    let read = |row: &Row<'_>| {
        decode(row).map_err(|error| {
            let name: String = row.get(0).unwrap_or_default();
            unreadable(&format!("the device {name:?}"), &error)
        })
    };
    let mut select = connection.prepare("SELECT name, key, memory FROM devices")?;
    select.query_and_then([], read)?.collect()
}

fn unreadable(what: &str, error: &anyhow::Error) -> anyhow::Error {
    Lost::damaged(format_args!("in its record of {what}: {error}")).into()
}

pub fn ports(connection: &Connection) -> Result<BTreeSet<String>> {
    let mut select = connection.prepare("SELECT name FROM ports")?;
    let names = select.query_map([], |row| row.get(0))?;
    Ok(names.collect::<Result<_, _>>()?)
}

/// Replaces any row with the device's name, and any with its key.
pub fn put_device(connection: &Connection, device: &Stored) -> Result<()> {
    let key = hex::encode(device.key);
    let memory = serde_json::to_string(&device.persistent)?;
    let mut replace =
        connection.prepare_cached("INSERT OR REPLACE INTO devices VALUES (?, ?, ?)")?;
    replace.execute(params![device.name, key, memory])?;
    Ok(())
}

pub fn set_ports(connection: &Connection, ports: &BTreeSet<String>) -> Result<()> {
    connection.execute("DELETE FROM ports", [])?;
    ports.iter().try_for_each(|name| add_port(connection, name))
}

pub fn add_port(connection: &Connection, name: &str) -> Result<()> {
    connection
        .prepare_cached("INSERT INTO ports VALUES (?)")?
        .execute([name])?;
    Ok(())
}

/// Returns the event's number, which is the next one unless it has its own.
pub fn add_event(connection: &Connection, event: &Event) -> Result<i64> {
    let time = event.time.to_string();
    let kind = event.kind.to_string();
    let mut insert = connection.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)")?;
    Ok(insert.insert(params![
        event.id,
        time,
        event.device,
        kind,
        event.message,
        event.by
    ])?)
}

/// Works towards keeping only the last `retention` events, now that these have been `added`.
pub fn prune(connection: &Connection, added: &[Event], retention: u64) -> Result<()> {
    let last = added.last().and_then(|event| event.id).unwrap_or(0);
    if let through @ 1.. = last.saturating_sub_unsigned(retention) {
        let step = PRUNE_STEP + added.len() as i64;
        connection.execute(
            "UPDATE retention SET through = max(through, min(?, through + ?))",
            [through, step],
        )?;
        connection.execute(
            "DELETE FROM events WHERE id <= (SELECT through FROM retention)",
            [],
        )?;
    }
    Ok(())
}
