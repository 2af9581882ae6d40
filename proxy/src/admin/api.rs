//! The routes for programs, which `openapi.json` describes. A request that gets here has a caller.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bartizan_proxy_api::{self as api, Event, Moment, Report, RequestBody, Selection};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use tokio::time::sleep;

use super::orders::{self, Order};
use super::response::{ApiError, JSON, Response, fail_with, json, streamed, whole, with_status};
use super::survey::{Filter, Survey};
use super::tokens::{Access, Caller};
use super::{Server, downloads, metrics};
use crate::fleet::{Fleet, Member};
use crate::journal::Query;
use crate::service::Service;

pub const VERDICT: &str = "/api/v1/verdict";
/// Names the device of a verdict. A name in the path could lead a careless caller to another route,
/// whose success would pass for leave.
const DEVICE_HEADER: &str = "bartizan-device";

const METRICS: &str = "text/plain; version=0.0.4";
/// Room for the name of every device.
const MAX_BODY: usize = 8 << 20;
const MAX_READERS_BODY: usize = 4096;
const MAX_EVENTS: u32 = 10_000;
/// How long a report waits for the device to describe itself, and how often it looks.
const OVERVIEW_TIMEOUT: Duration = Duration::from_secs(2);
const OVERVIEW_STEP: Duration = Duration::from_millis(10);

pub async fn route(
    request: Request<Incoming>,
    server: &Arc<Server>,
    caller: &Caller,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let path = head
        .uri
        .path()
        .strip_prefix("/api/v1/")
        .unwrap_or(head.uri.path());
    let path = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()));
    let (needed, what) = match (&head.method, &path[..]) {
        (_, ["tokens", ..]) => (Access::Own, "only the proxy's own token manages tokens"),
        (&Method::POST, ["backup"]) | (&Method::GET | &Method::HEAD, _) => (Access::Read, ""),
        _ => (Access::Operate, "this token is read-only"),
    };
    if caller.access < needed {
        return Err(ApiError(StatusCode::FORBIDDEN, what.into()));
    }
    if caller.access == Access::Read && head.method == Method::POST {
        downloads::limit_readers()?;
    }
    // Read first, so that no reload comes between finding a device and changing it.
    let body = read_body(
        body,
        if needed == Access::Read {
            MAX_READERS_BODY
        } else {
            MAX_BODY
        },
    )
    .await?;
    let response = match head.method {
        Method::GET | Method::HEAD => get(&head, &path, server).await?,
        Method::POST => {
            post(
                &path,
                body,
                server,
                caller.name.as_deref().unwrap_or_default(),
            )
            .await?
        }
        _ => None,
    };
    response.ok_or(ApiError(
        StatusCode::NOT_FOUND,
        "there is no such route".into(),
    ))
}

async fn get(head: &Parts, path: &[&str], server: &Server) -> Result<Option<Response>, ApiError> {
    let service = &server.service;
    let fleet = &service.fleet;
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    Ok(Some(match path {
        ["metrics"] => {
            let survey = Survey::of(service);
            let webhook = fleet.webhook.standing();
            streamed(METRICS, move |out| {
                Ok(metrics::render(out, &survey, webhook)?)
            })
        }
        ["openapi.json"] => whole(JSON, include_str!("../../openapi.json")),
        ["verdict"] => verdict(head, fleet),
        ["devices"] => {
            let (selection, range) =
                device_query(query).map_err(fail_with(StatusCode::BAD_REQUEST))?;
            let (survey, filter) = choose(service, selection).await?;
            streamed(JSON, move |out| {
                let entries = survey.entries().filter(|&entry| filter.admits(entry));
                survey.write_json(entries.skip(range[0]).take(range[1]), out)
            })
        }
        ["devices", name] => json(&status(fleet, name)?),
        ["devices", name, "report"] => {
            await_overview(fleet, name).await;
            json(&report(fleet, name)?)
        }
        ["events"] => {
            let query = event_query(query).map_err(fail_with(StatusCode::BAD_REQUEST))?;
            downloads::events(fleet, query).await?
        }
        ["tokens"] => json(&server.tokens.list()),
        _ => return Ok(None),
    }))
}

async fn post(
    path: &[&str],
    body: RequestBody,
    server: &Arc<Server>,
    by: &str,
) -> Result<Option<Response>, ApiError> {
    let service = &server.service;
    let fleet = &service.fleet;
    let refused = |error| ApiError(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}"));
    Ok(Some(match path {
        ["devices", name, "evidence"] => {
            downloads::evidence(fleet, &*member(fleet, name)?, body).await?
        }
        ["devices", name, action] => {
            let order = Order::new(action, &body, by)?;
            json(&order.give_one(fleet, &*member(fleet, name)?).await?)
        }
        ["orders", action] => {
            let order = Order::new(action, &body, by)?;
            json(
                &order
                    .give_many(service, body.devices.unwrap_or_default(), body.all)
                    .await?,
            )
        }
        ["backup"] => downloads::backup(fleet, by).await?,
        ["ports", name, "free"] => {
            orders::free(service, name, &body, by).await?;
            devices(service)
        }
        ["reload"] => {
            let (shared, by) = (service.clone(), by.to_owned());
            let outcome = orders::whole(async move { shared.reload(Some(by)).await }).await;
            await_audit(fleet).await;
            outcome.map_err(refused)?;
            devices(service)
        }
        ["tokens"] => {
            let (shared, name) = (server.clone(), body.name.unwrap_or_default());
            let made = aside_from_heartbeats(move || shared.tokens.create(name, body.read_only));
            let token = made.await.map_err(refused)?;
            let access = if token.read_only {
                "a read-only"
            } else {
                "an operator's"
            };
            record(fleet, by, format!("made {access} token for {}", token.name)).await;
            json(&token)
        }
        ["tokens", name, "revoke"] => {
            let (shared, owned) = (server.clone(), name.to_string());
            aside_from_heartbeats(move || shared.tokens.revoke(&owned))
                .await
                .map_err(refused)?;
            record(fleet, by, format!("revoked the token of {name}")).await;
            json(&server.tokens.list())
        }
        _ => return Ok(None),
    }))
}

