//! `bartizan roll-back`: makes a card boot the release in its spare slot.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bartizan_card::{Card, Checked, update};
use bartizan_process::progress;

/// What to roll back.
#[derive(clap::Args)]
pub struct Args {
    /// The card's device or image
    card: PathBuf,
    /// Go back even to a lower security level, since no proxy has admitted the newer release
    #[arg(long)]
    uncommitted: bool,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let name = args.card.display();
    let checked = Card::open(&args.card)
        .and_then(|card| update::roll_back(card, args.uncommitted))
        .with_context(|| format!("cannot roll {name} back"))?;
    let again = "the slots have changed places, so another roll-back undoes this";
    progress("Rolled back", format_args!("{name}; {again}"));
    if checked == Checked::FormOnly {
        let why = "that release has no checksums, so only the form of its files was checked";
        progress("Note", why);
    }
    Ok(())
}
