//! The arithmetic of a measurement register, which is that of a TPM's SHA-256 bank.

use bartizan_abi::measure::{Digest, Entry};
use sha2::{Digest as _, Sha256};

/// What `register` becomes when it is extended with `hash`.
pub fn extended(register: &Digest, hash: &[u8]) -> Digest {
    Sha256::new_with_prefix(register)
        .chain_update(hash)
        .finalize()
        .into()
}

/// The hash that `entry` extends the register with.
pub fn template_hash(entry: &Entry<'_>) -> Digest {
    let mut hash = Sha256::new();
    entry.template(|bytes| hash.update(bytes));
    hash.finalize().into()
}