async fn record(fleet: &Fleet, by: &str, message: String) {
    fleet.journal.write(None, vec![Event::order(by, message)]);
    await_audit(fleet).await;
}

/// Waits until the events say who has acted, so that no crash after the answer hides that.
async fn await_audit(fleet: &Fleet) {
    // The change is in force whatever the database does. Its failure raises an alarm of its own, and
    // the event is then in the log.
    let _ = fleet.stored().await;
}

/// Does `work` that waits for the disk, or goes through the whole fleet, on another thread.
pub async fn aside_from_heartbeats<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .expect("a panic ends the proxy")
}

/// The fleet, and what picks `selection` out of it.
pub async fn choose(service: &Service, selection: Selection) -> Result<(Survey, Filter), ApiError> {
    let survey = Survey::of(service);
    aside_from_heartbeats(move || {
        let filter = Filter::new(selection).map_err(fail_with(StatusCode::BAD_REQUEST))?;
        filter
            .check(&survey)
            .map_err(fail_with(StatusCode::NOT_FOUND))?;
        Ok((survey, filter))
    })
    .await
}

fn devices(service: &Service) -> Response {
    let survey = Survey::of(service);
    streamed(JSON, move |out| survey.write_json(survey.entries(), out))
}

/// 204 while the device has a lease, and 403 for anything else. nginx takes any other status for an
/// error of its own.
fn verdict(head: &Parts, fleet: &Fleet) -> Response {
    let names = Vec::from_iter(head.headers.get_all(DEVICE_HEADER));
    let refusal = match names[..] {
        [name] => match member(fleet, name.to_str().unwrap_or_default()) {
            Ok(member) if member.lease_id().is_some() => {
                return with_status(StatusCode::NO_CONTENT, whole(JSON, ""));
            }
            Ok(member) => format!(
                "{} is {}",
                member.name,
                member.look(|device, _| device.standing())
            ),
            Err(ApiError(_, cause)) => cause,
        },
        _ => "name one device, in the header `Bartizan-Device`".into(),
    };
    ApiError(StatusCode::FORBIDDEN, refusal).into_response()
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

async fn await_overview(fleet: &Fleet, name: &str) {
    let Ok(member) = member(fleet, name) else {
        return;
    };
    let asked = Moment::now();
    let deadline = Instant::now() + OVERVIEW_TIMEOUT;
    fleet.with(&member, |device, _| device.want_overview());
    while member.look(|device, now| now < deadline && device.owes_overview(asked)) {
        sleep(OVERVIEW_STEP).await;
    }
}

pub fn report(fleet: &Fleet, name: &str) -> Result<Report, ApiError> {
    match disabled(fleet, name) {
        Some(summary) => Ok(Report {
            storage_error: fleet.storage_error(),
            ..Report::bare(summary)
        }),
        None => Ok(fleet.report(&*member(fleet, name)?)),
    }
}

/// The devices, and how many of them to skip and to take.
fn device_query(pairs: form_urlencoded::Parse<'_>) -> anyhow::Result<(Selection, [usize; 2])> {
    let mut selection = Selection::default();
    let mut range = [0, usize::MAX];
    for (key, value) in pairs {
        let number = || {
            value
                .parse()
                .ok()
                .with_context(|| format!("`{key}` takes a number, not {value:?}"))
        };
        match &*key {
            "offset" => range[0] = number()?,
            "limit" => range[1] = number()?,
            _ => selection.add(&key, &value)?,
        }
    }
    Ok((selection, range))
}

fn event_query(pairs: form_urlencoded::Parse<'_>) -> anyhow::Result<Query> {
    let mut query = Query {
        limit: 100,
        ..Query::default()
    };
    for (key, value) in pairs {
        match (&*key, value.parse::<i64>()) {
            ("device", _) => query.device = Some(value.to_string()),
            ("after", Ok(id)) => query.after = Some(id),
            ("before", Ok(id)) => query.before = Some(id),
            ("limit", Ok(limit)) if (0..=MAX_EVENTS.into()).contains(&limit) => {
                query.limit = limit as u32
            }
            _ => bail!(
                "the query takes `device`, `after`, `before` and a `limit` of up to {MAX_EVENTS}, not {key:?} = {value:?}"
            ),
        }
    }
    Ok(query)
}

async fn read_body(body: Incoming, limit: usize) -> Result<RequestBody, ApiError> {
    let body = Limited::new(body, limit)
        .collect()
        .await
        .map_err(fail_with(StatusCode::PAYLOAD_TOO_LARGE))?
        .to_bytes();
    match body.trim_ascii() {
        [] => Ok(RequestBody::default()),
        body => serde_json::from_slice(body).map_err(fail_with(StatusCode::BAD_REQUEST)),
    }
}
