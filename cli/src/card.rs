//! The SD card of a Raspberry Pi, and the `image` command that writes it.

pub mod disk;
pub mod emulate;
mod slot;
pub mod update;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_evidence::text::start_of;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use bartizan_pack::{Board, Image, System};
use tempfile::NamedTempFile;

use crate::debian::Part;
use crate::keys::{self, devices};
use crate::lock::Lock;
use crate::parts::{Sources, or_pass, read};
use crate::{output, progress};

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
    /// An image of a file system, to become the card's third partition
    #[arg(long, value_name = "FILE")]
    disk: Option<PathBuf>,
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
    let usual = keys::Files::in_dir(&output.join("keys"));
    let is_kept = monitored && usual.identity.exists();
    let mut identity = (args.identity.clone()).or(is_kept.then_some(usual.identity));
    if let Some(path) = &identity {
        let check = || {
            check_identity(system, &start_of(path, MAX_IDENTITY)?)?;
            anyhow::Ok(bartizan_pack::refuse_exposed(path)?)
        };
        check().with_context(|| format!("cannot use {}", path.display()))?;
    }
    let root = (args.disk.as_deref()).map(|path| open_root(system, path));
    let root = root.transpose()?;
    let image = args.sources.pack(system)?;
    if monitored && identity.is_none() {
        identity = Some(make_identity(system, &output.join("keys"))?);
    }
    let files = files(system, &image, identity.as_deref(), &args.sources)?;
    let mut card = disk::write(&files)?;
    let root: Box<dyn Read> = match root {
        Some((file, length)) => {
            disk::add_root(&mut card, length)?;
            Box::new(file.take(length))
        }
        None => Box::new(io::empty()),
    };

    let folder = output.join("boot");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for (name, bytes) in &files {
        replace(&folder, name, &bytes[..])?;
    }
    replace(output, "card.img", card.chain(root))?;
    progress("Wrote", folder.display());
    progress("Wrote", output.join("card.img").display());
    output::write_reference(&image, &output.join("card.reference"))?;
    keys::note_development(system);
    Ok(())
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

/// A root disk and its length, if a domain could read it.
fn open_root(system: &System, path: &Path) -> Result<(File, u64)> {
    let mut devices = system.domains().iter().flat_map(|domain| &domain.devices);
    ensure!(
        devices.any(|device| device.boot_medium),
        "no domain could read the disk: give the base the card's controller, in `devices`"
    );
    let open = || {
        start_of(path, 0)?;
        io::Result::Ok((File::open(path)?, path.metadata()?.len()))
    };
    open().with_context(|| format!("cannot read {}", path.display()))
}

/// Refuses an identity with which the monitor would not start, or that its proxy would not admit.
fn check_identity(system: &System, bytes: &[u8]) -> Result<()> {
    let identity = Identity::decode(bytes)?;
    system.trust().admit(&identity)?;
    (system.trust().ring()).map_or(Ok(()), |ring| devices::refuse_revoked(ring, &identity))
}

/// Puts an identity in `folder`. It lasts from one card to the next, so that the proxy's key does too.
fn make_identity(system: &System, folder: &Path) -> Result<PathBuf> {
    let keys = match system.trust().ring() {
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
    if let Some(path) = identity {
        let bytes = read(path)?;
        Identity::decode(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
        files.insert(IDENTITY.to_owned(), bytes);
    }
    Ok(files)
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
    for (name, in_package) in &card.files {
        let path = match &sources.boot_loader {
            // Whoever brings the files brings their terms.
            Some(_) if name.ends_with(".txt") => continue,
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

/// Makes a file appear whole or not at all, for its owner's eyes only, since it may hold keys.
/// Runs of zeros take no room.
fn replace(folder: &Path, name: &str, mut bytes: impl Read) -> Result<()> {
    static ZEROS: [u8; 1 << 16] = [0; _];
    let path = folder.join(name);
    let mut write = || -> io::Result<()> {
        let (mut file, mut chunk) = (NamedTempFile::new_in(folder)?, ZEROS);
        while let length @ 1.. = bytes.read(&mut chunk)? {
            match chunk[..length] == ZEROS[..length] {
                true => drop(file.seek(SeekFrom::Current(length as i64))?),
                false => file.write_all(&chunk[..length])?,
            }
        }
        let length = file.stream_position()?;
        file.as_file().set_len(length)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
