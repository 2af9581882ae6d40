//! The `install-agent` command: prepares a Debian-like root file system to run under Bartizan.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::parts::{Sources, read};
use crate::progress;

const AGENT: &str = "usr/sbin/bartizan-agent";
const SCRIPTS: [(&str, &str); 2] = [
    (
        "etc/initramfs-tools/hooks/bartizan",
        include_str!("../../agent/system/hook.sh"),
    ),
    // Scripts that wait for no other run in the order of their names.
    (
        "etc/initramfs-tools/scripts/init-top/00-bartizan",
        include_str!("../../agent/system/init-top.sh"),
    ),
];
const UNITS: [(&str, &str); 3] = [
    (
        "bartizan-relay.service",
        include_str!("../../agent/system/bartizan-relay.service"),
    ),
    (
        "bartizan-serve.service",
        include_str!("../../agent/system/bartizan-serve.service"),
    ),
    (
        "bartizan-shutdown.service",
        include_str!("../../agent/system/bartizan-shutdown.service"),
    ),
];
const UNIT_FOLDER: &str = "etc/systemd/system";

/// Where to install the agent.
#[derive(clap::Args)]
pub struct Args {
    /// The folder where the root file system is unpacked or mounted
    pub root: PathBuf,
    /// Where the agent comes from.
    #[command(flatten)]
    pub sources: Sources,
}

/// Installs or updates the agent's files, and enables its units.
pub fn run(args: &Args) -> Result<()> {
    let root = &args.root;
    ensure!(
        root.join("etc").is_dir() && root.join("usr").is_dir(),
        "{} is not a root file system: it should have etc and usr",
        root.display()
    );
    put(root, AGENT, &read(&args.sources.agent()?)?, 0o755)?;
    for (path, text) in SCRIPTS {
        put(root, path, text.as_bytes(), 0o755)?;
    }
    let wants = folder(root, &format!("{UNIT_FOLDER}/multi-user.target.wants"))?;
    for (name, text) in UNITS {
        put(
            root,
            &format!("{UNIT_FOLDER}/{name}"),
            text.as_bytes(),
            0o644,
        )?;
        if !wants.join(name).is_symlink() {
            symlink(format!("../{name}"), wants.join(name))?;
        }
    }
    progress("Installed", "now run `update-initramfs -u` in that system");
    Ok(())
}

/// Makes a folder in `root`. A link in there that starts with `/` would lead into this machine's own.
fn folder(root: &Path, path: &str) -> Result<PathBuf> {
    let root = root.canonicalize()?;
    path.split('/').try_fold(root.clone(), |parent, name| {
        let folder = parent.join(name);
        let make = || {
            if folder.symlink_metadata().is_err() {
                fs::create_dir(&folder)?;
            }
            let real = folder.canonicalize()?;
            ensure!(
                real.starts_with(&root),
                "it is a link that leads out of the root"
            );
            Ok(real)
        };
        make().with_context(|| format!("cannot use {}", folder.display()))
    })
}

fn put(root: &Path, path: &str, bytes: &[u8], mode: u32) -> Result<()> {
    let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
    let parent = folder(root, parent)?;
    let write = || {
        let mut file = NamedTempFile::new_in(&parent)?;
        file.write_all(bytes)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(parent.join(name))?)
    };
    write().with_context(|| format!("cannot write {}", root.join(path).display()))?;
    progress("Wrote", root.join(path).display());
    Ok(())
}
