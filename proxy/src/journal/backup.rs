//! Backups: the whole state at one instant, as a database that a proxy opens.
//!
//! A proxy sends a [`Snapshot`] as [`Line`]s, and a [`Backup`] makes the file from them. Devices
//! and ports come from the proxy's memory and events never change, so a backup takes no space on
//! the proxy's disk, holds up no commit, and has every quarantine even if the database is lost.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bartizan_files::{Draft, PRIVATE, Staged};
use bartizan_proxy_api::{Event, Kind};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::lists;
use super::rows::{self, Cursor, Stored};
use super::schema::{self, HEADER, Lost, VERSION};

/// The state at one instant, with the changes that were still waiting for the disk.
pub(crate) struct Snapshot {
    /// A later one replaces any earlier one with its name or key.
    pub(super) devices: Vec<Arc<Stored>>,
    pub(super) ports: BTreeSet<String>,
    pub(super) stored_events: Cursor,
    pub(super) waiting_events: Vec<Event>,
}

/// One part of a backup on its way. The first is the version, and the last is the end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Line {
    /// The schema's.
    Version(i32),
    Device(Box<Stored>),
    /// An allow-list's ID and contents.
    List(String, String),
    Port(String),
    Event(Event),
    /// Why some stored events are left out.
    Gap(String),
    End,
}

/// Where a [`Snapshot`] reads its stored events, and puts its lines.
pub(crate) trait BackupChannel {
    fn next_events(&mut self, cursor: &mut Cursor) -> Result<Option<Vec<Event>>>;
    fn deliver(&mut self, line: Line) -> Result<()>;
}

impl Snapshot {
    pub(crate) fn send(mut self, channel: &mut impl BackupChannel) -> Result<()> {
        channel.deliver(Line::Version(VERSION))?;
        for edition in lists::named_by(self.devices.iter().map(Arc::as_ref)) {
            channel.deliver(Line::List(hex::encode(edition.id()), edition.encode()))?;
        }
        for device in self.devices {
            channel.deliver(Line::Device(Box::new(Stored::clone(&device))))?;
        }
        for port in self.ports {
            channel.deliver(Line::Port(port))?;
        }
        let gap = loop {
            let events = match channel.next_events(&mut self.stored_events) {
                Ok(Some(events)) => events,
                Ok(None) => break None,
                // The quarantines matter more than the log does.
                Err(error) => break Some(error.downcast::<Lost>()?),
            };
            for event in events {
                channel.deliver(Line::Event(event))?;
            }
        };
        if let Some(Lost(fate)) = gap {
            let gap = format!("earlier events are missing, since the database {fate}");
            self.waiting_events
                .push(Event::new(None, Kind::Service, &gap));
            channel.deliver(Line::Gap(gap))?;
        }
        for (id, mut event) in (self.stored_events.through + 1..).zip(self.waiting_events) {
            event.id = Some(id);
            channel.deliver(Line::Event(event))?;
        }
        channel.deliver(Line::End)
    }
}

/// What a backup holds.
#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    /// How many devices it remembers.
    pub devices: i64,
    /// How many of them are in quarantine.
    pub quarantined: i64,
    /// How many events it has.
    pub events: i64,
    /// Why it lacks some events, if it does.
    pub gap: Option<String>,
}

#[derive(PartialEq)]
enum Stage {
    Start,
    Rows,
    End,
}

/// What a new backup may take the place of. That is never a database that is in use.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replace {
    /// An earlier backup, unless the new one lacks events.
    BackupIfWhole,
    Backup,
    AnyFile,
}

/// A backup that is being written. Dropping it leaves its destination as it was.
pub(crate) struct Backup {
    connection: Connection,
    draft: Staged,
    destination: PathBuf,
    replace: Replace,
    stage: Stage,
    gap: Option<String>,
}

