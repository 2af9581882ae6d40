//! The database as a file: how it comes to be, and whether it is still the one that was opened.
//!
//! A database is made only where there is no trace of an earlier one. The trace is a marker beside
//! it, which is written once the database is whole and is never removed. Nothing needs the marker
//! in order to open a database, so the one file can be moved to another host.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use bartizan_files::{Draft, PRIVATE};

use super::notes::Notes;
use super::schema::{self, HEADER, Lost};

const MARKER: &str = "\
bartizan-proxy has had a database here. While this file exists, it takes a missing database for an
error. Remove both to start afresh, which ends every quarantine.
";

/// The database's file, locked against a second proxy.
pub struct StateFile {
    path: PathBuf,
    /// It stays open: closing any descriptor of the file would drop SQLite's own locks on it.
    file: File,
}

/// What a change by another program shows in. SQLite counts its commits in the header.
#[derive(Clone, PartialEq)]
pub struct Fingerprint {
    pub length: u64,
    pub header: [u8; HEADER],
    pub modified: SystemTime,
}

impl StateFile {
    /// Opens the file at `path`. At a first start it makes an empty database there, whole or not at
    /// all.
    pub fn claim(path: &Path) -> Result<Self> {
        let path = path::absolute(path)?;
        if !is_taken(&path)? {
            for trace in traces(&path) {
                ensure!(!is_taken(&trace)?, Lost::from("is missing"));
            }
            create(&path).context("cannot create it")?;
        }
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let file = File::options().read(true).write(true).open(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another proxy is using it"),
            locked => locked?,
        }
        let claimed = Self { path, file };
        let found = claimed.fingerprint()?;
        // SQLite would take an empty file for a new database.
        ensure!(found.length > 0, Lost::from("is empty"));
        claimed.remove_strange_journals(&found.header)?;
        Ok(claimed)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A backup has no journal, and only version 1 has a write-ahead log. Any other belongs to a
    /// database that this one has replaced, and SQLite would play it into this one.
    fn remove_strange_journals(&self, header: &[u8]) -> Result<()> {
        let [rollback, log, index] = journals(&self.path.canonicalize()?);
        let is_backup = schema::is_backup(header);
        let has_no_log = is_backup || schema::has_rollback_journal(header);
        for (journal, is_strange) in [
            (rollback, is_backup),
            (log, has_no_log),
            (index, has_no_log),
        ] {
            if is_strange && is_taken(&journal)? {
                fs::remove_file(&journal)
                    .with_context(|| format!("cannot remove {}", journal.display()))?;
            }
        }
        Ok(())
    }

    /// Leaves the marker, unless it is there.
    pub fn mark(&self) -> Result<()> {
        let marker = marker(&self.path);
        let write = || {
            if is_taken(&marker)? {
                return Ok(());
            }
            create_folder_of(&marker)?;
            bartizan_files::create(&marker, MARKER, PRIVATE)
        };
        write().with_context(|| format!("cannot create {}", marker.display()))
    }

    pub fn fingerprint(&self) -> io::Result<Fingerprint> {
        let metadata = self.file.metadata()?;
        let mut header = [0; HEADER];
        match self.file.read_exact_at(&mut header, 0) {
            // The length tells of that.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            read => read?,
        }
        Ok(Fingerprint {
            length: metadata.len(),
            header,
            modified: metadata.modified()?,
        })
    }

    /// Fails if the path no longer leads to this file.
    pub fn check_place(&self) -> Result<()> {
        let own = self.file.metadata()?;
        let fate = match self.path.metadata() {
            Ok(found) if (found.dev(), found.ino()) == (own.dev(), own.ino()) => return Ok(()),
            Ok(_) => "has been replaced",
            Err(error) if error.kind() == ErrorKind::NotFound => "has been deleted or moved",
            Err(error) => return Err(error.into()),
        };
        // The marker may have gone too, and the next start must not pass for a first one.
        match self.mark() {
            Ok(()) => bail!(Lost::from(fate)),
            Err(error) => bail!(Lost(format!("{fate} ({error:#})"))),
        }
    }
}

/// Where a proxy that stops without its database leaves what it held in memory.
pub fn rescue(path: &Path) -> PathBuf {
    path.with_added_extension("rescued")
}

/// What to do about a database at `path` that is lost, once no proxy runs.
pub fn remedy(path: &Path) -> String {
    let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
    let files = [path.to_owned()].into_iter().chain(traces(path));
    let notes = Notes::beside(path);
    let has_notes = notes.list().is_ok_and(|all| !all.is_empty());
    let files = files
        .filter(exists)
        .chain(has_notes.then(|| notes.path("*")));
    let files = Vec::from_iter(files.map(|file| file.display().to_string()));
    let rescued = Some(rescue(path)).filter(exists);
    let rescued = rescued.map(|file| format!(", such as {}", file.display()));
    format!(
        "No gate opens without it. Put a backup in its place{}. \
         Or, to start afresh and so end every quarantine, move away {}",
        rescued.unwrap_or_default(),
        files.join(" and ")
    )
}

fn create(path: &Path) -> Result<()> {
    create_folder_of(path)?;
    let draft = Draft::new(path, PRIVATE)?.stage()?;
    schema::close(schema::create(draft.path())?)?;
    match draft.create() {
        // Another proxy was quicker. The lock decides between the two.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => Ok(created?),
    }
}

fn create_folder_of(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Whether anything has that name, even a link to nothing.
fn is_taken(path: &Path) -> io::Result<bool> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        found => found.map(|_| true),
    }
}

/// Its name starts with a dot, so that `rm state.db*` and `rm *` spare it.
fn marker(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default();
    path.with_file_name(OsString::from_iter([".".as_ref(), name, ".used".as_ref()]))
}

/// SQLite's files beside a database. Version 1 kept a write-ahead log.
fn journals(path: &Path) -> [PathBuf; 3] {
    ["-journal", "-wal", "-shm"]
        .map(|suffix| OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into())
}

/// The files that show that there has been a database at `path`.
fn traces(path: &Path) -> impl Iterator<Item = PathBuf> {
    journals(path).into_iter().chain([marker(path)])
}
