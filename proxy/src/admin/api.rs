//! The routes. A request that gets here has shown whatever token it needs.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bartizan_proxy_api::{self as api, Event, Kind, Moment, Report, RequestBody, one_line};
use hex::FromHex;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde::Serialize;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::stream::{Pieces, Pipe};
use super::survey::Survey;
use super::{Response, metrics, page};
use crate::base::RateLimiter;
use crate::base::lock;
use crate::fleet::{Fleet, Member};
use crate::journal::{BackupChannel, Cursor, Line, Query};
use crate::service::Service;

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
const HTML: &str = "text/html; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4";

const MAX_BODY: usize = 4096;
const MAX_EVENTS: u32 = 10_000;
/// How many events a device's page has.
const PAGE_EVENTS: u32 = 20;
/// How long a report waits for the device to describe itself, and how often it looks.
const OVERVIEW_TIMEOUT: Duration = Duration::from_secs(2);
const OVERVIEW_STEP: Duration = Duration::from_millis(10);
const EVIDENCE_TIMEOUT: Duration = Duration::from_secs(240);
/// A turn to hold a device's list in memory, from when it is asked for until it has been sent.
static EXPORTS: Semaphore = Semaphore::const_new(4);
/// Likewise for a snapshot, which copies the events that wait for the disk.
static BACKUPS: Semaphore = Semaphore::const_new(2);
/// How many requests that only read are served.
static READS: Mutex<RateLimiter> = Mutex::new(RateLimiter::new(200, Duration::from_millis(10)));

pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn into_response(self) -> Response {
        let mut response = json(&api::ErrorBody { error: self.1 });
        *response.status_mut() = self.0;
        response
    }
}

fn fail_with<E: ToString>(status: StatusCode) -> impl Fn(E) -> ApiError {
    move |cause| ApiError(status, cause.to_string())
}

fn unreadable(error: anyhow::Error) -> ApiError {
    ApiError(
        StatusCode::INTERNAL_SERVER_ERROR,
        format!("the database cannot be read: {error}"),
    )
}

fn typed(kind: &'static str, body: Either<Full<Bytes>, Pieces>) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn json(value: &impl Serialize) -> Response {
    let text = serde_json::to_string(value).expect("every view can be written") + "\n";
    typed(JSON, Either::Left(text.into()))
}

/// A response whose length grows with the fleet, the log or a device's list.
fn streamed(
    kind: &'static str,
    make: impl FnOnce(&mut Pipe) -> anyhow::Result<()> + Send + 'static,
) -> Response {
    typed(kind, Either::Right(Pieces::of(make)))
}

fn devices(service: &Service) -> Response {
    let survey = Survey::of(service);
    streamed(JSON, move |out| survey.write_json(out))
}

pub async fn route(
    request: Request<Incoming>,
    service: &Arc<Service>,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let fleet = &service.fleet;
    let path = Vec::from_iter(head.uri.path().split('/').filter(|part| !part.is_empty()));
    let member = |name| member(fleet, name);
    if head.method == Method::GET && !lock(&READS).try_acquire(Instant::now()) {
        return Err(ApiError(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests".into(),
        ));
    }
    // Read first, so that no reload comes between finding a device and changing it.
    let body = read_body(body).await?;
    Ok(match (&head.method, &path[..]) {
        (&Method::GET, []) => {
            let survey = Survey::of(service);
            streamed(HTML, move |out| {
                Ok(out.write_all(page::fleet(&survey).0.as_bytes())?)
            })
        }
        (&Method::GET, ["devices", name]) => {
            let report = report(fleet, name).await?;
            let query = Query {
                device: Some(name.to_string()),
                limit: PAGE_EVENTS,
                ..Query::default()
            };
            let events = fleet.journal.read(move |store| store.events(&query)).await;
            let page = page::device(&report, &events);
            typed(HTML, Either::Left(page.0.into()))
        }
        (&Method::GET, ["metrics"]) => {
            let survey = Survey::of(service);
            let failures = fleet.webhook.failures();
            streamed(METRICS, move |out| {
                Ok(metrics::render(out, &survey, failures)?)
            })
        }
        (&Method::GET, ["api", "v1", "devices"]) => devices(service),
        (&Method::GET, ["api", "v1", "devices", name]) => json(&status(fleet, name)?),
        (&Method::GET, ["api", "v1", "devices", name, "report"]) => {
            json(&report(fleet, name).await?)
        }
        (&Method::GET, ["api", "v1", "events"]) => {
            events(fleet, query(head.uri.query().unwrap_or_default())?).await?
        }
        (&Method::POST, ["api", "v1", "devices", name, "evidence"]) => {
            let turn = turn(&EXPORTS).await;
            let evidence = evidence(fleet, &*member(name)?, body).await?;
            streamed(JSON, move |out| {
                let _turn = turn;
                write_evidence(out, &evidence)
            })
        }
        (
            &Method::POST,
            [
                "api",
                "v1",
                "devices",
                name,
                action @ ("release" | "quarantine" | "maintenance" | "update"),
            ],
        ) => json(&change(fleet, &*member(name)?, action, body).await?),
        (&Method::POST, ["api", "v1", "backup"]) => backup(fleet).await?,
        (&Method::POST, ["api", "v1", "ports", name, "free"]) => {
            free(service, name, &body).await?;
            devices(service)
        }
        (&Method::POST, ["api", "v1", "reload"]) => {
            // A caller who hangs up must not leave it half done.
            let shared = service.clone();
            let reloaded = tokio::spawn(async move { shared.reload().await })
                .await
                .expect("a panic ends the proxy");
            reloaded.map_err(|error| {
                ApiError(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}"))
            })?;
            devices(service)
        }
        _ => {
            return Err(ApiError(
                StatusCode::NOT_FOUND,
                "there is no such route".into(),
            ));
        }
    })
}

