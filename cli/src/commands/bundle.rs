//! `bartizan bundle`: writes a release as one signed file, for the proxy to deliver.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::signed::purpose;
use bartizan_bundle::{Bundle, Contents};
use bartizan_card::{contents, signed};
use bartizan_files::{Draft, SHARED};
use bartizan_keys::keyring::CURRENT;
use bartizan_pack::{Image, Release, System, padded};
use bartizan_parts::Sources;
use bartizan_process::progress;

use crate::defaults;
use crate::output::{Kind, OTHER_OUTPUT, Outputs, Overwrite};

/// Which release to write, and where.
#[derive(clap::Args)]
pub struct Args {
    /// The system file, which has a [release]
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
    /// The file to write [default: NAME-VERSION.bundle, beside the system file]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The ring's key to sign with, which the release that the devices now run must trust
    #[arg(long, value_name = "ID", default_value = CURRENT)]
    key: String,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    sources: Sources,
}

/// Where the bundle of the system `file` goes by default.
fn usual_path(file: &Path, release: &Release) -> PathBuf {
    file.with_file_name(format!("{}-{}.bundle", release.name, release.version))
}

/// Refuses `image` if `bundle` is another release with its version. A proxy knows only one of the
/// two, and would quarantine the devices that have the other.
fn refuse_twin(bundle: &Path, system: &System, image: &Image) -> Result<()> {
    let (Ok(old), Some(release), Some(new)) =
        (Bundle::open(bundle), system.release(), image.reference())
    else {
        return Ok(());
    };
    ensure!(
        old.signed.version != release.version || old.reference.encode() == new.encode(),
        "{} holds another release with version {}; raise `version`, or if no device has it, delete that file",
        bundle.display(),
        release.version
    );
    Ok(())
}

/// Likewise, for the bundle in its usual place.
pub(crate) fn refuse_usual_twin(system: &System, image: &Image) -> Result<()> {
    let usual = system.file().zip(system.release());
    let usual = usual.map(|(file, release)| usual_path(file, release));
    usual.map_or(Ok(()), |bundle| refuse_twin(&bundle, system, image))
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let mut system = System::load(&args.system)?;
    let file = args.system.display();
    let missing = || format!("{file} has no [release], which gives the system's name and version");
    let release = system.release().with_context(missing)?;
    let usual = usual_path(&args.system, release);
    let path = args.output.as_ref().unwrap_or(&usual);
    let key = system
        .trust()
        .keyring()
        .with_context(missing)?
        .secret_key(&args.key)?;
    let mut outputs = Outputs::new(args.overwrite);
    outputs.packs(&system, &args.sources);
    outputs.claim(path, Kind::Signed(purpose::BUNDLE), OTHER_OUTPUT)?;

    let image = args.sources.pack(&mut system)?;
    let release = system.release().with_context(missing)?;
    let names = [&release.name].into_iter().chain(&release.replaces);
    let root = release
        .root
        .as_ref()
        .map(|root| File::open(&root.path).map(|file| (file, root.length)));
    let root = root.transpose().context("cannot read the root")?;
    let contents = Contents {
        board: padded(system.board().name),
        fits: &Vec::from_iter(names.map(|name| padded(name))),
        version: release.version,
        security: release.security,
        reference: image.reference().context("a release is measured")?,
        boot: &signed::used_part(&contents::files(&system, &image, &args.sources, None)?)?,
        root: root.as_ref().map(|(file, length)| (file, *length)),
    };

    if !outputs.may_overwrite() {
        refuse_twin(path, &system, &image)?;
    }
    let draft = Draft::following_links(path, SHARED);
    let draft = draft.with_context(|| format!("cannot write {}", path.display()))?;
    outputs.add_draft(draft, |file| bartizan_bundle::write(file, &contents, &key))?;
    outputs.commit()?;
    progress("Wrote", path.display());
    Ok(())
}
