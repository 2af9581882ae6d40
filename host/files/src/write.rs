//! Atomic writes. Whatever stops the program or the machine, a path holds what it held before or
//! the whole of the new file.
//!
//! A draft is written in its destination's folder, and synced. It is then renamed into place, and
//! the folder is synced. Where Linux has `O_TMPFILE`, a draft has no name until it is whole, so a
//! kill leaves nothing of it. It does have one just before its rename, and all along on FAT, NFS
//! and macOS. Its writer holds a lock on it, so the next draft in that folder can tell an orphan,
//! and removes it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::read::{open, require_regular};

/// The mode of a file that holds a secret.
pub const PRIVATE: u32 = 0o600;
/// The mode of any other file. The umask narrows it.
pub const SHARED: u32 = 0o666;

/// How a draft's name starts.
const PREFIX: &str = ".bartizan-unfinished-";

/// Writes a file, in place of any that is there. A link is followed, and stays.
pub fn replace(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let draft = Draft::following_links(path, mode)?;
    draft.file().write_all(bytes.as_ref())?;
    draft.stage()?.replace()
}

/// Writes a file that must be new. A name that is taken, even by a dangling link, is
/// [`ErrorKind::AlreadyExists`].
pub fn create(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let draft = Draft::new(path, mode)?;
    draft.file().write_all(bytes.as_ref())?;
    draft.stage()?.create()
}

/// Makes a folder and any that are missing above it, with `mode` less the umask, and returns once
/// they are on the disk.
pub fn create_folder(path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    let path = path.as_ref();
    let is_missing = |folder: &&Path| *folder != Path::new("") && !folder.exists();
    let missing = Vec::from_iter(path.ancestors().take_while(is_missing));
    (fs::DirBuilder::new().recursive(true).mode(mode)).create(path)?;
    (missing.into_iter().map(folder_of)).try_for_each(sync_folder)
}

