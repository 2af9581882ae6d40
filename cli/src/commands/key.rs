//! `bartizan key`: a fleet's key ring and its devices.

mod eeprom;
mod list;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bartizan_keys::boot_key::BootKey;
use bartizan_keys::devices::{self, Names};
use bartizan_keys::keyring::{CURRENT, Keyring};
use bartizan_keys::lifecycle;
use bartizan_keys::tunnel::{self, Endpoint, Way};
use bartizan_process::progress;
use ipnet::{IpNet, Ipv4Net};

/// What to do with keys.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key ring: a private folder with a fleet key, a signing key and a boot key
    New {
        /// The ring's folder, which must be missing or empty
        ring: PathBuf,
        /// Where the boot key is kept
        #[command(flatten)]
        outside: Outside,
    },
    /// Give a boot key to a ring that has none
    Boot {
        /// The ring's folder
        ring: PathBuf,
        /// Where the boot key is kept
        #[command(flatten)]
        outside: Outside,
    },
    /// Write the signed configuration with which a Pi's EEPROM boots only the ring's releases
    Eeprom {
        /// The ring's folder
        ring: PathBuf,
        /// The folder for boot.conf and boot.conf.sig
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// A program that signs with a boot key that is kept elsewhere, as a Pi's HSM wrapper does
        #[arg(long, value_name = "PROGRAM", env = "BARTIZAN_SIGN_WITH")]
        sign_with: Option<PathBuf>,
    },
    /// List a ring's keys and devices, without any secret
    List {
        /// The ring's folder
        ring: PathBuf,
        /// Print a JSON list in place of the table
        #[arg(long)]
        json: bool,
    },
    /// Retire the signing key for a new one, or give devices new identities
    Rotate {
        /// The ring's folder
        ring: PathBuf,
        /// Replace these devices' identities, and leave the signing key alone
        #[arg(long, value_name = "NAME", num_args = 1..)]
        device: Vec<String>,
        /// A new way for those devices to reach their proxy
        #[command(flatten)]
        reach: Reach,
    },
    /// Make a WireGuard tunnel for devices at other sites, and print the file for the proxy's host
    Tunnel {
        /// The ring's folder
        ring: PathBuf,
        /// The name of its interface on the proxy's host
        name: String,
        /// Where devices reach that host, by UDP
        #[arg(long, value_name = "HOST:PORT")]
        endpoint: Endpoint,
        /// The addresses of the host and its devices [default: 10.66.0.0/16, or the next that is free]
        #[arg(long, value_name = "CIDR")]
        network: Option<Ipv4Net>,
        /// A network of yours that the devices reach through it
        #[arg(long, value_name = "CIDR")]
        route: Vec<IpNet>,
    },
    /// Stop trusting a signing key, or devices
    #[command(group = clap::ArgGroup::new("what").required(true))]
    Revoke {
        /// The ring's folder
        ring: PathBuf,
        /// The signing key. A new one replaces it if it is the current one
        #[arg(long, value_name = "ID", group = "what")]
        key: Option<String>,
        /// The devices
        #[arg(long, value_name = "NAME", num_args = 1.., group = "what")]
        device: Vec<String>,
    },
    /// Write each new device's identity and its proxy's entry, and print its folder
    Provision {
        /// The ring's folder or, with --development, any other folder
        ring: PathBuf,
        /// The devices' names
        #[arg(value_name = "NAME", required_unless_present = "count")]
        names: Vec<String>,
        /// Make this many numbered devices, in place of named ones
        #[arg(long, value_name = "NUMBER", conflicts_with = "names")]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
        count: Option<u32>,
        /// What comes before each number
        #[arg(long, value_name = "TEXT", default_value = devices::PREFIX, conflicts_with = "names")]
        prefix: String,
        /// Make development identities, which need no ring and which a release refuses
        #[arg(long)]
        development: bool,
        /// How they reach their proxy
        #[command(flatten)]
        reach: Reach,
    },
}

/// How devices reach their proxy.
#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Reach {
    /// Reach the proxy through this tunnel of the ring's
    #[arg(long, value_name = "NAME")]
    tunnel: Option<String>,
    /// Reach the proxy at its `listen` address, with no gate
    #[arg(long, value_name = "HOST:PORT")]
    proxy: Option<Endpoint>,
    /// Reach the proxy on one of its own ports, as a new device does by default
    #[arg(long)]
    link: bool,
}

