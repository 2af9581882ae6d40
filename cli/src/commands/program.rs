//! `bartizan program`: signs a new program for a domain of systems that are running.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bartizan_abi::signed::purpose;
use bartizan_keys::keyring::CURRENT;
use bartizan_pack::System;
use bartizan_parts::{Sources, read_within};

use crate::output::{Kind, OTHER_OUTPUT, Outputs, Overwrite};

/// Far more than a program with all its debugging information.
const MAX_FILE: u64 = 256 << 20;

/// What to do with a program.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Check that a program fits a domain, and sign it for `bartizan-agent domain update`
    Sign {
        /// The system file, as the devices' image was packed from it
        system: PathBuf,
        /// The domain, which has to be `updatable`
        domain: String,
        /// The new program, in any format that `kernel` takes
        program: PathBuf,
        /// A number above the version of every earlier program of that domain
        #[arg(long, value_name = "NUMBER")]
        version: u64,
        /// The key of the system's ring to sign with
        #[arg(long, value_name = "ID", default_value = CURRENT)]
        key: String,
        /// Where to write the result [default: the program's path, ending in .program]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Whether it may replace a file of another kind.
        #[command(flatten)]
        overwrite: Overwrite,
        /// A folder of built programs, for a domain that runs a sample
        #[arg(long, value_name = "DIR")]
        firmware: Option<PathBuf>,
    },
}

/// Runs the command.
pub fn run(command: Command) -> Result<()> {
    let Command::Sign {
        system,
        domain,
        program,
        version,
        key,
        output,
        overwrite,
        firmware,
    } = command;
    let sources = Sources {
        firmware,
        ..Sources::default()
    };
    let system = System::load(system)?;
    let output = output.unwrap_or_else(|| program.with_extension("program"));
    let kind = Kind::Signed(purpose::PROGRAM);
    let mut outputs = Outputs::new(overwrite);
    outputs.packs(&system, &sources);
    outputs.reads([&program]);
    outputs.claim(&output, kind, OTHER_OUTPUT)?;

    let ring = system.trust().keyring();
    let key = ring
        .context("the system has no `ring` in [keys]")?
        .secret_key(&key)?;
    let file = sources.sign_program(
        &system,
        &domain,
        read_within(&program, MAX_FILE)?,
        &key,
        version,
    );
    let file = file.with_context(|| format!("cannot sign {}", program.display()))?;
    outputs.write_only("Signed", &output, kind, &file)
}