async fn turn(turns: &'static Semaphore) -> SemaphorePermit<'static> {
    turns.acquire().await.expect("it is never closed")
}

fn disabled(fleet: &Fleet, name: &str) -> Option<api::Summary> {
    let entry = fleet
        .roster()
        .disabled()
        .find(|(entry, _)| entry.name == name)
        .cloned();
    Some(fleet.summary_of_disabled(&entry?))
}

fn member(fleet: &Fleet, name: &str) -> Result<Arc<Member>, ApiError> {
    let member = fleet.roster().named(name);
    member.ok_or_else(|| match disabled(fleet, name) {
        Some(summary) => ApiError(
            StatusCode::CONFLICT,
            format!("{name} is disabled: {}", summary.causes()),
        ),
        None => ApiError(
            StatusCode::NOT_FOUND,
            format!("there is no device {name:?}"),
        ),
    })
}

fn status(fleet: &Fleet, name: &str) -> Result<api::DeviceStatus, ApiError> {
    let summary = match disabled(fleet, name) {
        Some(summary) => summary,
        None => fleet.summary(&*member(fleet, name)?),
    };
    Ok(api::DeviceStatus {
        summary,
        storage_error: fleet.storage_error(),
    })
}

async fn report(fleet: &Fleet, name: &str) -> Result<Report, ApiError> {
    if let Some(summary) = disabled(fleet, name) {
        return Ok(Report {
            storage_error: fleet.storage_error(),
            ..Report::bare(summary)
        });
    }
    let member = &*member(fleet, name)?;
    let asked = Moment::now();
    let deadline = Instant::now() + OVERVIEW_TIMEOUT;
    fleet.with(member, |device, _| device.want_overview());
    while member.look(|device, now| now < deadline && device.owes_overview(asked)) {
        sleep(OVERVIEW_STEP).await;
    }
    Ok(fleet.report(member))
}

fn query(text: &str) -> Result<Query, ApiError> {
    let mut query = Query {
        limit: 100,
        ..Query::default()
    };
    for (key, value) in form_urlencoded::parse(text.as_bytes()) {
        let invalid = || {
            ApiError(
                StatusCode::BAD_REQUEST,
                format!(
                    "the query takes `device`, `after` and a `limit` of up to {MAX_EVENTS}, not {key:?} = {value:?}"
                ),
            )
        };
        match &*key {
            "device" => query.device = Some(value.to_string()),
            "after" => query.after = Some(value.parse().map_err(|_| invalid())?),
            "limit" => {
                query.limit = value
                    .parse()
                    .ok()
                    .filter(|&limit| limit <= MAX_EVENTS)
                    .ok_or_else(invalid)?
            }
            _ => return Err(invalid()),
        }
    }
    Ok(query)
}

async fn events(fleet: &Arc<Fleet>, query: Query) -> Result<Response, ApiError> {
    let cursor = fleet.journal.read(move |store| store.cursor(query)).await;
    let mut cursor = cursor.map_err(unreadable)?;
    let fleet = fleet.clone();
    Ok(streamed(JSON, move |out| {
        let mut separator = "";
        write!(out, "[")?;
        while let Some(events) = out.idle(|| fleet.journal.next_events(&mut cursor))? {
            for event in events {
                write!(out, "{separator}")?;
                serde_json::to_writer(&mut *out, &event)?;
                separator = ",";
            }
        }
        Ok(writeln!(out, "]")?)
    }))
}

async fn backup(fleet: &Arc<Fleet>) -> Result<Response, ApiError> {
    let turn = turn(&BACKUPS).await;
    let event = Event::new(None, Kind::Operator, "an operator asked for a backup");
    fleet.journal.write(None, vec![event]);
    let snapshot = fleet.journal.snapshot().await.map_err(unreadable)?;
    let fleet = fleet.clone();
    Ok(streamed(JSON_LINES, move |out| {
        let _turn = turn;
        snapshot.send(&mut Download { fleet: &fleet, out })
    }))
}

/// A backup on its way to a client, with a line of JSON for each part.
struct Download<'a> {
    fleet: &'a Fleet,
    out: &'a mut Pipe,
}

