//! Stands between an archive's bytes and the `tar` library.
//!
//! The library holds a member's long name, PAX records and sparse map in memory, however large they
//! claim to be, and takes the end of its input for the end of a file. This bounds the first, and
//! makes the second known.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};

use super::BLOCK;

/// The most bytes of headers that one member has.
const MAX_HEADERS: usize = 1 << 20;

pub struct Input<R> {
    reader: RefCell<R>,
    position: Cell<u64>,
    has_ended: Cell<bool>,
    recorded: RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Input<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader: reader.into(),
            position: 0.into(),
            has_ended: false.into(),
            recorded: None.into(),
        }
    }

    /// Runs `read_headers`, and returns the blocks that it read too.
    pub fn recording<T>(&self, read_headers: impl FnOnce() -> T) -> (T, Vec<u8>) {
        let position = self.position.get();
        let padding = (position.next_multiple_of(BLOCK) - position) as usize;
        self.recorded.replace(Some(Vec::new()));
        let result = read_headers();
        let mut recorded = self.recorded.take().unwrap_or_default();
        recorded.drain(..padding.min(recorded.len()));
        (result, recorded)
    }

    /// Whether more was asked for than there was.
    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    pub fn into_rest(self) -> R {
        self.reader.into_inner()
    }
}

impl<R: Read> Read for &Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.reader.borrow_mut().read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            self.has_ended.set(true);
            // The padding of the last file may be missing.
            let position = self.position.get();
            count = (buffer.len()).min((position.next_multiple_of(BLOCK) - position) as usize);
            buffer[..count].fill(0);
        }
        self.position.update(|position| position + count as u64);
        if let Some(recorded) = &mut *self.recorded.borrow_mut() {
            recorded.extend_from_slice(&buffer[..count]);
            if recorded.len() > MAX_HEADERS {
                return Err(io::Error::other("a member has more than 1MiB of headers"));
            }
        }
        Ok(count)
    }
}
