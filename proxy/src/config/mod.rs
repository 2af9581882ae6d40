//! What a proxy is told: a [`File`], checked, with every file that it names read.
//!
//! A [`Config`] that exists is sound: no two devices share a key or a port, and every time and
//! limit is in range. A mistake in one device's entry rejects that entry alone.

mod administration;
mod entries;
mod file;
mod load;
mod outline;
mod port;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::payload::Name;
use bartizan_attestation::{Edition, Expectations, Omission, Omissions};
use bartizan_bundle::Bundle;
use bartizan_keys::name::{MAX_NAME, check_name};
use bartizan_keys::proxy_key::Keys;
use bartizan_proxy_api::tls::ServerConfig;

pub use self::administration::Receiver;
pub use self::entries::Rejected;
pub use self::file::{
    DeviceEntry, Exception, File, LogFormat, NewBoot, Profile, Protocol, Rollout, Time, Ungated,
    VERSION, read_text,
};
use self::load::Files;
pub use self::load::device_of;
pub(crate) use self::load::stamp;
pub use self::outline::Outline;
pub use self::port::{BridgePort, Port, Seat, TunnelPort};
use crate::gate::Timing;

/// The most devices of one proxy.
pub const MAX_DEVICES: usize = 65_536;
/// The most exceptions.
pub const MAX_EXCEPTIONS: usize = 32;
/// The most labels of one device.
const MAX_LABELS: usize = 16;
/// The most packets a second that an exception lets through.
pub const MAX_RATE: u32 = 100_000;
/// The longest alternative name of an interface: Linux's `ALTIFNAMSIZ`, less the final zero.
const MAX_INTERFACE: usize = 127;

/// Everything that a proxy is told.
#[derive(Clone)]
pub struct Config {
    /// The file that this came from, for reloads.
    pub source: Option<PathBuf>,
    /// What only a restart changes.
    pub fixed: Fixed,
    /// How the log is written.
    pub log: LogFormat,
    /// Where changes of state are posted.
    pub webhook: Option<Arc<Receiver>>,
    /// The certificate and the key of `[https]`.
    pub tls: Option<Arc<ServerConfig>>,
    /// What the operator should know of a file that is used all the same.
    pub warning: Option<String>,
    /// How many events are kept.
    pub retention: u64,
    /// What passes a shut gate.
    pub exceptions: Arc<Exceptions>,
    /// The devices.
    pub devices: Vec<Arc<Settings>>,
    /// The entries that cannot be used.
    pub rejected: Vec<Rejected>,
}

/// The settings that a reload cannot change.
#[derive(Clone, Debug, PartialEq)]
pub struct Fixed {
    /// The database, unless the state is to be lost at exit.
    pub state: Option<PathBuf>,
    /// An address of this host at which to take heartbeats as well.
    pub listen: Option<SocketAddr>,
    /// Where administration listens, and the file of its token.
    pub admin: Option<(SocketAddr, PathBuf)>,
    /// Where it also listens, with TLS.
    pub https: Option<SocketAddr>,
    /// Whether reading takes the token too.
    pub private: bool,
    /// The name of the kernel gate's table.
    pub table: String,
}

impl Fixed {
    /// The first key of the file in which it is not as `other`.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let keys = [
            ("`state`", self.state == other.state),
            ("`listen`", self.listen == other.listen),
            ("`admin` or `token`", self.admin == other.admin),
            ("the `listen` of [https]", self.https == other.https),
            ("`private`", self.private == other.private),
            ("`table`", self.table == other.table),
        ];
        keys.into_iter()
            .find_map(|(key, is_same)| (!is_same).then_some(key))
    }
}

/// What passes a shut gate.
#[derive(Debug, Default, PartialEq)]
pub struct Exceptions {
    /// Broadcast DHCP.
    pub dhcp: bool,
    /// Traffic with these servers.
    pub servers: Vec<Exception>,
}

