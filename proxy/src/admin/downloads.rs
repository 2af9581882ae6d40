//! The long responses that come from the database or from a device: events, backups and evidence.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bartizan_proxy_api::{self as api, Event, RequestBody};
use hex::FromHex;
use hyper::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::response::{ApiError, JSON, JSON_LINES, Response, fail_with, streamed};
use super::stream::Pipe;
use crate::base::{RateLimiter, lock};
use crate::fleet::{Fleet, Member};
use crate::journal::{BackupChannel, Cursor, Line, Query};

const EVIDENCE_TIMEOUT: Duration = Duration::from_secs(240);
/// A turn to hold a device's list in memory, from when it is asked for until it has been sent.
static EXPORTS: Semaphore = Semaphore::const_new(4);
/// Likewise for a snapshot, which copies the events that wait for the disk.
static BACKUPS: Semaphore = Semaphore::const_new(2);

/// Each backup is an event, and a read-only token must not be able to push others out of the log.
pub fn limit_readers() -> Result<(), ApiError> {
    static RATE: Mutex<RateLimiter> = Mutex::new(RateLimiter::new(8, Duration::from_secs(60)));
    let refusal = || {
        let why = "read-only tokens may take one backup a minute";
        ApiError(StatusCode::TOO_MANY_REQUESTS, why.into())
    };
    let is_allowed = lock(&RATE).try_acquire(Instant::now());
    is_allowed.then_some(()).ok_or_else(refusal)
}

fn unreadable(error: anyhow::Error) -> ApiError {
    ApiError(
        StatusCode::INTERNAL_SERVER_ERROR,
        format!("the database cannot be read: {error}"),
    )
}

async fn turn(turns: &'static Semaphore) -> SemaphorePermit<'static> {
    turns.acquire().await.expect("it is never closed")
}

pub async fn evidence(
    fleet: &Fleet,
    member: &Member,
    body: RequestBody,
) -> Result<Response, ApiError> {
    let turn = turn(&EXPORTS).await;
    let evidence = fetch_evidence(fleet, member, body).await?;
    Ok(streamed(JSON, move |out| {
        let _turn = turn;
        write_evidence(out, &evidence)
    }))
}

pub async fn events(fleet: &Arc<Fleet>, query: Query) -> Result<Response, ApiError> {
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

pub async fn backup(fleet: &Arc<Fleet>, by: &str) -> Result<Response, ApiError> {
    let turn = turn(&BACKUPS).await;
    let event = Event::order(by, "an operator asked for a backup");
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

async fn fetch_evidence(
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
