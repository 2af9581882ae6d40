//! `cargo xtask dist`: the release archive, which works wherever it is unpacked, and the proxy's
//! Debian package.

pub mod deb;
mod manual_page;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use bartizan_fetch::host;
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;
use bartizan_workspace::release::{FIRMWARE, PROGRAMS};

use crate::firmware;

const TOOLS: [&str; 2] = ["bartizan", "bartizan-proxy"];
/// Each shell, and the file that it looks in for the completions of the tool `{}`.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/{}"),
    ("zsh", "share/zsh/site-functions/_{}"),
    ("fish", "share/fish/vendor_completions.d/{}.fish"),
];
/// The manual keeps its paths, and so its links.
const MANUAL: [&str; 11] = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "SECURITY.md",
    "LICENSE-*",
    "docs",
    "proxy/90-bartizan.rules",
    "proxy/bartizan-proxy.service",
    "proxy/bartizan-shut.service",
    "proxy/openapi.json",
    "proxy/prometheus/alerts.yml",
];

/// Builds the archive, and the package too if this machine has dpkg. Returns the archive's path.
pub fn build() -> Result<PathBuf> {
    let archive = archive()?;
    if host::installed("dpkg-deb").is_some() {
        deb::build(&crate::optimised(deb::NAME)?)?;
    } else {
        progress(
            "Skipping",
            "the Debian package, since dpkg-deb is not installed",
        );
    }
    Ok(archive)
}

fn archive() -> Result<PathBuf> {
    let arch = std::env::consts::ARCH;
    let os = std::env::consts::OS;
    let name = format!("bartizan-{}-{arch}-{os}", env!("CARGO_PKG_VERSION"));
    let stage = tempfile::tempdir()?;
    let root = stage.path().join(&name);
    let put = |path: &str, bytes: &[u8]| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&root))?;
        fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
    };

    firmware::gather_for_devices(&root.join(FIRMWARE))?;
    fs::create_dir(root.join(PROGRAMS))?;
    for tool in TOOLS {
        let built = crate::optimised(tool)?;
        fs::copy(&built, root.join(PROGRAMS).join(tool))?;
        for (shell, path) in COMPLETIONS {
            let script = command::output(Command::new(&built).args(["completions", shell]))?;
            put(&path.replace("{}", tool), script.as_bytes())?;
        }
    }
    for file in git(&[&["ls-files"][..], &MANUAL].concat())?.lines() {
        let bytes = fs::read(workspace::root().join(file))?;
        put(&format!("share/doc/bartizan/{file}"), &bytes)?;
    }

    let staged = stage.path().join("archive");
    let mut tar = Command::new("tar");
    tar.args([
        "--sort=name",
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--mode=go=rX",
    ]);
    tar.arg(format!(
        "--mtime=@{}",
        git(&["log", "-1", "--format=%ct"])?.trim()
    ));
    command::output(
        tar.arg("-czf")
            .arg(&staged)
            .arg("-C")
            .arg(stage.path())
            .arg(&name),
    )?;
    publish(&staged, &format!("{name}.tar.gz"))
}

/// Puts the whole of the file `staged` in `target/dist` as `name`, and returns its path there.
fn publish(staged: &Path, name: &str) -> Result<PathBuf> {
    let folder = std::path::absolute(workspace::target_dir().join("dist"))?;
    fs::create_dir_all(&folder)?;
    let path = folder.join(name);
    let bytes = bartizan_files::read(staged, 1 << 30)?;
    bartizan_files::replace(&path, bytes, bartizan_files::SHARED)
        .with_context(|| format!("cannot write {}", path.display()))?;
    progress("Wrote", path.display());
    Ok(path)
}

fn git(arguments: &[&str]) -> Result<String> {
    command::output(
        Command::new("git")
            .current_dir(workspace::root())
            .args(arguments),
    )
}
