//! Reads a `[monitor.NAME]`.

use std::time::Duration;

use bartizan_abi::image::MAX_MONITORS;

use super::document::{Entry, Table};
use super::{Reader, integrity, memory};
use crate::error::{Result, all, error};
use crate::monitor::{self, KERNEL_INTEGRITY};
use crate::payload::Payload;
use crate::system::{Domain, Monitor, Rights, Role, Software};
use crate::units::{MIB, Size};

const KEYS: &[&str] = &[
    "payload",
    "watch",
    "core",
    "every",
    "period",
    "access",
    "time_limit",
    "version",
    "settings",
    "memory",
    "attachable",
    "enforce",
];
const DEDICATED_PERIOD: Duration = Duration::from_millis(500);
/// The least mean between a scheduled monitor's own runs, unless the file gives one.
const SCHEDULED_PERIOD: Duration = Duration::from_secs(2);
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_SETTINGS: u64 = MIB;

impl Reader<'_> {
    pub(super) fn monitor(&mut self, entry: &Entry<'_>) -> Result<Domain> {
        let name = entry.key;
        if self
            .domains
            .iter()
            .filter(|d| d.role == Role::Monitor)
            .count()
            == MAX_MONITORS
        {
            return Err(error!("a system has at most {MAX_MONITORS} monitors").at(&entry.key_place));
        }
        let table = entry.table(format!("[monitor.{name}]"))?;
        let _known = table.allow(&[KEYS, &integrity::KEYS].concat());
        let watch = table.required("watch", r#""linux""#, |entry| self.watch(entry));
        let every = table.optional("every", |entry| milliseconds(entry, 0));
        let cores = match (table.get("every"), table.get("core")) {
            (Some(_), Some(core)) => Err(error!("a monitor with `every` owns no core")
                .at(&core.key_place)
                .help("remove `core`, or keep it and write `period` in place of `every`")),
            (Some(_), None) => Ok(Vec::new()),
            (None, _) => {
                let claim =
                    |entry: &Entry<'_>| self.claim_core(entry.integer()?, name, &entry.place);
                let core = table.required("core", r#"3, or every = "200ms""#, claim);
                core.map(|core| vec![core.value])
            }
        };
        let period = table.optional("period", |entry| milliseconds(entry, 1));
        let time_limit = table.optional("time_limit", |entry| milliseconds(entry, 1));
        let memory = table.optional("memory", |entry| Ok(entry.locate(memory(entry)?)));
        let attachable = table.optional("attachable", Entry::boolean);
        let example = format!("{KERNEL_INTEGRITY:?}");
        let payload = table.required("payload", &example, |entry| self.payload(entry));
        all!(
            _known, watch, every, cores, period, time_limit, memory, attachable, payload
        );

        let (title, file) = payload.value;
        let is_built_in = file.as_ref().is_none_or(Payload::is_kernel_integrity);

        let (access, version) = (access(&table, is_built_in), version(&table, file.as_ref()));
        let enforces = self.enforces(&table, is_built_in);
        let settings = self.settings(&table, is_built_in);
        let rules = integrity::rules(&table, is_built_in);
        let debug_info = integrity::debug_info(&table, self.source);
        all!(access, version, enforces, settings, rules, debug_info);

        let base = self.domains.iter().position(|d| d.role == Role::Base);
        let monitor = Monitor {
            payload: title,
            watch: watch.value,
            relay: base.unwrap_or(watch.value),
            period: period.unwrap_or(every.map_or(DEDICATED_PERIOD, |e| e.max(SCHEDULED_PERIOD))),
            every,
            time_limit: time_limit.unwrap_or(TIME_LIMIT),
            access,
            enforces,
            version,
            settings,
            rules,
            debug_info,
            file,
            has_default_memory: memory.is_none(),
            payload_place: payload.place,
        };
        let enough = monitor::default_memory(&monitor, &self.domains[monitor.watch])?;
        Ok(Domain {
            name: name.to_owned(),
            role: Role::Monitor,
            cores,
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

    /// Checks that each scheduled monitor has a core to run on, once all cores are given out.
    pub(super) fn check_scheduling(&self) -> Result<()> {
        let has_base = self.domains.iter().any(|domain| domain.role == Role::Base);
        let free = self.hardware.cores as usize - self.cores.len();
        let mut scheduled = self
            .domains
            .iter()
            .filter(|d| d.monitor().is_some_and(|m| m.every.is_some()));
        match scheduled.nth(free) {
            Some(monitor) if !has_base => {
                Err(error!("monitor `{}` has no core to run on", monitor.name)
                    .at(&monitor.place)
                    .help(
                        "leave a core free for it, or give a domain role = \"base\" to borrow from",
                    ))
            }
            _ => Ok(()),
        }
    }

    fn watch(&self, entry: &Entry<'_>) -> Result<usize> {
        let name = entry.text()?.trim();
        self.check_not_refused(name)?;
        let guests = || {
            self.domains
                .iter()
                .filter(|domain| domain.role != Role::Monitor)
        };
        let names = || guests().map(|domain| domain.name.as_str());
        let Some(index) = names().position(|other| other == name) else {
            return Err(error!("there is no domain `{name}` to watch").suggest(name, names()));
        };
        let watched = &self.domains[index];
        if watched.sandbox.is_some() {
            return Err(error!("the sandbox `{name}` cannot be watched")
                .help("the gate would be shut whenever it is not running"));
        }
        if watched.is_linux() && guests().any(|d| d.role == Role::Base && d.name != name) {
            return Err(
                error!("`{name}` is a Linux other than the base, and cannot be watched")
                    .help("only the base's agent can ask for a reference and reach the proxy"),
            );
        }
        Ok(index)
    }

    /// Returns the payload's name, and its contents if that is a path.
    fn payload(&self, entry: &Entry<'_>) -> Result<(String, Option<Payload>)> {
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
            Some(Payload::parse(name, &self.file(entry)?)?),
        ))
    }

    fn enforces(&self, table: &Table<'_>, is_built_in: bool) -> Result<bool> {
        let mut others = self.domains.iter().filter_map(Domain::monitor);
        let enforces = table.optional("enforce", |entry| match entry.boolean()? {
            true if !is_built_in => Err(error!("`enforce` is only for {KERNEL_INTEGRITY}")),
            true if others.any(|other| other.enforces) => {
                Err(error!("only one monitor can enforce"))
            }
            enforces => Ok(enforces),
        });
        Ok(enforces?.unwrap_or(false))
    }

    fn settings(&self, table: &Table<'_>, is_built_in: bool) -> Result<Vec<u8>> {
        let settings = table.optional("settings", |entry| match self.file(entry)? {
            _ if is_built_in => Err(error!("`pack` makes the settings of {KERNEL_INTEGRITY}")),
            bytes if bytes.len() as u64 > MAX_SETTINGS => Err(error!(
                "a payload has at most {} of settings",
                Size(MAX_SETTINGS)
            )),
            bytes => Ok(bytes),
        });
        Ok(settings?.unwrap_or_default())
    }
}

fn access(table: &Table<'_>, is_built_in: bool) -> Result<Rights> {
    let usual = Rights {
        memory: true,
        registers: is_built_in,
    };
    let access = table.optional("access", |list| {
        let mut rights = Rights::default();
        for item in list.items() {
            let is_memory = item.choice(&[("memory", true), ("registers", false)]);
            match is_memory.map_err(|error| error.at(&item.place))? {
                true => rights.memory = true,
                false => rights.registers = true,
            }
        }
        match is_built_in && rights != usual {
            true => Err(error!(
                "{KERNEL_INTEGRITY} needs both `memory` and `registers`"
            )),
            false => Ok(rights),
        }
    });
    Ok(access?.unwrap_or(usual))
}

fn version(table: &Table<'_>, payload: Option<&Payload>) -> Result<u64> {
    let version = table.optional("version", |entry| match payload {
        Some(Payload::Signed(_)) => Err(error!("a signed payload has its own version")),
        _ => entry.integer(),
    });
    Ok(version?.unwrap_or(1))
}

fn milliseconds(entry: &Entry<'_>, least: u64) -> Result<Duration> {
    let (time, key) = (entry.duration()?, entry.key);
    let allowed = Duration::from_millis(least)..=Duration::from_secs(3600);
    if !allowed.contains(&time) || !time.subsec_nanos().is_multiple_of(1_000_000) {
        return Err(error!(
            "`{key}` is a whole number of milliseconds, from {least}ms to 60min"
        ));
    }
    Ok(time)
}
