//! `serve`: a file of devices, or the flags for one.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bartizan_proxy::config::{Config, DeviceEntry, File, LogFormat, NewBoot, Outline, Time};

/// A thread so nice gets a fifth of a core that it shares with one that is not.
const NICENESS: i32 = 6;

/// What the one device of the flags is called.
const NAME: &str = "device";

#[derive(clap::Args)]
pub struct Arguments {
    /// The proxy's TOML file, which SIGHUP reloads
    #[arg(long, value_name = "FILE", exclusive = true)]
    config: Option<PathBuf>,
    /// The proxy.key from `bartizan key provision`
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "config",
        help_heading = "One device"
    )]
    keys: Option<PathBuf>,
    #[command(flatten, next_help_heading = "One device")]
    one: One,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("releases").multiple(true))]
struct One {
    /// The Unix socket of the device's netdev
    #[arg(long, value_name = "SOCKET", requires = "uplink", required_unless_present_any = ["config", "port"])]
    device: Option<PathBuf>,
    /// The Unix socket of the uplink's netdev
    #[arg(long, value_name = "SOCKET", requires = "device")]
    uplink: Option<PathBuf>,
    /// The device's port on a Linux bridge, in place of the sockets
    #[arg(long, value_name = "INTERFACE", conflicts_with = "device")]
    port: Option<String>,
    /// The time between challenges [default: 1s]
    #[arg(long, value_name = "TIME")]
    interval: Option<Time>,
    /// Shut the gate this long after the last answered challenge [default: 3s]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
    /// Shut the gate when the monitor's last full check is older than this [default: 10s]
    #[arg(long, value_name = "TIME")]
    max_check_age: Option<Time>,
    /// Shut the gate when a scheduled run or an attestation takes longer than this [default: 10s]
    #[arg(long, value_name = "TIME")]
    run_timeout: Option<Time>,
    /// Log how long each scheduled run took
    #[arg(long)]
    log_runs: bool,
    /// Send this signed payload to the monitors that run one of its name, whenever it changes
    #[arg(long, value_name = "FILE")]
    payload: Vec<PathBuf>,
    /// Keep the gate shut while that payload has a lower version
    #[arg(long, value_name = "NAME=VERSION", value_parser = floor)]
    min_payload_version: Vec<(String, u64)>,
    /// Attest the device, and accept the release that this file from `bartizan pack` describes
    #[arg(long, value_name = "FILE", group = "releases")]
    reference: Vec<PathBuf>,
    /// Attest the device, accept this bundle's release, and deliver it if it is the newest
    #[arg(long, value_name = "FILE", group = "releases")]
    bundle: Vec<PathBuf>,
    /// Accept the programs in this allow-list, and no unknown one
    #[arg(long, value_name = "FILE", requires = "releases")]
    allow: Vec<PathBuf>,
    /// The time between attestations [default: 1m]
    #[arg(long, value_name = "TIME", requires = "releases")]
    attest_every: Option<Time>,
    /// What becomes of a boot that follows no clean shutdown [default: verify]
    #[arg(long, value_name = "WHAT")]
    new_boot: Option<NewBoot>,
    /// Take heartbeats on this TCP address too, for a device that has another way to the proxy
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Keep the device's state and events in this database, and not only in memory
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Serve administration and the status page here
    #[arg(long, value_name = "IP:PORT")]
    admin: Option<SocketAddr>,
    /// The file of its token, which is made if it is missing [default: `token`, beside the
    /// database]
    #[arg(long, value_name = "FILE", requires = "admin")]
    token_file: Option<PathBuf>,
    /// Ask for the token even to read, which is the default
    #[arg(long, requires = "admin")]
    private: bool,
}

fn floor(text: &str) -> Result<(String, u64)> {
    let (name, version) = text
        .split_once('=')
        .context("write it like kernel-integrity=2")?;
    Ok((name.trim().to_owned(), version.trim().parse()?))
}

fn file_for(keys: Option<PathBuf>, one: One) -> File {
    let device = DeviceEntry {
        keys,
        port: one.port,
        sockets: one.device.zip(one.uplink).map(Into::into),
        interval: one.interval,
        timeout: one.timeout,
        max_check_age: one.max_check_age,
        run_timeout: one.run_timeout,
        attest: Some(!one.reference.is_empty() || !one.bundle.is_empty()),
        bundle: Some(one.bundle),
        attest_every: one.attest_every,
        reference: Some(one.reference),
        allow: Some(one.allow),
        payload: Some(one.payload),
        min_payload_version: Some(one.min_payload_version.into_iter().collect()),
        new_boot: one.new_boot,
        log_runs: Some(one.log_runs),
        ..DeviceEntry::default()
    };
    File {
        state: one.state,
        listen: one.listen,
        admin: one.admin,
        token: one.token_file,
        log: LogFormat::Plain,
        device: [(NAME.into(), device)].into(),
        ..File::default()
    }
}

pub fn run(Arguments { config, keys, one }: Arguments) -> Result<()> {
    // The ports are shut first, and stay so whatever fails after that.
    let config = match config {
        Some(path) => {
            // Whatever the outline had to skip is reported by what follows.
            let (outline, _) = Outline::salvage(&path);
            drop(bartizan_proxy::shut(&outline)?);
            Config::load(&path)?
        }
        None => {
            let file = file_for(keys, one);
            drop(bartizan_proxy::shut(&Outline::of(&file, Path::new("")))?);
            let config = Config::new(file, Path::new(""))?;
            // There is no other device to serve, and no file to reload.
            if let Some(entry) = config.rejected.first() {
                bail!("{}", entry.cause);
            }
            config
        }
    };
    // A task that panicked would leave a proxy that seems to work.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    // On one thread, no frame can be on its way out while a gate shuts.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // The other threads write long answers. On a busy core they must not make heartbeats late.
        .on_thread_start(|| {
            rustix::process::nice(NICENESS).expect("any thread may lower its own priority");
        })
        .build()?;
    runtime.block_on(bartizan_proxy::serve(config))
}
