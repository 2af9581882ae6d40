//! The SD card of a Raspberry Pi, and the `image` command that writes it.

pub mod disk;
pub mod emulate;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::MAX_IDENTITY;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use bartizan_pack::{Board, Image, System};
use tempfile::NamedTempFile;

use crate::debian::{self, Suite};
use crate::keys::{self, devices};
use crate::parts::{Sources, read};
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
    #[command(flatten)]
    sources: Sources,
}

/// Writes `card.img` and `boot/` in `output`.
pub fn run(system: &System, output: &Path, args: &Args) -> Result<()> {
    let with_cards = Board::all().iter().filter(|board| board.card.is_some());
    ensure!(
        system.board().card.is_some(),
        "{} does not boot from a card; these boards do: {}",
        system.board().name,
        Vec::from_iter(with_cards.map(|board| board.name)).join(", ")
    );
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
        check_identity(system, path).with_context(|| format!("cannot use {}", path.display()))?;
    }
    let image = args.sources.pack(system)?;
    if monitored && identity.is_none() {
        identity = Some(make_identity(system, &output.join("keys"))?);
    }
    let files = files(system, &image, identity.as_deref(), &args.sources)?;
    let card = disk::write(&files)?;

    let folder = output.join("boot");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for (name, bytes) in &files {
        replace(&folder, name, bytes)?;
    }
    replace(output, "card.img", &card)?;
    progress("Wrote", folder.display());
    progress("Wrote", output.join("card.img").display());
    output::write_reference(&image, &output.join("card.reference"))?;
    keys::note_development(system);
    Ok(())
}

/// Refuses an identity with which the monitor would not start, or that its proxy would not admit.
fn check_identity(system: &System, path: &Path) -> Result<()> {
    let identity = Identity::decode(&output::start_of(path, MAX_IDENTITY)?)?;
    system.trust().admit(&identity)?;
    (system.trust().ring()).map_or(Ok(()), |ring| devices::refuse_revoked(ring, &identity))?;
    Ok(bartizan_pack::refuse_exposed(path)?)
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
    for (name, in_package) in &card.files {
        let path = match &sources.boot_loader {
            // Whoever brings the files brings their terms.
            Some(_) if name.ends_with(".txt") => continue,
            Some(folder) => folder.join(name),
            None => debian::package(Suite::Stable, &card.package)
                .context("no boot loader: pass a folder of its files with --boot-loader")?
                .join(in_package),
        };
        files.insert(name.clone(), read(&path)?);
    }
    if let Some(path) = identity {
        let bytes = read(path)?;
        Identity::decode(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
        files.insert(IDENTITY.to_owned(), bytes);
    }
    Ok(files)
}

/// Makes a file appear whole or not at all, for its owner's eyes only, since it may hold keys.
/// Runs of zeros take no room.
fn replace(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    static ZEROS: [u8; 1 << 16] = [0; _];
    let path = folder.join(name);
    let write = || -> io::Result<()> {
        let mut file = NamedTempFile::new_in(folder)?;
        file.as_file().set_len(bytes.len() as u64)?;
        for chunk in bytes.chunks(ZEROS.len()) {
            match chunk == ZEROS {
                true => drop(file.seek(SeekFrom::Current(chunk.len() as i64))?),
                false => file.write_all(chunk)?,
            }
        }
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