impl Backup {
    /// Starts one that is to be at `destination`.
    pub(crate) fn new(destination: &Path, replace: Replace) -> Result<Self> {
        claim(destination, replace)?;
        let draft = Draft::following_links(destination, PRIVATE)?.stage()?;
        let connection = schema::create(draft.path())?;
        connection.execute_batch("BEGIN")?;
        Ok(Self {
            connection,
            draft,
            destination: destination.to_owned(),
            replace,
            stage: Stage::Start,
            gap: None,
        })
    }

    pub(crate) fn add(&mut self, line: Line) -> Result<()> {
        match (&self.stage, line) {
            (Stage::Start, Line::Version(VERSION)) => self.stage = Stage::Rows,
            (Stage::Start, Line::Version(version)) => bail!(
                "the proxy's database has version {version}, and this program writes {VERSION}; \
                 use the proxy's own program"
            ),
            (Stage::Rows, Line::Device(device)) => rows::put_device(&self.connection, &device)?,
            (Stage::Rows, Line::List(id, contents)) => {
                lists::add(&self.connection, &id, &contents)?
            }
            (Stage::Rows, Line::Port(name)) => rows::add_port(&self.connection, &name)?,
            (Stage::Rows, Line::Event(event)) => {
                rows::add_event(&self.connection, &event)?;
            }
            (Stage::Rows, Line::Gap(why)) => self.gap = Some(why),
            (Stage::Rows, Line::End) => self.stage = Stage::End,
            _ => bail!("the answer is not a proxy's"),
        }
        Ok(())
    }

    /// Puts it in place, if it is whole.
    pub(crate) fn finish(self) -> Result<Contents> {
        ensure!(self.stage == Stage::End, "the proxy's answer broke off");
        let connection = self.connection;
        connection.execute(
            "UPDATE retention SET through = (SELECT ifnull(min(id) - 1, 0) FROM events)",
            [],
        )?;
        schema::mark_backup(&connection)?;
        connection.execute_batch("COMMIT")?;
        let counts = "SELECT count(*), count(memory ->> 'quarantine'), (SELECT count(*) FROM events) FROM devices";
        let (devices, quarantined, events) =
            connection.query_row(counts, [], |row| row.try_into())?;
        schema::close(connection)?;

        // Much may have happened at the destination since the start.
        match claim(&self.destination, self.replace)? {
            Some(_) if self.gap.is_some() && self.replace == Replace::BackupIfWhole => bail!(
                "the backup there has events that this one would lack, since the database is lost; \
                 choose another name, or have --force replace it"
            ),
            Some(_lock) => self.draft.replace()?,
            None => self.draft.create()?,
        }
        Ok(Contents {
            devices,
            quarantined,
            events,
            gap: self.gap,
        })
    }
}

/// Fails unless `path` may be replaced. Returns the file there, locked so that no proxy opens it.
fn claim(path: &Path, replace: Replace) -> Result<Option<File>> {
    let file = match bartizan_files::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => bail!("a running proxy has it as its database"),
        locked => locked.context("cannot tell whether a proxy is using it")?,
    }
    let mut header = Vec::new();
    (&file).take(HEADER as u64).read_to_end(&mut header)?;
    ensure!(
        replace == Replace::AnyFile || schema::is_backup(&header),
        "it exists and is not a backup; choose another name, or have --force replace it"
    );
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_answer_that_breaks_off_or_has_another_version_leaves_the_last_backup() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("backup");
        let write = |lines: Vec<Line>| {
            let mut backup = Backup::new(&path, Replace::BackupIfWhole)?;
            lines.into_iter().try_for_each(|line| backup.add(line))?;
            backup.finish()
        };
        write(vec![Line::Version(VERSION), Line::End])?;
        let before = fs::read(&path)?;
        for (lines, cause) in [
            (
                vec![Line::Version(VERSION), Line::Port("eth1".into())],
                "broke off",
            ),
            (vec![Line::Version(99), Line::End], "version 99"),
            (vec![Line::End], "not a proxy's"),
        ] {
            let error = write(lines).err().context("it was taken")?.to_string();
            assert!(error.contains(cause), "{error}");
            assert!(fs::read(&path)? == before);
            assert_eq!(fs::read_dir(&folder)?.count(), 1);
        }
        Ok(())
    }
}