/// Keys and values, by which an operator chooses devices.
pub type Labels = Box<[(String, String)]>;

/// Tells one version of a file from another.
pub(crate) type Stamp = (u64, u64, i64, i64);

/// One device.
pub struct Settings {
    /// Its name.
    pub name: String,
    /// Its keys.
    pub keys: Keys,
    /// Where they came from.
    pub key_file: PathBuf,
    /// Its port.
    pub port: Port,
    /// The heartbeats' timing.
    pub timing: Timing,
    /// What it may run, if it is attested.
    pub expected: Option<Arc<Expectations>>,
    /// The allow-lists in that, as the database keeps them.
    pub(crate) editions: Vec<Arc<Edition>>,
    /// The files behind that.
    pub(crate) stamps: Vec<Stamp>,
    /// Where signed payloads are, or will be.
    pub payloads: Vec<PathBuf>,
    /// Its releases, the newest last.
    pub bundles: Vec<Arc<Bundle>>,
    /// Its group.
    pub group: Option<Arc<str>>,
    /// Its labels.
    pub labels: Labels,
    /// How its group takes a new bundle.
    pub rollout: Rollout,
    /// The least version that each of these payloads must have.
    pub floors: Vec<(Name, u64)>,
    /// What becomes of a boot that follows no clean shutdown.
    pub new_boot: NewBoot,
    /// Whether its gate is held open.
    pub report_only: bool,
    /// Whether each scheduled run gets a line in the log.
    pub log_runs: bool,
}

impl Settings {
    /// The bundle that it is to run.
    pub fn target(&self) -> Option<&Arc<Bundle>> {
        self.bundles.last()
    }

    /// The checks that its entry switches off, whatever release it runs.
    pub fn omitted(&self) -> Omissions {
        let mut omitted = Omissions::default();
        omitted.add_if(self.report_only || self.port == Port::None, Omission::Gate);
        omitted.add_if(self.expected.is_none(), Omission::Attestation);
        let admits_any_boot = matches!(self.new_boot, NewBoot::Admit);
        omitted.add_if(admits_any_boot, Omission::CleanShutdown);
        omitted
    }
}

