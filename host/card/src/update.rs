//! The `update` and `roll-back` commands, which never write to the slot that boots, never give up a
//! card's only whole release, and never make a damaged one boot.
//!
//! An update hides the spare slot, fills it, reads it back, and only then has the two change places.
//! The first step and the last are each a write of one sector.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_pack::card::IDENTITY;
use bartizan_pack::{Image, System};
use sha2::{Digest, Sha256};

use super::medium::Card;
use super::release::{self, Checked};
use super::{Files, check_has_card, check_identity, files_without_identity};
use crate::output::{Outputs, Overwrite};
use crate::parts::Sources;
use crate::{keys, progress};

const OTHER_REFERENCE: &str = "choose another path with --reference";

/// What to update, and with what.
#[derive(clap::Args)]
pub struct Args {
    /// The system file of the new release
    system: PathBuf,
    /// The card's device, with nothing on it mounted, or its image
    card: PathBuf,
    /// Where to write the release's reference values [default: beside the system file, under a
    /// name that only this release has]
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    sources: Sources,
}

/// Puts a release on a card, with the identity that the card has.
pub fn run(args: &Args) -> Result<()> {
    let mut system = System::load(&args.system)?;
    check_has_card(&system)?;
    update(&mut system, args).with_context(|| format!("cannot update {}", args.card.display()))?;
    keys::note_development(&system);
    Ok(())
}

/// The release that an update leaves on a card.
struct Kept {
    files: Files,
    /// 0 if it is the one that boots, and 1 if that is damaged and this is the spare.
    slot: usize,
    is_whole: bool,
}

impl Kept {
    fn choose(card: &Card) -> Result<Self> {
        let kept = |files, slot, is_whole| Self {
            files,
            slot,
            is_whole,
        };
        let booting = card.files(0);
        // A card is slow to read, and a slot that its own checksums vouch for settles the matter.
        let is_settled =
            |files| release::verify(files, None).is_ok_and(|by| by == Checked::Checksums);
        if booting.as_ref().is_ok_and(is_settled) {
            return Ok(kept(booting?, 0, true));
        }
        let spare = card.files(1);
        let Err(damage) = verify(&booting, &spare) else {
            return Ok(kept(booting?, 0, true));
        };
        progress(
            "Warning",
            format_args!("the slot that boots is damaged: {damage:#}"),
        );
        if verify(&spare, &booting).is_ok() {
            progress("Keeping", "the release in the spare slot");
            return Ok(kept(spare?, 1, true));
        }
        // Neither is worth keeping, but this one may still have the identity.
        Ok(kept(booting?, 0, false))
    }
}

/// Refuses a `slot` that cannot be read or has no whole release.
fn verify(slot: &Result<Files>, other: &Result<Files>) -> Result<Checked> {
    let files = slot
        .as_ref()
        .map_err(|error| anyhow::anyhow!("{error:#}"))?;
    release::verify(files, other.as_ref().ok())
}

fn update(system: &mut System, args: &Args) -> Result<()> {
    let mut card = Card::open(&args.card)?;
    let mut outputs = Outputs::new(args.overwrite);
    outputs.packs(system, &args.sources);
    outputs.reads([&args.card]);
    if let Some(path) = &args.reference {
        outputs.claim_reference(system, path, OTHER_REFERENCE)?;
    }
    let kept = Kept::choose(&card)?;
    let identity = kept.files.get(IDENTITY);
    if system.monitors().next().is_some() {
        let none = "it has no identity for the monitor; write a new card with `bartizan image`";
        check_identity(system, identity.context(none)?).context("its identity")?;
    }

    let image = args.sources.pack(system)?;
    let mut files = files_without_identity(system, &image, &args.sources)?;
    files.extend(identity.map(|bytes| (IDENTITY.to_owned(), bytes.clone())));
    release::add_sums(&mut files);
    let reference =
        outputs.claim_reference(system, &reference_path(args, &image), OTHER_REFERENCE)?;
    outputs.add_reference(reference.as_ref(), &image)?;

    let name = args.card.display();
    if kept.slot == 0 && kept.is_whole && release::is_in(&files, &kept.files) {
        outputs.commit()?;
        progress(
            "Unchanged",
            format_args!("{name}, which boots this release already"),
        );
    } else {
        if kept.is_whole {
            release::vouch_for(&mut files, &kept.files);
        }
        let bytes = card.format(1 - kept.slot, &files)?;
        if kept.slot == 1 {
            card.swap()?;
        }
        card.fill_spare(&bytes)?;
        // A release never boots before its reference values exist.
        outputs.commit()?;
        card.swap()?;
        progress("Updated", name);
    }
    if let Some(reference) = reference {
        progress("Wrote", reference.path.display());
    }
    Ok(())
}

fn reference_path(args: &Args, image: &Image) -> PathBuf {
    let usual = || {
        let release = hex::encode(&Sha256::digest(image.bytes())[..4]);
        args.system.with_extension(format!("{release}.reference"))
    };
    args.reference.clone().unwrap_or_else(usual)
}

/// Makes the spare slot the one that boots, if it holds a whole release and another one.
pub fn roll_back(path: &Path) -> Result<()> {
    let swap = || {
        let mut card = Card::open(path)?;
        let booting = card.files(0);
        let spare = card.files(1);
        let checked = verify(&spare, &booting).context(
            "its spare slot holds no whole release, so put one on it with `bartizan update`",
        )?;
        let is_same = verify(&booting, &spare).is_ok() && release::is_in(&spare?, &booting?);
        ensure!(
            !is_same,
            "both slots hold the same release; put the one that you want on it with `bartizan update`"
        );
        card.swap().map(|()| checked)
    };
    let checked = swap().with_context(|| format!("cannot roll {} back", path.display()))?;
    progress("Rolled back", path.display());
    if checked == Checked::FormOnly {
        let why = "that release has no checksums, so only the form of its files was checked";
        progress("Note", why);
    }
    Ok(())
}
