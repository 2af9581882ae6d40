//! Tells this crate's files from all others, so that no command writes over one.
//!
//! They have no magic number in common, and a damaged one or one of a later version must be spared
//! too. So a file is known by its fields' names, and is not parsed. A wrong "yes" costs the user only
//! another choice of path.

use bartizan_abi::identity;

/// Each kind of text file has a line that sets one of these, or is one of these.
const MARKS: [&str; 7] = [
    // A signing key, or the fleet key.
    "secret",
    // A proxy's key file.
    "proxy_secret",
    // A ring's index.
    "fleet",
    // A register that is empty, and one that is not.
    "device",
    "[[device]]",
    // The two halves of the boot key.
    "-----BEGIN PRIVATE KEY-----",
    "-----BEGIN PUBLIC KEY-----",
];

/// Whether a file that has this `start` is an identity, a proxy's key file or any file of a ring.
pub fn is_key_file(start: &[u8]) -> bool {
    let is_marked = |line: &str| {
        let name = line.split_once('=').map_or(line, |(name, _)| name);
        MARKS.contains(&name.trim())
    };
    start.starts_with(&identity::MAGIC) || String::from_utf8_lossy(start).lines().any(is_marked)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use anyhow::Result;

    use super::*;
    use crate::devices::{self, Names};
    use crate::lifecycle;
    use crate::tunnel::Way;

    /// Checks every file under `path`, and returns how many there are.
    fn check_all(path: &Path) -> Result<usize> {
        if path.is_dir() {
            return fs::read_dir(path)?
                .map(|entry| check_all(&entry?.path()))
                .sum();
        }
        let expected = !path.ends_with(".gitignore");
        assert_eq!(
            is_key_file(&fs::read(path)?),
            expected,
            "{}",
            path.display()
        );
        Ok(1)
    }

    #[test]
    fn every_file_that_a_ring_can_have_is_recognised() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let ring = folder.path();
        let names = vec!["pump".to_owned()];
        lifecycle::create(ring)?;
        assert_eq!(check_all(ring)?, 7);
        devices::provision(ring, Names::Given(names.clone()), &Way::Link)?;
        devices::rotate(ring, &names, None)?;
        devices::revoke(ring, &names)?;
        assert_eq!(check_all(ring)?, 11);
        Ok(())
    }
}
