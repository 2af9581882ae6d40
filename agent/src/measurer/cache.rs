//! The digests of files that have not changed.
//!
//! A file counts as unchanged while its inode, size and time of change stand. Two things can change
//! a file and leave those: a write within the clock's step, and a write through a mapping that is
//! already dirty. So a digest is kept only if the time was in the past, and nobody had the file
//! open for writing.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use bartizan_abi::measure::Digest;
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use sha2::{Digest as _, Sha256};

/// The most files. Past it, the cache starts afresh.
const MAX_FILES: usize = 1 << 16;
/// The longest file. Every open waits while one is hashed.
const MAX_LENGTH: u64 = 1 << 30;
/// More than the step of Linux's coarse clock, and of FAT's and others' whole seconds.
const FINE_STEP: Duration = Duration::from_millis(20);
const COARSE_STEP: Duration = Duration::from_secs(2);

/// A file's size and time of change.
type Stamp = (u64, i64, i64);

pub struct Cache {
    files: HashMap<(u64, u64), (Stamp, Digest)>,
    buffer: Vec<u8>,
}

impl Cache {
    pub fn new() -> nix::Result<Self> {
        // A writer that comes while a lease is held would end this process with it.
        SigSet::from(Signal::SIGIO).thread_block()?;
        Ok(Self {
            files: HashMap::new(),
            buffer: vec![0; 64 << 10],
        })
    }

    /// Another file system may have taken the place of one, with the same numbers.
    pub fn clear(&mut self) {
        self.files.clear();
    }

    pub fn digest(&mut self, file: &File) -> io::Result<Digest> {
        let now = file.metadata()?;
        let (key, stamp) = (
            (now.dev(), now.ino()),
            (now.len(), now.ctime(), now.ctime_nsec()),
        );
        if let Some(&(_, digest)) = self.files.get(&key).filter(|(then, _)| *then == stamp) {
            return Ok(digest);
        }
        let step = if now.ctime_nsec() == 0 {
            COARSE_STEP
        } else {
            FINE_STEP
        };
        let changed = Duration::new(now.ctime().max(0) as u64, now.ctime_nsec() as u32);
        // A time in the future is safe too: the next change gets another.
        let is_settled =
            (SystemTime::UNIX_EPOCH.elapsed()).is_ok_and(|time| time.abs_diff(changed) > step);
        let keeps = is_settled && has_no_writer(file);

        let (mut hash, mut offset) = (Sha256::new(), 0);
        while let length @ 1.. = file.read_at(&mut self.buffer, offset)? {
            if now.len().max(offset) > MAX_LENGTH {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            hash.update(&self.buffer[..length]);
            offset += length as u64;
        }
        let digest = hash.finalize().into();
        if self.files.len() == MAX_FILES {
            self.files.clear();
        }
        if keeps {
            self.files.insert(key, (stamp, digest));
        }
        Ok(digest)
    }
}

/// Linux grants a read lease only on a file that nobody has open, or mapped, for writing.
#[expect(unsafe_code)]
fn has_no_writer(file: &File) -> bool {
    // SAFETY: the descriptor is open, and this command takes a plain integer.
    let lease =
        |kind: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) };
    lease(libc::F_RDLCK) == 0 && lease(libc::F_UNLCK) == 0
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    #[test]
    fn a_digest_is_kept_only_while_the_file_cannot_have_changed() -> anyhow::Result<()> {
        let (folder, mut cache) = (tempfile::tempdir()?, Cache::new()?);
        let path = folder.path().join("file");
        let mut digest = |text: &str| -> io::Result<usize> {
            assert_eq!(cache.digest(&File::open(&path)?)?, *Sha256::digest(text));
            Ok(cache.files.len())
        };
        let writer = File::create(&path)?;
        thread::sleep(2 * FINE_STEP);
        assert_eq!(digest("")?, 0, "it has a writer");
        drop(writer);
        for text in ["one", "two", "six"] {
            fs::write(&path, text)?;
            digest(text)?;
        }
        thread::sleep(2 * FINE_STEP);
        assert_eq!(digest("six")?, 1);
        fs::write(&path, "ten")?;
        digest("ten")?;
        File::create(&path)?.set_len(MAX_LENGTH + 1)?;
        assert_eq!(digest("").unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        Ok(())
    }
}
