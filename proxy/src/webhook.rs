//! Posts each change of state as signed JSON, in order and at least once.
//!
//! The journal is the queue: the webhook only remembers, in the database, how far it has got. So a post
//! outlasts a crash, and a receiver that is slow or gone holds up nothing else. The signature is that of
//! Standard Webhooks, for which most languages have a verifier.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bartizan_proxy_api::http::{Connection, collect};
use bartizan_proxy_api::{Event, Token};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{Request, header};
use ring::hmac;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use crate::base::{lock, random};
use crate::config::Receiver;
use crate::journal::{Journal, Query};

const SECRET_PREFIX: &str = "whsec_";
const TIMEOUT: Duration = Duration::from_secs(10);
/// The wait after a failure doubles from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MAX_RESPONSE: usize = 1 << 20;
/// How many events are read at once. No more are posted again after a crash.
const PAGE: u32 = 256;
/// The most alarms that wait. A further one displaces the oldest.
const MAX_ALARMS: usize = 16;

pub struct Webhook {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    target: Option<Arc<Target>>,
    /// The last event that has been dealt with, while there is a target.
    through: Option<i64>,
    /// The last event that is stored, and the last that may be a change of state.
    stored: i64,
    wanted: i64,
    /// News that the database cannot hold, being about its own failure.
    alarms: VecDeque<Event>,
    lost: u64,
    is_failing: bool,
}

struct Target {
    receiver: Arc<Receiver>,
    key: hmac::Key,
}

/// What the metrics say of it.
pub struct Standing {
    pub lost: u64,
    pub is_failing: bool,
    pub backlog: i64,
}

impl Webhook {
    /// An earlier proxy has got `through` that far, of the events that are `stored`.
    pub fn new(through: Option<i64>, stored: i64) -> Self {
        let state = State {
            target: None,
            through,
            stored,
            wanted: stored,
            alarms: VecDeque::new(),
            lost: 0,
            is_failing: false,
        };
        Self {
            state: Mutex::new(state),
            changed: Notify::new(),
        }
    }

    /// Has the posts go to `receiver`. A first one gets the events from now on.
    pub fn configure(&self, receiver: Option<&Arc<Receiver>>, journal: &Journal) -> Result<()> {
        let target = receiver.map(Target::new).transpose()?;
        let state = &mut *lock(&self.state);
        let through = target
            .as_ref()
            .map(|_| state.through.unwrap_or(state.stored));
        if std::mem::replace(&mut state.through, through) != through {
            journal.set_posted(through);
        }
        state.is_failing &= target.is_some();
        state.target = target.map(Arc::new);
        self.changed.notify_one();
        Ok(())
    }

    /// Notes the `events` of one commit.
    pub fn stored(&self, events: &[Event]) {
        let state = &mut *lock(&self.state);
        for event in events {
            state.stored = event.id.unwrap_or(state.stored);
            // It keeps up with other events too, or pruning them would look like a loss.
            if event.kind.is_state() || state.stored % i64::from(PAGE / 4) == 0 {
                state.wanted = state.stored;
            }
        }
        if state.through.is_some_and(|through| through < state.wanted) && !state.is_failing {
            self.changed.notify_one();
        }
    }

    /// Posts `event` ahead of the others.
    pub fn alarm(&self, event: Event) {
        let state = &mut *lock(&self.state);
        if state.target.is_some() {
            state.alarms.push_back(event);
            state
                .alarms
                .drain(..state.alarms.len().saturating_sub(MAX_ALARMS));
            self.changed.notify_one();
        }
    }

    pub fn standing(&self) -> Standing {
        let state = lock(&self.state);
        Standing {
            lost: state.lost,
            is_failing: state.is_failing,
            backlog: state
                .through
                .map_or(0, |through| 0.max(state.wanted - through)),
        }
    }
}

impl Target {
    fn new(receiver: &Arc<Receiver>) -> Result<Self> {
        let fresh = format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(random::<32>()));
        let secret =
            Token::load_or_write(&receiver.secret, fresh).context("the webhook has no secret")?;
        let digits = secret.reveal().strip_prefix(SECRET_PREFIX);
        let key = digits.and_then(|digits| BASE64_STANDARD.decode(digits).ok());
        let path = receiver.secret.display();
        let key = key.with_context(|| {
            format!("{path} must hold `{SECRET_PREFIX}` and then a key in base64")
        })?;
        Ok(Self {
            receiver: receiver.clone(),
            key: hmac::Key::new(hmac::HMAC_SHA256, &key),
        })
    }
}

/// The task that sends the posts.
struct Courier<'a> {
    webhook: &'a Webhook,
    journal: &'a Journal,
    /// The last post's connection, which the next uses if it is still open.
    connection: Option<(Arc<Target>, Connection)>,
    /// The events that have been read, and have yet to be dealt with.
    page: VecDeque<Event>,
}

