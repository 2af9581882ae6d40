//! Hashes files a slice at a time, and keeps the digests of those that have not changed.
//!
//! A file counts as unchanged while its inode, size and time of change stand. Two things can change
//! a file and leave those: a write within the clock's step, and a write through a mapping that is
//! already dirty. So a digest is kept only if the time was in the past, and nobody had the file
//! open for writing.

use std::collections::HashMap;
use std::fs::{File, Metadata};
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
/// How much is hashed at a time. Every open on the system waits for that, some 2 ms on a Pi 4.
const SLICE: u64 = 256 << 10;
/// More than the step of Linux's coarse clock, and of FAT's and others' whole seconds.
const FINE_STEP: Duration = Duration::from_millis(20);
const COARSE_STEP: Duration = Duration::from_secs(2);

/// A file's size and time of change.
type Stamp = (u64, i64, i64);

/// How far the hashing of one file has come.
pub struct Hashing {
    key: (u64, u64),
    stamp: Stamp,
    /// Whether the digest may be kept.
    keeps: bool,
    hash: Sha256,
    offset: u64,
}

impl Hashing {
    pub fn new(file: &Metadata) -> Self {
        Self {
            key: (file.dev(), file.ino()),
            stamp: (file.len(), file.ctime(), file.ctime_nsec()),
            keeps: false,
            hash: Sha256::new(),
            offset: 0,
        }
    }

    /// About how many bytes are left. For a file that has grown, as many as it has grown by.
    pub fn remaining(&self) -> u64 {
        self.stamp.0.abs_diff(self.offset)
    }
}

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

    /// Hashes one more slice of `file`, and returns its digest once that is known.
    pub fn advance(&mut self, file: &File, hashing: &mut Hashing) -> io::Result<Option<Digest>> {
        // Of several that wait for one file, only the first hashes it all.
        let known = self.files.get(&hashing.key);
        if let Some(&(_, digest)) = known.filter(|(then, _)| *then == hashing.stamp) {
            return Ok(Some(digest));
        }
        if hashing.offset == 0 {
            hashing.keeps = is_settled(hashing.stamp) && has_no_writer(file);
        }
        let pause = hashing.offset + SLICE;
        while let length @ 1.. = file.read_at(&mut self.buffer, hashing.offset)? {
            hashing.hash.update(&self.buffer[..length]);
            hashing.offset += length as u64;
            if hashing.offset >= pause {
                return Ok(None);
            }
        }
        let digest = hashing.hash.finalize_reset().into();
        if self.files.len() == MAX_FILES {
            self.files.clear();
        }
        if hashing.keeps {
            self.files.insert(hashing.key, (hashing.stamp, digest));
        }
        Ok(Some(digest))
    }

    /// Hashes all of `file`, for when nothing else waits.
    pub fn digest(&mut self, file: &File) -> io::Result<Digest> {
        let mut hashing = Hashing::new(&file.metadata()?);
        loop {
            if let Some(digest) = self.advance(file, &mut hashing)? {
                return Ok(digest);
            }
        }
    }
}

/// Whether the next change will get another time. One in the future is safe too.
fn is_settled((_, seconds, nanoseconds): Stamp) -> bool {
    let step = if nanoseconds == 0 {
        COARSE_STEP
    } else {
        FINE_STEP
    };
    let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    (SystemTime::UNIX_EPOCH.elapsed()).is_ok_and(|time| time.abs_diff(changed) > step)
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
        let folder = tempfile::tempdir()?;
        let mut cache = Cache::new()?;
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
        for length in [SLICE, 3 * SLICE + 1] {
            let text = "x".repeat(length as usize);
            fs::write(&path, &text)?;
            digest(&text)?;
        }
        Ok(())
    }
}
