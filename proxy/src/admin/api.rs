//! The routes. A request that gets here has shown whatever token it needs.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hex::FromHex;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::view::{self, Event, Moment, Order, Report, one_line};
use super::{Response, metrics, page};
use crate::device::Device;
use crate::fleet::{Fleet, Member};
use crate::journal::Query;
use crate::lock;
use crate::ration::Ration;
use crate::service::Service;

const MAX_BODY: usize = 4096;
const MAX_EVENTS: u32 = 10_000;
/// How many events a device's page has.
const PAGE_EVENTS: u32 = 20;
/// How long a report waits for the device to describe itself, and how often it looks.
const OVERVIEW_TIME: Duration = Duration::from_secs(2);
const OVERVIEW_STEP: Duration = Duration::from_millis(10);
const EVIDENCE_TIME: Duration = Duration::from_secs(240);
/// How many devices a request looks at before it lets heartbeats go first.
const STRIDE: usize = 256;
/// How many requests that only read are served.
static READS: Mutex<Ration> = Mutex::new(Ration::new(200, Duration::from_millis(10)));

pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn into_response(self) -> Response {
        let mut response = json(&view::Error { error: self.1 });
        *response.status_mut() = self.0;
        response
    }
}

fn refuse<E: ToString>(status: StatusCode) -> impl Fn(E) -> Refusal {
    move |cause| Refusal(status, cause.to_string())
}