/// Removes a file, if it is there, and returns once the disk has forgotten it.
pub fn remove(path: impl AsRef<Path>) -> io::Result<()> {
    match fs::remove_file(&path) {
        Ok(()) => sync_folder(folder_of(path.as_ref())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// Returns once the names in `folder` are on the disk.
pub fn sync_folder(folder: impl AsRef<Path>) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some file systems, such as SMB shares, have no such operation.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

/// A file that is being written. Dropping it leaves nothing behind.
pub struct Draft {
    /// It comes first so that the name goes before the lock does.
    name: Option<TempPath>,
    file: File,
    destination: PathBuf,
}

impl Draft {
    /// Starts a file that is to have the name `path`, and `mode` less the umask. If that name is a
    /// link, it is the link that would be replaced.
    pub fn new(path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let destination = path.as_ref().to_owned();
        let folder = folder_of(&destination);
        remove_orphans(folder)?;
        match unnamed::open(folder, mode)? {
            Some(file) => {
                file.lock()?;
                Ok(Self {
                    name: None,
                    file,
                    destination,
                })
            }
            None => Self::named(destination, mode),
        }
    }

    /// Starts a file that is to replace what `path` leads to, which is a regular file or nothing.
    pub fn following_links(path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let path = path.as_ref();
        match path.metadata() {
            Ok(metadata) => {
                require_regular(&metadata)?;
                Self::new(path.canonicalize()?, mode)
            }
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            Err(_) if path.is_symlink() => Err(io::Error::other("it is a link to nothing")),
            Err(_) => Self::new(path, mode),
        }
    }

    fn named(destination: PathBuf, mode: u32) -> io::Result<Self> {
        let create = |path: &Path| {
            let mut options = File::options();
            let file = options.write(true).create_new(true).mode(mode).open(path)?;
            file.lock()?;
            if file.metadata()?.nlink() == 0 {
                // It was taken for an orphan before it was locked. This error asks for another
                // name.
                return Err(ErrorKind::AlreadyExists.into());
            }
            Ok(file)
        };
        let (file, name) = with_fresh_name(&destination, create)?;
        Ok(Self {
            name: Some(name),
            file,
            destination,
        })
    }

    /// The name that it is to have.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Returns once what has been written is on the disk. [`Self::stage`] does that too, but
    /// whoever has several drafts syncs them all first, so that none has a name while another is
    /// flushed.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Does all that a full disk could refuse, and leaves only the rename.
    pub fn stage(self) -> io::Result<Staged> {
        self.sync()?;
        let name = match self.name {
            Some(name) => name,
            None => with_fresh_name(&self.destination, |path| unnamed::link(&self.file, path))?.1,
        };
        Ok(Staged {
            name,
            _lock: self.file,
            destination: self.destination,
        })
    }
}

/// A whole file on the disk, one rename from its place. Dropping it leaves nothing behind.
pub struct Staged {
    name: TempPath,
    _lock: File,
    destination: PathBuf,
}

impl Staged {
    /// Its name until then, for a library that writes only to a path. That must sync what it
    /// writes.
    pub fn path(&self) -> &Path {
        &self.name
    }

    /// Puts it in place, over whatever is there.
    pub fn replace(self) -> io::Result<()> {
        self.name.persist(&self.destination)?;
        sync_folder(folder_of(&self.destination))
    }

    /// Puts it in place, unless the name is taken.
    pub fn create(self) -> io::Result<()> {
        self.name.persist_noclobber(&self.destination)?;
        sync_folder(folder_of(&self.destination))
    }
}

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// Calls `make` with names for a draft of `destination`, until one is free.
fn with_fresh_name<T>(
    destination: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let mut builder = tempfile::Builder::new();
    let made = builder.prefix(PREFIX).make_in(folder_of(destination), make);
    Ok(made?.into_parts())
}

/// Removes the drafts in `folder` whose writers were killed.
fn remove_orphans(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !(entry.file_name().as_encoded_bytes()).starts_with(PREFIX.as_bytes()) {
            continue;
        }
        let remove = || {
            let file = open(entry.path())?;
            file.try_lock_shared()?;
            fs::remove_file(entry.path())
        };
        // A draft that is in use, is gone already or is another user's stands in nobody's way.
        let _ = remove();
    }
    Ok(())
}

/// Files that get a name only once they are whole. See `O_TMPFILE` in open(2).
#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};
    use rustix::io::Errno;

    use super::{File, Path, io};

    /// Without privilege, the only way to name such a file is through this folder.
    const DESCRIPTORS: &str = "/proc/self/fd";

    /// `None` if `folder` cannot have one.
    pub fn open(folder: &Path, mode: u32) -> io::Result<Option<File>> {
        if !Path::new(DESCRIPTORS).is_dir() {
            return Ok(None);
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)) {
            Ok(file) => Ok(Some(file.into())),
            Err(Errno::OPNOTSUPP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        let source = format!("{DESCRIPTORS}/{}", file.as_raw_fd());
        rustix::fs::linkat(CWD, source, CWD, name, AtFlags::SYMLINK_FOLLOW).map_err(Into::into)
    }
}

/// Other systems have no such files.
#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{ErrorKind, File, Path, io};

    pub fn open(_folder: &Path, _mode: u32) -> io::Result<Option<File>> {
        Ok(None)
    }

    pub fn link(_file: &File, _name: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn create_never_replaces_and_replace_follows_a_link() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        symlink("file", &link)?;
        let taken = |path| create(path, "no", SHARED).unwrap_err().kind();
        assert_eq!(taken(&link), ErrorKind::AlreadyExists);
        assert!(replace(&link, "no", SHARED).is_err());
        create(&file, "one", SHARED)?;
        assert_eq!(taken(&file), ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&file)?, b"one");

        replace(&link, "two", PRIVATE)?;
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file)?, b"two");
        assert_eq!(file.metadata()?.mode() & 0o777, PRIVATE);
        assert!(replace(folder.path(), "no", SHARED).is_err());
        assert_eq!(fs::read_dir(&folder)?.count(), 2);
        Ok(())
    }

    #[test]
    fn the_next_write_removes_an_orphan_and_spares_drafts_in_use() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let path = |name: &str| folder.path().join(name);
        let named = Draft::named(path("named"), SHARED)?;
        named.file().write_all(b"one")?;
        let staged = Draft::new(path("staged"), SHARED)?.stage()?;
        let orphan = path(&format!("{PREFIX}orphan"));
        fs::write(&orphan, "half")?;

        replace(path("other"), "two", SHARED)?;
        assert!(!orphan.exists());
        named.stage()?.create()?;
        staged.replace()?;
        assert_eq!(fs::read(path("named"))?, b"one");
        drop(Draft::named(path("dropped"), SHARED)?);
        assert_eq!(fs::read_dir(&folder)?.count(), 3);
        Ok(())
    }
}
