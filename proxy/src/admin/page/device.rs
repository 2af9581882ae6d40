//! One device's page: where it stands and why, what an operator can do about that, and its history.

use std::time::Duration;

use bartizan_proxy_api::{Event, GateKind, Overview, Report, State, Summary, query};
use hyper::StatusCode;
use maud::{Markup, html};

use super::{age, alarm, badge, release, time};
use crate::admin::api;
use crate::admin::response::ApiError;
use crate::admin::tokens::{Access, Caller};
use crate::fleet::Fleet;
use crate::journal::Query;

const EVENTS: u32 = 20;
/// A database that is locked takes seconds to say so, and the rest of the page does not wait for that.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// A page of stored events, oldest first.
struct History {
    events: Vec<Event>,
    total: u32,
    /// How many come before those.
    older: u32,
}

pub async fn render(
    fleet: &Fleet,
    name: &str,
    mut pairs: form_urlencoded::Parse<'_>,
    caller: &Caller,
) -> Result<Markup, ApiError> {
    let before = pairs
        .find(|(key, _)| key == "before")
        .map(|(_, id)| id.parse())
        .transpose();
    let before =
        before.map_err(|_| ApiError(StatusCode::BAD_REQUEST, "`before` takes a number".into()))?;
    let member = fleet.roster().named(name);
    if let Some(member) = member.filter(|it| it.look(|device, _| device.is_overview_stale())) {
        fleet.with(&member, |device, _| device.want_overview());
    }
    let history = history(fleet, name, before).await;
    let report = api::report(fleet, name)?;
    // After a read that worked, any such event is only a moment from the disk.
    let is_stuck = history.is_err() || report.storage_error.is_some();
    let unstored = if is_stuck {
        fleet.journal.unstored(name)
    } else {
        Vec::new()
    };
    Ok(html! {
        div #alarms { (alarm(report.storage_error.as_deref())) }
        (standing(&report))
        (orders(&report.summary, caller))
        (findings(&report))
        section #events {
            h2 { "Events" }
            (events(name, &history, &unstored, before.is_some()))
        }
        (details(&report))
        @if let Some(overview) = &report.overview { (inside(overview)) }
    })
}

async fn history(fleet: &Fleet, name: &str, before: Option<i64>) -> Result<History, String> {
    let name = name.to_owned();
    let read = fleet.journal.read(move |store| {
        let events = store.events(&Query {
            device: Some(name.clone()),
            after: None,
            before,
            limit: EVENTS,
        })?;
        let first = events.first().and_then(|event| event.id).unwrap_or(0);
        let (total, older) = store.count_events(&name, first)?;
        Ok(History {
            events,
            total,
            older,
        })
    });
    let read = tokio::time::timeout(READ_TIMEOUT, read).await;
    read.or(Err("it does not answer"))?
        .map_err(|error| error.to_string())
}

fn standing(report: &Report) -> Markup {
    let device = &report.summary;
    let filter = |key, value: String| format!("/?{}", query(&[(key, value)]));
    html! {
        section #standing {
            h1 tabindex="-1" { (device.name) " " (badge(device.state)) }
            p #cause { (device.causes()) }
            p #since .dim { "Since " (time(device.since)) }
            @if let Some(meaning) = &report.meaning { p #meaning .meaning { (prose(meaning)) } }
            @if device.gate == GateKind::None {
                p #ungated .meaning { "This device has no gate. The proxy only verifies it, and cuts nothing off." }
            } @else if device.guarded && device.open && device.state != State::Admitted {
                p #held .meaning {
                    "Its traffic passes all the same, because "
                    @match device.maintenance_until {
                        Some(end) => { "it is in maintenance until " (time(end)) "." }
                        None => "it is in report-only mode.",
                    }
                }
            }
            div #facts .tiles {
                div.tile { "Gate " b { (device.gate()) } }
                div.tile { "Last heartbeat (" (device.heartbeats) " in all) " b { (age(device.heartbeat_age_ms)) } }
                div.tile { "Attested release " b { (release(device)) } }
            }
            p #place .dim {
                @if device.gate != GateKind::None { "Port: " (device.port) "." }
                @if let Some(group) = &device.group { " Group: " a href=(filter("group", group.clone())) { (group) } "." }
                @if !device.labels.is_empty() { " Labels:" }
                @for (key, value) in &device.labels { " " a href=(filter("label", format!("{key}={value}"))) { (key) "=" (value) } }
                @if let Some(end) = device.maintenance_until { " Maintenance until " (time(end)) "." }
            }
            @if let Some(update) = &device.update { p #update { "Update to " (update) } }
            @if !report.checklist.is_empty() {
                div #checklist { h2 { "Look at" } ul { @for item in &report.checklist { li { (prose(item)) } } } }
            }
        }
    }
}

/// The proxy's own `text`, in which backticks mark what is typed.
fn prose(text: &str) -> Markup {
    html! {
        @for (place, part) in text.split('`').enumerate() {
            @if place % 2 == 0 { (part) } @else { code { (part) } }
        }
    }
}

