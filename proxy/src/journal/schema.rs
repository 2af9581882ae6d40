//! The database's format: its tables, its versions, and how to tell that a file is not whole.
//!
//! It has a rollback journal, not a write-ahead log. So between commits the one file is the whole
//! state, however the proxy ends. That costs a few more syncs for each commit, and a commit takes
//! in every change that has come since the last.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags};

/// The version of the schema, in `PRAGMA user_version`.
pub const VERSION: i32 = MIGRATIONS.len() as i32;
/// The length of SQLite's header, and where three of its fields are. See "The Database Header"
/// in SQLite's "Database File Format".
pub const HEADER: usize = 100;
const WRITE_VERSION_AT: usize = 18;
const COMMITS_AT: usize = 24;
const APPLICATION_AT: usize = 68;

const APPLICATION: i32 = i32::from_be_bytes(*b"BZPX");
/// The application's ID in a backup, until a proxy opens it.
const BACKUP: i32 = i32::from_be_bytes(*b"BZPB");

/// Each step takes the schema from the version that is its index to the next. A released step never
/// changes.
const MIGRATIONS: [&str; 5] = [VERSION_1, VERSION_2, VERSION_3, VERSION_4, VERSION_5];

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

const VERSION_3: &str = "CREATE TABLE lists (id TEXT PRIMARY KEY, contents TEXT NOT NULL) STRICT;";

/// A device's state may have `update`, which an earlier proxy would take for damage.
const VERSION_4: &str = "";

const VERSION_5: &str = "
    ALTER TABLE events ADD COLUMN actor TEXT;
    CREATE TABLE webhook (through INTEGER) STRICT;
    INSERT INTO webhook VALUES (NULL);";

/// The database cannot be trusted to hold every quarantine. The text follows "the database".
#[derive(Clone, Debug, thiserror::Error)]
#[error("it {0}")]
pub struct Lost(pub String);

impl From<&str> for Lost {
    fn from(fate: &str) -> Self {
        Self(fate.to_owned())
    }
}

impl Lost {
    pub fn damaged(how: impl std::fmt::Display) -> Self {
        Self(format!(
            "is damaged ({})",
            how.to_string().replace('\n', " ")
        ))
    }

    /// What `error` says of the file's contents. A full or busy disk says nothing of them.
    pub fn behind(error: &anyhow::Error) -> Option<Self> {
        let Some(cause) = error.downcast_ref::<rusqlite::Error>() else {
            return error.downcast_ref().cloned();
        };
        let is_damage = matches!(
            cause.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        );
        is_damage.then(|| Self::damaged(cause))
    }
}

/// Whether a file that starts with `header` is a backup that no proxy has opened.
pub fn is_backup(header: &[u8]) -> bool {
    has_application(header, BACKUP)
}

/// Whether it is a proxy's database that keeps no write-ahead log.
pub fn has_rollback_journal(header: &[u8]) -> bool {
    has_application(header, APPLICATION) && header[WRITE_VERSION_AT] == 1
}

/// How many commits the file has had, modulo 2^32.
pub fn commits(header: &[u8; HEADER]) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|index| header[COMMITS_AT + index]))
}

fn has_application(header: &[u8], application: i32) -> bool {
    let found = header.get(APPLICATION_AT..APPLICATION_AT + 4);
    header.starts_with(b"SQLite format 3\0") && found == Some(&application.to_be_bytes())
}

pub fn mark_backup(connection: &Connection) -> Result<()> {
    Ok(connection.pragma_update(None, "application_id", BACKUP)?)
}

pub fn in_memory() -> Result<Connection> {
    let connection = Connection::open_in_memory()?;
    migrate(&connection, 0)?;
    Ok(connection)
}

/// Makes a database of the empty file at `draft`. Nobody else knows of that file, and a failure
/// discards it, so it needs neither locks nor a journal.
pub fn create(draft: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
    let connection =
        Connection::open_with_flags_and_vfs(std::path::absolute(draft)?, flags, "unix-none")?;
    connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = FULL;")?;
    migrate(&connection, 0)?;
    Ok(connection)
}

/// Opens the database at the absolute `path`, checks every page, and brings it to this version.
pub fn open(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    let number = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let application = number("application_id")?;
    let version = number("user_version")?;
    match (application, version) {
        (APPLICATION | BACKUP, 1..=VERSION) => {}
        (APPLICATION | BACKUP, _) => {
            bail!("it has version {version}, and this proxy reads up to {VERSION}")
        }
        // So is a young version 1 that has been parted from its write-ahead log.
        (0, 0) if number("schema_version")? == 0 => bail!(Lost::from("is empty")),
        _ => bail!("it is another program's database"),
    }
    verify(&connection)?;

    // This takes in version 1's write-ahead log, and removes it.
    let mode: String =
        connection.query_row("PRAGMA journal_mode = DELETE", [], |row| row.get(0))?;
    ensure!(mode == "delete", "its journal stays in the mode {mode:?}");
    // A commit is the journal's removal, and EXTRA syncs that too.
    connection.pragma_update(None, "synchronous", "EXTRA")?;
    check_length(&connection, path.metadata()?.len())?;
    if application == BACKUP {
        // A commit of its own, of one page: a file that is marked as a backup never needs a
        // journal.
        connection.pragma_update(None, "application_id", APPLICATION)?;
    }
    if version < VERSION {
        migrate(&connection, version)?;
    }
    Ok(connection)
}

fn migrate(connection: &Connection, from: i32) -> Result<()> {
    let change = connection.unchecked_transaction()?;
    for step in &MIGRATIONS[from as usize..] {
        change.execute_batch(step)?;
    }
    change.pragma_update(None, "application_id", APPLICATION)?;
    change.pragma_update(None, "user_version", VERSION)?;
    Ok(change.commit()?)
}

/// Reads every page from the disk, and checks its structure.
pub fn verify(connection: &Connection) -> Result<()> {
    forget_pages(connection)?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", Lost::damaged(verdict));
    Ok(())
}

/// Empties SQLite's cache, so that what is read next comes from the file.
pub fn forget_pages(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch("PRAGMA shrink_memory")?)
}

/// SQLite fills a last page that is cut short with zeros, and says nothing.
fn check_length(connection: &Connection, length: u64) -> Result<()> {
    let page: u32 = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
    ensure!(
        length.is_multiple_of(page.into()),
        Lost::damaged("it ends in the middle of a page")
    );
    Ok(())
}

/// Dropping a connection would hide an error.
pub fn close(connection: Connection) -> Result<()> {
    connection.close().map_err(|(_, error)| error.into())
}
