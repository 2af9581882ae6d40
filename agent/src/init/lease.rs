//! The agent as the hook of BusyBox's `udhcpc`: applies each DHCP lease, and withdraws it.
//!
//! The DHCP server is hostile. Only addresses that parse reach a file or a command line.

use std::net::Ipv4Addr;
use std::{env, fs};

use anyhow::{Context, Result};

use super::network::{NEIGHBOUR_PATH, ip};

const RESOLVER_PATH: &str = "/etc/resolv.conf";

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
        let address = self.address;
        let prefix = self.prefix;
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
