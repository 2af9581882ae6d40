//! What the HTTP API says of updates.

#![expect(
    missing_docs,
    reason = "`docs/reference/updates.md` describes the fields"
)]

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UpdateStage {
    Waiting,
    Held,
    Receiving,
    Stalled,
    Staged,
    Trying,
    Updated,
    FellBack,
    Refused,
}

impl Display for UpdateStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One device's way to its newest bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    pub running: Option<u64>,
    pub version: u64,
    pub stage: UpdateStage,
    pub percent: u8,
    pub cause: Option<String>,
}

impl Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "release {}: {}", self.version, self.stage)?;
        if matches!(self.stage, UpdateStage::Receiving | UpdateStage::Stalled) {
            write!(f, ", {}%", self.percent)?;
        }
        self.cause
            .iter()
            .try_for_each(|cause| write!(f, " ({cause})"))
    }
}

/// The devices of one group that are to run one version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rollout {
    pub group: Option<String>,
    pub version: u64,
    pub devices: usize,
    pub updated: usize,
    pub under_way: usize,
    pub fell_back: usize,
    pub refused: usize,
    pub stopped: bool,
}

impl Display for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The rollout of release {}", self.version)?;
        self.group
            .iter()
            .try_for_each(|group| write!(f, " to {group}"))?;
        let state = match (self.stopped, self.updated == self.devices) {
            (true, _) => "has stopped",
            (false, true) => "is complete",
            (false, false) => "goes on",
        };
        write!(f, " {state}: {} of {} updated", self.updated, self.devices)?;
        let others = [
            (self.under_way, "under way"),
            (self.fell_back, "fell back"),
            (self.refused, "refused"),
        ];
        let mut others = others.iter().filter(|(count, _)| *count > 0);
        others.try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}
