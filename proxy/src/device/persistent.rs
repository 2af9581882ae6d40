//! What is kept of a device when the proxy stops. It is stored as JSON, under the database's
//! version.
//!
//! The names of the fields in that JSON are a stored format, and never change within a version.

use bartizan_abi::image::MAX_MONITORS;
use bartizan_proxy_api::{Finding, Moment, Overview};
use serde::{Deserialize, Serialize};

use super::history::ListHistory;

/// An unknown field is refused: it may be `quarantine`, damaged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PersistentState {
    pub quarantine: Option<Quarantine>,
    /// Oldest first. A release does not clear them.
    pub findings: Vec<Finding>,
    /// The boot that each monitor was last seen in.
    pub boots: [Boot; MAX_MONITORS],
    /// A release that has yet to reach every monitor.
    pub release: Option<Release>,
    /// How many of this boot's entries came before an operator restarted Linux.
    pub pardoned: u64,
    /// How many of them have been searched for refusals.
    pub searched: u64,
    /// The allow-lists that are in force, and those that were since its last attestation.
    #[serde(default, skip_serializing_if = "ListHistory::is_empty")]
    pub lists: ListHistory,
    /// The end of the maintenance window.
    pub maintenance: Option<Moment>,
    /// What the device said of itself in its last quarantine.
    pub overview: Option<Box<Overview>>,
    #[serde(default, skip_serializing_if = "UpdateState::is_unknown")]
    pub update: UpdateState,
}

/// Where a release stands with its updates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpdateState {
    /// The version that it boots, or 0 if it has never said.
    pub running: u64,
    pub attempt: Option<Attempt>,
    /// The last version that it has fallen back from. That counts against a rollout while it tries again.
    pub fell_back: u64,
    /// An operator has put it ahead of its group.
    pub is_ordered: bool,
    /// That was in a quarantine, which is to end when the new release boots.
    pub cures: bool,
    /// The quarantine that has so ended. It comes back if the old release does.
    pub cured: Option<Quarantine>,
}

impl UpdateState {
    fn is_unknown(&self) -> bool {
        self.running == 0 && !self.is_ordered
    }
}

/// One attempt at an update.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u64,
    pub version: u64,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Receiving,
    /// The device may reset unannounced, into the new release and back.
    Trying,
    FellBack(String),
    Refused(String),
}

impl PersistentState {
    /// Adds a quarantine that an earlier proxy could not store, and returns whether that is a
    /// change. If it is in quarantine already, the first cause stands.
    pub fn restore_quarantine(&mut self, restored: Quarantine) -> bool {
        if let Some(current) = &mut self.quarantine {
            let is_stricter = restored.is_ordered && !current.is_ordered;
            if is_stricter {
                current.is_ordered = true;
                self.maintenance = None;
            }
            return is_stricter;
        }
        self.findings.push(Finding {
            time: restored.since,
            cause: restored.cause.clone(),
        });
        self.release = None;
        // An operator's order ends a maintenance window.
        if restored.is_ordered {
            self.maintenance = None;
        }
        self.quarantine = Some(restored);
        true
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantine {
    pub since: Moment,
    pub cause: String,
    /// An operator has asked for it, so it holds in report-only mode too.
    pub is_ordered: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Boot {
    #[serde(with = "hex")]
    pub id: [u8; 16],
    /// The monitor has watched a kernel, and has not seen it shut down.
    #[serde(rename = "owes_farewell")]
    pub owes_shutdown_notice: bool,
    /// It is an update that has yet to be committed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_trial: bool,
    /// Its card keeps its verdict and its backlog.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_backlog: bool,
    /// What earlier boots have left there has yet to be judged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub owes_backlog: bool,
    /// That is all that speaks for a boot which ended with no clean shutdown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_cut: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Release {
    pub id: u64,
    pub restart: bool,
    /// A bit for each monitor that has cleared its verdict.
    pub reached: u8,
}

impl Release {
    pub fn has_reached(&self, monitor: u8) -> bool {
        self.reached & 1 << monitor != 0
    }
}
