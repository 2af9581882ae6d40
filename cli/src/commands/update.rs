//! `bartizan update`: puts a new release on a card, beside the old one and with the card's own identity.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bartizan_card::enrol::Enrolment;
use bartizan_card::update::Update;
use bartizan_card::{Card, contents};
use bartizan_pack::{Image, System};
use bartizan_parts::Sources;
use bartizan_process::progress;
use sha2::{Digest, Sha256};

use super::bundle::refuse_usual_twin;
use crate::output::{Outputs, Overwrite};
use crate::trust;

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

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let mut system = System::load(&args.system)?;
    contents::check_board(&system)?;
    update(&mut system, args).with_context(|| format!("cannot update {}", args.card.display()))?;
    trust::note_development(&system);
    Ok(())
}

fn update(system: &mut System, args: &Args) -> Result<()> {
    let card = Card::open(&args.card)?;
    let mut outputs = Outputs::new(args.overwrite);
    outputs.packs(system, &args.sources);
    outputs.reads([&args.card]);
    if let Some(path) = &args.reference {
        outputs.claim_reference(system, path, OTHER_REFERENCE)?;
    }
    let mut update = Update::begin(card)?;
    let identity = update.identity();
    let root = system.release().and_then(|release| release.root.clone());
    update.check_fit(root.as_ref(), system.release().map_or(0, |it| it.security))?;
    if system.release().is_some() {
        match update.enrolment()? {
            Enrolment::Pending(identity) => {
                trust::check_identity(system, &identity.encode()).context("its identity")?
            }
            Enrolment::None if identity.is_some() => {
                bail!(
                    "a signed release keeps its identity beside the slots; run `bartizan enrol` on the card first"
                )
            }
            Enrolment::None | Enrolment::Sealed => {}
        }
    } else if system.monitors().next().is_some() {
        let none = "it has no identity for the monitor; write a new card with `bartizan image`";
        trust::check_identity(system, identity.context(none)?).context("its identity")?;
    }

    let image = args.sources.pack(system)?;
    refuse_usual_twin(system, &image)?;
    let files = contents::files(system, &image, &args.sources, identity.map(<[u8]>::to_vec))?;
    let reference =
        outputs.claim_reference(system, &reference_path(args, &image), OTHER_REFERENCE)?;
    outputs.add_reference(reference.as_ref(), &image)?;

    let name = args.card.display();
    if update.is_needless(&files) {
        outputs.commit()?;
        progress(
            "Unchanged",
            format_args!("{name}, which boots this release already"),
        );
    } else {
        if !outputs.may_overwrite() {
            update.check_edits()?;
        }
        let staged = update.stage(files, root.as_ref())?;
        // A release never boots before its reference values exist.
        outputs.commit()?;
        staged.activate()?;
        progress("Updated", name);
    }
    if let Some(reference) = reference {
        progress("Wrote", reference.path.display());
    }
    Ok(())
}

fn reference_path(args: &Args, image: &Image) -> PathBuf {
    if let Some(chosen) = &args.reference {
        return chosen.clone();
    }
    let release = hex::encode(&Sha256::digest(image.bytes())[..4]);
    args.system.with_extension(format!("{release}.reference"))
}
