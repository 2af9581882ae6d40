//! A device as administration shows it.

use std::time::Instant;

use bartizan_proxy_api as shown;

use super::{Device, padded};

impl Device {
    pub fn summary(&self, now: Instant) -> shown::Summary {
        let (state, cause) = self.state();
        let is_unexplained = state == shown::State::Waiting && self.memory.release.is_none();
        let cause = self.absence().filter(|_| is_unexplained).or(cause);
        let oldest = self
            .heard
            .iter()
            .flatten()
            .map(|heard| now - heard.at)
            .max();
        shown::Summary {
            name: self.settings.name.clone(),
            state,
            cause,
            since: self
                .memory
                .quarantine
                .as_ref()
                .map_or(self.since, |quarantine| quarantine.since),
            open: self.door.pass(now).is_some(),
            guarded: true,
            port: self.settings.port.to_string(),
            port_problem: None,
            report_only: self.settings.report_only,
            maintenance_until: self.memory.maintenance,
            heartbeats: self.heartbeats,
            heartbeat_age_ms: oldest.map(|age| age.as_millis() as u64),
            openings: self.door.openings,
            attestation: self.errands.attested.clone(),
        }
    }

    pub fn report(&self, now: Instant) -> shown::Report {
        let monitors = self.heard.iter().flatten().map(|heard| shown::Monitor {
            name: padded(&heard.from.monitor),
            payload: padded(&heard.from.payload),
            payload_version: heard.status.payload_version,
            connected: self.is_connected(heard.from.index),
            heartbeat_age_ms: (now - heard.at).as_millis() as u64,
            round_trip_us: heard.round_trip.as_micros() as u64,
            check_age_ms: heard.status.check_age_ms,
        });
        shown::Report {
            summary: self.summary(now),
            findings: self.memory.findings.clone(),
            monitors: monitors.collect(),
            crashes: self.crashes.as_deref().cloned(),
            checklist: self.checklist(),
            overview: (self
                .errands
                .overview
                .as_ref()
                .or(self.memory.overview.as_ref()))
            .map(|overview| (**overview).clone()),
        }
    }

    /// Whether to wait for an overview that is newer than `asked`.
    pub fn owes_overview(&self, asked: shown::Moment) -> bool {
        self.is_connected(0)
            && self
                .errands
                .overview
                .as_ref()
                .is_none_or(|overview| overview.time < asked)
    }
}
