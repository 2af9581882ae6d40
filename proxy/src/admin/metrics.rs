//! The fleet in Prometheus's text format. A device's name needs no escaping.

use std::fmt::Display;
use std::io::{self, Write};

use bartizan_proxy_api::{GateKind, State, Summary};

use super::survey::Survey;
use crate::webhook;

fn family<V: Display>(
    out: &mut impl Write,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (String, V)>,
) -> io::Result<()> {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    writeln!(out, "# HELP bartizan_{name} {help}")?;
    writeln!(out, "# TYPE bartizan_{name} {kind}")?;
    for (labels, value) in samples {
        writeln!(out, "bartizan_{name}{labels} {value}")?;
    }
    Ok(())
}

fn info(device: &Summary) -> String {
    let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"");
    let Summary { name, gate, .. } = device;
    let group = escaped(device.group.as_deref().unwrap_or_default());
    let labels = device
        .labels
        .iter()
        .map(|(key, value)| format!(",label_{key}=\"{}\"", escaped(value)));
    format!(
        "{{device=\"{name}\",gate=\"{gate}\",group=\"{group}\"{}}}",
        String::from_iter(labels)
    )
}

/// The format keeps each family's samples together, so this goes through the fleet once for each.
pub fn render(out: &mut impl Write, survey: &Survey, webhook: webhook::Standing) -> io::Result<()> {
    let fleet = &survey.whole;
    let counts = survey.counts();
    family(
        out,
        "devices",
        "How many devices are in each state.",
        State::ALL.map(|state| (format!("{{state=\"{state}\"}}"), counts[&state])),
    )?;
    family(
        out,
        "storage_failing",
        "1 while the database cannot be written.",
        [(String::new(), u8::from(fleet.storage_error.is_some()))],
    )?;
    family(
        out,
        "gate_failing",
        "1 while something is wrong with the kernel gate as a whole.",
        [(String::new(), u8::from(fleet.gate_error.is_some()))],
    )?;
    family(
        out,
        "vacant_ports",
        "How many ports stay shut though no device names them.",
        [(String::new(), fleet.vacant_ports.len())],
    )?;
    family(
        out,
        "webhook_failures_total",
        "Events that were pruned before the webhook had dealt with them.",
        [(String::new(), webhook.lost)],
    )?;
    family(
        out,
        "webhook_failing",
        "1 while a post is waiting to be tried again.",
        [(String::new(), u8::from(webhook.is_failing))],
    )?;
    family(
        out,
        "webhook_backlog",
        "How many events the webhook has yet to look at.",
        [(String::new(), webhook.backlog)],
    )?;
    family(
        out,
        "device_info",
        "The device's kind of gate, which is `none` if it is only verified, its group and its labels.",
        survey.devices().map(|device| (info(&device), 1)),
    )?;
    let states = survey.devices().map(|device| {
        (
            format!("{{device=\"{}\",state=\"{}\"}}", device.name, device.state),
            1,
        )
    });
    family(
        out,
        "device_state",
        "1 for the state that the device is in.",
        states,
    )?;

    let mut each = |name, help, value: fn(&Summary) -> Option<f64>| {
        let samples = survey.devices().filter_map(|device| {
            Some((format!("{{device=\"{}\"}}", device.name), value(&device)?))
        });
        family(out, name, help, samples)
    };
    each(
        "gate_open",
        "0 while the device's frames are dropped.",
        |device| Some(device.open.into()),
    )?;
    each(
        "port_guarded",
        "1 while all frames of the device's port go through the gate.",
        |device| (device.gate != GateKind::None).then_some(device.guarded.into()),
    )?;
    each(
        "port_problem",
        "1 while the device's port is missing, renamed, in no bridge, or otherwise not as it should be.",
        |device| Some(device.port_problem.is_some().into()),
    )?;
    each(
        "gate_openings_total",
        "How often the gate has opened.",
        |device| Some(device.openings as f64),
    )?;
    each(
        "domain_failures_total",
        "Faults of the device's domains, and expiries of their watchdogs.",
        |device| Some(device.domain_failures as f64),
    )?;
    each("heartbeats_total", "Answered challenges.", |device| {
        Some(device.heartbeats as f64)
    })?;
    each(
        "heartbeat_age_seconds",
        "The time since the quietest monitor answered.",
        |device| Some(device.heartbeat_age_ms? as f64 / 1e3),
    )?;
    each(
        "attested_entries",
        "The length of the list at the last attestation.",
        |device| Some(device.attestation.as_ref()?.entries as f64),
    )?;
    Ok(())
}
