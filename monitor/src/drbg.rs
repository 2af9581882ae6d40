//! A deterministic random bit generator (DRBG), for the times and the order of checks.
//!
//! Its output cannot be foreseen by a domain that does not know the boot's seed. No key comes from
//! here: the link derives its own from the same seed, under other labels.

use sha2::{Digest, Sha256};

/// Keeps this use of the seed apart from the others.
const LABEL: &[u8] = b"dice";

/// SHA-256 in counter mode, over the boot's seed.
pub struct Drbg {
    keyed: Sha256,
    counter: u64,
}

impl Drbg {
    pub fn new(seed: &[u8; 32]) -> Self {
        Self {
            keyed: Sha256::new_with_prefix(LABEL).chain_update(seed),
            counter: 0,
        }
    }

    pub fn next_u64(&mut self) -> u64 {
        self.counter += 1;
        let digest = self.keyed.clone().chain_update(self.counter.to_le_bytes());
        u64::from_le_bytes(*digest.finalize().first_chunk().expect("a digest is longer"))
    }
}
