//! Reads a `[monitor.NAME]`.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::document::Entry;
use super::{Reader, memory, reserved};
use crate::elf::Elf;
use crate::error::{Result, error};
use crate::monitor::{self, KERNEL_INTEGRITY};
use crate::system::{Domain, Monitor, Role, Software};

const KEYS: &[&str] = &["payload", "watch", "core", "period", "memory", "attachable"];
const DEFAULT_PERIOD: Duration = Duration::from_millis(500);
const PERIODS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);

impl Reader<'_> {
    pub(super) fn monitor(&mut self, entry: &Entry<'_>) -> Result<Domain> {
        let name = entry.key;
        if let Some(first) = self.domains.iter().find(|d| d.role == Role::Monitor) {
            return Err(error!("this version of Bartizan runs one monitor at most")
                .at(&entry.key_place)
                .against(&first.place, "this is the first"));
        }
        let table = entry.table(format!("[monitor.{name}]"))?;
        let help = "give the monitor a `core` of its own, and set `period` to space out its checks";
        reserved(&table, "every", help)?;
        table.allow(KEYS)?;

        let watch = table.required("watch", r#""linux""#, |entry| self.watch(entry))?;
        let claim = |entry: &Entry<'_>| self.claim_core(entry.integer()?, name, &entry.place);
        let core = table.required("core", "3", claim)?;
        let period = table.optional("period", period)?;
        let memory = table.optional("memory", |entry| Ok(entry.locate(memory(entry)?)))?;
        let attachable = table.optional("attachable", Entry::boolean)?;
        let example = format!("{KERNEL_INTEGRITY:?}");
        let payload = table.required("payload", &example, |entry| self.payload(entry))?;

        let monitor = Monitor {
            payload: payload.value.0,
            watch: watch.value,
            period: period.unwrap_or(DEFAULT_PERIOD),
            file: payload.value.1,
            payload_place: payload.place,
        };
        let enough = monitor::default_memory(&monitor, &self.domains[monitor.watch])?;
        Ok(Domain {
            name: name.to_owned(),
            role: Role::Monitor,
            cores: vec![core.value],
            memory: memory.as_ref().map_or(enough, |memory| memory.value),
            devices: Vec::new(),
            sandbox: None,
            paging: None,
            attachable: attachable.unwrap_or(false),
            address: None,
            restart_on_fault: false,
            software: Software::Monitor(monitor),
            place: entry.key_place.clone(),
            memory_place: memory.map_or(entry.key_place.clone(), |memory| memory.place),
        })
    }

    fn watch(&self, entry: &Entry<'_>) -> Result<usize> {
        let name = entry.text()?.trim();
        let names = || self.domains.iter().map(|domain| domain.name.as_str());
        let index = names().position(|other| other == name);
        index.ok_or_else(|| error!("there is no domain `{name}` to watch").suggest(name, names()))
    }

    /// Returns the payload's name, and its contents if that is a path.
    fn payload(&self, entry: &Entry<'_>) -> Result<(String, Option<Elf>)> {
        let name = entry.text()?;
        if name.trim().eq_ignore_ascii_case(KERNEL_INTEGRITY) {
            return Ok((KERNEL_INTEGRITY.to_owned(), None));
        }
        if !name.contains(['/', '.']) {
            return Err(error!("there is no payload called `{name}`")
                .suggest(name, [KERNEL_INTEGRITY])
                .help(format!(r#"for a file of that name, write "./{name}""#)));
        }
        Ok((
            name.to_owned(),
            Some(monitor::payload(name, &self.file(entry)?)?),
        ))
    }
}

fn period(entry: &Entry<'_>) -> Result<Duration> {
    let period = entry.duration()?;
    if !PERIODS.contains(&period) || !period.subsec_micros().is_multiple_of(1000) {
        return Err(error!(
            "a period is a whole number of milliseconds, from 1ms to 60min"
        ));
    }
    Ok(period)
}
