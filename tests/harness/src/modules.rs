//! Debian's modules as files, and harmless ones that no package has.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_fetch::linux::Kernel;
use bartizan_program::compression;

/// The files of the modules under `folder`, in order.
pub fn under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            files.extend(under(&entry.path())?);
        } else if entry.file_name().to_string_lossy().contains(".ko") {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

/// The module at `path` under the kernel's folder, such as `drivers/net/dummy`. It is decompressed,
/// and its signature is cut off, so that Linux loads it after a change.
pub fn unsigned(kernel: &Kernel, path: &str) -> Result<Vec<u8>> {
    const MARK: &[u8] = b"~Module signature appended~\n";
    /// The description of the signature, which ends with its length.
    const TRAILER: usize = 12;
    let read = |ending| fs::read(kernel.modules.join(format!("kernel/{path}{ending}")));
    let file = read(".ko").or_else(|_| read(".ko.xz"))?;
    let file = compression::expand(file, 1 << 30)?;
    let signed = file.strip_suffix(MARK).context("it is not signed")?;
    let length = u32::from_be_bytes(*signed.last_chunk().context("it is cut short")?);
    Ok(signed[..signed.len() - TRAILER - length as usize].to_vec())
}

/// `dummy`, with each `from` in its file turned into `to`, which is as long.
pub fn dummy_with(kernel: &Kernel, from: &str, to: &str) -> Result<Vec<u8>> {
    let original = unsigned(kernel, "drivers/net/dummy")?;
    let mut file = original.clone();
    for at in (0..file.len()).filter(|&at| original[at..].starts_with(from.as_bytes())) {
        file[at..][..from.len()].copy_from_slice(to.as_bytes());
    }
    ensure!(file != original, "dummy has no {from:?}");
    Ok(file)
}
