//! An operator's orders, to one device or to many. Each returns once its change is stored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_proxy_api::{
    Outcome, Refusal, RequestBody, Selection, State, Summary, UpdateStage, one_line,
};
use hyper::StatusCode;

use super::api::{aside_from_heartbeats, choose};
use super::response::{ApiError, fail_with};
use super::survey::Entry;
use crate::device::Device;
use crate::fleet::{Fleet, Member};
use crate::service::Service;

/// The longest reason, in bytes. Each device that is ordered keeps a copy.
const MAX_REASON: usize = 4000;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Release { restart: bool },
    Quarantine,
    Update,
    Maintain(Duration),
}

pub struct Order {
    action: Action,
    reason: String,
    by: String,
}

impl Order {
    pub fn new(action: &str, body: &RequestBody, by: &str) -> Result<Self, ApiError> {
        let action = match (action, body.seconds) {
            ("release", _) => Action::Release {
                restart: body.restart,
            },
            ("quarantine", _) => Action::Quarantine,
            ("update", _) => Action::Update,
            ("maintenance", Some(seconds)) => Action::Maintain(Duration::from_secs(seconds)),
            ("maintenance", None) => {
                return Err(ApiError(
                    StatusCode::BAD_REQUEST,
                    "`seconds` is missing".into(),
                ));
            }
            _ => {
                return Err(ApiError(
                    StatusCode::NOT_FOUND,
                    "there is no such route".into(),
                ));
            }
        };
        Ok(Self {
            action,
            reason: reason(body)?,
            by: by.to_owned(),
        })
    }

    /// Whether it has anything to do for a device that was chosen with others. So a restart that is
    /// meant for a group's quarantined devices does not reboot its healthy ones.
    fn concerns(&self, device: &Device, now: Instant) -> bool {
        match self.action {
            Action::Release { .. } => device.is_quarantined(),
            Action::Update => device
                .update_stage(now)
                .is_some_and(|it| it != UpdateStage::Updated),
            Action::Maintain(Duration::ZERO) => device.is_in_maintenance(),
            Action::Quarantine | Action::Maintain(_) => true,
        }
    }

    /// Whether it would open the gate of a device that stays quarantined. Whoever rewires a site may not
    /// know that one of its devices has been stolen.
    fn lifts_quarantine(&self, member: &Member) -> bool {
        matches!(self.action, Action::Maintain(time) if !time.is_zero())
            && member.look(|device, _| device.is_quarantined())
    }

    fn apply(&self, fleet: &Fleet, member: &Member) -> Result<(), &'static str> {
        if member.is_removed() {
            return Err("a reload has changed its entry meanwhile");
        }
        fleet.with(member, |device, now| {
            let outcome = match self.action {
                Action::Release { restart } => device.release(restart, &self.reason),
                Action::Update => device.order_update(&self.reason),
                Action::Maintain(time) => device.maintain(time, &self.reason, now),
                Action::Quarantine => {
                    device.quarantine(&self.reason);
                    Ok(())
                }
            };
            device.attribute(&self.by);
            outcome
        })
    }

    fn begin(&self, fleet: &Fleet) -> Result<(), ApiError> {
        match self.action {
            Action::Quarantine => Ok(()),
            _ => require_storage(fleet),
        }
    }

    pub async fn give_one(self, fleet: &Fleet, member: &Member) -> Result<Summary, ApiError> {
        self.begin(fleet)?;
        self.apply(fleet, member)
            .map_err(fail_with(StatusCode::CONFLICT))?;
        stored(fleet).await.map(|()| fleet.summary(member))
    }

    /// Gives it to each of `devices`. A slip in the selection stops it before any has changed.
    pub async fn give_many(
        self,
        service: &Arc<Service>,
        devices: Selection,
        all: bool,
    ) -> Result<Outcome, ApiError> {
        if all != (devices == Selection::default()) {
            let advice = "choose the `devices`, or else say `all`";
            return Err(ApiError(StatusCode::BAD_REQUEST, advice.into()));
        }
        let fleet = service.fleet.clone();
        self.begin(&fleet)?;
        let are_named = !all && !devices.has_filter();
        let may_lift_quarantine = are_named || devices.state == Some(State::Quarantined);
        let (survey, filter) = choose(service, devices).await?;
        let chosen = aside_from_heartbeats(move || {
            let member = |entry: Entry<'_>| match entry {
                Entry::Member(member) => Ok(member.clone()),
                Entry::Disabled(_) => Err(entry.name().to_owned()),
            };
            Vec::from_iter(
                survey
                    .entries()
                    .filter(|&entry| filter.admits(entry))
                    .map(member),
            )
        });
        let chosen = chosen.await;
        whole(async move {
            let mut outcome = Outcome::default();
            for member in chosen {
                tokio::task::coop::consume_budget().await;
                let (name, result) = match member {
                    Ok(member) if !may_lift_quarantine && self.lifts_quarantine(&member) => {
                        let refusal =
                            "it is quarantined; to open its gate, name it or choose that state";
                        (member.name.clone(), Err(refusal))
                    }
                    Ok(member)
                        if are_named || member.look(|device, now| self.concerns(device, now)) =>
                    {
                        (member.name.clone(), self.apply(&fleet, &member))
                    }
                    Err(name) if are_named => (name, Err("it is disabled")),
                    _ => {
                        outcome.skipped += 1;
                        continue;
                    }
                };
                match result {
                    Ok(()) => outcome.done.push(name),
                    Err(error) => outcome.refused.push(Refusal {
                        name,
                        error: error.into(),
                    }),
                }
            }
            stored(&fleet).await.map(|()| outcome)
        })
        .await
    }
}

/// Runs `work` to its end, so that a caller who hangs up does not leave it half done.
pub async fn whole<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    tokio::spawn(work).await.expect("a panic ends the proxy")
}

fn unstored(what: &str, error: String) -> ApiError {
    ApiError(StatusCode::INSUFFICIENT_STORAGE, format!("{what}: {error}"))
}

async fn stored(fleet: &Fleet) -> Result<(), ApiError> {
    let waits = "it is accepted but not stored yet, and opens nothing until it is";
    fleet.stored().await.map_err(|error| unstored(waits, error))
}

/// Refuses a change that could open a gate with no record of it.
fn require_storage(fleet: &Fleet) -> Result<(), ApiError> {
    let refusal = |error| {
        unstored(
            "nothing was done, since the database cannot be written",
            error,
        )
    };
    fleet.storage_error().map(refusal).map_or(Ok(()), Err)
}

fn reason(body: &RequestBody) -> Result<String, ApiError> {
    match body.reason.trim() {
        "" => Ok("no reason given".into()),
        reason if reason.len() <= MAX_REASON => Ok(one_line(reason)),
        _ => Err(ApiError(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a reason has at most {MAX_REASON} bytes"),
        )),
    }
}

/// Stops guarding `port`.
pub async fn free(
    service: &Arc<Service>,
    port: &str,
    body: &RequestBody,
    by: &str,
) -> Result<(), ApiError> {
    require_storage(&service.fleet)?;
    let shared = service.clone();
    let [port, reason, by] = [port.to_owned(), reason(body)?, by.to_owned()];
    let freed =
        whole(async move { shared.kernel.free(&shared.fleet, port, reason, &by).await }).await;
    freed.map_err(|error| ApiError(StatusCode::CONFLICT, format!("{error:#}")))?;
    let stored = service.fleet.stored().await;
    stored.map_err(|error| unstored("it is free, but that is not stored yet", error))
}
