//! A record of an IMA list, whichever form it was read from.

use std::io;

use bartizan_abi::measure::{Digest, Entry};
use sha1::Sha1;
use sha2::{Digest as _, Sha256};

/// The register that IMA extends unless its policy says otherwise.
pub const REGISTER: u32 = 10;
/// More than any signature or key needs.
pub(super) const MAX_DATA: usize = 1 << 20;
pub(super) const SHA1_LENGTH: usize = 20;
pub(super) const SHA256_LENGTH: usize = 32;

/// One record, in buffers that the next one reuses.
#[derive(Default)]
pub struct Record {
    pub(super) register: u32,
    /// SHA-1, or SHA-256 in the lists of that bank.
    pub(super) hash: Vec<u8>,
    pub(super) data: Vec<u8>,
}

impl Record {
    /// The kernel could not measure reliably, and logged zeros.
    fn is_violation(&self) -> bool {
        self.hash.iter().all(|&byte| byte == 0)
    }

    /// What it extends its register with. For a violation that is all ones, which no data hashes
    /// to.
    pub(super) fn extension(&self) -> Digest {
        if self.is_violation() {
            return [0xFF; _];
        }
        Sha256::digest(&self.data).into()
    }

    /// Whether its data has its hash.
    pub(super) fn is_intact(&self) -> bool {
        match self.hash.len() {
            _ if self.is_violation() => true,
            SHA1_LENGTH => *Sha1::digest(&self.data) == *self.hash,
            _ => *Sha256::digest(&self.data) == *self.hash,
        }
    }

    /// Its digest and name, if it is one that the hypervisor could have made.
    pub fn entry(&self) -> Option<Entry<'_>> {
        let (digest, rest) = self.data.get(12..)?.split_first_chunk()?;
        let entry = Entry {
            digest: *digest,
            name: rest.get(4..rest.len().checked_sub(1)?)?,
        };
        (self.register == REGISTER && template(&entry) == self.data).then_some(entry)
    }
}

/// The error for a record that is not intact.
pub(super) fn mismatch() -> io::Error {
    io::Error::other("its hash does not match its data")
}

/// The data of an entry's record, in the template `ima-ng`.
pub(super) fn template(entry: &Entry<'_>) -> Vec<u8> {
    let mut data = Vec::new();
    entry.template(|bytes| data.extend(bytes));
    data
}
