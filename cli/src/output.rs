//! Keeps what a command writes from landing on a key or a source file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::{identity, signed};
use bartizan_evidence::text::start_of;

use crate::progress;

/// The start of what writing to `path` would replace.
fn replaced(path: &Path, limit: usize) -> Result<Vec<u8>> {
    match path.is_file() {
        true => start_of(path, limit).with_context(|| format!("cannot read {}", path.display())),
        false => Ok(Vec::new()),
    }
}

/// Refuses a path that holds an identity, a proxy's key file or any file of a ring.
pub fn spare_keys(path: &Path) -> Result<()> {
    const KEYS: [&str; 4] = ["secret", "proxy_secret", "fleet", "[[device]]"];
    let old = replaced(path, 4096)?;
    let has_key = |line: &str| KEYS.contains(&line.split('=').next().unwrap_or(line).trim());
    ensure!(
        !old.starts_with(&identity::MAGIC) && !String::from_utf8_lossy(&old).lines().any(has_key),
        "{} holds keys; choose another path with --output",
        path.display()
    );
    Ok(())
}

/// Makes a file appear whole or not at all. It replaces only a file of the same kind.
pub(crate) fn write(verb: &str, path: &Path, bytes: &[u8]) -> Result<()> {
    let kind = match bytes.starts_with(&signed::MAGIC) {
        true => std::mem::offset_of!(signed::Header, version),
        false => signed::MAGIC.len(),
    };
    let name = path.display();
    ensure!(
        bytes.starts_with(&replaced(path, kind)?),
        "{name} holds something else; choose another path with --output"
    );
    bartizan_pack::replace(path, bytes).with_context(|| format!("cannot write {name}"))?;
    progress(verb, format_args!("{name} ({} bytes)", bytes.len()));
    Ok(())
}

/// Writes an image's reference values, if it has any. It replaces only other such values.
pub fn write_reference(image: &bartizan_pack::Image, path: &Path) -> Result<()> {
    let text = image.reference().map(|reference| reference.encode());
    text.map_or(Ok(()), |text| write("Wrote", path, text.as_bytes()))
}