impl Config {
    /// Reads and checks the file at `path`.
    pub fn load(path: &Path) -> Result<Self> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let config = File::read(path).and_then(|file| Self::new(file, folder));
        let config = config.with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self {
            source: Some(path.to_owned()),
            ..config
        })
    }

    /// Checks `file`, whose paths start from `folder`. A device's entry that is wrong is no error,
    /// but one of [`Self::rejected`].
    pub fn new(file: File, folder: &Path) -> Result<Self> {
        ensure!(
            file.device.len() <= MAX_DEVICES,
            "a proxy has at most {MAX_DEVICES} devices"
        );
        ensure!(
            file.exception.len() <= MAX_EXCEPTIONS,
            "a proxy has at most {MAX_EXCEPTIONS} exceptions"
        );
        ensure!(
            file.retention >= 100,
            "`retention` must be 100 events or more"
        );
        check_table(&file.table)?;
        check_shared(&file.defaults, "defaults")?;
        for (name, group) in &file.group {
            check_name(name, MAX_NAME).context("a group's name is wrong")?;
            check_shared(group, &format!("group.{name}"))?;
            ensure!(
                group.group.is_none(),
                "[group.{name}] cannot itself be in a `group`"
            );
        }
        let webhook = administration::receiver(&file, folder)?;
        let tls = administration::tls(&file, folder)?;
        let (admin, warning) = administration::confine(file.admin);
        for (name, exception) in &file.exception {
            ensure!(
                (1..=MAX_RATE).contains(&exception.rate),
                "in [exception.{name}]: `rate` must be from 1 to {MAX_RATE}"
            );
        }

        let mut files = Files::new(folder);
        let mut devices = Vec::new();
        let mut rejected = Vec::new();
        let mut revoked = HashMap::new();
        for (name, device) in &file.device {
            let complete = file.complete(device);
            let known = complete.as_ref().unwrap_or(device).clone();
            let settings = match file.unreadable.get(name) {
                Some(cause) => Err(anyhow::Error::msg(cause.clone())),
                None if known.gate.is_some() && file.listen.is_none() => Err(anyhow::Error::msg(
                    "with no gate it reaches the proxy only at `listen`, which the file lacks",
                )),
                None => complete.and_then(|device| files.settings(name, device)),
            };
            match settings {
                Ok(settings) => devices.push(Arc::new(settings)),
                Err(error) => {
                    let entry = Rejected {
                        labels: load::labels(&known).unwrap_or_default(),
                        group: known.group.as_deref().map(Into::into),
                        ..Rejected::new(name, files.port_to_guard(&known), &error)
                    };
                    if let Some(keys) = known.keys.filter(|_| entry.is_revoked) {
                        revoked
                            .extend(device_of(&folder.join(keys)).map(|key| (key, name.clone())));
                    }
                    rejected.push(entry);
                }
            }
        }

        let state = file.state.map(|state| folder.join(state));
        let token = file.token.map(|token| folder.join(token));
        let token = token.or_else(|| Some(state.as_ref()?.with_file_name("token")));
        let admin = admin.map(|address| Some((address, token?)));
        let mut config = Self {
            source: None,
            fixed: Fixed {
                state,
                listen: file.listen,
                admin: admin
                    .map(|admin| admin.context("administration needs a file for its token"))
                    .transpose()?,
                https: file.https.map(|https| https.listen),
                private: file.private
                    || file
                        .admin
                        .is_some_and(|address| !address.ip().is_loopback()),
                table: file.table,
            },
            log: file.log,
            webhook,
            tls,
            warning,
            retention: file.retention,
            exceptions: Arc::new(Exceptions {
                dhcp: file.dhcp,
                servers: file.exception.into_values().collect(),
            }),
            devices,
            rejected,
        };
        config.reject_copies(&revoked);
        config.reject_clashes();
        Ok(config)
    }

    /// What the kernel gate needs of it.
    pub fn outline(&self) -> Outline {
        Outline {
            table: self.fixed.table.clone(),
            state: self.fixed.state.clone(),
            ports: self.interfaces(),
        }
    }

    /// The port of each entry that names one, right or wrong.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        let rejected = self.rejected.iter().filter_map(|entry| entry.port.as_ref());
        self.devices
            .iter()
            .map(|device| &device.port)
            .chain(rejected)
    }

    /// The interfaces that any entry names.
    pub fn interfaces(&self) -> BTreeSet<String> {
        let names = BTreeSet::from_iter(self.ports().filter_map(Port::seat).map(|it| it.interface));
        names.into_iter().map(str::to_owned).collect()
    }
}

/// Checks a table whose settings are for many devices.
fn check_shared(entry: &DeviceEntry, title: &str) -> Result<()> {
    let DeviceEntry {
        keys: None,
        port: None,
        vlan: None,
        sockets: None,
        ..
    } = entry
    else {
        bail!("`keys`, `port`, `vlan` and `sockets` belong to each device, not to [{title}]");
    };
    let rollout = entry.rollout.unwrap_or_default();
    ensure!(
        rollout.at_once > 0 && rollout.stop_after > 0,
        "in [{title}]: a rollout's `at_once` and `stop_after` must be 1 or more"
    );
    Ok(())
}

fn check_interface(name: &str) -> Result<()> {
    check_name(name, MAX_INTERFACE)
}

fn check_table(name: &str) -> Result<()> {
    ensure!(
        check_name(name, MAX_NAME).is_ok() && name.starts_with(|c: char| c.is_ascii_alphabetic()),
        "`table` must be a name that starts with a letter"
    );
    Ok(())
}
