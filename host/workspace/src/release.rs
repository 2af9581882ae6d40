//! The layout of a release archive, which has its firmware ready built.

use std::env;
use std::path::PathBuf;

/// The archive's folder of programs for the host.
pub const PROGRAMS: &str = "bin";
/// Its folder of programs for the device.
pub const FIRMWARE: &str = "lib/bartizan";
/// The name in that folder of QEMU's plugin for paging profiles, which is built for the host.
pub const TRACER: &str = "bartizan-tracer.so";

/// The root of the release archive that this program is part of, if it is part of one.
pub(crate) fn root() -> Option<PathBuf> {
    let program = env::current_exe().ok()?.canonicalize().ok()?;
    let root = program.parent()?.parent()?;
    root.join(FIRMWARE).is_dir().then(|| root.to_owned())
}

/// The path that `binary` has in the release archive that this program is part of.
pub fn program(binary: &str) -> Option<PathBuf> {
    let root = root()?;
    let for_host = root.join(PROGRAMS).join(binary);
    if for_host.is_file() {
        return Some(for_host);
    }
    Some(root.join(FIRMWARE).join(binary))
}