impl Reach {
    fn way(self) -> Option<Way> {
        let link = self.link.then_some(Way::Link);
        (self.tunnel.map(Way::Tunnel))
            .or(self.proxy.map(Way::Proxy))
            .or(link)
    }
}

/// A boot key whose secret half is not in the ring.
#[derive(clap::Args)]
pub struct Outside {
    /// The public half, in PEM, of a boot key that is kept in an HSM [default: make a key]
    #[arg(long, value_name = "FILE")]
    boot_public: Option<PathBuf>,
}

/// Runs the command.
pub fn run(command: Command) -> Result<()> {
    const RELOAD: &str = "give each one's proxy the proxy.key in its folder, and reload it";
    match command {
        Command::Boot { ring, outside } => {
            let ring = lifecycle::add_boot_key(&ring, outside.boot_public.as_deref())?;
            let id = BootKey::of(&ring)?.fingerprint()?;
            progress(
                "Added",
                format_args!("the boot key {id}; renew the ring's backup"),
            );
            Ok(())
        }
        Command::Eeprom {
            ring,
            folder,
            sign_with,
        } => eeprom::run(&ring, &folder, sign_with.as_deref()),
        Command::New { ring, outside } => {
            let ring = lifecycle::create_with(&ring, outside.boot_public.as_deref())?;
            let folder = ring.folder.display();
            progress(
                "Made",
                format_args!("the key ring {folder}; keep a private backup of it"),
            );
            print_current(&ring)
        }
        Command::List { ring, json } => list::run(&ring, json),
        Command::Tunnel {
            ring,
            name,
            endpoint,
            network,
            route,
        } => {
            let file = tunnel::create(&ring, &name, endpoint, network, route)?;
            let advice = format!(
                "copy its file to /etc/wireguard on the proxy's host, and enable wg-quick@{name}"
            );
            progress("Made", format_args!("the tunnel {name}; {advice}"));
            Ok(writeln!(io::stdout(), "{}", file.display())?)
        }
        Command::Rotate {
            ring,
            device,
            reach,
        } if device.is_empty() => {
            ensure!(reach.way().is_none(), "name the devices with --device");
            let (old, ring) = lifecycle::rotate(&ring)?;
            progress(
                "Retired",
                format_args!("{old}; sign with --key {old} for images packed before now"),
            );
            print_current(&ring)
        }
        Command::Rotate {
            ring,
            device,
            reach,
        } => {
            let advice = format!("give each its new device.id, and {RELOAD}");
            report(
                "Rotated",
                &devices::rotate(&ring, &device, reach.way().as_ref())?,
                &advice,
            )
        }
        Command::Revoke {
            ring,
            key: Some(id),
            ..
        } => {
            let (old, ring) = lifecycle::revoke(&ring, &id)?;
            progress(
                "Revoked",
                format_args!("{old}; a device trusts it until it has a new image"),
            );
            print_current(&ring)
        }
        Command::Revoke { ring, device, .. } => {
            let advice = "copy each one's proxy.key over the proxy's copy (or take the device out of \
                          proxy.toml), then run `bartizan-proxy reload`";
            report("Revoked", &devices::revoke(&ring, &device)?, advice)
        }
        Command::Provision {
            ring,
            names,
            count,
            prefix,
            development,
            reach,
        } => {
            let way = reach.way().unwrap_or_default();
            let names = count.map_or(Names::Given(names), |count| Names::Numbered(prefix, count));
            let homes = if development {
                devices::provision_development(&ring, names, &way)?
            } else {
                devices::provision(&ring, names, &way)?
            };
            report(
                "Provisioned",
                &homes,
                "device.id is for the device, and proxy.key for its proxy",
            )
        }
    }
}

fn print_current(ring: &Keyring) -> Result<()> {
    let id = ring.signer(CURRENT)?.public;
    Ok(writeln!(io::stdout(), "the current signing key is {id}")?)
}

fn report(verb: &str, homes: &[PathBuf], advice: &str) -> Result<()> {
    let count = homes.len();
    let plural = if homes.len() == 1 { "" } else { "s" };
    progress(verb, format_args!("{count} device{plural}; {advice}"));
    let mut out = BufWriter::new(io::stdout().lock());
    for home in homes {
        writeln!(out, "{}", home.display())?;
    }
    Ok(out.flush()?)
}
