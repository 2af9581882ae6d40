//! Writes and reads [bundles](bartizan_abi::bundle).
//!
//! Neither holds more than one chunk in memory. A reader checks that the file is what its signer
//! wrote. Whether that signer is trusted is for each device to say.

#![forbid(unsafe_code)]

mod read;
mod write;

use std::sync::LazyLock;

use bartizan_abi::bundle::{CHUNK, Digest};
use bartizan_update::manifest::link;
use sha2::{Digest as _, Sha256};

pub use self::read::Bundle;
pub use self::write::{Contents, write};

/// The digest of a chunk that the file leaves out.
static ZEROS: LazyLock<Digest> = LazyLock::new(|| Sha256::digest(vec![0; CHUNK]).into());

/// The link of each chunk, and then the one that ends the chain.
fn links(digests: &[Digest]) -> Vec<Digest> {
    let mut links = vec![[0; _]; digests.len() + 1];
    for (index, digest) in digests.iter().enumerate().rev() {
        links[index] = link(digest, &links[index + 1]);
    }
    links
}
