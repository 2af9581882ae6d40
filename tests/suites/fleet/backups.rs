//! `bartizan-proxy backup`. `storage` has backups of a proxy whose database is failing.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use bartizan_harness::proxy::Proxy;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::assert_stands;
use crate::storage::{database, listing, move_to_new_host, small_fleet};

fn events(proxy: &Proxy) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(proxy.json("events --limit=10000")?)?)
}

#[test]
fn a_backup_opens_whole_on_a_new_host() -> Result<()> {
    let (mut proxy, _pump, _) = small_fleet("")?;
    assert_eq!(proxy.http("POST /api/v1/backup", "")?.0, 401);
    let contents = proxy.json("backup saved")?;
    let before = events(&proxy)?;
    assert_eq!(
        before.last().unwrap()["message"],
        "an operator asked for a backup"
    );
    assert_eq!(contents["events"], before.len());
    assert_eq!(contents["devices"], 3);
    assert_eq!(contents["quarantined"], 1);
    assert_stands(&proxy, "pump", "admitted", true);
    let saved = proxy.folder().join("saved");
    assert_eq!(saved.metadata()?.permissions().mode() & 0o777, 0o600);

    proxy.kill();
    move_to_new_host(&proxy, &saved)?;
    proxy.start()?;
    assert_stands(&proxy, "fan", "quarantined", false);
    assert!(events(&proxy)?.starts_with(&before));
    Ok(())
}

#[test]
fn a_backup_that_is_taken_during_changes_is_of_one_instant() -> Result<()> {
    let (proxy, _pump, _) = small_fleet("")?;
    let bearer = proxy.bearer()?;
    std::thread::scope(|scope| {
        let backups = scope.spawn(|| {
            (0..5).try_for_each(|number| proxy.run(&format!("backup {number}")).map(drop))
        });
        for action in ["release", "quarantine"].iter().cycle() {
            assert_eq!(
                proxy
                    .http(&format!("POST /api/v1/devices/fan/{action}"), &bearer)?
                    .0,
                200
            );
            if backups.is_finished() {
                break;
            }
        }
        backups.join().unwrap()
    })?;
    for number in 0..5 {
        let backup = rusqlite::Connection::open(proxy.folder().join(number.to_string()))?;
        let agrees =
            "SELECT (SELECT memory ->> 'quarantine' IS NOT NULL FROM devices WHERE name = 'fan')
            = (SELECT kind = 'quarantined' FROM events WHERE device = 'fan' ORDER BY id DESC)
            AND (SELECT count(*) = max(id) FROM events)";
        assert!(backup.query_row(agrees, [], |row| row.get::<_, bool>(0))?);
    }
    Ok(())
}

#[test]
fn a_backup_replaces_only_a_backup_and_never_a_database_in_use() -> Result<()> {
    let (mut proxy, _pump, _) = small_fleet("")?;
    let folder = proxy.folder().to_owned();
    fs::write(folder.join("notes"), "precious")?;
    fs::copy(database(&proxy), folder.join("copy"))?;
    symlink("state/db", folder.join("link"))?;
    let before = listing(&folder)?;
    for (arguments, cause) in [
        ("notes", "--force"),
        ("copy", "--force"),
        ("state/db --force", "a running proxy has it"),
        ("link --force", "a running proxy has it"),
        ("state --force", "not a regular file"),
        ("absent/saved", "cannot write the backup absent/saved"),
    ] {
        let error = proxy.run(&format!("backup {arguments}")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(fs::read_to_string(folder.join("notes"))?, "precious");
    assert_eq!(listing(&folder)?, before);

    proxy.run("backup notes --force")?;
    proxy.run("quarantine valve")?;
    assert_eq!(proxy.json("backup notes")?["quarantined"], 2);

    // Once a proxy has used it, it is a database and no longer a backup.
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    fs::rename(folder.join("notes"), database(&proxy))?;
    proxy.start()?;
    fs::copy(database(&proxy), folder.join("used"))?;
    assert!(proxy.run("backup used").is_err());
    Ok(())
}

#[test]
fn a_journal_of_the_old_database_is_not_played_into_a_restored_backup() -> Result<()> {
    let (mut proxy, _pump, _) = small_fleet("")?;
    let path = database(&proxy);
    let older = fs::read(&path)?;
    proxy.run("quarantine valve")?;
    proxy.run("backup saved")?;
    proxy.kill();

    // What a kill in the middle of a commit leaves: a journal of the pages as they were.
    fs::write(&path, older)?;
    let interrupted = rusqlite::Connection::open(&path)?;
    interrupted.execute_batch("BEGIN; DELETE FROM devices")?;
    interrupted.cache_flush()?;
    let journal = fs::read(path.with_file_name("db-journal"))?;
    drop(interrupted);
    fs::write(path.with_file_name("db-journal"), journal)?;

    fs::copy(proxy.folder().join("saved"), &path)?;
    proxy.start()?;
    assert_stands(&proxy, "valve", "quarantined", false);
    Ok(())
}
