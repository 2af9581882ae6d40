//! `bartizan-agent`: the part of Bartizan that runs inside Linux.
//!
//! Nothing trusts it. It holds none of the monitor's keys, and the worst that it can do is have its own device taken
//! off the network. As process 1 it is the initramfs's init; otherwise it takes a subcommand.

mod baseline;
mod control;
mod dial;
mod domain;
mod init;
mod local_socket;
mod mailbox;
mod measure;
mod measurer;
mod multiplexer;
mod oom;
mod paging;
mod policy;
mod port;
mod relay;
mod serve;
mod shutdown;
mod tunnel;
mod wait;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use lexopt::prelude::*;

const HELP: &str = "\
Connects this Linux to the monitor that watches it, and to the other domains.

Usage: bartizan-agent early
       bartizan-agent link [INTERFACE]
       bartizan-agent reference [MONITOR]...
       bartizan-agent relay [--proxy ADDRESS:PORT] [MONITOR]...
       bartizan-agent shutdown [MONITOR]...
       bartizan-agent measure FILE...
       bartizan-agent measurer [--exclude REGEX]...
       bartizan-agent domain COMMAND
       bartizan-agent policy COMMAND
       bartizan-agent paging NAME
       bartizan-agent serve

Commands:
  early      In an initramfs, start `measurer` and do `reference`, as the system needs.
  link       Bring an interface up with the relay's address [default: the first].
  reference  Ask for this boot's reference. Do it once, before any disk or network driver
             loads: a second request quarantines the device.
  relay      Carry heartbeats between the monitor and the proxy, until killed. If the
             device was provisioned with a tunnel, bring that up.
  shutdown   Have the proxy told that this boot ends cleanly. The gate then shuts.
  measure    Add files, such as configuration, to the list of measurements.
  measurer   Measure each program before it runs, until killed. That is a finding, unless
             `shutdown` came first. It must start before `reference`, as it does in `early`.
  domain     Lend cores to sandboxes, and manage them: see `bartizan-agent domain --help`.
  policy     Load a signed policy, and ask about it: see `bartizan-agent policy --help`.
  paging     Print the faults, evictions and worst fault of a paged domain.
  serve      Name the ports in /dev/bartizan, carry the channels and, in a sandbox, follow
             its cores by hotplug. The generated initramfs starts it.

With no MONITOR, a command addresses every monitor that has a mailbox port.

