//! The limits on one source.
//!
//! A few bytes of input can claim an exabyte of zeros, or name one layer a million times. So each
//! piece of work is charged by its claimed size before it is done, to one budget for the source.

use anyhow::{Result, ensure};

/// The most bytes that are hashed or passed over, and the most that an input expands to.
pub const MAX_BYTES: u64 = 64 << 30;
/// With [`MAX_NAMES`], this keeps a listing small enough to be loaded as an allow-list.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_NAMES: usize = 128 << 20;
/// Linux's `PATH_MAX`.
const MAX_PATH: usize = 4096;

/// What has been spent on a source.
#[derive(Default)]
pub struct Budget {
    bytes: u64,
    entries: usize,
    names: usize,
}

impl Budget {
    /// Charges for reading `count` bytes.
    pub fn bytes(&mut self, count: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(count);
        let limit = MAX_BYTES >> 30;
        ensure!(self.bytes <= MAX_BYTES, "it holds more than {limit}GiB");
        Ok(())
    }

    /// Charges for keeping a file, a folder or a link at `path`.
    pub fn entry(&mut self, path: &[u8]) -> Result<()> {
        self.entries += 1;
        ensure!(
            self.entries <= MAX_ENTRIES,
            "it has more than {MAX_ENTRIES} entries"
        );
        self.name(path)
    }

    /// Charges for keeping `path`, such as a link's target.
    pub fn name(&mut self, path: &[u8]) -> Result<()> {
        self.names += path.len();
        ensure!(
            path.len() <= MAX_PATH,
            "it has a path of more than {MAX_PATH} bytes"
        );
        let limit = MAX_NAMES >> 20;
        ensure!(
            self.names <= MAX_NAMES,
            "its paths take more than {limit}MiB"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_run_out_by_their_number_or_by_their_names() {
        for (length, expected) in [
            (1, MAX_ENTRIES),
            (MAX_PATH, MAX_NAMES / MAX_PATH),
            (4097, 0),
        ] {
            let path = vec![b'a'; length];
            let mut budget = Budget::default();
            let accepted = (0..=MAX_ENTRIES).take_while(|_| budget.entry(&path).is_ok());
            assert_eq!(accepted.count(), expected);
        }
    }
}
