//! Bounded reads. No file, however long it is or grows, costs more memory than its caller's limit.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

/// Opens a regular file for reading. Anything else is refused at once, with
/// [`ErrorKind::InvalidInput`].
pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    // Merely opening a device can set it going, so look first.
    require_regular(&fs::metadata(&path)?)?;
    // A FIFO may have taken the file's place since, and opening one waits for a writer.
    let no_waiting = OFlags::NONBLOCK.bits().cast_signed();
    let file = (File::options().read(true).custom_flags(no_waiting)).open(path)?;
    require_regular(&file.metadata()?)?;
    Ok(file)
}

/// Reads a regular file of at most `limit` bytes. A longer one is [`ErrorKind::FileTooLarge`].
pub fn read(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    read_within(open(path)?, limit)
}

/// Like [`read`], for an input that may also be a pipe or a device, such as `/dev/stdin`.
pub fn read_stream(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    read_within(File::open(path)?, limit)
}

/// Like [`read_stream`], for a caller that takes the input in pieces.
pub fn open_stream(path: impl AsRef<Path>, limit: u64) -> io::Result<Bounded> {
    Bounded::new(File::open(path)?, limit)
}

/// Up to `length` bytes from the start of a regular file, to tell what kind of file it is.
pub fn read_start(path: impl AsRef<Path>, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn require_regular(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    let why = "it is not a regular file";
    Err(io::Error::new(ErrorKind::InvalidInput, why))
}

/// An input that fails once it has gone past its limit.
pub struct Bounded {
    /// It has room for one byte more than the limit.
    file: io::Take<File>,
    limit: u64,
    /// Only a hint: pipes and the files of /proc and /sys have no length, and a file can grow.
    length: u64,
}

impl Bounded {
    fn new(file: File, limit: u64) -> io::Result<Self> {
        let length = file.metadata()?.len();
        if length > limit {
            return Err(too_large(limit));
        }
        Ok(Self {
            file: file.take(limit.saturating_add(1)),
            limit,
            length,
        })
    }
}

impl Read for Bounded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        if self.file.limit() == 0 {
            return Err(too_large(self.limit));
        }
        Ok(length)
    }
}

fn read_within(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut input = Bounded::new(file, limit)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(input.length as usize)?;
    input.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn too_large(limit: u64) -> io::Error {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let whole = |(shift, _): &(u32, _)| limit >> shift > 0 && limit.trailing_zeros() >= *shift;
    let (shift, unit) = units.into_iter().find(whole).unwrap_or((0, " bytes"));
    let why = format!("it is larger than {}{unit}", limit >> shift);
    io::Error::new(ErrorKind::FileTooLarge, why)
}

#[cfg(test)]
mod tests {
    use std::io::Seek;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_long_file_is_refused_before_any_of_it_is_read() -> io::Result<()> {
        let mut file = tempfile::tempfile()?;
        file.set_len(10 << 30)?;
        let error = read_within(file.try_clone()?, 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than 1MiB");
        assert_eq!(file.stream_position()?, 0);
        file.set_len(1 << 20)?;
        assert_eq!(read_within(file, 1 << 20)?.len(), 1 << 20);
        Ok(())
    }

    #[test]
    fn an_endless_stream_is_cut_off() {
        let error = read_stream("/dev/zero", 100).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than 100 bytes");
    }

    #[test]
    fn a_fifo_a_device_or_a_folder_is_refused_without_waiting() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let fifo = folder.path().join("fifo");
        assert!(Command::new("mkfifo").arg(&fifo).status()?.success());
        for path in [&fifo, Path::new("/dev/zero"), folder.path()] {
            assert_eq!(read(path, 9).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        Ok(())
    }
}
