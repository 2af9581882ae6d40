//! A member as administration shows it: what its device says, with its gate as the dataplane has
//! it.

use bartizan_proxy_api::{Moment, Report, State, Summary, one_line};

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
    Summary {
        name: entry.name.clone(),
        state: State::Disabled,
        cause: Some(one_line(&entry.cause)),
        since,
        open: entry.port.is_none(),
        guarded: entry.port.is_some(),
        port: entry.port.as_ref().map_or("none".into(), Port::to_string),
        port_problem: None,
        report_only: false,
        maintenance_until: None,
        heartbeats: 0,
        heartbeat_age_ms: None,
        openings: 0,
        attestation: None,
        omitted: Summary::unknown_omissions(),
        group: None,
        update: None,
    }
}
