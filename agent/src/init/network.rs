//! Network set-up, by BusyBox's `ip` and `udhcpc`.
//!
//! The interface gets a fixed link-local address at once, by which the relay reaches the proxy,
//! and a leased one whenever a DHCP server answers.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_abi::wire;
use bartizan_agent::AGENT_PATH;

use super::services::Services;
use super::{busybox, process};
use crate::say;
use crate::wait::within;

/// The name under which `udhcpc` runs the agent when the lease changes.
pub const LEASE_HOOK: &str = "/run/bartizan-lease-hook";

/// Exists while there is a lease, and names a host beyond the gate.
pub const NEIGHBOUR_PATH: &str = "/run/bartizan-neighbour";

/// An interface on USB appears some time after its driver loads.
const INTERFACE_WAIT: Duration = Duration::from_secs(5);
/// How long a command waits for a usable network before it runs without one.
const USABLE_WAIT: Duration = Duration::from_secs(60);

/// Configures loopback and the first real interface. Returns whether there is one.
pub fn bring_up(expect_interface: bool, watched: bool, services: &mut Services) -> Result<bool> {
    ip("link set lo up")?;
    let limit = if expect_interface {
        INTERFACE_WAIT
    } else {
        Duration::ZERO
    };
    let Some(interface) = within(limit, first_interface) else {
        return Ok(false);
    };
    if watched {
        link(Some(&interface))?;
    } else {
        ip(&format!("link set {interface} up"))?;
    }

    std::os::unix::fs::symlink(AGENT_PATH, LEASE_HOOK).context(LEASE_HOOK)?;
    services.keep("the DHCP client", move || {
        // Stay in the foreground; ask ten times a second apart, rest for five seconds, and repeat.
        let options = "-f -t 10 -T 1 -A 5".split(' ');
        let options = options.chain(["-i", &interface, "-s", LEASE_HOOK]);
        process::spawn(busybox("udhcpc", options).stderr(Stdio::null()))
    })?;
    Ok(true)
}

/// Brings up an interface, by default the first real one, with the address that the relay uses.
pub fn link(interface: Option<&str>) -> Result<()> {
    let first = || within(INTERFACE_WAIT, first_interface);
    let interface =
        (interface.map(str::to_owned).or_else(first)).context("there is no network interface")?;
    let address = wire::DEVICE;
    let prefix = wire::PREFIX;
    ip(&format!(
        "address replace {address}/{prefix} dev {interface} scope link"
    ))?;
    ip(&format!("link set {interface} up"))
}

fn first_interface() -> Option<String> {
    let entries = fs::read_dir("/sys/class/net").ok()?.flatten();
    let real = entries.filter(|entry| entry.path().join("device").exists());
    real.filter_map(|entry| entry.file_name().into_string().ok())
        .min()
}

/// Waits, for a bounded time, for a lease and, if there is a gate, for a ping to get through it.
pub fn wait_until_usable(gated: bool) {
    let usable = || {
        let neighbour = fs::read_to_string(NEIGHBOUR_PATH).ok()?;
        (!gated || answers_ping(&neighbour)).then_some(())
    };
    if within(USABLE_WAIT, usable).is_none() {
        say!("the network is not usable after {USABLE_WAIT:?}; running the command without it");
    }
}

fn answers_ping(host: &str) -> bool {
    let mut ping = busybox("ping", ["-c", "1", "-W", "1", host]);
    let status = ping.stdout(Stdio::null()).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}

/// Runs `ip`, which may be BusyBox's.
pub fn ip(arguments: &str) -> Result<()> {
    run("ip", arguments)
}

/// Loads a module, and those that it needs.
pub fn modprobe(module: &str) -> Result<()> {
    run("modprobe", module)
}

fn run(program: &str, arguments: &str) -> Result<()> {
    let output = (Command::new(program)
        .env("PATH", process::PATH)
        .args(arguments.split(' '))
        .output())
    .with_context(|| format!("cannot run `{program}`"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`{program} {arguments}` failed: {}",
        complaint.trim()
    );
    Ok(())
}
