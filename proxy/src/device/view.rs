//! A device as administration shows it.
//!
//! It shows the lease that the proxy has granted. The fleet replaces that with what the dataplane
//! holds.

use std::time::Instant;

use bartizan_proxy_api as api;

use super::{Device, meanings, padded};
use crate::config::Port;

impl Device {
    /// Why it is in its state, with what is known of a device that has not been heard.
    pub fn cause(&self) -> Option<String> {
        let (state, cause) = self.state();
        let is_unexplained = state == api::State::Waiting && self.persistent.release.is_none();
        self.absence().filter(|_| is_unexplained).or(cause)
    }

    pub fn summary(&self, now: Instant) -> api::Summary {
        let is_allowed = self.lease.id(now).is_some();
        let has_gate = self.settings.port != Port::None;
        let oldest = self
            .last_replies
            .iter()
            .flatten()
            .map(|reply| now - reply.at)
            .max();
        api::Summary {
            name: self.settings.name.clone(),
            state: self.standing(),
            cause: self.cause(),
            since: self
                .persistent
                .quarantine
                .as_ref()
                .map_or(self.since, |quarantine| quarantine.since),
            gate: self.settings.port.kind(),
            allowed: is_allowed,
            open: is_allowed || !has_gate,
            guarded: has_gate,
            port: self.settings.port.to_string(),
            port_problem: None,
            report_only: self.settings.report_only,
            maintenance_until: self.persistent.maintenance,
            heartbeats: self.heartbeats,
            heartbeat_age_ms: oldest.map(|age| age.as_millis() as u64),
            openings: self.lease.openings,
            domain_failures: self.failures_heard,
            attestation: self.protocols.attestations.passed.clone(),
            omitted: self.omitted().names(),
            group: self.settings.group.as_deref().map(str::to_owned),
            labels: self.settings.labels.iter().cloned().collect(),
            update: self.update_summary(now),
        }
    }

    pub fn report(&self, now: Instant) -> api::Report {
        let monitors = self
            .last_replies
            .iter()
            .flatten()
            .map(|reply| api::Monitor {
                name: padded(&reply.from.monitor),
                payload: padded(&reply.from.payload),
                payload_version: reply.status.payload_version,
                connected: self.is_connected(reply.from.index),
                heartbeat_age_ms: (now - reply.at).as_millis() as u64,
                round_trip_us: reply.round_trip.as_micros() as u64,
                check_age_ms: reply.status.check_age_ms,
            });
        let latest = self.protocols.overviews.latest.as_deref();
        api::Report {
            summary: self.summary(now),
            storage_error: None,
            findings: self.persistent.findings.clone(),
            meaning: (self.persistent.quarantine.as_ref())
                .map(|it| meanings::of(&it.cause).to_owned()),
            monitors: monitors.collect(),
            crashes: self.crashes.as_deref().cloned(),
            failures: self.failures.clone(),
            checklist: self.checklist(),
            overview: latest.or(self.persistent.overview.as_deref()).cloned(),
        }
    }

    /// Whether a page should ask for a new overview. Its link may be paid for by the byte.
    pub fn is_overview_stale(&self) -> bool {
        let latest = self.protocols.overviews.latest.as_ref();
        latest.is_none_or(|it| {
            it.time
                .after(5 * self.settings.timing.interval)
                .left()
                .is_zero()
        })
    }

    /// Whether to wait for an overview that is newer than `asked`.
    pub fn owes_overview(&self, asked: api::Moment) -> bool {
        self.is_connected(0)
            && self
                .protocols
                .overviews
                .latest
                .as_ref()
                .is_none_or(|overview| overview.time < asked)
    }
}
