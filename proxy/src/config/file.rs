//! The proxy's TOML file, as it is written.
//!
//! An unknown key is an error, so that a typing mistake never leaves a default in force. Only the
//! form is checked here; `load` checks the meaning.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bartizan_files::text;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer};
use toml::de::{DeTable, DeValue};

use crate::gate::Timing;

/// The version of the file.
pub const VERSION: u32 = 1;
/// Where the database is by default. The client looks for the token beside it.
const DEFAULT_STATE: &str = "/var/lib/bartizan-proxy/state.db";
pub(super) const MAX_FILE: u64 = 64 << 20;

/// The top level. `docs/reference/proxy.md` describes each key.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "they are the file's keys")]
pub struct File {
    pub version: Option<u32>,
    pub state: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub https: Option<Https>,
    pub token: Option<PathBuf>,
    pub private: bool,
    pub log: LogFormat,
    pub webhook: Option<String>,
    pub webhook_secret: Option<PathBuf>,
    pub webhook_ca: Option<PathBuf>,
    pub retention: u64,
    pub table: String,
    pub dhcp: bool,
    pub defaults: DeviceEntry,
    pub group: BTreeMap<String, DeviceEntry>,
    pub device: BTreeMap<String, DeviceEntry>,
    pub exception: BTreeMap<String, Exception>,
    /// What is wrong with each device's table that could not be read. `device` has just its port.
    #[serde(skip)]
    pub unreadable: BTreeMap<String, String>,
}

impl Default for File {
    fn default() -> Self {
        Self {
            version: None,
            state: Some(DEFAULT_STATE.into()),
            listen: None,
            admin: Some(bartizan_proxy_api::DEFAULT_ADDRESS),
            https: None,
            token: None,
            private: true,
            log: LogFormat::Text,
            webhook: None,
            webhook_secret: None,
            webhook_ca: None,
            retention: 1_000_000,
            table: "bartizan".into(),
            dhcp: true,
            defaults: DeviceEntry::default(),
            group: BTreeMap::new(),
            device: BTreeMap::new(),
            exception: BTreeMap::new(),
            unreadable: BTreeMap::new(),
        }
    }
}

impl File {
    /// `device`, with what it leaves out taken from its group, or else from the defaults.
    pub(super) fn complete(&self, device: &DeviceEntry) -> Result<DeviceEntry> {
        ensure!(
            device.rollout.is_none(),
            "`rollout` belongs to a group, or to [defaults]"
        );
        let Some(name) = device.group.as_ref().or(self.defaults.group.as_ref()) else {
            return Ok(device.over(&self.defaults));
        };
        let Some(group) = self.group.get(name) else {
            bail!("there is no [group.{}]", name.escape_debug());
        };
        Ok(device.over(group).over(&self.defaults))
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?)
    }

    /// Reads the text of a file.
    pub fn parse(text: &str) -> Result<Self> {
        let mut document = DeTable::parse(text)?;
        // Each device is read by itself, so that a mistake in one is that one's alone.
        let devices = match document.get_mut().get_mut("device").map(|it| it.get_mut()) {
            Some(DeValue::Table(devices)) => std::mem::take(devices),
            _ => DeTable::new(),
        };
        let mut file = Self::deserialize(document.into_deserializer()).map_err(|mut error| {
            error.set_input(Some(text));
            error
        })?;
        let line_ends = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        for (name, table) in devices {
            let name = name.into_inner().into_owned();
            let port = string(table.get_ref(), "port").map(str::to_owned);
            let tunnel = string(table.get_ref(), "tunnel").map(str::to_owned);
            let start = table.span().start;
            let device =
                DeviceEntry::deserialize(table.into_deserializer()).unwrap_or_else(|error| {
                    let offset = error.span().map_or(start, |span| span.start);
                    let line = 1 + line_ends.partition_point(|&end| end < offset);
                    file.unreadable
                        .insert(name.clone(), format!("line {line}: {}", error.message()));
                    DeviceEntry {
                        port,
                        tunnel,
                        ..DeviceEntry::default()
                    }
                });
            file.device.insert(name, device);
        }
        match file.version {
            Some(VERSION) => Ok(file),
            Some(version) => bail!("it has version {version}, not {VERSION}"),
            None => bail!("it lacks the line `version = {VERSION}`"),
        }
    }
}

/// The text of the file at `path`, however an editor has saved it.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = bartizan_files::read(path, MAX_FILE)?;
    let text = text::normalise(&text::decode(&bytes)?);
    // The parser's message would quote the secret.
    ensure!(
        !text.contains("proxy_secret ="),
        "it is a key file; name it as a device's `keys`"
    );
    Ok(text)
}

/// The value of `key` in `table`, if that is a string.
pub(super) fn string<'a>(table: &'a DeValue<'_>, key: &str) -> Option<&'a str> {
    table.get(key)?.get_ref().as_str()
}

/// How the log is written.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// Each event's message.
    Plain,
    /// Its device's name, then its message.
    Text,
    /// An object on each line.
    Json,
}

/// What becomes of a boot that follows no clean shutdown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum NewBoot {
    /// It is judged by what its card has kept of the boots before, or else waits for an operator.
    #[default]
    Verify,
    /// It waits for an operator.
    Quarantine,
    /// It is recorded, and judged like any other.
    Admit,
}