Options:
      --proxy ADDRESS:PORT  Where the proxy listens [default: as the device's identity says]
      --exclude REGEX       Measure the paths that start so, but never refuse them
  -h, --help                Print this text
  -V, --version             Print the version";

/// Prints a line for whoever watches the console. Unlike `eprintln!` it survives a dead console,
/// and writes the line in one piece.
macro_rules! say {
    ($($message:tt)*) => {{
        let line = format!("[agent] {}\n", format_args!($($message)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
pub(crate) use say;

#[derive(Debug, PartialEq, Eq)]
enum Subcommand {
    Help,
    Version,
    Early,
    Link(Option<String>),
    Reference(Vec<String>),
    Relay(Option<SocketAddr>, Vec<String>),
    Shutdown(Vec<String>),
    Measure(Vec<PathBuf>),
    Measurer(Vec<String>),
    Domain(domain::Command),
    Policy(policy::Command),
    Paging(String),
    Serve,
}

fn parse(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Subcommand> {
    let mut parser = lexopt::Parser::from_args(arguments);
    let mut subcommand = None;
    while let Some(argument) = parser.next()? {
        match (argument, &mut subcommand) {
            (Short('h') | Long("help"), _) => return Ok(Subcommand::Help),
            (Short('V') | Long("version"), _) => return Ok(Subcommand::Version),
            (Value(command), None) => {
                subcommand = Some(match command.string()?.as_str() {
                    "early" => Subcommand::Early,
                    "link" => Subcommand::Link(None),
                    "reference" => Subcommand::Reference(Vec::new()),
                    "relay" => Subcommand::Relay(None, Vec::new()),
                    "shutdown" => Subcommand::Shutdown(Vec::new()),
                    "measure" => Subcommand::Measure(Vec::new()),
                    "measurer" => Subcommand::Measurer(Vec::new()),
                    "domain" => Subcommand::Domain(domain::parse(&mut parser)?),
                    "policy" => Subcommand::Policy(policy::parse(&mut parser)?),
                    "paging" => match parser.next()? {
                        Some(Value(name)) => Subcommand::Paging(name.string()?),
                        Some(Short('h') | Long("help")) => Subcommand::Help,
                        _ => bail!("`paging` needs the name of a domain"),
                    },
                    "serve" => Subcommand::Serve,
                    other => bail!("there is no command `{other}`"),
                });
            }
            (Long("proxy"), Some(Subcommand::Relay(proxy, _))) => {
                *proxy = Some(parser.value()?.parse()?)
            }
            (Long("exclude"), Some(Subcommand::Measurer(excludes))) => {
                excludes.push(parser.value()?.string()?)
            }
            (Value(name), Some(Subcommand::Link(interface @ None))) => {
                *interface = Some(name.string()?)
            }
            (Value(path), Some(Subcommand::Measure(paths))) => paths.push(path.into()),
            (
                Value(name),
                Some(
                    Subcommand::Reference(monitors)
                    | Subcommand::Relay(_, monitors)
                    | Subcommand::Shutdown(monitors),
                ),
            ) => {
                monitors.push(name.string()?);
            }
            (other, _) => bail!(other.unexpected()),
        }
    }
    if subcommand == Some(Subcommand::Measure(Vec::new())) {
        bail!("`measure` needs a file");
    }
    subcommand.ok_or_else(|| anyhow::anyhow!("a command is needed"))
}

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    // Process 1 of a container is not init, and has another name.
    if std::process::id() == 1 && name == "/init" {
        init::run();
    }
    if name == init::LEASE_HOOK {
        return exit_code(init::apply_lease());
    }
    exit_code(match parse(std::env::args_os().skip(1)) {
        Ok(Subcommand::Help) => print(HELP),
        Ok(Subcommand::Version) => print(concat!("bartizan-agent ", env!("CARGO_PKG_VERSION"))),
        Ok(Subcommand::Early) => init::early::run(),
        Ok(Subcommand::Link(interface)) => init::link(interface.as_deref()),
        Ok(Subcommand::Reference(monitors)) => baseline::run(&monitors),
        Ok(Subcommand::Relay(proxy, monitors)) => relay::run(proxy, &monitors),
        Ok(Subcommand::Shutdown(monitors)) => shutdown::run(&monitors),
        Ok(Subcommand::Measure(paths)) => measure::run(&paths),
        Ok(Subcommand::Measurer(excludes)) => measurer::run(&excludes),
        Ok(Subcommand::Domain(command)) => domain::run(command),
        Ok(Subcommand::Policy(command)) => match policy::run(command) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Ok(Subcommand::Paging(name)) => paging::run(&name),
        Ok(Subcommand::Serve) => serve::run(),
        Err(error) => {
            say!("{error}; try `bartizan-agent --help`");
            return ExitCode::from(2);
        }
    })
}

fn print(text: &str) -> Result<()> {
    use std::io::Write;
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn exit_code(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relay_can_be_told_where_to_go() {
        let default = Subcommand::Relay(None, vec![]);
        assert_eq!(parse(["relay"]).unwrap(), default);
        let chosen = Subcommand::Relay("[::1]:9".parse().ok(), vec!["kernel".into()]);
        assert_eq!(
            parse(["relay", "kernel", "--proxy=[::1]:9"]).unwrap(),
            chosen
        );
    }

    #[test]
    fn asking_for_help_never_spends_the_reference() {
        assert_eq!(parse(["reference", "--help"]).unwrap(), Subcommand::Help);
    }

    #[test]
    fn a_mistake_is_named() {
        for (arguments, cause) in [
            (&[][..], "a command is needed"),
            (&["rely"], "`rely`"),
            (&["relay", "--proxy", "nowhere"], "nowhere"),
            (&["relay", "--proxy"], "--proxy"),
            (&["reference", "--proxy", "127.0.0.1:1"], "--proxy"),
        ] {
            let message = parse(arguments).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
