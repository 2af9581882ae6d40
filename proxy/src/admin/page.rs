//! The status page. It has no script, and renews itself. Every value is escaped as it goes in.

use std::collections::BTreeMap;

use bartizan_proxy_api::{Event, Moment, Overview, Report, State, Summary, storage_alarm};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::survey::Survey;

const REFRESH_SECONDS: u32 = 2;
/// The most devices in the table. The worst come first.
const MAX_ROWS: usize = 500;

fn frame(title: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content=(REFRESH_SECONDS);
                title { (title) " - Bartizan" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header { a href="/" { "Bartizan proxy" } span.dim { (time(Moment::now())) " UTC" } }
                (content)
            }
        }
    }
}

fn time(moment: Moment) -> String {
    moment
        .to_string()
        .replace('T', " ")
        .chars()
        .take_while(|&c| c != '.')
        .collect()
}

fn age(milliseconds: Option<u64>) -> String {
    milliseconds.map_or("never".into(), |age| {
        format!("{:.1} s ago", age as f64 / 1e3)
    })
}

fn alarm(storage_error: Option<&str>) -> Markup {
    html! {
        @if let Some(error) = storage_error {
            p.alarm { (storage_alarm(error)) }
        }
    }
}

fn badge(state: State) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

fn release(device: &Summary) -> &str {
    device
        .attestation
        .as_ref()
        .map_or("none", |attestation| &attestation.release)
}

pub fn fleet(survey: &Survey) -> Markup {
    let mut counts = BTreeMap::from(State::ALL.map(|state| (state, 0)));
    let mut worst = BTreeMap::new();
    for (index, device) in survey.devices().enumerate() {
        *counts.entry(device.state).or_default() += 1;
        worst.insert((device.guarded, device.state, index), device);
        if worst.len() > MAX_ROWS {
            worst.pop_last();
        }
    }
    let hidden = counts.values().sum::<usize>() - worst.len();
    frame(
        "Fleet",
        html! {
            (alarm(survey.whole.storage_error.as_deref()))
            @for warning in survey.whole.warnings() { p.alarm { (warning) } }
            @for rollout in &survey.whole.rollouts { p.alarm[rollout.stopped] { (rollout) } }
            div.tiles {
                @for state in State::ALL {
                    div class={ "tile " (state) } { b { (counts[&state]) } (state) }
                }
            }
            table {
                tr { th { "Device" } th { "State" } th { "Gate" } th { "Heartbeat" } th { "Attested release" } th { "Cause" } th { "Checks omitted" } }
                @for device in worst.values() {
                    tr {
                        td { a href={ "/devices/" (device.name) } { (device.name) } }
                        td { (badge(device.state)) }
                        td.short { (device.gate()) }
                        td.short { (age(device.heartbeat_age_ms)) }
                        td { (release(device)) @if let Some(update) = &device.update { br; span.dim { (update) } } }
                        td { (device.causes()) }
                        td { (device.omitted_list()) }
                    }
                }
            }
            @if hidden > 0 {
                p.dim { (hidden) " more are not shown; " code { "bartizan-proxy status" } " lists all." }
            }
        },
    )
}

pub fn device(report: &Report, events: &anyhow::Result<Vec<Event>>) -> Markup {
    let device = &report.summary;
    frame(
        &device.name,
        html! {
            (alarm(report.storage_error.as_deref()))
            h1 { (device.name) " " (badge(device.state)) }
            p { (device.causes()) " " span.dim { "since " (time(device.since)) } }
            div.tiles {
                div.tile { b { (device.gate()) } "gate" }
                div.tile { b { (age(device.heartbeat_age_ms)) } "last of " (device.heartbeats) " heartbeats" }
                div.tile { b { (release(device)) } "attested release" }
            }
            p.dim { "Port: " (device.port) @if let Some(end) = device.maintenance_until { ". Maintenance until " (time(end)) } }

            @if let Some(update) = &device.update {
                h2 { "Update" }
                p { (update) }
            }
            @if !report.checklist.is_empty() {
                h2 { "Look at" }
                ul { @for item in &report.checklist { li { (item) } } }
            }
            @if let Some(crashes) = &report.crashes {
                h2 { "Failed boots" }
                p { (crashes.count) ", last reported at " (time(crashes.time)) ": " (crashes.cause) }
            }

            h2 { "Findings" }
            @if report.findings.is_empty() { p.dim { "None." } }
            table { @for finding in report.findings.iter().rev() { tr { td { (time(finding.time)) } td { (finding.cause) } } } }

            h2 { "Checks omitted" }
            @if device.omitted.is_empty() { p.dim { "None." } }
            table { @for (name, meaning) in device.omitted_meanings() { tr { td { (name) } td { (meaning) } } } }

            h2 { "Attestation" }
            @match &device.attestation {
                Some(last) => p { (last.entries) " entries at " (time(last.time)) ", register " code { (hex::encode(last.register)) } },
                None => p.dim { "None is in force." },
            }

            h2 { "Monitors" }
            table {
                tr { th { "Monitor" } th { "Payload" } th { "Connection" } th { "Heartbeat" } th { "Round trip" } th { "Last full check" } }
                @for monitor in &report.monitors {
                    tr {
                        td { (monitor.name) }
                        td { (monitor.payload) ", version " (monitor.payload_version) }
                        td { @if monitor.connected { "up" } @else { "down" } }
                        td { (age(Some(monitor.heartbeat_age_ms))) }
                        td { (format!("{:.1} ms", monitor.round_trip_us as f64 / 1e3)) }
                        td { (age(monitor.check_age_ms.map(|check| u64::from(check) + monitor.heartbeat_age_ms))) }
                    }
                }
            }
            @if let Some(overview) = &report.overview { (inside(overview)) }

            h2 { "Events" }
            @match events {
                Ok(events) => table { @for event in events.iter().rev() { tr { td { (time(event.time)) } td { (event.message) } } } },
                Err(error) => p.alarm { "The database cannot be read: " (error) },
            }
        },
    )
}

fn inside(overview: &Overview) -> Markup {
    html! {
        h2 { "Domains" }
        p.dim { "Firmware " (overview.firmware) ", policy version " (overview.policy_version) ", as of " (time(overview.time)) }
        table {
            tr { th { "Domain" } th { "Role" } th { "State" } th { "Cores" } th { "Boots" } th { "Last reset" } }
            @for domain in &overview.domains {
                tr {
                    td { (domain.name) } td { (domain.role) } td { (domain.state) }
                    td { (domain.core_list()) } td { (domain.boots) } td { (domain.reset_cause) }
                }
            }
        }
        h2 { "Console" }
        pre { (overview.console.join("\n")) }
    }
}
