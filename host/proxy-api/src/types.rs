//! What the HTTP API sends and takes. A later release may add fields, and kinds of event.
//!
//! The proxy makes text from a device printable before it puts that in one of these.

#![expect(
    missing_docs,
    reason = "`docs/reference/proxy.md` describes the fields"
)]

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::{Duration, SystemTime};

use bartizan_abi::measure::{self, Digest};
use bartizan_abi::wire::Nonce;
use bartizan_attestation::{Omission, Omissions};
use bartizan_quote::{PublicKey, Quote};
use serde::{Deserialize, Serialize};

use crate::Selection;
use crate::updates::{Rollout, Update};

/// A time of day in UTC, to the millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Moment(Duration);

impl Moment {
    pub fn now() -> Self {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Duration::from_millis(since.as_millis() as u64))
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0 + time)
    }

    /// How long it is until then.
    pub fn left(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }
}

impl Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + self.0).fmt(f)
    }
}

impl From<Moment> for String {
    fn from(moment: Moment) -> Self {
        moment.to_string()
    }
}

impl TryFrom<String> for Moment {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let time = humantime::parse_rfc3339(&text)?;
        Ok(Self(
            time.duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default(),
        ))
    }
}

/// The worst comes first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Quarantined,
    Disabled,
    Unreachable,
    Waiting,
    Admitted,
}

impl State {
    pub const ALL: [Self; 5] = [
        Self::Quarantined,
        Self::Disabled,
        Self::Unreachable,
        Self::Waiting,
        Self::Admitted,
    ];
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an event is about. The first five are changes of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Quarantined,
    Disabled,
    Unreachable,
    Waiting,
    Admitted,
    Finding,
    Failure,
    Attestation,
    Operator,
    Denial,
    Payload,
    Update,
    Port,
    Service,
    #[serde(other)]
    Notice,
}

impl Kind {
    pub fn is_state(self) -> bool {
        State::ALL.map(Self::from).contains(&self)
    }
}

impl From<State> for Kind {
    fn from(state: State) -> Self {
        match state {
            State::Quarantined => Self::Quarantined,
            State::Disabled => Self::Disabled,
            State::Unreachable => Self::Unreachable,
            State::Waiting => Self::Waiting,
            State::Admitted => Self::Admitted,
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Rises by one with each event that is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<i64>,
    pub time: Moment,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    pub kind: Kind,
    pub message: String,
    /// The name of the token whose order caused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

impl Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.by.iter().try_for_each(|by| write!(f, " [by {by}]"))
    }
}

impl Event {
    pub fn new(device: Option<&str>, kind: Kind, message: impl Display) -> Self {
        Self {
            id: None,
            time: Moment::now(),
            device: device.map(str::to_owned),
            kind,
            message: one_line(&message.to_string()),
            by: None,
        }
    }

