//! `bartizan completions`: prints the script that completes the tool's commands in a shell.

use std::io::{self, Write};

use anyhow::Result;
use clap_complete::Shell;

/// Which shell the script is for.
#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

/// Prints the script for `tool`.
pub fn run(args: &Args, mut tool: clap::Command) -> Result<()> {
    // The generator panics if it cannot write, as when the reader has gone.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut tool, "bartizan", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
