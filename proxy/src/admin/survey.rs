//! The whole fleet, one device at a time, so that no response holds every summary at once.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use bartizan_proxy_api::{self as api, Moment, Summary};

use crate::config::Rejected;
use crate::fleet::{Fleet, Member};
use crate::service::Service;

pub struct Survey {
    /// What is said of the fleet as a whole. Its `devices` are empty.
    pub whole: api::FleetStatus,
    fleet: Arc<Fleet>,
    members: Vec<Arc<Member>>,
    disabled: Vec<(Rejected, Moment)>,
}

impl Survey {
    pub fn of(service: &Service) -> Self {
        let fleet = &service.fleet;
        let members = Vec::from_iter(fleet.roster().members().cloned());
        let disabled = Vec::from_iter(fleet.roster().disabled().cloned());
        let whole = api::FleetStatus {
            gate_error: service.kernel.error(),
            vacant_ports: service.kernel.vacant(),
            storage_error: fleet.storage_error(),
            rollouts: fleet.rollouts(),
            devices: Vec::new(),
        };
        Self {
            whole,
            fleet: fleet.clone(),
            members,
            disabled,
        }
    }

    /// By name, with the disabled ones last, each as it stands when it is reached.
    pub fn devices(&self) -> impl Iterator<Item = Summary> {
        let disabled = self
            .disabled
            .iter()
            .map(|entry| self.fleet.summary_of_disabled(entry));
        let members = self.members.iter().map(|member| self.fleet.summary(member));
        members.chain(disabled)
    }

    /// Writes the JSON of a [`api::FleetStatus`].
    pub fn write_json(&self, out: &mut impl Write) -> Result<()> {
        let mut whole: serde_json::Map<_, _> =
            serde_json::from_value(serde_json::to_value(&self.whole)?)?;
        whole.remove("devices");
        write!(out, "{{")?;
        for (name, value) in whole {
            write!(out, r#""{name}":{value},"#)?;
        }
        write!(out, r#""devices":["#)?;
        for (index, device) in self.devices().enumerate() {
            if index > 0 {
                write!(out, ",")?;
            }
            serde_json::to_writer(&mut *out, &device)?;
        }
        Ok(writeln!(out, "]}}")?)
    }
}
