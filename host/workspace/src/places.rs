//! The folders of the source, of what Cargo builds, and of what is fetched.
//!
//! An installed tool writes only in the user's cache, never in Cargo's copy of its source.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::release;

/// The root of the source that this tool was built from. It may have been deleted since.
pub fn root() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.nth(2).expect("this crate is in host/workspace")
}

/// Where Cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    if let Some(chosen) = env::var_os("CARGO_TARGET_DIR") {
        return chosen.into();
    }
    user_cache().as_deref().unwrap_or(root()).join("target")
}

/// The absolute path of the folder of fetched files, which `$BARTIZAN_CACHE` moves.
pub fn cache_dir() -> Result<PathBuf> {
    let folder = match env::var_os("BARTIZAN_CACHE") {
        Some(chosen) => chosen.into(),
        None => user_cache().unwrap_or_else(|| target_dir().join("bartizan")),
    };
    Ok(std::path::absolute(folder)?)
}

/// `cargo SUBCOMMAND`, in the source's folder.
pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root()).arg(subcommand);
    if user_cache().is_some() {
        cargo.env("CARGO_TARGET_DIR", target_dir());
    }
    // What an outer Cargo told this process about itself would look like a change to an inner one.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// The user's cache, unless this program works in a checkout of theirs.
fn user_cache() -> Option<PathBuf> {
    // Cargo marks the copies that it makes for itself.
    let is_checkout = root().join("Cargo.toml").exists() && !root().join(".cargo-ok").exists();
    if is_checkout && release::root().is_none() {
        return None;
    }
    let caches = match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(chosen) if chosen.is_absolute() => chosen,
        _ => env::home_dir().unwrap_or_default().join(".cache"),
    };
    Some(caches.join("bartizan"))
}