fn orders(device: &Summary, caller: &Caller) -> Markup {
    let name = &device.name;
    let is_quarantined = device.state == State::Quarantined;
    let action = if is_quarantined {
        "release"
    } else {
        "quarantine"
    };
    html! {
        section #orders {
            @if device.state == State::Disabled {
                h2 { "Enable it" }
                p { "Mend its entry or its key file, and run " code { "bartizan-proxy reload" } "." }
            } @else {
                h2 { @if is_quarantined { "End the quarantine" } @else { "Quarantine it" } }
                p {
                    @if is_quarantined {
                        "A quarantine lasts until an operator releases the device. It is then checked afresh, so \
                         whatever is still wrong quarantines it again."
                    } @else { "It then stays in quarantine until an operator releases it." }
                }
                @if caller.access == Access::Read {
                    p.dim {
                        "That takes an operator's token. Sign in with one, or run "
                        code { "bartizan-proxy " (action) " " (name) } "."
                    }
                } @else {
                    // Each kind has its own ID, so a change of state cannot turn one into the other.
                    form id=(action) data-order={ "/api/v1/devices/" (name) "/" (action) } {
                        label { "Reason, for the log" input #reason name="reason" required maxlength="1000"; }
                        @if is_quarantined {
                            label.choice { input #restart type="checkbox" name="restart"; " Restart Linux first" }
                        }
                        button { @if is_quarantined { "Release" } @else { "Quarantine" } }
                    }
                }
            }
        }
    }
}

fn findings(report: &Report) -> Markup {
    let device = &report.summary;
    let is_current = |found| device.state == State::Quarantined && found >= device.since;
    html! {
        section #findings {
            h2 { "Findings" }
            @if report.findings.is_empty() { p.dim { "None." } }
            ol.history {
                @for finding in report.findings.iter().rev() {
                    li {
                        time { (time(finding.time)) }
                        @if is_current(finding.time) { span { b { "Current: " } (finding.cause) } }
                        @else { span.dim { "Past, and released: " (finding.cause) } }
                    }
                }
            }
        }
    }
}

fn events(
    name: &str,
    history: &Result<History, String>,
    unstored: &[Event],
    has_newer: bool,
) -> Markup {
    let stored = history
        .iter()
        .flat_map(|history| history.events.iter().rev());
    html! {
        @match history {
            Err(error) => p #unread .alarm { "The database cannot be read, so its events are missing here: " (error) },
            Ok(History { events, total, older }) => nav #pages aria-label="Events" {
                span #count { (events.len()) " of " (total) @if *older > 0 { ", with " (older) " older" } }
                a #newest href={ "/devices/" (name) } aria-disabled=[(!has_newer).then_some("true")] { "Newest" }
                // At the end it stays a link, to this same page, so that it keeps the focus.
                @let before = match older {
                    0 => events.last().and_then(|event| Some(event.id? + 1)),
                    _ => events.first().and_then(|event| event.id),
                };
                a #older href={ "/devices/" (name) "?before=" (before.unwrap_or(0)) }
                    aria-disabled=[(*older == 0).then_some("true")] { "Older" }
            },
        }
        ol #history .history {
            @for event in unstored.iter().rev() {
                li { time { (time(event.time)) } span { b { "Not stored yet: " } (event) } }
            }
            @for event in stored {
                li id={ "event-" (event.id.unwrap_or(0)) } { time { (time(event.time)) } span { (event) } }
            }
        }
    }
}

fn details(report: &Report) -> Markup {
    let device = &report.summary;
    html! {
        @if let Some(crashes) = &report.crashes {
            section #crashes {
                h2 { "Failed boots" }
                p { (crashes.count) ", last reported at " (time(crashes.time)) ": " (crashes.cause) }
            }
        }
        @if !report.failures.is_empty() {
            section #failures {
                h2 { "Failed domains" }
                @for failure in &report.failures { pre { (failure.lines().join("\n")) } }
            }
        }
        section #omitted {
            h2 { "Checks omitted" }
            @if device.omitted.is_empty() { p.dim { "None." } }
            ul { @for (name, meaning) in device.omitted_meanings() { li { code { (name) } ": " (meaning) } } }
        }
        section #attestation {
            h2 { "Attestation" }
            @match &device.attestation {
                Some(last) => p { (last.entries) " entries at " (time(last.time)) ", register " code { (hex::encode(last.register)) } },
                None => p.dim { "None is in force." },
            }
        }
        section #monitors {
            h2 { "Monitors" }
            @if report.monitors.is_empty() { p.dim { "None has answered." } }
            @for monitor in &report.monitors {
                p {
                    b { (monitor.name) } " " (monitor.payload) ", version " (monitor.payload_version) ". "
                    @if monitor.connected { "Connected" } @else { "Not connected" }
                    "; heard " (age(Some(monitor.heartbeat_age_ms)))
                    " after " (format!("{:.1} ms", monitor.round_trip_us as f64 / 1e3))
                    "; last full check " (age(monitor.check_age_ms.map(|check| u64::from(check) + monitor.heartbeat_age_ms))) "."
                }
            }
        }
    }
}

fn inside(overview: &Overview) -> Markup {
    html! {
        section #domains {
            h2 { "Domains" }
            p.dim { "Firmware " (overview.firmware) ", policy version " (overview.policy_version) ", as of " (time(overview.time)) }
            @for domain in &overview.domains {
                p {
                    b { (domain.name) } " (" (domain.role) "): " (domain.state) "; cores " (domain.core_list())
                    "; boot " (domain.boots) ", after " (domain.reset_cause) "."
                }
            }
            h2 { "Console" }
            pre { (overview.console.join("\n")) }
        }
    }
}
