//! What the operator's commands print: the API's answers, as lines of text.

use bartizan_proxy::Contents;
use bartizan_proxy_api::{
    DeviceStatus, Event, FleetStatus, NamedToken, Outcome, Report, Summary, UpdateStage,
    storage_alarm,
};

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

pub fn one(device: DeviceStatus) -> Vec<String> {
    let meanings = device.summary.omitted_meanings();
    let omitted = Vec::from_iter(meanings.map(|(name, meaning)| [name.into(), meaning.into()]));
    let Summary {
        group,
        labels,
        port,
        ..
    } = &device.summary;
    let labels = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}")));
    let place = [
        port.clone(),
        group.clone().unwrap_or("-".into()),
        labels.join(", "),
    ];
    let mut lines = summaries(vec![device.summary]);
    lines.extend(device.storage_error.as_deref().map(storage_alarm));
    lines.push(String::new());
    lines.extend(table(["PORT", "GROUP", "LABELS"], [place]));
    if !omitted.is_empty() {
        lines.push(String::new());
        lines.extend(table(["CHECK OMITTED", "MEANING"], omitted));
    }
    lines
}

pub fn fleet(fleet: FleetStatus) -> Vec<String> {
    let warnings = Vec::from_iter(fleet.warnings());
    let alarm = fleet.storage_error.as_deref().map(storage_alarm);
    summaries(fleet.devices)
        .into_iter()
        .chain(fleet.rollouts.iter().map(ToString::to_string))
        .chain(alarm)
        .chain(warnings)
        .collect()
}

pub fn backup(contents: Contents) -> Vec<String> {
    let counts = [contents.devices, contents.quarantined, contents.events];
    let mut lines = table(
        ["DEVICES", "QUARANTINED", "EVENTS"],
        [counts.map(|count| count.to_string())],
    );
    lines.extend(contents.gap);
    lines
}

pub fn events(events: Vec<Event>) -> Vec<String> {
    table(
        ["ID", "TIME", "DEVICE", "EVENT"],
        events.into_iter().map(|event| {
            let message = event.to_string();
            [
                event.id.unwrap_or(0).to_string(),
                event.time.to_string(),
                event.device.unwrap_or("-".into()),
                message,
            ]
        }),
    )
}

pub fn report(report: Report) -> Vec<String> {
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
    parts.extend(report.meaning.map(|meaning| vec![meaning]));
    parts.extend(attestation);
    if !report.checklist.is_empty() {
        let items = report.checklist.into_iter().map(|item| [item]);
        parts.push(table(["LOOK AT"], items));
    }
    parts.extend(report.crashes.map(|it| {
        let row = [it.count.to_string(), it.time.to_string(), it.cause];
        table(["FAILED BOOTS", "LAST REPORTED", "LAST CAUSE"], [row])
    }));
    parts.extend(report.failures.iter().map(|failure| failure.lines()));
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

pub fn outcome(outcome: Outcome) -> Vec<String> {
    if outcome.done.len() + outcome.refused.len() + outcome.skipped == 0 {
        return vec!["No device was chosen, so nothing was done.".into()];
    }
    let done = outcome.done.into_iter().map(|name| [name, "done".into()]);
    let refused = outcome.refused.into_iter().map(|it| [it.name, it.error]);
    let mut lines = table(["DEVICE", "OUTCOME"], done.chain(refused));
    if outcome.skipped > 0 {
        lines.push(format!(
            "It had nothing to do for {} more.",
            outcome.skipped
        ));
    }
    lines
}

pub fn tokens(tokens: Vec<NamedToken>) -> Vec<String> {
    let row = |token: NamedToken| {
        let access = if token.read_only {
            "read-only"
        } else {
            "operator"
        };
        let revoked = token.revoked.map_or("-".into(), String::from);
        [token.name, access.into(), token.created.into(), revoked]
    };
    table(
        ["TOKEN", "ACCESS", "CREATED", "REVOKED"],
        tokens.into_iter().map(row),
    )
}

/// The secret alone, so that it can go straight into a file.
pub fn secret(token: NamedToken) -> Vec<String> {
    token.token.into_iter().collect()
}
