//! The folder of fetched files, which several processes share.
//!
//! An entry is a folder that is filled under another name and then renamed, so one that exists is
//! complete, and it never changes afterwards.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bartizan_workspace::cache_dir;

/// The entry called `name`, if it has been made.
pub fn existing(name: &str) -> Result<Option<PathBuf>> {
    Ok(Some(cache_dir()?.join(name)).filter(|entry| entry.is_dir()))
}

/// The entry called `name`. If there is none yet, `fill` makes it from an empty folder.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    entry_in(&cache_dir()?, name, fill)
}

/// Waits for the lock called `name`, which is held until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    lock_in(&cache_dir()?, name)
}

fn entry_in(root: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let entry = root.join(name);
    if entry.is_dir() {
        return Ok(entry);
    }
    let _lock = lock_in(root, name)?;
    if !entry.is_dir() {
        let partial = root.join(format!("{name}.partial"));
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        fill(&partial)?;
        fs::rename(&partial, &entry)?;
    }
    Ok(entry)
}

fn lock_in(root: &Path, name: &str) -> Result<File> {
    let locks = root.join("locks");
    let file = fs::create_dir_all(&locks)
        .and_then(|()| File::create(locks.join(name)))
        .with_context(|| {
            format!(
                "cannot write to the cache {}; set BARTIZAN_CACHE to move it",
                root.display()
            )
        })?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            eprintln!("    Blocking waiting for another fetch ({name})");
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn an_entry_is_made_once_however_many_ask() {
        let root = tempfile::tempdir().unwrap();
        let fills = AtomicUsize::new(0);
        let fill = |folder: &Path| {
            fills.fetch_add(1, Ordering::Relaxed);
            let rival = File::open(root.path().join("locks/thing"))?.try_lock();
            assert!(matches!(rival, Err(TryLockError::WouldBlock)));
            Ok(fs::write(folder.join("file"), vec![7; 1 << 20])?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = entry_in(root.path(), "thing", fill).unwrap();
                    assert_eq!(fs::read(entry.join("file")).unwrap().len(), 1 << 20);
                });
            }
        });
        assert_eq!(fills.into_inner(), 1);
    }

    #[test]
    fn a_failed_fetch_leaves_nothing_for_the_next() {
        let root = tempfile::tempdir().unwrap();
        let failed = entry_in(root.path(), "thing", |folder| {
            fs::write(folder.join("half"), "")?;
            anyhow::bail!("the network went away")
        });
        assert!(failed.is_err());
        let entry = entry_in(root.path(), "thing", |folder| {
            Ok(fs::write(folder.join("whole"), "")?)
        })
        .unwrap();
        assert!(entry.join("whole").exists() && !entry.join("half").exists());
    }
}
