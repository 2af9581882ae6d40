//! Where this copy of the tool finds its own parts, and keeps what it fetches and builds.
//!
//! | It came from | Its firmware | Its cache |
//! |---|---|---|
//! | A release archive | `../lib/bartizan` | The user's |
//! | `cargo install --git` | Built from Cargo's copy of the source | The user's |
//! | A checkout | Built there | `target/bartizan` |

use std::env;
use std::path::PathBuf;

use crate::workspace;

/// In a release archive, the folder of programs for the host, and that of the rest.
pub const PROGRAMS: &str = "bin";
/// See [`PROGRAMS`].
pub const FIRMWARE: &str = "lib/bartizan";

/// The root of the release archive that this program is part of, if it is.
fn release() -> Option<PathBuf> {
    let program = env::current_exe().ok()?.canonicalize().ok()?;
    let root = program.parent()?.parent()?;
    root.join(FIRMWARE).is_dir().then(|| root.to_owned())
}

/// The path that `binary` has in the release archive that this program is part of.
pub fn released(binary: &str) -> Option<PathBuf> {
    let [program, firmware] = release().map(|root| [PROGRAMS, FIRMWARE].map(|f| root.join(f)))?;
    let program = Some(program.join(binary)).filter(|path| path.is_file());
    Some(program.unwrap_or_else(|| firmware.join(binary)))
}

/// The user's cache, unless this program works in a checkout of theirs.
pub fn user_cache() -> Option<PathBuf> {
    let source = workspace::root();
    // Cargo marks the copies that it makes for itself.
    let is_checkout = source.join("Cargo.toml").exists() && !source.join(".cargo-ok").exists();
    if is_checkout && release().is_none() {
        return None;
    }
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = || env::home_dir().unwrap_or_default().join(".cache");
    let caches = chosen
        .filter(|path| path.is_absolute())
        .unwrap_or_else(usual);
    Some(caches.join("bartizan"))
}