    /// One that records an operator's order to the proxy as a whole.
    pub fn order(by: &str, message: impl Display) -> Self {
        Self {
            by: Some(by.to_owned()),
            ..Self::new(None, Kind::Operator, message)
        }
    }
}

/// Text from an operator or a file, without what could drive a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::new();
    for c in text.chars() {
        if c.is_control() {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// What cuts a device off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GateKind {
    Bridge,
    Tunnel,
    Sockets,
    None,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Display for GateKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub state: State,
    pub cause: Option<String>,
    pub since: Moment,
    #[serde(default)]
    pub gate: GateKind,
    /// It has a lease, whether or not there is a gate to open.
    #[serde(default)]
    pub allowed: bool,
    pub open: bool,
    pub guarded: bool,
    pub port: String,
    pub port_problem: Option<String>,
    pub report_only: bool,
    pub maintenance_until: Option<Moment>,
    pub heartbeats: u64,
    pub heartbeat_age_ms: Option<u64>,
    pub openings: u64,
    /// How many failures of its domains this proxy has heard of.
    #[serde(default)]
    pub domain_failures: u64,
    pub attestation: Option<Attestation>,
    /// The names of the checks that the device does without. An earlier proxy does not say.
    #[serde(default = "Summary::unknown_omissions")]
    pub omitted: Vec<String>,
    pub group: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub update: Option<Update>,
}

impl Summary {
    /// The `omitted` of a device of which nothing is known.
    pub fn unknown_omissions() -> Vec<String> {
        Omissions::from(Omission::OthersUnknown).names()
    }

    /// The checks that it does without, as one line.
    pub fn omitted_list(&self) -> String {
        if self.omitted.is_empty() {
            "none".into()
        } else {
            self.omitted.join(", ")
        }
    }

    /// Each check that it does without, and what that means.
    pub fn omitted_meanings(&self) -> impl Iterator<Item = (&str, &'static str)> {
        self.omitted.iter().map(|name| {
            let meaning = Omission::named(name).map(Omission::meaning);
            (
                &**name,
                meaning.unwrap_or("see the manual of the proxy's release"),
            )
        })
    }

    /// What is wrong with its port, and why it is in its state.
    pub fn causes(&self) -> String {
        let causes = [&self.port_problem, &self.cause].into_iter().flatten();
        Vec::from_iter(causes.map(String::as_str)).join("; ")
    }

    /// Where the gate stands, and what holds it there if not the state.
    pub fn gate(&self) -> &'static str {
        if self.gate == GateKind::None {
            return "none (verified only)";
        }
        if !self.guarded {
            return "unguarded";
        }
        match (self.open, self.maintenance_until, self.report_only) {
            (false, ..) => "shut",
            (true, Some(_), _) => "open (maintenance)",
            (true, None, true) => "open (report-only)",
            (true, None, false) => "open",
        }
    }
}

/// The sentence that tells an operator of a `storage_error`.
pub fn storage_alarm(error: &str) -> String {
    format!("The database cannot be written, so no gate will open: {error}")
}

/// One device by itself, with the fault of the whole proxy that can keep its gate shut.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    #[serde(flatten)]
    pub summary: Summary,
    /// Why the database cannot be written, if it cannot.
    pub storage_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetStatus {
    /// Why the database cannot be written, if it cannot.
    pub storage_error: Option<String>,
    /// What is wrong with the kernel gate, beyond any one device's port.
    pub gate_error: Option<String>,
    /// The ports that stay shut though no device names them.
    pub vacant_ports: Vec<String>,
    #[serde(default)]
    pub rollouts: Vec<Rollout>,
    pub devices: Vec<Summary>,
}

impl FleetStatus {
    /// What an operator should know of the fleet as a whole.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let gate = self
            .gate_error
            .iter()
            .map(|error| format!("The kernel gate is in trouble: {error}"));
        let vacant = (!self.vacant_ports.is_empty()).then(|| {
            let ports = self.vacant_ports.join(", ");
            format!(
                "These ports have no device, and stay shut until `bartizan-proxy free`: {ports}"
            )
        });
        gate.chain(vacant)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attestation {
    pub time: Moment,
    pub release: String,
    pub entries: u64,
    #[serde(with = "hex")]
    pub register: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub time: Moment,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Monitor {
    pub name: String,
    pub payload: String,
    pub payload_version: u64,
    pub connected: bool,
    pub heartbeat_age_ms: u64,
    pub round_trip_us: u64,
    pub check_age_ms: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub summary: Summary,
    /// Why the database cannot be written, if it cannot.
    pub storage_error: Option<String>,
    pub findings: Vec<Finding>,
    /// What the cause of its quarantine means.
    pub meaning: Option<String>,
    pub monitors: Vec<Monitor>,
    pub crashes: Option<Crashes>,
    #[serde(default)]
    pub failures: Vec<Failure>,
    #[serde(default)]
    pub checklist: Vec<String>,
    pub overview: Option<Overview>,
}

impl Report {
    /// That of a device that the proxy does not talk to.
    pub fn bare(summary: Summary) -> Self {
        Self {
            summary,
            storage_error: None,
            findings: Vec::new(),
            meaning: None,
            monitors: Vec::new(),
            crashes: None,
            failures: Vec::new(),
            checklist: Vec::new(),
            overview: None,
        }
    }
}

/// A domain's last fault, or the last expiry of its watchdog.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// When the proxy heard of it.
    pub time: Moment,
    pub domain: String,
    pub cause: String,
    /// How many the domain has had since the board started.
    pub count: u32,
    pub restarts: bool,
    pub core: u8,
    /// None if the policy withholds them, and the console's lines with them.
    pub registers: Vec<Register>,
    pub console: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Register {
    pub name: String,
    /// In hexadecimal, after `0x`.
    pub value: String,
}

impl Failure {
    /// All of it, as lines of text.
    pub fn lines(&self) -> Vec<String> {
        let Self {
            time,
            domain,
            cause,
            count,
            core,
            ..
        } = self;
        let then = if self.restarts {
            "restarted"
        } else {
            "stopped"
        };
        let mut lines = vec![format!(
            "{domain} failed on core {core} and {then}: {cause} (failure {count} since the board started, reported at {time})"
        )];
        if self.registers.is_empty() {
            lines.push("  the policy withholds its registers and its console".into());
        }
        for row in self.registers.chunks(4) {
            let cells = row
                .iter()
                .map(|it| format!(" {:>7} {:<18}", it.name, it.value));
            lines.push(String::from_iter(cells).trim_end().into());
        }
        lines.extend(self.console.iter().map(|line| format!("  | {line}")));
        lines
    }
}

/// The boots that failed. The time is when the proxy heard of the last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crashes {
    pub time: Moment,
    pub count: u64,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    pub time: Moment,
    pub firmware: String,
    pub policy_version: u64,
    pub domains: Vec<Domain>,
    pub console: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Domain {
    pub name: String,
    pub role: String,
    pub state: String,
    pub cores: Vec<u8>,
    pub boots: u64,
    pub reset_cause: String,
}

impl Domain {
    pub fn core_list(&self) -> String {
        let cores = Vec::from_iter(self.cores.iter().map(u8::to_string));
        if cores.is_empty() {
            "none".into()
        } else {
            cores.join(", ")
        }
    }
}

/// A quote and its list. Bytes are in hexadecimal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    #[serde(with = "hex")]
    pub register: Digest,
    #[serde(with = "hex")]
    pub message: Vec<u8>,
    #[serde(with = "hex")]
    pub signature: [u8; 64],
    #[serde(with = "hex")]
    pub list: Vec<u8>,
}

impl Evidence {
    pub fn new(key: &PublicKey, evidence: &bartizan_attestation::Evidence, list: Vec<u8>) -> Self {
        let Quote { message, signature } = evidence.quote;
        Self {
            key: key.into(),
            register: evidence.state.register,
            message: message.into(),
            signature,
            list,
        }
    }

    /// What a verifier takes, from a challenger who chose `nonce`.
    pub fn answering(
        &self,
        nonce: Nonce,
    ) -> Result<bartizan_attestation::Evidence, bartizan_quote::Error> {
        let state = measure::State {
            register: self.register,
            ..Default::default()
        };
        Ok(bartizan_attestation::Evidence {
            nonce,
            state,
            quote: Quote::new(&self.message, self.signature)?,
        })
    }
}

/// The body of a request that changes something. Each route reads the fields that it needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RequestBody {
    pub reason: String,
    pub restart: bool,
    pub seconds: Option<u64>,
    pub nonce: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<Selection>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub all: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
}

/// The body of every response that is an error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}
