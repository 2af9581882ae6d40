//! The `init` command: a system file to start from.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_pack::Board;

use crate::progress;

/// The system file that commands use when they are given none.
pub const USUAL_FILE: &str = "bartizan.toml";
/// Likewise the board.
pub const USUAL_BOARD: &str = "qemu-virt";

/// Writes a commented system file for `board`. It replaces nothing.
pub fn run(path: &Path, board: &Board) -> Result<()> {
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
    (File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())))
        .with_context(|| format!("cannot create {}", path.display()))?;
    progress("Wrote", path.display());
    Ok(())
}
