//! Notes of quarantines that the database may lack, so that no restart forgets one.
//!
//! While the database fails, each such quarantine has a file beside it. The next start applies them
//! to whatever database it finds, even an older copy, and they go after the next commit.
//!
//! A file's name is enough: it has the device's key and name. So a note can be made on a disk that
//! has no block left. Its contents, if there was room, are the quarantine's JSON.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bartizan_abi::identity::Key;
use bartizan_files::PRIVATE;
use bartizan_proxy_api::Moment;

use super::rows::Stored;
use crate::device::{PersistentState, Quarantine};

const MAX_FILE: u64 = 1 << 20;

/// The notes of one database.
pub struct Notes {
    folder: PathBuf,
    /// It starts with a dot, so that `rm state.db*` and `rm *` spare them.
    prefix: OsString,
}

impl Notes {
    pub fn beside(database: &Path) -> Self {
        let name = database.file_name().unwrap_or_default();
        Self {
            folder: database.parent().unwrap_or(database).to_owned(),
            prefix: OsString::from_iter([".".as_ref(), name, ".quarantine.".as_ref()]),
        }
    }

    /// The path of the note whose name ends in `suffix`.
    pub fn path(&self, suffix: &str) -> PathBuf {
        let mut name = self.prefix.clone();
        name.push(suffix);
        self.folder.join(name)
    }

    /// How the name of each note ends.
    pub fn list(&self) -> io::Result<Vec<String>> {
        let mut suffixes = Vec::new();
        // The parent of a bare name is empty.
        for entry in fs::read_dir(self.folder.join("."))? {
            let name = entry?.file_name();
            if let Some(suffix) = name
                .as_encoded_bytes()
                .strip_prefix(self.prefix.as_encoded_bytes())
            {
                suffixes.push(String::from_utf8_lossy(suffix).into_owned());
            }
        }
        Ok(suffixes)
    }

    /// Sees to it that each of these `devices` that is in quarantine has a note on the disk.
    pub fn write<'a>(&self, devices: impl Iterator<Item = &'a Stored>) -> Result<()> {
        let mut has_written = false;
        for device in devices {
            let Some(quarantine) = &device.persistent.quarantine else {
                continue;
            };
            let path = self.path(&format!("{}.{}", hex::encode(device.key), device.name));
            let contents = serde_json::to_vec(quarantine)?;
            if bartizan_files::read(&path, MAX_FILE).is_ok_and(|found| found == contents) {
                continue;
            }
            // An atomic write would leave nothing at all on a full disk.
            let mut options = File::options();
            options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(PRIVATE);
            let mut file = options
                .open(&path)
                .with_context(|| format!("cannot create {}", path.display()))?;
            // The note counts without its contents, and the next call tries them again.
            let _ = file.write_all(&contents).and_then(|()| file.sync_all());
            has_written = true;
        }
        if has_written {
            self.sync()?;
        }
        Ok(())
    }

    /// The rows that have to replace some of the `stored` ones, so that every note is in force.
    pub fn restore(&self, stored: &[Stored]) -> Result<Vec<Stored>> {
        let mut restored = Vec::new();
        for suffix in self.list().context("cannot list its folder")? {
            let path = self.path(&suffix);
            let unreadable =
                || format!("cannot read the note of a quarantine in {}", path.display());
            let (key, name) = suffix.split_once('.').with_context(unreadable)?;
            let key: Key = hex::FromHex::from_hex(key).with_context(unreadable)?;
            let contents = bartizan_files::read(&path, MAX_FILE).with_context(unreadable)?;
            let quarantine = serde_json::from_slice(&contents).unwrap_or_else(|_| unexplained());

            let row = stored.iter().find(|row| row.key == key);
            let mut persistent =
                row.map_or_else(PersistentState::default, |row| row.persistent.clone());
            if persistent.restore_quarantine(quarantine) {
                let name = name.to_owned();
                restored.push(Stored {
                    name,
                    key,
                    persistent,
                });
            }
        }
        Ok(restored)
    }

    /// Removes them all. The database must hold every quarantine by then.
    pub fn clear(&self) -> Result<()> {
        let suffixes = self.list()?;
        for suffix in &suffixes {
            fs::remove_file(self.path(suffix))?;
        }
        if !suffixes.is_empty() {
            self.sync()?;
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let synced = File::open(&self.folder).and_then(|folder| folder.sync_all());
        synced.with_context(|| format!("cannot sync {}", self.folder.display()))
    }
}

/// What a note without its contents stands for. An operator may have ordered it, so it holds in
/// report-only mode too.
fn unexplained() -> Quarantine {
    Quarantine {
        since: Moment::now(),
        cause: "the cause could not be stored; the log of the last proxy has it".into(),
        is_ordered: true,
    }
}
