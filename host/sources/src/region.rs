//! A range of bytes in an open file: a whole input, a partition, or a member of an archive.
//!
//! A reader that is given a region cannot reach outside it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

/// Each clone has a position of its own.
#[derive(Clone)]
pub struct Region {
    file: Rc<File>,
    start: u64,
    length: u64,
    position: u64,
}

impl Region {
    /// All of a regular file or a block device.
    pub fn whole(mut file: File) -> io::Result<Self> {
        // A block device has no length in its metadata.
        let length = file.seek(SeekFrom::End(0))?;
        Ok(Self {
            file: Rc::new(file),
            start: 0,
            length,
            position: 0,
        })
    }

    /// Copies `input` into a temporary file that has no name. Zeros take no room there, since most
    /// of a disk image is zeros.
    pub fn spool(mut input: impl Read, limit: u64) -> Result<Self> {
        static ZEROS: [u8; 64 << 10] = [0; _];
        let unwritable = || format!("cannot copy it into {}", std::env::temp_dir().display());
        let file = tempfile::tempfile().with_context(unwritable)?;
        let mut piece = Vec::with_capacity(ZEROS.len());
        let mut length = 0;
        while let count @ 1.. = (input.by_ref().take(ZEROS.len() as u64)).read_to_end(&mut piece)? {
            let start = length;
            length += count as u64;
            check_length(length, limit)?;
            if piece != ZEROS[..count] {
                file.write_all_at(&piece, start).with_context(unwritable)?;
            }
            piece.clear();
        }
        file.set_len(length).with_context(unwritable)?;
        Ok(Self::whole(file)?)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// The `length` bytes at `offset`, all of which must be there.
    pub fn part(&self, offset: u64, length: u64) -> io::Result<Self> {
        if offset
            .checked_add(length)
            .is_none_or(|end| end > self.length)
        {
            return Err(io::Error::other("it is cut short"));
        }
        Ok(Self {
            file: self.file.clone(),
            start: self.start + offset,
            length,
            position: 0,
        })
    }

    /// Fills `buffer` from `offset`.
    pub fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.part(offset, buffer.len() as u64)?.read_exact(buffer)
    }

    /// The first `count` bytes, or all if there are fewer.
    pub fn first(&self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count.min(self.length) as usize];
        self.fill(0, &mut bytes)?;
        Ok(bytes)
    }

    /// All the bytes, if there are at most `limit`.
    pub fn all(&self, limit: u64) -> Result<Vec<u8>> {
        check_length(self.length, limit)?;
        Ok(self.first(limit)?)
    }
}

fn check_length(length: u64, limit: u64) -> Result<()> {
    let (shift, unit) = if limit >> 30 > 0 {
        (30, "GiB")
    } else {
        (20, "MiB")
    };
    ensure!(
        length <= limit,
        "it is larger than {}{unit}",
        limit >> shift
    );
    Ok(())
}

impl Read for Region {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let position = self.position.min(self.length);
        let wanted = (self.length - position).min(buffer.len() as u64) as usize;
        let count = (self.file).read_at(&mut buffer[..wanted], self.start + position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Region {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.length.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_its_zeros_and_stops_at_its_limit() -> Result<()> {
        let bytes = [vec![0; 200_000], vec![1; 9], vec![0; 200_000]].concat();
        assert_eq!(Region::spool(&bytes[..], 1 << 20)?.all(1 << 20)?, bytes);
        assert!(Region::spool(io::repeat(0).take(2 << 20), 1 << 20).is_err());
        Ok(())
    }

    #[test]
    fn a_part_cannot_reach_its_neighbours() -> Result<()> {
        let part = Region::spool(&b"abcdef"[..], 9)?.part(1, 3)?;
        assert_eq!(io::read_to_string(part.clone())?, "bcd");
        assert!(part.part(1, 3).is_err() && part.part(u64::MAX, 2).is_err());
        Ok(())
    }
}
