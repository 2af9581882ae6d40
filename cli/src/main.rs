//! `bartizan`: checks, packs and runs systems.

use std::process::ExitCode;

use anyhow::Result;
use bartizan::commands::{
    attest, bundle, check, completions, enrol, image, init, install_agent, key, kit, lock, pack,
    payload, policy, program, roll_back, run, update,
};
use clap::{CommandFactory, Parser};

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
    Init(init::Args),
    /// Check a system file and print its layout, without building or fetching anything
    Check(check::Args),
    /// Write what a domain's program is built against: its device tree, a C header and more
    Kit(kit::Args),
    /// Pack a system into one boot image
    Pack(pack::Args),
    /// Renew a system's lock file, to the packages that Debian has today
    Lock(lock::Args),
    /// Write a system's SD card, as an image and as a folder
    Image(image::Args),
    /// Give a release's card the identity that its board is to seal
    Enrol(enrol::Args),
    /// Write a release as one signed file, for the proxy to deliver
    Bundle(bundle::Args),
    /// Put a system in a card's spare slot, and then make that the one that boots
    Update(update::Args),
    /// Make a card boot the system that it had before its last update
    RollBack(roll_back::Args),
    /// Boot a system in QEMU, behind a proxy if it has a monitor
    Run(run::Args),
    /// Put the agent, its initramfs hook and its systemd units in a root file system
    InstallAgent(install_agent::Args),
    /// Make, list, rotate and revoke keys, and provision devices
    #[command(subcommand)]
    Key(key::Command),
    /// Sign, verify and inspect the payloads of monitors
    #[command(subcommand)]
    Payload(payload::Command),
    /// Show, query, compile and sign access-control policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Sign a new program for a domain of running systems
    #[command(subcommand)]
    Program(program::Command),
    /// Fetch, verify and export what a device has measured, and replay IMA lists
    Attest(attest::Args),
    /// Print the script that completes this tool's commands in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    bartizan::exit_code(perform(Command::parse()))
}

fn perform(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(args) => init::run(&args)?,
        Command::Check(args) => check::run(&args)?,
        Command::Kit(args) => kit::run(&args)?,
        Command::Pack(args) => pack::run(&args)?,
        Command::Lock(args) => lock::run(&args)?,
        Command::Image(args) => image::run(&args)?,
        Command::Enrol(args) => enrol::run(&args)?,
        Command::Bundle(args) => bundle::run(&args)?,
        Command::Update(args) => update::run(&args)?,
        Command::RollBack(args) => roll_back::run(&args)?,
        Command::Run(args) => return run::run(args),
        Command::InstallAgent(args) => install_agent::run(&args)?,
        Command::Key(command) => key::run(command)?,
        Command::Payload(command) => payload::run(command)?,
        Command::Policy(command) => return policy::run(command),
        Command::Program(command) => program::run(command)?,
        Command::Attest(args) => return attest::run(args),
        Command::Completions(args) => completions::run(&args, Command::command())?,
    }
    Ok(ExitCode::SUCCESS)
}
