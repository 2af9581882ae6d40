//! The fleet or a part of it, one device at a time, so that no response holds every summary at once.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bartizan_proxy_api::{self as api, Moment, Selection, State, Summary, parse_label};

use crate::config::{Labels, Port, Rejected};
use crate::fleet::{Fleet, Member};
use crate::service::Service;

pub struct Survey {
    /// What is said of the fleet as a whole. Its `devices` are empty.
    pub whole: api::FleetStatus,
    fleet: Arc<Fleet>,
    members: Arc<[Arc<Member>]>,
    disabled: Vec<(Rejected, Moment)>,
}

/// One device, whether or not the proxy serves it.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    Member(&'a Arc<Member>),
    Disabled(&'a (Rejected, Moment)),
}

impl<'a> Entry<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Member(member) => &member.name,
            Self::Disabled((entry, _)) => &entry.name,
        }
    }

    pub fn port(self) -> Option<&'a Port> {
        match self {
            Self::Member(member) => Some(&member.port),
            Self::Disabled((entry, _)) => entry.port.as_ref(),
        }
    }

    pub fn state(self) -> State {
        match self {
            Self::Member(member) => member.look(|device, _| device.standing()),
            Self::Disabled(_) => State::Disabled,
        }
    }

    /// Reads its group and its labels.
    pub fn tags<T>(self, read: impl FnOnce(Option<&Arc<str>>, &Labels) -> T) -> T {
        match self {
            Self::Member(member) => member
                .look(|device, _| read(device.settings.group.as_ref(), &device.settings.labels)),
            Self::Disabled((entry, _)) => read(entry.group.as_ref(), &entry.labels),
        }
    }

    fn cause(self) -> Option<String> {
        match self {
            Self::Member(member) => member.look(|device, _| device.cause()),
            Self::Disabled((entry, _)) => Some(entry.cause.clone()),
        }
    }
}

/// A [`Selection`], made ready to be tried on many devices.
pub struct Filter {
    names: HashSet<String>,
    group: Option<String>,
    labels: Vec<(String, String)>,
    state: Option<State>,
    /// In small letters. Each has to be somewhere.
    words: Vec<String>,
}

impl Filter {
    pub fn new(selection: Selection) -> Result<Self> {
        let words = selection
            .search
            .iter()
            .flat_map(|text| text.split_whitespace());
        let filter = Self {
            words: words.map(str::to_lowercase).collect(),
            names: selection.names.into_iter().collect(),
            group: selection.group,
            labels: selection
                .labels
                .iter()
                .map(|label| parse_label(label))
                .collect::<Result<_>>()?,
            state: selection.state,
        };
        // As when a script's variable is empty. It would match every device.
        ensure!(
            selection.search.is_none() || !filter.words.is_empty(),
            "the search is empty"
        );
        Ok(filter)
    }

    pub fn admits(&self, entry: Entry<'_>) -> bool {
        (self.names.is_empty() || self.names.contains(entry.name()))
            && self.state.is_none_or(|state| state == entry.state())
            && entry.tags(|group, labels| {
                self.group
                    .as_deref()
                    .is_none_or(|wanted| group.is_some_and(|group| **group == *wanted))
                    && self.labels.iter().all(|label| labels.contains(label))
            })
            && (self.words.is_empty() || self.is_found(entry))
    }

    fn is_found(&self, entry: Entry<'_>) -> bool {
        let mut text = format!("{} {}", entry.name(), entry.cause().unwrap_or_default());
        entry.tags(|group, labels| {
            text.extend(group.into_iter().flat_map(|group| [" ", group]));
            text.extend(
                labels
                    .iter()
                    .flat_map(|(key, value)| [" ", key, "=", value]),
            );
        });
        let text = text.to_lowercase();
        self.words.iter().all(|word| text.contains(word))
    }

    /// Fails if it names a device, a group or a label that `survey` does not have, which is more likely
    /// a slip than a wish for nothing.
    pub fn check(&self, survey: &Survey) -> Result<()> {
        for name in &self.names {
            let is_member = survey
                .members
                .binary_search_by(|member| member.name.cmp(name))
                .is_ok();
            let is_known =
                is_member || survey.disabled.iter().any(|(entry, _)| entry.name == *name);
            ensure!(is_known, "there is no device {name:?}");
        }
        if let Some(wanted) = &self.group {
            let is_in =
                |entry: Entry<'_>| entry.tags(|group, _| group.is_some_and(|it| **it == **wanted));
            ensure!(
                survey.entries().any(is_in),
                "no device is in the group {wanted:?}"
            );
        }
        for label @ (key, value) in &self.labels {
            let has = |entry: Entry<'_>| entry.tags(|_, labels| labels.contains(label));
            ensure!(
                survey.entries().any(has),
                "no device has the label {key}={value}"
            );
        }
        Ok(())
    }
}

impl Survey {
    pub fn of(service: &Service) -> Self {
        let fleet = &service.fleet;
        let members = fleet.roster().all.clone();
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

    /// By name, with the disabled ones last.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let members = self.members.iter().map(Entry::Member);
        members.chain(self.disabled.iter().map(Entry::Disabled))
    }

    /// How it stands now.
    pub fn summary(&self, entry: Entry<'_>) -> Summary {
        match entry {
            Entry::Member(member) => self.fleet.summary(member),
            Entry::Disabled(entry) => self.fleet.summary_of_disabled(entry),
        }
    }

    /// Whether its traffic may get past a gate that it is meant to have.
    pub fn is_unguarded(&self, entry: Entry<'_>) -> bool {
        entry.port().is_none_or(|port| !self.fleet.is_guarded(port))
    }

    /// Each as it stands when it is reached.
    pub fn devices(&self) -> impl Iterator<Item = Summary> {
        self.entries().map(|entry| self.summary(entry))
    }

    pub fn counts(&self) -> BTreeMap<State, usize> {
        let mut counts = BTreeMap::from(State::ALL.map(|state| (state, 0)));
        self.entries()
            .for_each(|entry| *counts.entry(entry.state()).or_default() += 1);
        counts
    }

    /// Writes the JSON of a [`api::FleetStatus`] that has these `entries`.
    pub fn write_json<'a>(
        &'a self,
        entries: impl Iterator<Item = Entry<'a>>,
        out: &mut impl Write,
    ) -> Result<()> {
        let mut whole: serde_json::Map<_, _> =
            serde_json::from_value(serde_json::to_value(&self.whole)?)?;
        whole.remove("devices");
        write!(out, "{{")?;
        for (name, value) in whole {
            write!(out, r#""{name}":{value},"#)?;
        }
        write!(out, r#""devices":["#)?;
        for (index, entry) in entries.enumerate() {
            if index > 0 {
                write!(out, ",")?;
            }
            serde_json::to_writer(&mut *out, &self.summary(entry))?;
        }
        Ok(writeln!(out, "]}}")?)
    }
}
