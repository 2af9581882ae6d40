//! What a command may replace, and how the files that it writes change together.
//!
//! A command replaces only an empty file, or one whose contents show that the same command made it.
//! `--overwrite` lifts that rule, but never for an input of the command or for a key.
//!
//! Every file is written in full before the first is put in place, so a refusal or a full disk changes
//! nothing. No system call renames several files at once. A command therefore first withdraws each old
//! file that vouches for the others, and puts its successor in place last: a kill in between leaves
//! that file missing, and never wrong.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::{image, signed};
use bartizan_attestation::Reference;
use bartizan_files::{Draft, SHARED, read_start};
use bartizan_havc::table;
use bartizan_pack::{Image, System};
use bartizan_parts::Sources;
use bartizan_process::progress;
use zerocopy::FromBytes;

/// Enough of a file to tell its kind.
const START: u64 = 4096;

/// The one flag that lets a command replace what it did not make.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Overwrite {
    /// Replace files that this command did not make, except its own inputs and keys
    #[arg(long)]
    overwrite: bool,
}

/// What a command writes at a path, and so what it may replace there.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    BootImage,
    Reference,
    PolicyTable,
    /// A signed file with that [purpose](signed::purpose).
    Signed(u32),
    /// A file that cannot speak for itself. The command has judged whatever is there.
    Judged {
        is_ours: bool,
    },
}

impl Kind {
    fn is_at(self, path: &Path, start: &[u8]) -> bool {
        match self {
            Self::BootImage => (start.get(offset_of!(image::Header, magic)..))
                .is_some_and(|rest| rest.starts_with(&image::MAGIC)),
            Self::Reference => Reference::load(path).is_ok(),
            Self::PolicyTable => start.starts_with(&table::MAGIC),
            Self::Signed(purpose) => {
                signed::Header::read_from_prefix(start).is_ok_and(|(header, _)| {
                    header.magic == signed::MAGIC && header.purpose == purpose
                })
            }
            Self::Judged { is_ours } => is_ours,
        }
    }
}

/// A file that a command is going to write.
pub(crate) struct Target {
    pub path: PathBuf,
    kind: Kind,
    /// What else the user can do if it is refused, such as "choose another path with --output".
    remedy: &'static str,
}

/// The remedy for a path that `--output` chooses.
pub(crate) const OTHER_OUTPUT: &str = "choose another path with --output";

/// The files that one command writes. Dropping it leaves everything as it was.
pub(crate) struct Outputs {
    may_overwrite: bool,
    inputs: Vec<PathBuf>,
    withdrawn: Vec<PathBuf>,
    drafts: Vec<Draft>,
}

impl Outputs {
    pub fn new(flag: Overwrite) -> Self {
        Self {
            may_overwrite: flag.overwrite,
            inputs: Vec::new(),
            withdrawn: Vec::new(),
            drafts: Vec::new(),
        }
    }

    pub fn may_overwrite(&self) -> bool {
        self.may_overwrite
    }

    /// Notes files, or folders of files, that the command reads.
    pub fn reads(&mut self, inputs: impl IntoIterator<Item = impl Into<PathBuf>>) {
        self.inputs.extend(inputs.into_iter().map(Into::into));
    }

    /// Notes all that `system` is packed from.
    pub fn packs(&mut self, system: &System, sources: &Sources) {
        self.reads(system.inputs());
        self.reads(system.file().map(bartizan_fetch::lock::path_for));
        self.reads(sources.inputs());
    }

    /// Refuses `path` unless a file of that `kind` may be written there. It touches nothing, so a
    /// command claims all of its files before it does any work.
    pub fn claim(&self, path: &Path, kind: Kind, remedy: &'static str) -> Result<Target> {
        let target = Target {
            path: path.to_owned(),
            kind,
            remedy,
        };
        self.check(&target).map(|()| target)
    }

    /// Claims the place of the reference values of `system`, if it will have any.
    pub fn claim_reference(
        &self,
        system: &System,
        path: &Path,
        remedy: &'static str,
    ) -> Result<Option<Target>> {
        let claim = || self.claim(path, Kind::Reference, remedy);
        system.has_reference().then(claim).transpose()
    }

