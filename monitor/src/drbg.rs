//! Random numbers that the watched domain cannot foresee.

use sha2::{Digest, Sha256};

/// SHA-256 in counter mode, over the boot's seed.
pub struct Dice {
    keyed: Sha256,
    throws: u64,
}

impl Dice {
    pub fn new(seed: &[u8; 32]) -> Self {
        Self {
            keyed: Sha256::new_with_prefix(b"dice").chain_update(seed),
            throws: 0,
        }
    }

    pub fn throw(&mut self) -> u64 {
        self.throws += 1;
        let digest = self.keyed.clone().chain_update(self.throws.to_le_bytes());
        u64::from_le_bytes(*digest.finalize().first_chunk().expect("a digest is longer"))
    }
}
