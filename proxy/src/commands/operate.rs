//! The operator's commands, which ask a running proxy.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use bartizan_proxy::config::Time;
use bartizan_proxy::{Contents, download_backup};
use bartizan_proxy_api::{
    Client, DeviceStatus, Event, FleetStatus, Report, RequestBody, Summary, UpdateStage, encoded,
    one_line, storage_alarm,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show where each device stands, or one
    Status {
        /// The device
        name: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Show the last events, oldest first
    Events {
        /// Only this device's
        name: Option<String>,
        /// Show the first ones after this number instead
        #[arg(long, value_name = "ID")]
        after: Option<u64>,
        /// How many
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
        #[command(flatten)]
        common: Common,
    },
    /// Show a device's findings, versions, reset causes and last console lines
    Report {
        /// The device
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// End a quarantine: clear the device's verdict, and check and attest it afresh
    Release {
        /// Boot Linux afresh first
        #[arg(long)]
        restart: bool,
        #[command(flatten)]
        change: Change,
    },
    /// Shut a device's gate until it is released
    Quarantine(Change),
    /// Send a device its newest bundle now, even if it has fallen back. That ends a quarantine once it boots
    Update(Change),
    /// Hold a device's gate open and excuse its new boots, for a while
    Maintenance {
        #[command(flatten)]
        change: Change,
        /// How long, such as 30m
        #[arg(long = "for", value_name = "TIME", required_unless_present = "end")]
        time: Option<Time>,
        /// End the window now
        #[arg(long, conflicts_with = "time")]
        end: bool,
    },
    /// Stop guarding a port that no device has any more
    Free {
        /// The interface
        port: String,
        /// Why, for the log
        #[arg(long, value_name = "TEXT", default_value = "")]
        reason: String,
        #[command(flatten)]
        common: Common,
    },
    /// Have the proxy read its file again
    Reload(Common),
    /// Save a running proxy's whole state, as a database that `state = FILE` opens
    Backup {
        /// Where to write it. An earlier backup there is replaced
        file: PathBuf,
        /// Replace the file even if it is not a backup
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    /// Print the API's answer, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Args)]
pub struct Change {
    /// The device
    name: String,
    /// Why, for the log
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
    #[command(flatten)]
    common: Common,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Status { name: None, common } => common.get("devices", fleet),
        Command::Status {
            name: Some(name),
            common,
        } => common.get(&format!("devices/{}", encoded(&name)), one),
        Command::Events {
            name,
            after,
            limit,
            common,
        } => {
            let device = name
                .map(|name| format!("&device={}", encoded(&name)))
                .unwrap_or_default();
            let after = after
                .map(|after| format!("&after={after}"))
                .unwrap_or_default();
            common.get(&format!("events?limit={limit}{device}{after}"), events)
        }
        Command::Report { name, common } => {
            common.get(&format!("devices/{}/report", encoded(&name)), report)
        }
        Command::Release { restart, change } => change.make(
            "release",
            RequestBody {
                restart,
                ..RequestBody::default()
            },
        ),
        Command::Quarantine(change) => change.make("quarantine", RequestBody::default()),
        Command::Update(change) => change.make("update", RequestBody::default()),
        Command::Maintenance { change, time, .. } => {
            let seconds = Some(time.map_or(0, |Time(time)| time.as_secs().max(1)));
            change.make(
                "maintenance",
                RequestBody {
                    seconds,
                    ..RequestBody::default()
                },
            )
        }
        Command::Backup {
            file,
            force,
            common,
        } => {
            let contents = download_backup(&common.client, &file, force)?;
            common.show(serde_json::to_value(contents)?, backup)
        }
        Command::Free {
            port,
            reason,
            common,
        } => {
            let path = format!("ports/{}/free", encoded(&port));
            let body = RequestBody {
                reason,
                ..RequestBody::default()
            };
            common.show(common.client.post(&path, &body)?, fleet)
        }
        Command::Reload(common) => common.show(
            common.client.post("reload", &RequestBody::default())?,
            fleet,
        ),
    }
}

impl Change {
    fn make(self, action: &str, body: RequestBody) -> Result<()> {
        let path = format!("devices/{}/{action}", encoded(&self.name));
        let body = RequestBody {
            reason: self.reason,
            ..body
        };
        self.common
            .show(self.common.client.post(&path, &body)?, one)
    }
}

impl Common {
    fn get<T: DeserializeOwned>(&self, path: &str, lines: fn(T) -> Vec<String>) -> Result<()> {
        self.show(self.client.get(path)?, lines)
    }

    fn show<T: DeserializeOwned>(
        &self,
        response: Value,
        lines: fn(T) -> Vec<String>,
    ) -> Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            return Ok(writeln!(out, "{response:#}")?);
        }
        Ok(lines(serde_json::from_value(response)?)
            .iter()
            .try_for_each(|line| writeln!(out, "{}", one_line(line)))?)
    }
}

fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = Vec::from_iter([heading.map(str::to_owned)].into_iter().chain(rows));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        String::from_iter(
            row.iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:width$}  ")),
        )
    };
    rows.iter()
        .map(|row| line(row).trim_end().to_owned())
        .collect()
}

