//! `bartizan enrol`: gives a card the identity that its board is to seal.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bartizan_abi::identity::Identity;
use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_card::enrol::Enrolment;
use bartizan_card::update::Update;
use bartizan_card::{Card, contents};
use bartizan_keys::device_files::DeviceFiles;
use bartizan_process::progress;

/// Which card, and whose.
#[derive(clap::Args)]
pub struct Args {
    /// The card's device, with nothing on it mounted, or its image
    card: PathBuf,
    /// The device's folder from `bartizan key provision`, or its device.id [default: the identity in
    /// the card's boot slot, for a card that is to take its first signed release]
    device: Option<PathBuf>,
    /// Replace the identity of a card that is enrolled already, or enrol the fleet's own image
    #[arg(long)]
    overwrite: bool,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let name = args.card.display();
    enrol(args).with_context(|| format!("cannot enrol {name}"))?;
    progress("Enrolled", format_args!("{name}; {FIRST_BOOT}"));
    Ok(())
}

/// What follows an enrolment, and cannot be undone.
pub(crate) const FIRST_BOOT: &str = "its first boot seals the identity to that board, and burns a key into the board if it has none";

fn enrol(args: &Args) -> Result<()> {
    // This comes first, so that two arguments in the wrong order are named as such.
    drop(Card::open(&args.card)?);
    let is_master =
        args.card.ends_with("card.img") && args.card.with_extension("reference").exists();
    if is_master && !args.overwrite {
        bail!(
            "that is the image for every device; enrol a copy, or to put one device's keys in it, pass --overwrite"
        );
    }
    let file = match &args.device {
        Some(folder) if folder.is_dir() => {
            contents::read_identity(&DeviceFiles::in_dir(folder).identity)?
        }
        Some(file) => contents::read_identity(file)?,
        None => (Update::begin(Card::open(&args.card)?)?
            .identity()
            .map(<[u8]>::to_vec))
        .context(
            "its boot slot has no identity; name a device's folder from `bartizan key provision`",
        )?,
    };
    let identity = Identity::decode(&file)?;
    if identity.fleet_key == DEVELOPMENT_FLEET_KEY {
        bail!("a release takes no development identity");
    }
    let mut card = Card::open(&args.card)?;
    match card.enrolment()? {
        Enrolment::None => {}
        Enrolment::Pending(old) if old.encode() == identity.encode() => {}
        _ if args.overwrite => {}
        _ => bail!("it is enrolled already; to give it this identity instead, pass --overwrite"),
    }
    card.enrol(&identity)
}