/// `[https]`: where administration listens for other hosts.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Https {
    /// The address.
    pub listen: SocketAddr,
    /// The server's certificate, and then those that lead to a root.
    pub certificate: PathBuf,
    /// Its secret key.
    pub key: PathBuf,
}

/// The value of `gate`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ungated {
    /// The device is verified, and nothing cuts it off.
    None,
}

/// The times that suit a kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// A cable to the proxy's host.
    Local,
    /// A path that delays and loses packets.
    Remote,
    /// One that is also paid for by the byte.
    Metered,
}

impl Profile {
    /// Its times, for a device that is attested.
    pub fn timing(self) -> Timing {
        let seconds = match self {
            Self::Local => [1, 3, 10, 10, 60],
            // TCP has time to send a challenge three more times, over a round trip of a second.
            Self::Remote => [5, 30, 40, 120, 60],
            Self::Metered => [60, 180, 190, 300, 3600],
        };
        let [interval, timeout, max_check_age, run_timeout, attest_every] =
            seconds.map(Duration::from_secs);
        Timing {
            interval,
            timeout,
            max_check_age,
            run_timeout,
            attest_every: Some(attest_every),
        }
    }
}

/// How a group takes a new bundle.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rollout {
    /// How many devices have to commit it before any other gets it.
    pub first: usize,
    /// How many may be under way at once.
    pub at_once: usize,
    /// How many have to fall back for the rollout to stop.
    pub stop_after: usize,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            first: 3,
            at_once: 20,
            stop_after: 1,
        }
    }
}

macro_rules! device {
    ($($(#[$meta:meta])* $key:ident: $kind:ty,)*) => {
        /// A `[device.NAME]`, a `[group.NAME]` or `[defaults]`.
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[expect(missing_docs, reason = "they are the file's keys")]
        pub struct DeviceEntry {
            $($(#[$meta])* pub $key: Option<$kind>,)*
        }

        impl DeviceEntry {
            /// With what it leaves out taken from `defaults`.
            fn or(&self, defaults: &Self) -> Self {
                Self { $($key: self.$key.as_ref().or(defaults.$key.as_ref()).cloned(),)* }
            }
        }
    };
}

device! {
    keys: PathBuf,
    port: String,
    vlan: u16,
    sockets: [PathBuf; 2],
    tunnel: String,
    gate: Ungated,
    profile: Profile,
    interval: Time,
    timeout: Time,
    max_check_age: Time,
    run_timeout: Time,
    attest: bool,
    attest_every: Time,
    #[serde(deserialize_with = "paths")]
    reference: Vec<PathBuf>,
    #[serde(deserialize_with = "paths")]
    allow: Vec<PathBuf>,
    #[serde(deserialize_with = "paths")]
    payload: Vec<PathBuf>,
    #[serde(deserialize_with = "paths")]
    bundle: Vec<PathBuf>,
    group: String,
    labels: BTreeMap<String, String>,
    rollout: Rollout,
    min_payload_version: BTreeMap<String, u64>,
    new_boot: NewBoot,
    report_only: bool,
    log_runs: bool,
}

impl DeviceEntry {
    /// As [`Self::or`], but labels add up, a gate of its own replaces any other kind, and a profile of
    /// its own replaces the shared times.
    fn over(&self, shared: &Self) -> Self {
        let mut entry = self.or(shared);
        if self.port.is_some()
            || self.sockets.is_some()
            || self.tunnel.is_some()
            || self.gate.is_some()
        {
            entry.tunnel.clone_from(&self.tunnel);
            entry.gate = self.gate;
        }
        if self.profile.is_some() {
            entry.interval = self.interval;
            entry.timeout = self.timeout;
            entry.max_check_age = self.max_check_age;
            entry.run_timeout = self.run_timeout;
            entry.attest_every = self.attest_every;
        }
        if let (Some(own), Some(shared)) = (&self.labels, &shared.labels) {
            entry.labels = Some(shared.clone().into_iter().chain(own.clone()).collect());
        }
        entry
    }
}

fn paths<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Vec<PathBuf>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a path, or a list of paths")]
    enum Paths {
        One(PathBuf),
        Many(Vec<PathBuf>),
    }
    Ok(Some(match Paths::deserialize(value)? {
        Paths::One(path) => vec![path],
        Paths::Many(paths) => paths,
    }))
}

/// A time such as `200ms`, from a millisecond to a day.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 60 * 60);
        let duration = humantime::parse_duration(text)?;
        ensure!(allowed.contains(&duration), "it must be from 1ms to 24h");
        Ok(Self(duration))
    }
}

impl TryFrom<String> for Time {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// An `[exception.NAME]`: one service that a device reaches through a shut gate.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exception {
    /// The server.
    pub address: Ipv4Addr,
    /// The router on the way there, if it is on another network.
    pub via: Option<Ipv4Addr>,
    /// Its protocol.
    pub protocol: Protocol,
    /// Its port.
    pub port: u16,
    /// The most packets a second, each way and for each device.
    pub rate: u32,
}

impl Exception {
    /// Whom a device has to find by ARP.
    pub fn next_hop(&self) -> Ipv4Addr {
        self.via.unwrap_or(self.address)
    }
}

/// An exception's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}