/// Sends the posts, for as long as the proxy runs.
pub async fn deliver(webhook: &Webhook, journal: &Journal) {
    let mut courier = Courier {
        webhook,
        journal,
        connection: None,
        page: VecDeque::new(),
    };
    let mut pause = SHORTEST_PAUSE;
    loop {
        let outcome = courier.catch_up().await;
        let was_failing = std::mem::replace(&mut lock(&webhook.state).is_failing, outcome.is_err());
        match outcome {
            Ok(()) => {
                if was_failing {
                    journal.record("the webhook has caught up");
                }
                pause = SHORTEST_PAUSE;
                // This may have missed its notice, since it was failing.
                if webhook.standing().backlog == 0 {
                    webhook.changed.notified().await;
                }
            }
            Err(error) => {
                if !was_failing {
                    journal.record(format_args!(
                        "the webhook fails, and is tried until it works: {error:#}"
                    ));
                }
                // A reload may have mended it.
                tokio::select! {
                    () = sleep_until(Instant::now() + pause) => {}
                    () = webhook.changed.notified(), if was_failing => {}
                }
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }
}

impl Courier<'_> {
    async fn catch_up(&mut self) -> Result<()> {
        loop {
            let (target, alarm, through, wanted) = {
                let state = lock(&self.webhook.state);
                (
                    state.target.clone(),
                    state.alarms.front().cloned(),
                    state.through,
                    state.wanted,
                )
            };
            let Some((target, through)) = target.zip(through) else {
                return Ok(());
            };
            self.page.retain(|event| event.id > Some(through));
            if let Some(alarm) = alarm {
                self.post(&target, &alarm).await?;
                lock(&self.webhook.state).alarms.pop_front();
            } else if let Some(event) = self.page.front().cloned() {
                if event.kind.is_state() {
                    self.post(&target, &event).await?;
                }
                self.advance(event.id.unwrap_or(through), self.page.len() == 1);
            } else if through < wanted {
                self.read(through, wanted).await?;
            } else {
                return Ok(());
            }
        }
    }

    /// Reads the next page, unless something more urgent comes first: a failing database is slow.
    async fn read(&mut self, through: i64, wanted: i64) -> Result<()> {
        let query = Query {
            after: Some(through),
            limit: PAGE,
            ..Query::default()
        };
        let read = self.journal.read(move |store| store.events(&query));
        let has_alarm = async {
            while lock(&self.webhook.state).alarms.is_empty() {
                self.webhook.changed.notified().await;
            }
        };
        let events = tokio::select! {
            events = read => events.context("the database cannot be read")?,
            () = has_alarm => return Ok(()),
        };
        let first = events
            .first()
            .and_then(|event| event.id)
            .unwrap_or(wanted + 1);
        if let lost @ 1.. = first - 1 - through {
            lock(&self.webhook.state).lost += lost.cast_unsigned();
            self.journal.record(format_args!(
                "{lost} events were pruned before the webhook had dealt with them"
            ));
            self.advance(first - 1, true);
        }
        self.page = events.into();
        Ok(())
    }

    fn advance(&self, id: i64, stores: bool) {
        if let Some(through) = &mut lock(&self.webhook.state).through {
            *through = id.max(*through);
            if stores {
                self.journal.set_posted(Some(*through));
            }
        }
    }

    async fn post(&mut self, target: &Arc<Target>, event: &Event) -> Result<()> {
        let attempt = async {
            // The receiver may close a connection just as it is used again.
            if let Some((_, open)) = self
                .connection
                .take()
                .filter(|(old, _)| Arc::ptr_eq(old, target))
                && let Ok(sent) = send(open, target, event).await
            {
                return Ok(sent);
            }
            send(target.receiver.server.connect(false).await?, target, event).await
        };
        let (status, connection) = timeout(TIMEOUT, attempt)
            .await
            .context("it did not answer in time")??;
        self.connection = Some((target.clone(), connection));
        ensure!(status.is_success(), "its answer is {status}");
        Ok(())
    }
}

async fn send(
    mut connection: Connection,
    target: &Target,
    event: &Event,
) -> Result<(hyper::StatusCode, Connection)> {
    let body = serde_json::to_string(event)?;
    // A database that is restored from a backup gives some numbers out again.
    let digits = String::from_iter(event.time.to_string().chars().filter(char::is_ascii_digit));
    let id = format!("{}-{digits}", event.id.unwrap_or(0));
    let timestamp = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let signature = hmac::sign(&target.key, format!("{id}.{timestamp}.{body}").as_bytes());
    let request = Request::post(&target.receiver.path)
        .header(header::HOST, target.receiver.server.authority.as_str())
        .header(header::CONTENT_TYPE, "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", timestamp)
        .header(
            "webhook-signature",
            format!("v1,{}", BASE64_STANDARD.encode(signature)),
        )
        .body(body.into())?;
    connection.ready().await?;
    let (status, _) = collect(connection.send_request(request).await?, MAX_RESPONSE).await?;
    Ok((status, connection))
}
