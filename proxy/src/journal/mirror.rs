//! A copy in memory of all that the database holds, but for the events. A backup is made from it,
//! and the file is audited against it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use bartizan_abi::identity::Key;
use rusqlite::Connection;

use super::backup::Snapshot;
use super::lists;
use super::rows::{self, Cursor, Stored};

#[derive(Default)]
pub struct Mirror {
    by_name: HashMap<String, Arc<Stored>>,
    by_key: HashMap<Key, Arc<Stored>>,
    pub ports: BTreeSet<String>,
    pub last_event: i64,
}

impl Mirror {
    pub fn of(connection: &Connection) -> Result<Self> {
        let mut mirror = Self {
            ports: rows::ports(connection)?,
            last_event: rows::last_event(connection)?,
            ..Self::default()
        };
        for device in lists::devices(connection)? {
            mirror.put(device);
        }
        Ok(mirror)
    }

    /// As [`rows::put_device`].
    pub fn put(&mut self, device: Stored) {
        let device = Arc::new(device);
        if let Some(old) = self.by_name.remove(&device.name) {
            self.by_key.remove(&old.key);
        }
        if let Some(old) = self.by_key.insert(device.key, device.clone()) {
            self.by_name.remove(&old.name);
        }
        self.by_name.insert(device.name.clone(), device);
    }

    /// Whether the database holds just what this does.
    pub fn matches(&self, connection: &Connection) -> Result<bool> {
        let devices = rows::devices(connection)?;
        for device in &devices {
            let own = self.by_name.get(&device.name).map(Arc::as_ref);
            if serde_json::to_vec(&own)? != serde_json::to_vec(device)? {
                return Ok(false);
            }
        }
        Ok(devices.len() == self.by_name.len()
            && rows::ports(connection)? == self.ports
            && rows::last_event(connection)? == self.last_event)
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            devices: self.by_name.values().cloned().collect(),
            ports: self.ports.clone(),
            stored_events: Cursor::through(self.last_event),
            waiting_events: Vec::new(),
        }
    }
}