impl BackupChannel for Download<'_> {
    fn next_events(&mut self, cursor: &mut Cursor) -> anyhow::Result<Option<Vec<Event>>> {
        self.out.idle(|| self.fleet.journal.next_events(cursor))
    }

    fn deliver(&mut self, line: Line) -> anyhow::Result<()> {
        serde_json::to_writer(&mut *self.out, &line)?;
        Ok(writeln!(self.out)?)
    }
}

async fn read_body(body: Incoming) -> Result<RequestBody, ApiError> {
    let body = Limited::new(body, MAX_BODY)
        .collect()
        .await
        .map_err(fail_with(StatusCode::PAYLOAD_TOO_LARGE))?
        .to_bytes();
    match body.trim_ascii() {
        [] => Ok(RequestBody::default()),
        body => serde_json::from_slice(body).map_err(fail_with(StatusCode::BAD_REQUEST)),
    }
}

async fn evidence(
    fleet: &Fleet,
    member: &Member,
    body: RequestBody,
) -> Result<api::Evidence, ApiError> {
    let nonce = body.nonce.and_then(|nonce| FromHex::from_hex(nonce).ok());
    let nonce = nonce
        .ok_or("`nonce` must be 64 hexadecimal digits")
        .map_err(fail_with(StatusCode::BAD_REQUEST))?;
    let response = fleet
        .with(member, |device, _| device.export(nonce))
        .map_err(fail_with(StatusCode::CONFLICT))?;
    let response = timeout(EVIDENCE_TIMEOUT, response)
        .await
        .ok()
        .and_then(Result::ok);
    response
        .ok_or("the device gave no evidence")
        .map_err(fail_with(StatusCode::BAD_GATEWAY))
}

/// Writes the JSON of `evidence`. Its own serializer would hold all of the list's digits at once.
fn write_evidence(out: &mut Pipe, evidence: &api::Evidence) -> anyhow::Result<()> {
    let api::Evidence {
        key,
        register,
        message,
        signature,
        list,
    } = evidence;
    let fields: [(_, &[u8]); _] = [
        ("key", key),
        ("register", register),
        ("message", message),
        ("signature", signature),
        ("list", list),
    ];
    let mut separator = '{';
    for (name, bytes) in fields {
        write!(out, r#"{separator}"{name}":""#)?;
        for part in bytes.chunks(4096) {
            out.write_all(hex::encode(part).as_bytes())?;
        }
        write!(out, "\"")?;
        separator = ',';
    }
    Ok(writeln!(out, "}}")?)
}

fn unstored(what: &str, error: String) -> ApiError {
    ApiError(StatusCode::INSUFFICIENT_STORAGE, format!("{what}: {error}"))
}

/// Refuses a change that could open a gate with no record of it.
fn require_storage(fleet: &Fleet) -> Result<(), ApiError> {
    match fleet.storage_error() {
        Some(error) => Err(unstored(
            "nothing was done, since the database cannot be written",
            error,
        )),
        None => Ok(()),
    }
}

fn reason(body: &RequestBody) -> String {
    match body.reason.trim() {
        "" => "no reason given".into(),
        reason => one_line(reason),
    }
}

async fn free(service: &Arc<Service>, port: &str, body: &RequestBody) -> Result<(), ApiError> {
    let fleet = &service.fleet;
    require_storage(fleet)?;
    // A caller who hangs up must not leave it half done.
    let service = service.clone();
    let port = port.to_owned();
    let reason = reason(body);
    let task = tokio::spawn(async move { service.kernel.free(&service.fleet, port, reason).await });
    let freed = task.await.expect("a panic ends the proxy");
    freed.map_err(|error| ApiError(StatusCode::CONFLICT, format!("{error:#}")))?;
    let stored = fleet.stored().await;
    stored.map_err(|error| unstored("it is free, but that is not stored yet", error))
}

/// Returns once the change is stored.
async fn change(
    fleet: &Fleet,
    member: &Member,
    action: &str,
    body: RequestBody,
) -> Result<api::Summary, ApiError> {
    if action != "quarantine" {
        require_storage(fleet)?;
    }
    let reason = reason(&body);
    let changed = fleet.with(member, |device, now| match (action, body.seconds) {
        ("release", _) => device.release(body.restart, &reason),
        ("update", _) => device.order_update(&reason),
        ("maintenance", Some(seconds)) => {
            device.maintain(Duration::from_secs(seconds), &reason, now)
        }
        ("maintenance", None) => Err("`seconds` is missing"),
        _ => {
            device.quarantine(&reason);
            Ok(())
        }
    });
    changed.map_err(fail_with(StatusCode::CONFLICT))?;
    let waits = "it is accepted but not stored yet, and opens nothing until it is";
    fleet
        .stored()
        .await
        .map_err(|error| unstored(waits, error))?;
    Ok(fleet.summary(member))
}
