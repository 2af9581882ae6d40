//! The `init` command: a system file to start from.

use std::path::Path;

use anyhow::Result;
use bartizan_files::SHARED;
use bartizan_pack::Board;

use crate::output::{self, Kind, Outputs, Overwrite};
use crate::progress;

/// The system file that commands use when they are given none.
pub const USUAL_FILE: &str = "bartizan.toml";
/// Likewise the board.
pub const USUAL_BOARD: &str = "qemu-virt";

/// Writes a commented system file for `board`.
pub fn run(path: &Path, board: &Board, flag: Overwrite) -> Result<()> {
    let accept = match &board.usual_bus_masters()[..] {
        [] => String::new(),
        names => format!(
            "# The board has no SMMU, so a kernel that programs these can reach all RAM.\n\
             accept.dma = {names:?}\n"
        ),
    };
    let cmdline = match accept.is_empty() {
        true => "#: cmdline = \"root=/dev/vda\"",
        false => {
            "# This keeps root away from those devices' registers. Add your `root=` to it.\n\
             cmdline = \"lockdown=integrity\""
        }
    };
    let text = include_str!("init.toml")
        .replace("{board}", board.name)
        .replace("{accept}", &accept)
        .replace("{cmdline}", cmdline);
    let mut outputs = Outputs::new(flag);
    let is_ours = output::holds(path, text.as_bytes());
    let target = outputs.claim(path, Kind::Judged { is_ours }, "name another file")?;
    outputs.add(&target, SHARED, text.as_bytes())?;
    outputs.commit()?;
    progress("Wrote", path.display());
    Ok(())
}
