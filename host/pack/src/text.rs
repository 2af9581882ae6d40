//! Reads the text of a system file or a policy, in any encoding that an editor saves it in.

use std::path::Path;

use crate::error::{Result, error};
use crate::units::MIB;

const MAX_FILE: u64 = MIB;

/// The text at `path`, which may be a pipe.
pub(crate) fn load(path: &Path) -> Result<String> {
    let unreadable = |cause| error!("cannot read {}: {cause}", path.display());
    let bytes = bartizan_files::read_stream(path, MAX_FILE).map_err(unreadable)?;
    match bartizan_files::text::decode(&bytes) {
        Ok(text) => Ok(text.into_owned()),
        Err(cause) => Err(unreadable(cause).help("save it as UTF-8")),
    }
}
