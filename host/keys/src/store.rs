//! Changes to a folder of keys, made one at a time and wholly or not at all.
//!
//! A change is written under `DRAFT` and reaches the disk. Renaming that to `PENDING` commits
//! it, and its files are then moved into place. Whoever next locks the folder discards a draft and
//! finishes what is pending.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bartizan_files::{PRIVATE, sync_folder};
use bartizan_process::progress;

const DRAFT: &str = ".bartizan-draft";
const PENDING: &str = ".bartizan-pending";
/// With more files than this, as when a fleet is provisioned, one flush of the whole file system is
/// far quicker than one for each. With fewer it is slower, since it waits for others' writes too.
#[cfg(target_os = "linux")]
const FEW: usize = 256;

/// A locked folder, and a change to it that is yet to be made. Paths are relative to the folder.
pub struct Store {
    folder: PathBuf,
    lock: File,
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl Store {
    /// Locks `folder`, which is made for its owner alone if it is missing.
    pub fn create(folder: &Path) -> Result<Self> {
        bartizan_files::create_folder(folder, 0o700)
            .with_context(|| format!("cannot create the folder {}", folder.display()))?;
        Self::lock(folder)
    }

    /// Waits for any other command to be done with `folder`.
    pub fn lock(folder: &Path) -> Result<Self> {
        let name = folder.display();
        let lock = || {
            if !fs::metadata(folder)?.is_dir() {
                return Err(io::ErrorKind::NotADirectory.into());
            }
            let lock = File::open(folder)?;
            lock.lock().map(|()| lock)
        };
        let store = Self {
            folder: folder.to_owned(),
            lock: lock().with_context(|| format!("cannot open the folder {name}"))?,
            files: Vec::new(),
        };
        if folder.join(PENDING).exists() {
            progress("Finishing", format_args!("an interrupted change to {name}"));
            store.finish()?;
        }
        if folder.join(DRAFT).exists() {
            progress(
                "Discarding",
                format_args!("a change to {name} that never took effect"),
            );
            fs::remove_dir_all(folder.join(DRAFT)).context("cannot discard it")?;
        }
        Ok(store)
    }

    /// Refuses a path that is taken, even by a dangling link.
    pub fn require_free(&self, path: &Path) -> Result<()> {
        let path = self.folder.join(path);
        match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => bail!("cannot write {}: {error}", path.display()),
            Ok(_) => bail!("{} exists, and keys are never replaced", path.display()),
        }
    }

    /// Plans a file that must be new.
    pub fn add(&mut self, path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) -> Result<()> {
        self.require_free(path.as_ref())?;
        self.replace(path, contents);
        Ok(())
    }

    /// Plans a file that may take the place of another.
    pub fn replace(&mut self, path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) {
        self.files.push((path.as_ref().to_owned(), contents.into()));
    }

    /// Writes the planned files, for their owner's eyes only.
    pub fn commit(self) -> Result<()> {
        if let Err(error) = self.draft() {
            // The draft holds secrets, so it goes at once. Failing that, the next lock discards it.
            let _ = fs::remove_dir_all(self.folder.join(DRAFT));
            return Err(error)
                .with_context(|| format!("cannot write in {}", self.folder.display()));
        }
        self.finish()
    }

    /// Ends with the change pending.
    fn draft(&self) -> io::Result<()> {
        let draft = self.folder.join(DRAFT);
        private_folder(&draft)?;
        for (path, contents) in &self.files {
            let path = draft.join(path);
            private_folder(path.parent().unwrap_or(&draft))?;
            let mut options = OpenOptions::new();
            options.write(true).create_new(true).mode(PRIVATE);
            options.open(path)?.write_all(contents)?;
        }
        self.flush(&draft)?;
        fs::rename(draft, self.folder.join(PENDING))
    }

    /// Returns once every file and folder of the `draft` is on the disk.
    fn flush(&self, draft: &Path) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self.files.len() > FEW {
            return Ok(rustix::fs::syncfs(&self.lock)?);
        }
        let mut folders = BTreeSet::new();
        for (path, _) in &self.files {
            File::open(draft.join(path))?.sync_all()?;
            folders.extend(path.ancestors().skip(1));
        }
        folders
            .into_iter()
            .try_for_each(|folder| sync_folder(draft.join(folder)))
    }

    fn finish(&self) -> Result<()> {
        let pending = self.folder.join(PENDING);
        let moved = sync_folder(&self.folder).and_then(|()| merge(&pending, &self.folder));
        moved.with_context(|| {
            let pending = pending.display();
            format!("cannot move {pending} into place; the next `bartizan key` will try again")
        })
    }
}

/// Moves all that is in `from` into `to`. Folders go first, so that a key is there before the list
/// that names it, and an old key is put by before a new one takes its place.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let mut entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_cached_key(|entry| entry.path().is_file());
    for entry in entries {
        let source = entry.path();
        let target = to.join(entry.file_name());
        if target.is_dir() && source.is_dir() {
            merge(&source, &target)?
        } else {
            fs::rename(source, target)?
        }
    }
    sync_folder(to)?;
    fs::remove_dir(from)
}

fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drafted(folder: &Path) -> Result<()> {
        let mut store = Store::lock(folder)?;
        store.add("a/key", "one")?;
        store.add("b/key", "two")?;
        Ok(store.draft()?)
    }

    #[test]
    fn a_change_that_stops_after_its_commit_is_finished() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let folder = folder.path();
        drafted(folder)?;
        fs::rename(folder.join(PENDING).join("a"), folder.join("a"))?;
        Store::lock(folder)?;
        assert_eq!(fs::read(folder.join("a/key"))?, b"one");
        assert_eq!(fs::read(folder.join("b/key"))?, b"two");
        assert_eq!(fs::read_dir(folder)?.count(), 2);
        Ok(())
    }

    #[test]
    fn a_change_that_stops_before_its_commit_leaves_nothing() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let folder = folder.path();
        drafted(folder)?;
        fs::rename(folder.join(PENDING), folder.join(DRAFT))?;
        Store::lock(folder)?;
        assert_eq!(fs::read_dir(folder)?.count(), 0);
        Ok(())
    }
}
