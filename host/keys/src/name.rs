//! The names of devices. The key ring and the proxy's file accept the same ones.
//!
//! A name that passes the check needs no escaping in a path, a URL, a metric's label or a script.

use anyhow::{Result, ensure};

/// The longest name of a device.
pub const MAX_NAME: usize = 64;

/// Refuses a name that is longer than `most`, or could not safely be a file's or be in a URL.
pub fn check_name(name: &str, most: usize) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        name.len() <= most
            && name.chars().all(allowed)
            && name.starts_with(|c: char| c.is_ascii_alphanumeric()),
        "{name:?} is no name: use up to {most} letters, digits, `-`, `_` and `.`, starting with a letter or a digit"
    );
    Ok(())
}
