//! `bartizan`: checks, packs and runs systems.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use bartizan::parts::Sources;
use bartizan::{attest, card, keys, output, payload, policy, progress, run};
use bartizan_pack::System;
use clap::Parser;

/// Checks, packs and runs Bartizan systems.
#[derive(Parser)]
#[command(name = "bartizan", version)]
enum Command {
    /// Check a system file and print its layout, without building or fetching anything
    Check {
        /// The system file
        system: PathBuf,
    },
    /// Pack a system into one boot image
    Pack {
        /// The system file
        system: PathBuf,
        /// Where to write the image [default: the system file's path, ending in .img]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        sources: Sources,
    },
    /// Write a system's SD card, as an image and as a folder
    Image {
        /// The system file
        system: PathBuf,
        /// The folder to write in [default: the system file's path, ending in .card]
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
        #[command(flatten)]
        args: card::Args,
    },
    /// Boot a system in QEMU, behind a proxy if it has a monitor
    Run {
        /// The system file
        system: PathBuf,
        #[command(flatten)]
        args: run::Args,
    },
    /// Make, list, rotate and revoke keys, and provision devices
    #[command(subcommand)]
    Key(keys::Command),
    /// Sign, verify and inspect the payloads of monitors
    #[command(subcommand)]
    Payload(payload::Command),
    /// Show, query, compile and sign access-control policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Fetch, verify and export what a device has measured, and replay IMA lists
    Attest(attest::Args),
}

fn main() -> ExitCode {
    bartizan::exit_code(perform(Command::parse()))
}

fn perform(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check { system } => {
            let summary = System::load(&system)?.to_string();
            writeln!(io::stdout(), "{}", summary.trim_end())?;
        }
        Command::Pack {
            system,
            output,
            sources,
        } => {
            let loaded = System::load(&system)?;
            let output = output.unwrap_or_else(|| system.with_extension("img"));
            ensure!(
                output.canonicalize().ok() != Some(system.canonicalize()?),
                "the image would overwrite the system file; choose another path with --output"
            );
            ensure!(
                output.extension().is_none_or(|end| end != "reference"),
                "that name is for the reference values; choose another with --output"
            );
            output::spare_keys(&output)?;
            let image = sources.pack(&loaded)?;
            image.write(&output)?;
            let (path, size) = (output.display(), image.bytes().len());
            progress("Packed", format_args!("{path} ({size} bytes)"));
            output::write_reference(&image, &output.with_extension("reference"))?;
            keys::note_development(&loaded);
        }
        Command::Image {
            system,
            output,
            args,
        } => {
            let output = output.unwrap_or_else(|| system.with_extension("card"));
            card::run(&System::load(&system)?, &output, &args)?;
        }
        Command::Run { system, args } => return run::run(System::load(&system)?, args),
        Command::Key(command) => keys::run(command)?,
        Command::Payload(command) => payload::run(command)?,
        Command::Attest(args) => return attest::run(args),
        Command::Policy(command) => return policy::run(command),
    }
    Ok(ExitCode::SUCCESS)
}
