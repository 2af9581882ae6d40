//! `bartizan-proxy`: the command line.

mod commands {
    pub mod operate;
    pub mod serve;
    pub mod splice;
}

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use bartizan_proxy::config::Config;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use self::commands::{operate, serve, splice};

const EXAMPLES: &str = "\
Examples:
  bartizan-proxy serve --config /etc/bartizan/proxy.toml
  bartizan-proxy status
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
        Command::Check { config } => check(&config),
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

fn check(path: &std::path::Path) -> Result<()> {
    for device in Config::load(path)?.devices {
        let releases = device
            .expected
            .iter()
            .flat_map(|expected| &expected.releases);
        let releases = Vec::from_iter(releases.map(|(name, _)| name.as_str())).join(", ");
        let attested = if releases.is_empty() {
            "not attested".into()
        } else {
            format!("attested against {releases}")
        };
        writeln!(io::stdout(), "{}: {}; {attested}", device.name, device.port)?;
    }
    Ok(())
}
