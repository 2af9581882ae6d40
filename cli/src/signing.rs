//! `bartizan key`: the key pairs that sign what a running device may load.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bartizan_pack::SecretKey;

use crate::keys::create;

/// What to do with signing keys.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key pair: NAME.key, which signs, and NAME.pub, for the system file
    New {
        /// The files' path, without an ending
        name: PathBuf,
    },
}

/// Runs the command.
pub fn run(Command::New { name }: Command) -> Result<()> {
    let [secret, public] = generate(&name)?;
    writeln!(io::stdout(), "{}: secret, for signing", secret.display())?;
    writeln!(io::stdout(), "{}: for the system file", public.display())?;
    Ok(())
}

/// Writes a fresh secret key and its public one, and returns their paths. On failure it writes
/// neither, and it never replaces a file.
pub fn generate(name: &Path) -> Result<[PathBuf; 2]> {
    let mut random = [0; _];
    getrandom::fill(&mut random)
        .map_err(io::Error::other)
        .context("cannot make a key")?;
    let key = SecretKey::new(&random);
    let folder = name.parent().unwrap_or(Path::new(""));
    let [secret, public] = ["key", "pub"].map(|ending| name.with_added_extension(ending));
    create(folder, &secret, key.secret_file().as_bytes())?;
    create(folder, &public, key.public_file().as_bytes()).inspect_err(|_| {
        let _ = fs::remove_file(&secret);
    })?;
    Ok([secret, public])
}
