//! The operator's commands, which ask a running proxy.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bartizan_proxy::config::Time;
use bartizan_proxy::download_backup;
use bartizan_proxy_api::{Client, Outcome, RequestBody, Selection, encoded, one_line, query};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::show::{self, backup, events, fleet, one, report};

/// The most names in one query, which keeps it within the limit on a request's head.
const NAMES_AT_ONCE: usize = 200;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show where each device stands, or some of them
    Status {
        #[command(flatten)]
        devices: Selection,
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
    /// Make, list and revoke named tokens. That takes the proxy's own
    #[command(subcommand)]
    Token(TokenCommand),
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

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it. The proxy keeps only its digest
    Create {
        /// What the events are to call whoever uses it
        name: String,
        /// Let it change nothing
        #[arg(long)]
        read_only: bool,
        #[command(flatten)]
        common: Common,
    },
    /// List the named tokens
    List(Common),
    /// Refuse a token from now on
    Revoke {
        /// Its name
        name: String,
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
    #[command(flatten)]
    devices: Selection,
    /// Every device
    #[arg(long, conflicts_with = "Selection")]
    all: bool,
    /// Why, for the log
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
    #[command(flatten)]
    common: Common,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Status { devices, common } => match devices.sole_name() {
            Some(name) => common.get(&format!("devices/{}", encoded(name)), one),
            None => common.show(status(devices, &common.client)?, fleet),
        },
        Command::Token(command) => token(command),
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

fn status(mut devices: Selection, client: &Client) -> Result<Value> {
    let mut names = std::mem::take(&mut devices.names);
    names.sort();
    names.dedup();
    let mut ask = |names: &[String]| {
        devices.names = names.into();
        client.get::<Value>(&format!("devices?{}", query(&devices.pairs())))
    };
    let mut parts = names.chunks(NAMES_AT_ONCE);
    let mut whole = ask(parts.next().unwrap_or_default())?;
    for names in parts {
        let mut more = ask(names)?;
        if let Some((all, more)) = whole["devices"]
            .as_array_mut()
            .zip(more["devices"].as_array_mut())
        {
            all.append(more);
        }
    }
    Ok(whole)
}

fn token(command: TokenCommand) -> Result<()> {
    match command {
        TokenCommand::Create {
            name,
            read_only,
            common,
        } => {
            let body = RequestBody {
                name: Some(name),
                read_only,
                ..RequestBody::default()
            };
            common.show(common.client.post("tokens", &body)?, show::secret)
        }
        TokenCommand::List(common) => common.get("tokens", show::tokens),
        TokenCommand::Revoke { name, common } => {
            let path = format!("tokens/{}/revoke", encoded(&name));
            common.show(
                common.client.post(&path, &RequestBody::default())?,
                show::tokens,
            )
        }
    }
}

impl Change {
    fn make(self, action: &str, mut body: RequestBody) -> Result<()> {
        let Self {
            devices,
            all,
            reason,
            common,
        } = self;
        body.reason = reason;
        if let Some(name) = devices.sole_name() {
            let path = format!("devices/{}/{action}", encoded(name));
            return common.show(common.client.post(&path, &body)?, one);
        }
        ensure!(
            all || devices != Selection::default(),
            "name the devices, or choose them with --group, --label, --state or --all"
        );
        body.devices = Some(devices);
        body.all = all;
        let response: Value = common.client.post(&format!("orders/{action}"), &body)?;
        common.show(response.clone(), show::outcome)?;
        let refused = serde_json::from_value::<Outcome>(response)?.refused.len();
        ensure!(
            refused == 0,
            "{refused} of the devices did not take the order"
        );
        Ok(())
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
