//! `bartizan init`: writes a commented system file to start from.

use std::path::PathBuf;

use anyhow::Result;
use bartizan_files::SHARED;
use bartizan_pack::Board;
use bartizan_process::progress;

use crate::defaults;
use crate::output::{self, Kind, Outputs, Overwrite};

/// What to write.
#[derive(clap::Args)]
pub struct Args {
    /// The system file to write
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
    /// The board that it is for
    #[arg(long, default_value = defaults::BOARD)]
    board: String,
    #[command(flatten)]
    overwrite: Overwrite,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let board = Board::find(&args.board)?;
    let path = &args.system;
    let accept = match &board.usual_bus_masters()[..] {
        [] => String::new(),
        names => format!(
            "# The board has no SMMU, so a kernel that programs these can reach all RAM.\n\
             accept.dma = {names:?}\n"
        ),
    };
    let cmdline = if accept.is_empty() {
        "#: cmdline = \"root=/dev/vda\""
    } else {
        "# This keeps root away from those devices' registers. Add your `root=` to it.\n\
             cmdline = \"lockdown=integrity\""
    };
    let text = include_str!("init.toml")
        .replace("{board}", board.name)
        .replace("{accept}", &accept)
        .replace("{cmdline}", cmdline);
    let mut outputs = Outputs::new(args.overwrite);
    let is_ours = output::holds(path, text.as_bytes());
    let target = outputs.claim(path, Kind::Judged { is_ours }, "name another file")?;
    outputs.add(&target, SHARED, text.as_bytes())?;
    outputs.commit()?;
    progress("Wrote", path.display());
    Ok(())
}
