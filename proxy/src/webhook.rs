//! Posts each change of state as JSON, in order. A receiver that is slow or gone holds up nothing
//! else.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_proxy_api::Event;
use bartizan_proxy_api::http::exchange;
use hyper::{Request, Uri, header};
use tokio::sync::Notify;

use crate::base::RateLimiter;
use crate::base::lock;
use crate::journal::Journal;

/// The most events that wait. A further one displaces the oldest.
const MAX_WAITING: usize = 16_384;
const TIMEOUT: Duration = Duration::from_secs(5);
/// The wait before each try.
const TRIES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_secs(1),
    Duration::from_secs(5),
];
const MAX_RESPONSE: usize = 1 << 20;

#[derive(Default)]
pub struct Webhook {
    state: Mutex<State>,
    posted: Notify,
}

#[derive(Default)]
struct State {
    target: Option<Uri>,
    waiting: VecDeque<Event>,
    failures: u64,
}

impl Webhook {
    pub fn set_target(&self, target: Option<Uri>) {
        lock(&self.state).target = target;
    }

    /// Posts `event` if it is a change of state.
    pub fn post(&self, event: Event) {
        if event.kind.is_state() {
            self.alarm(event);
        }
    }

    /// Posts `event`, whatever it is.
    pub fn alarm(&self, event: Event) {
        let mut state = lock(&self.state);
        if state.target.is_some() {
            if state.waiting.len() == MAX_WAITING {
                state.waiting.pop_front();
                state.failures += 1;
            }
            state.waiting.push_back(event);
            self.posted.notify_one();
        }
    }

    /// How many events were given up on.
    pub fn failures(&self) -> u64 {
        lock(&self.state).failures
    }
}

/// Sends what is posted, for as long as the proxy runs.
pub async fn deliver(webhook: &Webhook, journal: &Journal) {
    let mut complaints = RateLimiter::new(1, Duration::from_secs(600));
    loop {
        let next = lock(&webhook.state).waiting.pop_front();
        let Some(event) = next else {
            webhook.posted.notified().await;
            continue;
        };
        let mut outcome = Ok(());
        for wait in TRIES {
            tokio::time::sleep(wait).await;
            let target = lock(&webhook.state).target.clone();
            outcome = send(target, &event).await;
            if outcome.is_ok() {
                break;
            }
        }
        if let Err(error) = outcome {
            lock(&webhook.state).failures += 1;
            if complaints.try_acquire(Instant::now()) {
                journal.record(format_args!("the webhook fails: {error:#}"));
            }
        }
    }
}

async fn send(target: Option<Uri>, event: &Event) -> Result<()> {
    let Some(target) = target else { return Ok(()) };
    let server = target.authority().context("it has no host")?;
    let request = Request::post(target.path_and_query().map_or("/", |path| path.as_str()))
        .header(header::HOST, server.as_str())
        .header(header::CONTENT_TYPE, "application/json")
        .body(serde_json::to_vec(event)?.into())?;
    let address = (
        server.host().trim_matches(['[', ']']),
        server.port_u16().unwrap_or(80),
    );
    let (status, _) = exchange(address, request, TIMEOUT, MAX_RESPONSE).await?;
    ensure!(status.is_success(), "its answer is {status}");
    Ok(())
}
