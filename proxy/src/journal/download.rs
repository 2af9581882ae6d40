//! The receiving end of `bartizan-proxy backup`, which runs in the operator's command.

use std::path::Path;

use anyhow::{Context, Result};
use bartizan_proxy_api::Client;

use super::backup::{Backup, Contents, Replace};

/// Writes a running proxy's whole state to `file`, as a database. That replaces only an earlier
/// backup, or with `force` any file but a database that is in use.
pub fn download_backup(client: &Client, file: &Path, force: bool) -> Result<Contents> {
    let download = client.download("backup")?;
    let unwritten = || format!("cannot write the backup {}", file.display());
    let replace = if force {
        Replace::AnyFile
    } else {
        Replace::BackupIfWhole
    };
    let mut backup = Backup::new(file, replace).with_context(unwritten)?;
    let add = |line: &[u8]| {
        backup.add(serde_json::from_slice(line).context("the answer is not a proxy's")?)
    };
    download.for_each_line(add)?.with_context(unwritten)?;
    backup.finish().with_context(unwritten)
}
