//! `bartizan image`: writes a system's SD card, as an image and as a folder.
//!
//! Everything that can be refused is refused before the packing, and keys are made only after it.

mod folder;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_card::{contents, disk};
use bartizan_keys::device_files::{self, DeviceFiles};
use bartizan_keys::devices;
use bartizan_keys::store::Store;
use bartizan_pack::System;
use bartizan_parts::Sources;
use bartizan_process::progress;

use self::folder::Folder;
use super::bundle::refuse_usual_twin;
use super::enrol::FIRST_BOOT;
use crate::output::{Outputs, Overwrite};
use crate::{defaults, trust};

/// Whose card to write, and where.
#[derive(clap::Args)]
pub struct Args {
    /// The system file
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
    /// The folder to write in [default: the system file's path, ending in .card]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// How to write a card.
#[derive(clap::Args)]
pub struct Options {
    /// The device's identity, from `bartizan key provision` [default: keys/device.id in the output
    /// folder, made if it is missing; for a [release], none until `bartizan enrol`]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// An image of a file system, to become the card's third partition [default: the one that
    /// card.img has, if any]
    #[arg(long, value_name = "FILE")]
    pub disk: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    sources: Sources,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let usual = args.system.with_extension("card");
    let output = args.output.as_ref().unwrap_or(&usual);
    write(&mut System::load(&args.system)?, output, &args.options)
}

/// Writes `card.img` and `boot/` in `output`.
pub fn write(system: &mut System, output: &Path, options: &Options) -> Result<()> {
    contents::check_board(system)?;
    ensure!(
        output.is_dir() || !output.exists(),
        "{} is not a folder; write the image first, then flash it",
        output.display()
    );
    let keys = output.join("keys");
    let mut identity = existing_identity(system, options.identity.as_deref(), &keys)?;
    let disk = options.disk.as_deref().map(|path| open_disk(system, path));
    let disk = disk.transpose()?;
    let mut outputs = Outputs::new(options.overwrite);
    outputs.packs(system, &options.sources);
    outputs.reads(&options.disk);
    let folder = Folder::claim(output, outputs, system, &options.sources, disk)?;

    let image = options.sources.pack(system)?;
    refuse_usual_twin(system, &image)?;
    let is_release = system.release().is_some();
    if system.monitors().next().is_some() && identity.is_none() && !is_release {
        identity = Some(make_identity(system, &keys)?);
    }
    let identity = identity
        .as_deref()
        .map(contents::read_identity)
        .transpose()?;
    let enrolled = identity
        .as_deref()
        .filter(|_| is_release)
        .map(Identity::decode)
        .transpose()?;
    let files = contents::files(system, &image, &options.sources, identity)?;
    folder.write(system, &image, &files, enrolled.as_ref())?;
    match (is_release, enrolled) {
        (true, Some(_)) => progress("Enrolled", format_args!("the card; {FIRST_BOOT}")),
        (true, None) => progress(
            "Note",
            "the card has no identity; flash it, and run `bartizan enrol` on each copy",
        ),
        (false, _) if system.trust().is_release() => progress(
            "Note",
            "without a [release], the card is not signed and takes no update over the network",
        ),
        (false, _) => {}
    }
    trust::note_development(system);
    if let Some(path) = &options.disk {
        crate::disk::warn_if_unlisted(system, path, |_| "in the proxy's file".into());
    }
    Ok(())
}

/// The identity that is `given`, or else the one in the folder `keys`, if it suits `system`.
fn existing_identity(
    system: &System,
    given: Option<&Path>,
    keys: &Path,
) -> Result<Option<PathBuf>> {
    if system.monitors().next().is_none() {
        ensure!(
            given.is_none(),
            "this system has no monitor, and so no use for an identity"
        );
        return Ok(None);
    }
    let identity = match given {
        Some(path) => Some(path.to_owned()),
        None if system.release().is_some() => None,
        None => kept_identity(keys)?,
    };
    if let Some(path) = &identity {
        let check = || {
            trust::check_identity(system, &bartizan_files::read(path, MAX_IDENTITY as u64)?)?;
            anyhow::Ok(bartizan_keys::signing::refuse_exposed(path)?)
        };
        check().with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(identity)
}

/// The identity that an earlier card left in `folder`, if any.
fn kept_identity(folder: &Path) -> Result<Option<PathBuf>> {
    if !folder.exists() {
        return Ok(None);
    }
    // Locking finishes the making of its keys, if that was cut short.
    Store::lock(folder)?;
    Ok(Some(DeviceFiles::in_dir(folder).identity).filter(|path| path.exists()))
}

/// Opens the file of `--disk`, if a domain could read it and a card could hold it.
fn open_disk(system: &System, path: &Path) -> Result<File> {
    let mut devices = system.domains().iter().flat_map(|domain| &domain.devices);
    ensure!(
        // On a board with no card of its own, a release's data is a disk on PCI.
        system.board().card.is_none() || devices.any(|device| device.boot_medium),
        "no domain could read the disk: give the base the card's controller, in `devices`"
    );
    let open = || {
        let file = bartizan_files::open(path)?;
        disk::check_data(file.metadata()?.len())?;
        anyhow::Ok(file)
    };
    open().with_context(|| format!("cannot use {}", path.display()))
}

/// Puts an identity in `folder`. It lasts from one card to the next, so that the proxy's key does too.
fn make_identity(system: &System, folder: &Path) -> Result<PathBuf> {
    let keys = match system.trust().keyring() {
        None => device_files::generate(folder, DEVELOPMENT_FLEET_KEY)?,
        Some(ring) => devices::provision_into(ring, folder)
            .context("cannot provision a device; pass one with --identity")?,
    };
    let proxy = keys.proxy.display();
    progress(
        "Made",
        format_args!("keys for one device; keep {proxy} for its proxy"),
    );
    Ok(keys.identity)
}
