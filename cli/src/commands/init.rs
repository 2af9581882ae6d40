//! `bartizan init`: writes a commented system file to start from.

use std::path::PathBuf;

use anyhow::Result;
use bartizan_files::SHARED;
use bartizan_pack::Board;
use bartizan_pack::board::Owner;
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
    let usual = board.devices.iter();
    let usual = usual.filter(|device| device.owner == Some(Owner::Base) || device.filtered);
    let usual = Vec::from_iter(usual.map(|device| &device.name));
    let devices = if board.devices.iter().any(|device| device.filtered) {
        format!(
            "# The hypervisor filters their registers, so not even the kernel can misuse them.\n\
             devices = {usual:?}\n"
        )
    } else {
        String::new()
    };
    let cmdline = if devices.is_empty() {
        "#: cmdline = \"root=/dev/vda\""
    } else {
        "# This keeps root away from /dev/mem and unsigned modules. Add your `root=` to it.\n\
             cmdline = \"lockdown=integrity\""
    };
    let text = include_str!("init.toml")
        .replace("{board}", board.name)
        .replace("{devices}", &devices)
        .replace("{cmdline}", cmdline);
    let mut outputs = Outputs::new(args.overwrite);
    let is_ours = output::holds(path, text.as_bytes());
    let target = outputs.claim(path, Kind::Judged { is_ours }, "name another file")?;
    outputs.add(&target, SHARED, text.as_bytes())?;
    outputs.commit()?;
    progress("Wrote", path.display());
    Ok(())
}
