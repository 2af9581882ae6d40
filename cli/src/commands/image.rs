//! The SD card of a Raspberry Pi, and the `image` command that writes it.

mod data;
pub mod disk;
pub mod emulate;
mod folder;
mod medium;
mod release;
mod slot;
pub mod update;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use bartizan_pack::{Board, Image, System};

use self::folder::Folder;
use crate::debian::Part;
use crate::keys::store::Store;
use crate::keys::{self, devices};
use crate::lock::Lock;
use crate::output::{Outputs, Overwrite};
use crate::parts::{Sources, or_pass, read, read_within};
use crate::progress;

/// The files that a board boots from, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

const CONFIG: &str = "config.txt";

/// How to write a card.
#[derive(clap::Args)]
pub struct Args {
    /// The device's identity, from `bartizan key provision` [default: keys/device.id in the output
    /// folder, made if it is missing]
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// An image of a file system, to become the card's third partition [default: the one that
    /// card.img has, if any]
    #[arg(long, value_name = "FILE")]
    disk: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    sources: Sources,
}

/// Writes `card.img` and `boot/` in `output`.
pub fn run(system: &mut System, output: &Path, args: &Args) -> Result<()> {
    check_has_card(system)?;
    ensure!(
        output.is_dir() || !output.exists(),
        "{} is not a folder; write the image first, then flash it",
        output.display()
    );
    let monitored = system.monitors().next().is_some();
    ensure!(
        monitored || args.identity.is_none(),
        "this system has no monitor, and so no use for an identity"
    );
    let mut identity = args.identity.clone();
    if monitored && identity.is_none() {
        identity = kept_identity(&output.join("keys"))?;
    }
    if let Some(path) = &identity {
        let check = || {
            check_identity(system, &bartizan_files::read(path, MAX_IDENTITY as u64)?)?;
            anyhow::Ok(bartizan_keys::signing::refuse_exposed(path)?)
        };
        check().with_context(|| format!("cannot use {}", path.display()))?;
    }
    let disk = (args.disk.as_deref()).map(|path| open_disk(system, path));
    let disk = disk.transpose()?;
    let mut outputs = Outputs::new(args.overwrite);
    outputs.packs(system, &args.sources);
    outputs.reads(&args.disk);
    let folder = Folder::claim(output, outputs, system, &args.sources, disk)?;

    let image = args.sources.pack(system)?;
    let mut files = files_without_identity(system, &image, &args.sources)?;
    if monitored && identity.is_none() {
        identity = Some(make_identity(system, &output.join("keys"))?);
    }
    complete(&mut files, identity.as_deref())?;
    folder.write(&image, &files)?;
    keys::note_development(system);
    Ok(())
}

/// The identity that an earlier card left in `folder`, if any.
fn kept_identity(folder: &Path) -> Result<Option<PathBuf>> {
    if !folder.exists() {
        return Ok(None);
    }
    // Locking finishes the making of its keys, if that was cut short.
    Store::lock(folder)?;
    Ok(Some(keys::Files::in_dir(folder).identity).filter(|path| path.exists()))
}

fn check_has_card(system: &System) -> Result<()> {
    let with_cards = Board::all().iter().filter(|board| board.card.is_some());
    ensure!(
        system.board().card.is_some(),
        "{} does not boot from a card; these boards do: {}",
        system.board().name,
        Vec::from_iter(with_cards.map(|board| board.name)).join(", ")
    );
    Ok(())
}

/// Opens the file of `--disk`, if a domain could read it and a card could hold it.
fn open_disk(system: &System, path: &Path) -> Result<File> {
    let mut devices = system.domains().iter().flat_map(|domain| &domain.devices);
    ensure!(
        devices.any(|device| device.boot_medium),
        "no domain could read the disk: give the base the card's controller, in `devices`"
    );
    let open = || {
        let file = bartizan_files::open(path)?;
        disk::check_root(file.metadata()?.len())?;
        anyhow::Ok(file)
    };
    open().with_context(|| format!("cannot use {}", path.display()))
}

/// Refuses an identity with which the monitor would not start, or that its proxy would not admit.
fn check_identity(system: &System, bytes: &[u8]) -> Result<()> {
    let identity = Identity::decode(bytes)?;
    system.trust().admit(&identity)?;
    (system.trust().keyring()).map_or(Ok(()), |ring| devices::refuse_revoked(ring, &identity))
}

/// Puts an identity in `folder`. It lasts from one card to the next, so that the proxy's key does too.
fn make_identity(system: &System, folder: &Path) -> Result<PathBuf> {
    let keys = match system.trust().keyring() {
        None => keys::generate(folder, DEVELOPMENT_FLEET_KEY)?,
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

/// Everything on the card of `system`, whose boot image is `image`.
pub fn files(
    system: &System,
    image: &Image,
    identity: Option<&Path>,
    sources: &Sources,
) -> Result<Files> {
    let mut files = files_without_identity(system, image, sources)?;
    complete(&mut files, identity)?;
    Ok(files)
}

/// Adds the identity, and then the checksums.
fn complete(files: &mut Files, identity: Option<&Path>) -> Result<()> {
    if let Some(path) = identity {
        let bytes = read_within(path, MAX_IDENTITY as u64)?;
        Identity::decode(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
        files.insert(IDENTITY.to_owned(), bytes);
    }
    release::add_sums(files);
    Ok(())
}

/// The boot loader's files, each with its name on the card and its path in Debian's package.
fn boot_loader_files<'a>(system: &'a System, sources: &Sources) -> Vec<(&'a String, &'a String)> {
    let files = system.board().card.iter().flat_map(|card| &card.files);
    // Whoever brings the files brings their terms.
    let is_wanted = |name: &str| sources.boot_loader.is_none() || !name.ends_with(".txt");
    files.filter(|(name, _)| is_wanted(name)).collect()
}

fn files_without_identity(system: &System, image: &Image, sources: &Sources) -> Result<Files> {
    let no_card = || format!("{} has no card", system.board().name);
    let card = system.board().card.as_ref().with_context(no_card)?;
    let tree = system.tree_name().zip(image.board_tree());
    let (tree_name, tree) = tree.with_context(no_card)?;
    let config = system.config_txt().with_context(no_card)?;
    let mut files = Files::from([
        (CONFIG.to_owned(), config.into_bytes()),
        (BOOT_IMAGE.to_owned(), image.bytes().to_vec()),
        (tree_name.to_owned(), tree.to_vec()),
    ]);
    let mut lock = Lock::of(system)?;
    for (name, in_package) in boot_loader_files(system, sources) {
        let path = match &sources.boot_loader {
            Some(folder) => folder.join(name),
            None => (lock.unpacked(Part::Package(&card.package)))
                .map_err(or_pass("--boot-loader"))?
                .join(in_package),
        };
        files.insert(name.clone(), read(&path)?);
    }
    lock.save()?;
    Ok(files)
}
