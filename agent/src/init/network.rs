//! Network set-up, by BusyBox's `ip` and `udhcpc`.
//!
//! The interface gets a fixed link-local address at once, by which the relay reaches the proxy,
//! and a leased one whenever a DHCP server answers.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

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
const NEIGHBOUR_PATH: &str = "/run/bartizan-neighbour";
const RESOLVER_PATH: &str = "/etc/resolv.conf";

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
    let (address, prefix) = (wire::DEVICE, wire::PREFIX);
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

/// What a DHCP server granted. Parsing it into addresses keeps the server's text out of files and
/// command lines.
#[derive(Debug, PartialEq, Eq)]
struct Lease {
    address: Ipv4Addr,
    prefix: u8,
    server: Option<Ipv4Addr>,
    router: Option<Ipv4Addr>,
    name_servers: Vec<Ipv4Addr>,
}

impl Lease {
    /// Reads the variables that `udhcpc` gives its hook.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let addresses = |name| -> Vec<Ipv4Addr> {
            let list = variable(name).unwrap_or_default();
            list.split(' ').flat_map(str::parse).collect()
        };
        let first = |name| addresses(name).first().copied();
        Some(Self {
            address: first("ip")?,
            prefix: first("subnet").map_or(24, |mask| mask.to_bits().leading_ones() as u8),
            server: first("serverid"),
            router: first("router"),
            name_servers: addresses("dns"),
        })
    }

    fn apply(&self, interface: &str) -> Result<()> {
        let (address, prefix) = (self.address, self.prefix);
        ip(&format!(
            "address replace {address}/{prefix} broadcast + dev {interface}"
        ))?;
        if let Some(router) = self.router {
            ip(&format!(
                "route replace default via {router} dev {interface} onlink"
            ))?;
        }
        let servers = self.name_servers.iter();
        let resolver: String = servers.map(|at| format!("nameserver {at}\n")).collect();
        fs::write(RESOLVER_PATH, resolver).context(RESOLVER_PATH)?;
        let neighbour = self.router.or(self.server).unwrap_or(address);
        fs::write(NEIGHBOUR_PATH, neighbour.to_string()).context(NEIGHBOUR_PATH)
    }
}

/// The agent as `udhcpc`'s hook.
pub fn apply_lease() -> Result<()> {
    let interface = env::var("interface").context("only udhcpc runs this")?;
    match env::args().nth(1).as_deref() {
        Some("bound" | "renew") => Lease::from_variables(|name| env::var(name).ok())
            .context("the lease has no address")?
            .apply(&interface),
        Some("deconfig") if fs::remove_file(NEIGHBOUR_PATH).is_ok() => {
            // The link-local address has another scope, and stays.
            ip(&format!("-4 address flush dev {interface} scope global"))?;
            ip(&format!("-4 route flush dev {interface} scope global"))
        }
        _ => Ok(()),
    }
}

fn ip(arguments: &str) -> Result<()> {
    let status = (Command::new("ip")
        .env("PATH", process::PATH)
        .args(arguments.split(' '))
        .status())
    .context("cannot run `ip`")?;
    ensure!(status.success(), "`ip {arguments}` failed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(variables: &[(&str, &str)]) -> Option<Lease> {
        Lease::from_variables(|name| {
            let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
            Some((*value).to_owned())
        })
    }

    #[test]
    fn a_lease_keeps_addresses_and_nothing_else() {
        let granted = lease(&[
            ("ip", "10.0.2.15"),
            ("subnet", "255.255.240.0"),
            ("router", "10.0.2.2 10.0.2.9"),
            ("dns", "10.0.2.3 x\nsearch 10.0.2.4"),
        ]);
        let expected = Lease {
            address: Ipv4Addr::new(10, 0, 2, 15),
            prefix: 20,
            server: None,
            router: Some(Ipv4Addr::new(10, 0, 2, 2)),
            name_servers: vec![Ipv4Addr::new(10, 0, 2, 3), Ipv4Addr::new(10, 0, 2, 4)],
        };
        assert_eq!(granted, Some(expected));
    }

    #[test]
    fn a_lease_needs_an_address() {
        assert_eq!(lease(&[("ip", "dev"), ("router", "10.0.2.2")]), None);
    }
}