fn typed(kind: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn json(value: &impl Serialize) -> Response {
    typed(
        "application/json",
        serde_json::to_string(value).expect("every view can be written") + "\n",
    )
}

fn html(page: maud::Markup) -> Response {
    typed("text/html; charset=utf-8", page.into_string())
}

/// Does long work on another thread, so that it holds up no heartbeat.
async fn aside(work: impl FnOnce() -> Response + Send + 'static) -> Response {
    tokio::task::spawn_blocking(work)
        .await
        .expect("a panic ends the proxy")
}

pub async fn route(
    request: Request<Incoming>,
    service: &Arc<Service>,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let (fleet, path) = (
        &service.fleet,
        Vec::from_iter(head.uri.path().split('/').filter(|part| !part.is_empty())),
    );
    let member = |name: &str| {
        fleet.roster().named(name).ok_or_else(|| {
            Refusal(
                StatusCode::NOT_FOUND,
                format!("there is no device {name:?}"),
            )
        })
    };
    if head.method == Method::GET && !lock(&READS).spend(Instant::now()) {
        return Err(Refusal(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests".into(),
        ));
    }
    // Read first, so that no reload comes between finding a device and changing it.
    let order = order(body).await?;
    Ok(match (&head.method, &path[..]) {
        (&Method::GET, []) => {
            let all = survey(fleet).await;
            aside(move || html(page::fleet(all))).await
        }
        (&Method::GET, ["devices", name]) => {
            let report = report(fleet, &*member(name)?).await;
            let query = Query {
                device: Some(name.to_string()),
                after: None,
                limit: PAGE_EVENTS,
            };
            html(page::device(&report, &events(fleet, query).await?))
        }
        (&Method::GET, ["metrics"]) => {
            let (all, failures) = (survey(fleet).await, fleet.webhook.failures());
            aside(move || typed("text/plain; version=0.0.4", metrics::render(&all, failures))).await
        }
        (&Method::GET, ["api", "v1", "devices"]) => {
            let all = survey(fleet).await;
            aside(move || json(&all)).await
        }
        (&Method::GET, ["api", "v1", "devices", name]) => {
            json(&member(name)?.look(Device::summary))
        }
        (&Method::GET, ["api", "v1", "devices", name, "report"]) => {
            json(&report(fleet, &*member(name)?).await)
        }
        (&Method::GET, ["api", "v1", "events"]) => {
            let events = events(fleet, query(head.uri.query().unwrap_or_default())?).await?;
            aside(move || json(&events)).await
        }
        (&Method::POST, ["api", "v1", "devices", name, "evidence"]) => {
            let evidence = evidence(fleet, &*member(name)?, order).await?;
            aside(move || json(&evidence)).await
        }
        (
            &Method::POST,
            [
                "api",
                "v1",
                "devices",
                name,
                action @ ("release" | "quarantine" | "maintenance"),
            ],
        ) => json(&change(fleet, &*member(name)?, action, order).await?),
        (&Method::POST, ["api", "v1", "reload"]) => {
            // A caller who hangs up must not leave it half done.
            let service = service.clone();
            let reloaded = tokio::spawn(async move { service.reload().await })
                .await
                .expect("a panic ends the proxy");
            reloaded
                .map_err(|error| Refusal(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")))?;
            json(&survey(fleet).await)
        }
        _ => {
            return Err(Refusal(
                StatusCode::NOT_FOUND,
                "there is no such route".into(),
            ));
        }
    })
}

async fn survey(fleet: &Fleet) -> view::Fleet {
    let (members, mut devices) = (
        Vec::from_iter(fleet.roster().members().cloned()),
        Vec::new(),
    );
    for members in members.chunks(STRIDE) {
        devices.extend(members.iter().map(|member| member.look(Device::summary)));
        tokio::task::yield_now().await;
    }
    view::Fleet {
        storage_error: fleet.storage.borrow().error.clone(),
        devices,
    }
}

async fn report(fleet: &Fleet, member: &Member) -> Report {
    let (asked, deadline) = (Moment::now(), Instant::now() + OVERVIEW_TIME);
    fleet.with(member, |device, _| device.want_overview());
    while member.look(|device, now| now < deadline && device.owes_overview(asked)) {
        sleep(OVERVIEW_STEP).await;
    }
    member.look(Device::report)
}

fn query(text: &str) -> Result<Query, Refusal> {
    let mut query = Query {
        limit: 100,
        ..Query::default()
    };
    for (key, value) in form_urlencoded::parse(text.as_bytes()) {
        let invalid = || {
            Refusal(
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

async fn events(fleet: &Fleet, query: Query) -> Result<Vec<Event>, Refusal> {
    fleet
        .journal
        .read(query)
        .await
        .map_err(refuse(StatusCode::INTERNAL_SERVER_ERROR))
}

async fn order(body: Incoming) -> Result<Order, Refusal> {
    let body = Limited::new(body, MAX_BODY)
        .collect()
        .await
        .map_err(refuse(StatusCode::PAYLOAD_TOO_LARGE))?
        .to_bytes();
    match body.trim_ascii() {
        [] => Ok(Order::default()),
        body => serde_json::from_slice(body).map_err(refuse(StatusCode::BAD_REQUEST)),
    }
}

async fn evidence(fleet: &Fleet, member: &Member, order: Order) -> Result<view::Evidence, Refusal> {
    let nonce = order.nonce.and_then(|nonce| FromHex::from_hex(nonce).ok());
    let nonce = nonce
        .ok_or("`nonce` must be 64 hexadecimal digits")
        .map_err(refuse(StatusCode::BAD_REQUEST))?;
    let answer = fleet
        .with(member, |device, _| device.export(nonce))
        .map_err(refuse(StatusCode::CONFLICT))?;
    let answer = timeout(EVIDENCE_TIME, answer)
        .await
        .ok()
        .and_then(Result::ok);
    answer
        .ok_or("the device gave no evidence")
        .map_err(refuse(StatusCode::BAD_GATEWAY))
}

/// Answers once the change is stored.
async fn change(
    fleet: &Fleet,
    member: &Member,
    action: &str,
    order: Order,
) -> Result<view::Summary, Refusal> {
    let unstored =
        |what: &str, error| Refusal(StatusCode::INSUFFICIENT_STORAGE, format!("{what}: {error}"));
    if let Some(error) = fleet
        .storage
        .borrow()
        .error
        .clone()
        .filter(|_| action != "quarantine")
    {
        return Err(unstored(
            "nothing was done, since the database cannot be written",
            error,
        ));
    }
    let reason = one_line(
        Some(order.reason.trim())
            .filter(|reason| !reason.is_empty())
            .unwrap_or("no reason given"),
    );
    let changed = fleet.with(member, |device, now| match (action, order.seconds) {
        ("release", _) => device.release(order.restart, &reason),
        ("maintenance", Some(seconds)) => {
            device.maintain(Duration::from_secs(seconds), &reason, now)
        }
        ("maintenance", None) => Err("`seconds` is missing"),
        _ => {
            device.quarantine(&reason);
            Ok(())
        }
    });
    changed.map_err(refuse(StatusCode::CONFLICT))?;
    let waits = "it is accepted but not stored yet, and opens nothing until it is";
    fleet
        .stored()
        .await
        .map_err(|error| unstored(waits, error))?;
    Ok(member.look(Device::summary))
}
