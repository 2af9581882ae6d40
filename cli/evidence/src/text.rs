//! Text files as editors and shells really save them.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

/// Up to `limit` bytes from the start of a regular file.
pub fn start_of(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    // Opening a pipe could wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?
        .take(limit as u64)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let bytes = start_of(path, limit as usize + 1)?;
    match bytes.len() as u64 <= limit {
        true => Ok(bytes),
        false => Err(io::Error::other(format!(
            "it is larger than {}MiB",
            limit >> 20
        ))),
    }
}

/// Drops a byte-order mark, and makes every line end in the same way.
pub fn normalise(text: &str) -> String {
    let text = text.trim_start_matches('\u{FEFF}');
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Drops a byte-order mark, and turns UTF-16 into UTF-8. `None` if that is damaged.
pub fn narrow(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    let (rest, decode): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xFF, 0xFE, rest @ ..] => (rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => (rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => return Some(rest.into()),
    };
    let (units, []) = rest.as_chunks() else {
        return None;
    };
    let text = String::from_utf16(&Vec::from_iter(units.iter().copied().map(decode)));
    Some(text.ok()?.into_bytes().into())
}
