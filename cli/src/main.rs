//! `bartizan`: checks, packs and runs systems.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bartizan::init::{USUAL_BOARD, USUAL_FILE};
use bartizan::output::Overwrite;
use bartizan::parts::Sources;
use bartizan::{attest, card, init, install, keys, lock, pack, payload, policy, progress, run};
use bartizan_pack::{Board, System};
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  bartizan run                                 Linux, an RTOS, a monitor and the proxy, in QEMU
  bartizan init my.toml --board raspi4         Start a system of your own
  bartizan check my.toml
  bartizan run my.toml --exec nproc
  bartizan image my.toml                       Write my.card/card.img
  bartizan update my.toml /dev/sdX             Put a new release on a card, beside the old one";

/// Checks, packs and runs Bartizan systems.
#[derive(Parser)]
#[command(name = "bartizan", version, after_help = EXAMPLES)]
enum Command {
    /// Write a commented system file to start from
    Init {
        /// The system file to write
        #[arg(default_value = USUAL_FILE)]
        system: PathBuf,
        /// The board that it is for
        #[arg(long, default_value = USUAL_BOARD)]
        board: String,
        #[command(flatten)]
        overwrite: Overwrite,
    },
    /// Check a system file and print its layout, without building or fetching anything
    Check {
        /// The system file
        #[arg(default_value = USUAL_FILE)]
        system: PathBuf,
    },
    /// Pack a system into one boot image
    Pack {
        /// The system file
        #[arg(default_value = USUAL_FILE)]
        system: PathBuf,
        /// Where to write the image [default: the system file's path, ending in .img]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        overwrite: Overwrite,
        #[command(flatten)]
        sources: Sources,
    },
    /// Renew a system's lock file, to the packages that Debian has today
    Lock {
        /// The system file
        #[arg(default_value = USUAL_FILE)]
        system: PathBuf,
    },
    /// Write a system's SD card, as an image and as a folder
    Image {
        /// The system file
        #[arg(default_value = USUAL_FILE)]
        system: PathBuf,
        /// The folder to write in [default: the system file's path, ending in .card]
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
        #[command(flatten)]
        args: card::Args,
    },
    /// Put a system in a card's spare slot, and then make that the one that boots
    Update(card::update::Args),
    /// Make a card boot the system that it had before its last update
    RollBack {
        /// The card's device or image
        card: PathBuf,
    },
    /// Boot a system in QEMU, behind a proxy if it has a monitor
    Run {
        /// The system file [default: bartizan.toml, or without that a sample system]
        system: Option<PathBuf>,
        #[command(flatten)]
        args: run::Args,
    },
    /// Put the agent, its initramfs hook and its systemd units in a root file system
    InstallAgent(install::Args),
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
    /// Print the script that completes this tool's commands in a shell
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    bartizan::exit_code(perform(Command::parse()))
}

fn perform(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init {
            system,
            board,
            overwrite,
        } => init::run(&system, Board::find(&board)?, overwrite)?,
        Command::Check { system } => {
            let summary = System::load(&system)?.to_string();
            writeln!(io::stdout(), "{}", summary.trim_end())?;
        }
        Command::Pack {
            system,
            output,
            overwrite,
            sources,
        } => {
            let output = output.unwrap_or_else(|| system.with_extension("img"));
            pack::run(&mut System::load(&system)?, &output, &sources, overwrite)?;
        }
        Command::Lock { system } => lock::renew(&System::load(&system)?)?,
        Command::Image {
            system,
            output,
            args,
        } => {
            let output = output.unwrap_or_else(|| system.with_extension("card"));
            card::run(&mut System::load(&system)?, &output, &args)?;
        }
        Command::Update(args) => card::update::run(&args)?,
        Command::RollBack { card } => card::update::roll_back(&card)?,
        Command::Run { system, args } => return run::run(system_to_run(system.as_deref())?, args),
        Command::InstallAgent(args) => install::run(&args)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "bartizan", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::Key(command) => keys::run(command)?,
        Command::Payload(command) => payload::run(command)?,
        Command::Attest(args) => return attest::run(args),
        Command::Policy(command) => return policy::run(command),
    }
    Ok(ExitCode::SUCCESS)
}

fn system_to_run(named: Option<&Path>) -> Result<System> {
    let usual = Some(Path::new(USUAL_FILE)).filter(|path| path.symlink_metadata().is_ok());
    if let Some(path) = named.or(usual) {
        return Ok(System::load(path)?);
    }
    progress(
        "Using",
        format_args!("the sample system, as there is no {USUAL_FILE}"),
    );
    Ok(System::default_for(Board::find(USUAL_BOARD)?)?)
}
