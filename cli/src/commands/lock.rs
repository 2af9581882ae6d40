//! `bartizan lock`: moves a system's lock file on to the packages that Debian has today.

use std::path::PathBuf;

use anyhow::Result;
use bartizan_pack::System;

use crate::defaults;

/// Whose lock file to renew.
#[derive(clap::Args)]
pub struct Args {
    /// The system file
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    bartizan_fetch::lock::renew(&System::load(&args.system)?)
}
