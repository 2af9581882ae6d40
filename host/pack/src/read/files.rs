//! Reads the files that a system file names. Each read is bounded, and each path is remembered.

use std::io::ErrorKind;

use super::document::Entry;
use crate::error::{Result, error};
use crate::source::Source;
use crate::units::GIB;

const MAX_GUEST_FILE: u64 = GIB;

/// Reads the file that `entry` of `source` names.
pub(super) fn file(source: &Source, entry: &Entry<'_>) -> Result<Vec<u8>> {
    file_within(source, entry, MAX_GUEST_FILE)
}

/// Likewise, for a file of at most `limit` bytes.
pub(super) fn file_within(source: &Source, entry: &Entry<'_>, limit: u64) -> Result<Vec<u8>> {
    let name = entry.text()?;
    let path = source.input(name);
    bartizan_files::read(&path, limit).map_err(|cause| {
        let error = error!("cannot read {}: {cause}", path.display());
        if cause.kind() == ErrorKind::NotFound && !name.starts_with('/') {
            return error.help("paths start from the system file's folder");
        }
        error
    })
}
