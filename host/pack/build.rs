//! Lists the folders under `boards/` that describe a board, so that the tool carries them all.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let boards = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../boards");
    println!("cargo::rerun-if-changed={}", boards.display());

    let mut entries = Vec::new();
    for folder in fs::read_dir(boards)? {
        let folder = folder?;
        let name = folder.file_name();
        let [board, system] = ["board.toml", "system.toml"].map(|file| folder.path().join(file));
        if board.exists() {
            entries.push(format!(
                "({name:?}, include_str!({board:?}), include_str!({system:?})),"
            ));
        }
    }
    entries.sort();

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("boards.rs"), format!("[{}]", entries.concat()))
}
