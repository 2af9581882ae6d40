//! The table of allow-lists, which the devices' rows name by their IDs.
//!
//! A list is stored in the same transaction as the first row that names it, so one that is missing
//! is damage. One that no row names any more goes when the next new one comes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bartizan_abi::measure::Digest;
use bartizan_attestation::Edition;
use rusqlite::{Connection, OptionalExtension};

use super::rows::{self, Stored};
use super::schema::Lost;

/// The lists that `devices` name, each once.
pub fn named_by<'a>(devices: impl Iterator<Item = &'a Stored>) -> Vec<Arc<Edition>> {
    let editions = devices.flat_map(|device| device.persistent.lists.editions());
    let by_id: HashMap<_, _> = editions.map(|edition| (edition.id(), edition)).collect();
    by_id.into_values().cloned().collect()
}

/// Every device, with the contents of its lists.
pub fn devices(connection: &Connection) -> Result<Vec<Stored>> {
    let mut devices = rows::devices(connection)?;
    let mut known: HashMap<Digest, Arc<Edition>> = HashMap::new();
    let mut find = |id| -> Result<_> {
        if let Some(edition) = known.get(&id) {
            return Ok(edition.clone());
        }
        let edition = Arc::new(read(connection, id)?);
        known.insert(id, edition.clone());
        Ok(edition)
    };
    for device in &mut devices {
        device.persistent.lists.resolve(&mut find)?;
    }
    Ok(devices)
}

fn read(connection: &Connection, id: Digest) -> Result<Edition> {
    let name = hex::encode(id);
    let select = "SELECT CAST(contents AS BLOB) FROM lists WHERE id = ?";
    let contents: Option<Vec<u8>> = connection
        .query_row(select, [&name], |row| row.get(0))
        .optional()?;
    let contents = contents.ok_or_else(|| Lost::damaged(format!("it lacks the list {name}")))?;
    let edition = Edition::decode(id, &String::from_utf8_lossy(&contents));
    Ok(edition.map_err(|error| Lost::damaged(format!("in the list {name}: {error}")))?)
}

/// Stores the lists that are new with `devices`, whose rows have just been written.
pub fn follow<'a>(
    connection: &Connection,
    devices: impl Iterator<Item = &'a Stored>,
) -> Result<()> {
    let mut has_added = false;
    for edition in named_by(devices) {
        let id = hex::encode(edition.id());
        let mut select = connection.prepare_cached("SELECT 1 FROM lists WHERE id = ?")?;
        if !select.exists([&id])? {
            add(connection, &id, &edition.encode())?;
            has_added = true;
        }
    }
    // This reads every device's row, so it is not for each commit.
    if has_added {
        let named = "SELECT value ->> 'id' FROM devices, json_each(memory, '$.lists')";
        connection.execute(&format!("DELETE FROM lists WHERE id NOT IN ({named})"), [])?;
    }
    Ok(())
}

pub fn add(connection: &Connection, id: &str, contents: &str) -> Result<()> {
    connection.execute("INSERT INTO lists VALUES (?, ?)", [id, contents])?;
    Ok(())
}
