//! `bartizan install-agent`: prepares a Debian-like root file system to run under Bartizan.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_card::sums::Sums;
use bartizan_files::{Draft, create_folder};
use bartizan_parts::{Sources, read};
use bartizan_process::progress;

use crate::output::{self, Kind, Outputs, Overwrite};

/// The record of what was installed, by which the next installation knows an edited file.
const RECORD: &str = "usr/share/bartizan/agent.sha256";
const REMEDY: &str = "move it away";
const AGENT: &str = "usr/sbin/bartizan-agent";
const SCRIPTS: [(&str, &str); 2] = [
    (
        "etc/initramfs-tools/hooks/bartizan",
        include_str!("../../../agent/system/hook.sh"),
    ),
    // Scripts that wait for no other run in the order of their names.
    (
        "etc/initramfs-tools/scripts/init-top/00-bartizan",
        include_str!("../../../agent/system/init-top.sh"),
    ),
];
const UNITS: [(&str, &str); 3] = [
    (
        "bartizan-relay.service",
        include_str!("../../../agent/system/bartizan-relay.service"),
    ),
    (
        "bartizan-serve.service",
        include_str!("../../../agent/system/bartizan-serve.service"),
    ),
    (
        "bartizan-shutdown.service",
        include_str!("../../../agent/system/bartizan-shutdown.service"),
    ),
];
const UNIT_FOLDER: &str = "etc/systemd/system";

/// Where to install the agent.
#[derive(clap::Args)]
pub struct Args {
    /// The folder where the root file system is unpacked or mounted
    pub root: PathBuf,
    /// Whether files that have been edited are replaced.
    #[command(flatten)]
    pub overwrite: Overwrite,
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
    let source = args.sources.agent()?;
    let agent = read(&source)?;
    let mut files = vec![File::new(root, AGENT, &agent, 0o755)?];
    for (name, text) in SCRIPTS {
        files.push(File::new(root, name, text.as_bytes(), 0o755)?);
    }
    for (name, text) in UNITS {
        let name = format!("{UNIT_FOLDER}/{name}");
        files.push(File::new(root, &name, text.as_bytes(), 0o644)?);
    }
    let sums = Sums::of(files.iter().map(|file| (&*file.name, file.bytes))).encode();
    let record = File::new(root, RECORD, &sums, 0o644)?;
    let wants = folder(root, &format!("{UNIT_FOLDER}/multi-user.target.wants"))?;

    let mut outputs = Outputs::new(args.overwrite);
    outputs.reads([source]);
    let earlier = Sums::load(&record.path);
    record.claim(&outputs, earlier.is_ok())?;
    // An unusable record gets this far only with --overwrite, which makes it needless.
    let earlier = earlier.unwrap_or_default();
    for file in &files {
        file.claim(&outputs, file.is_ours(earlier.as_ref()))?;
    }
    for link in UNITS.map(|(name, _)| wants.join(name)) {
        let is_free = link.is_symlink() || !link.exists();
        ensure!(is_free, "{} is not a link; {REMEDY}", link.display());
    }

    if !record.path.is_symlink() {
        outputs.withdraw(&record.path);
    }
    for file in files.iter().chain([&record]) {
        file.add_to(&mut outputs)?;
    }
    create_folder(&wants, 0o755).with_context(|| format!("cannot create {}", wants.display()))?;
    outputs.commit()?;
    for file in &files {
        progress("Wrote", root.join(&file.name).display());
    }
    enable_units(&wants).with_context(|| format!("cannot write in {}", wants.display()))?;
    progress("Installed", "now run `update-initramfs -u` in that system");
    Ok(())
}

fn enable_units(wants: &Path) -> std::io::Result<()> {
    for (name, _) in UNITS {
        if !wants.join(name).is_symlink() {
            symlink(format!("../{name}"), wants.join(name))?;
        }
    }
    bartizan_files::sync_folder(wants)
}

/// One file to install.
struct File<'a> {
    /// Its path within the root.
    name: String,
    /// Its path on this machine.
    path: PathBuf,
    bytes: &'a [u8],
    mode: u32,
}

impl<'a> File<'a> {
    fn new(root: &Path, name: &str, bytes: &'a [u8], mode: u32) -> Result<Self> {
        let (parent, last) = name.rsplit_once('/').unwrap_or(("", name));
        Ok(Self {
            name: name.to_owned(),
            path: folder(root, parent)?.join(last),
            bytes,
            mode,
        })
    }

    /// Whether what is in its place is as an earlier installation left it.
    fn is_ours(&self, record: Option<&Sums>) -> bool {
        if output::holds(&self.path, self.bytes) {
            return true;
        }
        if let Some(record) = record {
            return record.lists_file(&self.name, &self.path);
        }
        // The first releases kept no record, and an installation that was cut short leaves none.
        // Every agent has its own name in it, and each script and unit says what it is on line 2.
        let Ok(old) = read(&self.path) else {
            return false;
        };
        if self.name == AGENT {
            const NAME: &[u8] = b"bartizan-agent";
            return old.starts_with(b"\x7FELF") && old.windows(NAME.len()).any(|at| at == NAME);
        }
        let is_break = |byte: &u8| *byte == b'\n';
        old.split(is_break).nth(1) == self.bytes.split(is_break).nth(1)
    }

    fn claim(&self, outputs: &Outputs, is_ours: bool) -> Result<()> {
        if !self.path.is_symlink() {
            return (outputs.claim(&self.path, Kind::Judged { is_ours }, REMEDY)).map(drop);
        }
        // It may lead out of the root, so it is never followed. A link is also how a unit is masked.
        ensure!(
            outputs.may_overwrite(),
            "{} is a link; {REMEDY}, or replace it with --overwrite",
            self.path.display()
        );
        Ok(())
    }

    fn add_to(&self, outputs: &mut Outputs) -> Result<()> {
        let folder = self.path.with_file_name("");
        let draft = create_folder(folder, 0o755).and_then(|()| Draft::new(&self.path, self.mode));
        let draft = draft.with_context(|| format!("cannot write {}", self.path.display()))?;
        outputs.add_draft(draft, |mut file| {
            // This machine's umask has no say in another system.
            file.set_permissions(Permissions::from_mode(self.mode))?;
            file.write_all(self.bytes)
        })
    }
}

/// Where a folder of `root` is, or will be. A link in there that starts with `/` would lead into this
/// machine's own.
fn folder(root: &Path, path: &str) -> Result<PathBuf> {
    let root = root.canonicalize()?;
    path.split('/').try_fold(root.clone(), |parent, name| {
        let folder = parent.join(name);
        if !folder.is_symlink() {
            return Ok(folder);
        }
        let follow = || {
            let real = folder.canonicalize()?;
            ensure!(
                real.starts_with(&root),
                "it is a link that leads out of the root"
            );
            Ok(real)
        };
        follow().with_context(|| format!("cannot use {}", folder.display()))
    })
}
