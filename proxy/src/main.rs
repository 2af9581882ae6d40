//! `bartizan-proxy`: the command line.

mod commands;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use self::commands::{check, enrol, operate, serve, shut, splice};

const EXAMPLES: &str = "\
Examples:
  bartizan-proxy serve --config /etc/bartizan/proxy.toml
  bartizan-proxy enrol /etc/bartizan/proxy.toml keys/devices/pump-* --group east
  bartizan-proxy status --state quarantined
  bartizan-proxy report pump-7
  bartizan-proxy release pump-7 --restart --reason 'reflashed'";

/// Carries a device's traffic only while its monitor vouches for it
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
enum Command {
    /// Guard the devices in a file, or one device between two of QEMU's stream netdevs
    Serve(Box<serve::Arguments>),
    /// Check a file, and the files that it names, without starting anything
    Check {
        /// The proxy's TOML file
        config: PathBuf,
    },
    /// Have the ports in a file, and those guarded before, drop all frames until a proxy opens them
    Shut {
        /// The proxy's TOML file
        config: PathBuf,
    },
    /// Add devices to a file, and copy their keys beside it
    Enrol(enrol::Arguments),
    #[command(flatten)]
    Operate(operate::Command),
    /// Print the script that completes this tool's commands in a shell
    Completions { shell: Shell },
    /// Join standard input and output to a port on loopback, for QEMU's guestfwd
    #[command(hide = true)]
    Splice { port: u16 },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Check { config } => check::run(&config),
        Command::Shut { config } => shut::run(&config),
        Command::Enrol(arguments) => enrol::run(&arguments),
        Command::Operate(command) => operate::run(command),
        Command::Completions { shell } => completions(shell),
        Command::Splice { port } => return ExitCode::from(u8::from(splice::run(port).is_err())),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref().map(io::Error::kind) != Some(ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    ExitCode::FAILURE
}

fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut Command::command(),
        "bartizan-proxy",
        &mut script,
    );
    Ok(io::stdout().write_all(&script)?)
}
