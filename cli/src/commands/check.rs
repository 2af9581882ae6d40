//! `bartizan check`: reads a system file and prints its layout. It builds and fetches nothing.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use bartizan_pack::System;
use bartizan_process::progress;

use crate::defaults;

/// What to check.
#[derive(clap::Args)]
pub struct Args {
    /// The system file
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let system = System::load(&args.system)?;
    for warning in system.warnings() {
        progress("Warning", warning);
    }
    let summary = system.to_string();
    Ok(writeln!(io::stdout(), "{}", summary.trim_end())?)
}
