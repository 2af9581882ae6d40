//! `bartizan-proxy`: the command line.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_abi::payload::Name;
use bartizan_proxy::gate::Timing;
use bartizan_proxy::keys::Keys;
use bartizan_proxy::{Config, Sockets};
use clap::{Args, Parser};

/// Carries a device's traffic only while its monitor vouches for it
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Guard one device, between two of QEMU's stream netdevs
    Serve(Box<Serve>),
    /// Join standard input and output to a port on loopback, for QEMU's guestfwd
    #[command(hide = true)]
    Splice { port: u16 },
}

#[derive(Args)]
struct Serve {
    /// The proxy.key from `bartizan key provision`
    #[arg(long, value_name = "FILE")]
    keys: PathBuf,
    /// The Unix socket of the device's netdev
    #[arg(long, value_name = "SOCKET")]
    device: PathBuf,
    /// The Unix socket of the uplink's netdev
    #[arg(long, value_name = "SOCKET")]
    uplink: PathBuf,
    /// The time between challenges
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    interval: Duration,
    /// Shut the gate this long after the last answered challenge
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    timeout: Duration,
    /// Shut the gate when the monitor's last full check is older than this
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    max_check_age: Duration,
    /// Shut the gate when a scheduled run takes longer than this
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    run_timeout: Duration,
    /// Log how long each scheduled run took
    #[arg(long)]
    log_runs: bool,
    /// Send this signed payload to the monitors that run one of its name, whenever it changes
    #[arg(long, value_name = "FILE")]
    payload: Vec<PathBuf>,
    /// Keep the gate shut while that payload has a lower version
    #[arg(long, value_name = "NAME=VERSION", value_parser = floor)]
    min_payload_version: Vec<(Name, u64)>,
    /// Take heartbeats on this TCP address too, for a device that has another way to the proxy
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
}

fn duration(text: &str) -> Result<Duration> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 60 * 60);
    let duration = humantime::parse_duration(text)?;
    ensure!(allowed.contains(&duration), "it must be from 1ms to 24h");
    Ok(duration)
}

fn floor(text: &str) -> Result<(Name, u64)> {
    let (given, version) = text
        .split_once('=')
        .context("write it like kernel-integrity=2")?;
    let (given, mut name): (_, Name) = (given.trim().as_bytes(), [0; _]);
    ensure!(
        (1..=name.len()).contains(&given.len()),
        "a name has 1 to {} characters",
        name.len()
    );
    name[..given.len()].copy_from_slice(given);
    Ok((name, version.trim().parse()?))
}

fn main() -> ExitCode {
    let succeeded = match Command::parse() {
        Command::Serve(arguments) => serve(*arguments)
            .inspect_err(|error| eprintln!("error: {error:#}"))
            .is_ok(),
        Command::Splice { port } => splice(port).is_ok(),
    };
    ExitCode::from(u8::from(!succeeded))
}

fn serve(arguments: Serve) -> Result<()> {
    let Serve {
        interval,
        timeout,
        max_check_age,
        device,
        uplink,
        ..
    } = arguments;
    ensure!(
        interval < timeout,
        "--timeout ({timeout:?}) must be longer than --interval ({interval:?}), \
         or the gate would shut between challenges"
    );
    ensure!(
        device != uplink,
        "--device and --uplink name the same socket"
    );
    let keys = Keys::load(&arguments.keys)
        .with_context(|| format!("cannot use the key file {}", arguments.keys.display()))?;
    let config = Config {
        keys,
        sockets: Sockets { device, uplink },
        listen: arguments.listen,
        timing: Timing {
            interval,
            timeout,
            max_check_age,
            run_timeout: arguments.run_timeout,
        },
        log_runs: arguments.log_runs,
        payloads: arguments.payload,
        floors: arguments.min_payload_version,
    };
    // On one thread, no frame can be on its way out while the gate shuts.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    match runtime
        .enable_all()
        .build()?
        .block_on(bartizan_proxy::serve(config))? {}
}

/// Ends when the server does. It reports nothing, since standard error also leads to the guest.
fn splice(port: u16) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.set_nodelay(true)?;
    let upstream = server.try_clone()?;
    thread::spawn(move || {
        let _ = copy(io::stdin(), &upstream);
        upstream.shutdown(Shutdown::Write)
    });
    copy(&server, io::stdout())
}

/// Unlike [`io::copy`], this holds nothing back in standard output's line buffer.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
        to.flush()?;
    }
    Ok(())
}