    fn check(&self, Target { path, kind, remedy }: &Target) -> Result<()> {
        let name = path.display();
        let old = match path.metadata() {
            Ok(old) => old,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => bail!("cannot write {name}: {error}"),
        };
        ensure!(old.is_file(), "{name} is not a regular file; {remedy}");
        ensure!(
            !self.inputs.iter().any(|input| is_same(input, &old)),
            "{name} is an input of this command, which never overwrites one; {remedy}"
        );
        let start = read_start(path, START).with_context(|| format!("cannot read {name}"))?;
        if start.is_empty() || kind.is_at(path, &start) {
            return Ok(());
        }
        ensure!(
            !bartizan_keys::is_key_file(&start),
            "{name} holds keys; {remedy}"
        );
        let real = path.canonicalize()?;
        let is_around =
            |input: &&PathBuf| input.canonicalize().is_ok_and(|at| real.starts_with(at));
        if let Some(folder) = self.inputs.iter().find(is_around) {
            let folder = folder.display();
            bail!("{name} holds something else, in {folder}, which this command reads; {remedy}");
        }
        ensure!(
            self.may_overwrite,
            "{name} exists, and holds something else than this command wrote; \
             {remedy}, or replace it with --overwrite"
        );
        Ok(())
    }

    /// Has `fill` write the file for `target`. Files are put in place in the order that they are added.
    pub fn add_with(
        &mut self,
        target: &Target,
        mode: u32,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<()> {
        // Packing can take minutes, in which something else may have come to be there.
        self.check(target)?;
        let draft = Draft::following_links(&target.path, mode);
        self.add_draft(draft.with_context(unwritable(&target.path))?, fill)
    }

    /// Likewise, for a draft that the command has started at a path that it has claimed.
    pub fn add_draft(
        &mut self,
        draft: Draft,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<()> {
        let written = fill(draft.file()).and_then(|()| draft.sync());
        written.with_context(unwritable(draft.destination()))?;
        self.drafts.push(draft);
        Ok(())
    }

    /// Writes `bytes` for `target`.
    pub fn add(&mut self, target: &Target, mode: u32, bytes: &[u8]) -> Result<()> {
        self.add_with(target, mode, |mut file| file.write_all(bytes))
    }

    /// Writes the reference values of `image` for `target`, if it has any.
    pub fn add_reference(&mut self, target: Option<&Target>, image: &Image) -> Result<()> {
        let Some((target, reference)) = target.zip(image.reference()) else {
            return Ok(());
        };
        self.add(target, SHARED, reference.encode().as_bytes())
    }

    /// Has the file at `path` removed before the first new file is put in place.
    pub fn withdraw(&mut self, path: &Path) {
        self.withdrawn.push(path.to_owned());
    }

    /// Withdraws the reference values at `path` unless they are those of `image`.
    pub fn withdraw_outdated_reference(&mut self, path: &Path, image: &Image) {
        let new = image.reference().map(Reference::encode);
        if Reference::load(path).is_ok_and(|old| Some(old.encode()) != new) {
            self.withdraw(path);
        }
    }

    /// Puts every file in place.
    pub fn commit(self) -> Result<()> {
        for path in &self.withdrawn {
            let removed = if path.is_symlink() && path.is_file() {
                // The link is the user's, and a retry could not write through a link to nothing.
                bartizan_files::replace(path, "", SHARED)
            } else {
                bartizan_files::remove(path)
            };
            removed.with_context(unwritable(path))?;
        }
        for draft in self.drafts {
            let path = draft.destination().to_owned();
            let placed = draft.stage().and_then(|staged| staged.replace());
            placed.with_context(unwritable(&path))?;
        }
        Ok(())
    }

    /// Writes the one file of a command that has `--output`, and says so.
    pub fn write_only(mut self, verb: &str, path: &Path, kind: Kind, bytes: &[u8]) -> Result<()> {
        let target = self.claim(path, kind, OTHER_OUTPUT)?;
        self.add(&target, SHARED, bytes)?;
        self.commit()?;
        progress(
            verb,
            format_args!("{} ({} bytes)", path.display(), bytes.len()),
        );
        Ok(())
    }
}

/// Whether the file at `path` is exactly `bytes`.
pub(crate) fn holds(path: &Path, bytes: &[u8]) -> bool {
    bartizan_files::read(path, bytes.len() as u64).is_ok_and(|old| old == bytes)
}

fn unwritable(path: &Path) -> impl FnOnce() -> String {
    move || format!("cannot write {}", path.display())
}

fn is_same(path: &Path, other: &Metadata) -> bool {
    fs::metadata(path).is_ok_and(|one| one.dev() == other.dev() && one.ino() == other.ino())
}
