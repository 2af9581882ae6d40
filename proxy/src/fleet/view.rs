//! A member as administration shows it: what its device says, with its gate as the dataplane has
//! it.

use bartizan_proxy_api::{GateKind, Moment, Report, State, Summary, one_line};

use super::{Fleet, Member};
use crate::config::{Port, Rejected};
use crate::device::Device;

impl Fleet {
    /// Where `member` stands, with its gate as the dataplane has it.
    pub fn summary(&self, member: &Member) -> Summary {
        self.with_gate(member.look(Device::summary), &member.port)
    }

    pub fn report(&self, member: &Member) -> Report {
        Report {
            summary: self.summary(member),
            storage_error: self.storage_error(),
            ..member.look(Device::report)
        }
    }

    /// As [`Self::summary`], for one of [`Roster::disabled`].
    pub fn summary_of_disabled(&self, (entry, since): &(Rejected, Moment)) -> Summary {
        let summary = disabled_summary(entry, *since);
        match &entry.port {
            Some(port) => self.with_gate(summary, port),
            None => summary,
        }
    }

    /// False if the traffic of `port` may get past a gate that it is meant to have.
    pub fn is_guarded(&self, port: &Port) -> bool {
        self.dataplane.is_guarded(port)
    }

    fn with_gate(&self, summary: Summary, port: &Port) -> Summary {
        let Some(status) = self.dataplane.gate_status(port) else {
            return summary;
        };

        Summary {
            open: status.is_open,
            guarded: status.is_guarded,
            port_problem: status.problem,
            ..summary
        }
    }
}

/// The summary of a device whose entry cannot be used. If the entry names no port, nothing guards
/// it.
fn disabled_summary(entry: &Rejected, since: Moment) -> Summary {
    let has_gate = entry.port.as_ref().is_some_and(|port| *port != Port::None);
    Summary {
        name: entry.name.clone(),
        state: State::Disabled,
        cause: Some(one_line(&entry.cause)),
        since,
        gate: entry.port.as_ref().map_or(GateKind::Unknown, Port::kind),
        allowed: false,
        open: !has_gate,
        guarded: has_gate,
        port: entry.port.as_ref().map_or("none".into(), Port::to_string),
        port_problem: None,
        report_only: false,
        maintenance_until: None,
        heartbeats: 0,
        heartbeat_age_ms: None,
        openings: 0,
        domain_failures: 0,
        attestation: None,
        omitted: Summary::unknown_omissions(),
        group: entry.group.as_deref().map(str::to_owned),
        labels: entry.labels.iter().cloned().collect(),
        update: None,
    }
}