/// The devices, and then the updates of those that have yet to run their newest bundle.
fn summaries(devices: Vec<Summary>) -> Vec<String> {
    let update = |device: &Summary| {
        let update = device
            .update
            .as_ref()
            .filter(|it| it.stage != UpdateStage::Updated)?;
        let running = update
            .running
            .map_or("-".into(), |version| version.to_string());
        Some([device.name.clone(), running, update.to_string()])
    };
    let updates = Vec::from_iter(devices.iter().filter_map(update));
    let mut lines = states(devices);
    if !updates.is_empty() {
        lines.push(String::new());
        lines.extend(table(["DEVICE", "RUNS", "UPDATE"], updates));
    }
    lines
}

fn states(devices: Vec<Summary>) -> Vec<String> {
    table(
        [
            "DEVICE",
            "STATE",
            "GATE",
            "HEARTBEAT",
            "RELEASE",
            "CAUSE",
            "CHECKS OMITTED",
        ],
        devices.into_iter().map(|device| {
            let gate = device.gate().to_owned();
            let age = device
                .heartbeat_age_ms
                .map_or("never".into(), |age| format!("{age} ms ago"));
            let causes = device.causes();
            let omitted = device.omitted_list();
            let release = device
                .attestation
                .map_or("-".into(), |attestation| attestation.release);
            [
                device.name,
                device.state.to_string(),
                gate,
                age,
                release,
                causes,
                omitted,
            ]
        }),
    )
}

fn one(device: DeviceStatus) -> Vec<String> {
    let meanings = device.summary.omitted_meanings();
    let omitted = Vec::from_iter(meanings.map(|(name, meaning)| [name.into(), meaning.into()]));
    let mut lines = summaries(vec![device.summary]);
    lines.extend(device.storage_error.as_deref().map(storage_alarm));
    if !omitted.is_empty() {
        lines.push(String::new());
        lines.extend(table(["CHECK OMITTED", "MEANING"], omitted));
    }
    lines
}

fn fleet(fleet: FleetStatus) -> Vec<String> {
    let warnings = Vec::from_iter(fleet.warnings());
    let alarm = fleet.storage_error.as_deref().map(storage_alarm);
    summaries(fleet.devices)
        .into_iter()
        .chain(fleet.rollouts.iter().map(ToString::to_string))
        .chain(alarm)
        .chain(warnings)
        .collect()
}

fn backup(contents: Contents) -> Vec<String> {
    let counts = [contents.devices, contents.quarantined, contents.events];
    let mut lines = table(
        ["DEVICES", "QUARANTINED", "EVENTS"],
        [counts.map(|count| count.to_string())],
    );
    lines.extend(contents.gap);
    lines
}

fn events(events: Vec<Event>) -> Vec<String> {
    table(
        ["ID", "TIME", "DEVICE", "EVENT"],
        events.into_iter().map(|event| {
            [
                event.id.unwrap_or(0).to_string(),
                event.time.to_string(),
                event.device.unwrap_or("-".into()),
                event.message,
            ]
        }),
    )
}

fn report(report: Report) -> Vec<String> {
    let attestation = report.summary.attestation.as_ref().map(|last| {
        vec![format!(
            "attested at {}: {} entries, register {}",
            last.time,
            last.entries,
            hex::encode(last.register)
        )]
    });
    let findings = report
        .findings
        .into_iter()
        .map(|finding| [finding.time.to_string(), finding.cause]);
    let monitors = report.monitors.into_iter().map(|monitor| {
        let connection = if monitor.connected { "up" } else { "down" };
        [
            monitor.name,
            monitor.payload,
            monitor.payload_version.to_string(),
            connection.into(),
        ]
    });
    let status = DeviceStatus {
        summary: report.summary,
        storage_error: report.storage_error,
    };
    let mut parts = vec![one(status)];
    parts.extend(attestation);
    if !report.checklist.is_empty() {
        let items = report.checklist.into_iter().map(|item| [item]);
        parts.push(table(["LOOK AT"], items));
    }
    parts.extend(report.crashes.map(|it| {
        let row = [it.count.to_string(), it.time.to_string(), it.cause];
        table(["FAILED BOOTS", "LAST REPORTED", "LAST CAUSE"], [row])
    }));
    parts.extend([
        table(["FOUND", "FINDING"], findings),
        table(["MONITOR", "PAYLOAD", "VERSION", "CONNECTION"], monitors),
    ]);
    if let Some(overview) = report.overview {
        let domains = overview.domains.into_iter().map(|domain| {
            let cores = domain.core_list();
            [
                domain.name,
                domain.state,
                cores,
                domain.boots.to_string(),
                domain.reset_cause,
            ]
        });
        parts.extend([
            vec![format!(
                "as of {}: firmware {}, policy version {}",
                overview.time, overview.firmware, overview.policy_version
            )],
            table(["DOMAIN", "STATE", "CORES", "BOOTS", "LAST RESET"], domains),
            table(["CONSOLE"], overview.console.into_iter().map(|line| [line])),
        ]);
    }
    parts.join(&String::new())
}
