//! Reads a `[monitor.NAME]`.

use std::time::Duration;

use bartizan_abi::image::MAX_MONITORS;

use super::cores::CoreOwners;
use super::document::{Entry, Table};
use super::files::file;
use super::hardware::memory;
use super::names::Declared;
use super::{integrity, payload, watched_kernel};
use crate::error::{Result, all, error};
use crate::model::{
    DeviceRequest, Domain, KERNEL_INTEGRITY, Monitor, Payload, PayloadForm, Rights, Role, Software,
    base_index, monitors,
};
use crate::source::Source;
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

/// Reads the monitor that follows the `declared` domains, and claims its core if it has one.
pub(super) fn monitor(
    entry: &Entry<'_>,
    source: &Source,
    declared: &Declared,
    owners: &mut CoreOwners,
) -> Result<Domain> {
    let name = entry.key;
    let earlier = &declared.domains;
    if monitors(earlier).count() == MAX_MONITORS {
        return Err(error!("a system has at most {MAX_MONITORS} monitors").at(&entry.key_place));
    }
    let table = entry.table(format!("[monitor.{name}]"))?;
    let _known = table.allow(&[KEYS, &integrity::KEYS].concat());
    let watch = table.required("watch", r#""linux""#, |entry| watch(entry, declared));
    let every = table.optional("every", |entry| milliseconds(entry, 0));
    let cores = match (table.get("every"), table.get("core")) {
        (Some(_), Some(core)) => Err(error!("a monitor with `every` owns no core")
            .at(&core.key_place)
            .help("remove `core`, or keep it and write `period` in place of `every`")),
        (Some(_), None) => Ok(Vec::new()),
        (None, _) => {
            let claim = |entry: &Entry<'_>| owners.claim(entry.integer()?, name, &entry.place);
            let core = table.required("core", r#"3, or every = "200ms""#, claim);
            core.map(|core| vec![core.value])
        }
    };
    let period = table.optional("period", |entry| milliseconds(entry, 1));
    let time_limit = table.optional("time_limit", |entry| milliseconds(entry, 1));
    let memory = table.optional("memory", |entry| Ok(entry.locate(memory(entry)?)));
    let attachable = table.optional("attachable", Entry::boolean);
    let example = format!("{KERNEL_INTEGRITY:?}");
    let payload = table.required("payload", &example, |entry| named_payload(entry, source));
    all!(
        _known, watch, every, cores, period, time_limit, memory, attachable, payload
    );

    let (title, file) = payload.value;
    let is_built_in = file.as_ref().is_none_or(Payload::is_kernel_integrity);

    let access = access(&table, is_built_in);
    let version = version(&table, file.as_ref());
    let enforces = enforces(&table, is_built_in, earlier);
    let settings = settings(&table, is_built_in, source);
    let rules = integrity::rules(&table, is_built_in);
    let debug_info = integrity::debug_info(&table, source);
    let module_files = integrity::module_files(&table, source);
    all!(
        access,
        version,
        enforces,
        settings,
        rules,
        debug_info,
        module_files
    );

    let base = base_index(earlier);
    let monitor = Monitor {
        payload: title,
        watch: watch.value,
        relay: base.unwrap_or(watch.value),
        period: period.unwrap_or(every.map_or(DEDICATED_PERIOD, |e| e.max(SCHEDULED_PERIOD))),
        every,
        time_limit: time_limit.unwrap_or(TIME_LIMIT),
        access,
        enforces: enforces == Some(true),
        has_default_enforcement: enforces.is_none(),
        version,
        settings,
        rules,
        debug_info,
        module_files,
        file,
        has_default_memory: memory.is_none(),
        payload_place: payload.place,
    };
    let enough = watched_kernel::default_memory(&monitor, &earlier[monitor.watch])?;
    Ok(Domain {
        name: name.to_owned(),
        role: Role::Monitor,
        cores,
        memory: memory.as_ref().map_or(enough, |memory| memory.value),
        devices: Vec::new(),
        sandbox: None,
        paging: None,
        attachable: attachable.unwrap_or(false),
        device_request: DeviceRequest::default(),
        sharing: Default::default(),
        address: None,
        care: super::supervision::UNCARED_FOR,
        updates: None,
        software: Software::Monitor(monitor),
        place: entry.key_place.clone(),
        memory_place: memory.map_or(entry.key_place.clone(), |memory| memory.place),
    })
}

/// Checks that each scheduled monitor has a core to run on, once all cores are given out.
pub(super) fn check_scheduling(domains: &[Domain], free_cores: usize) -> Result<()> {
    let has_base = base_index(domains).is_some();
    let mut scheduled = monitors(domains).filter(|(_, monitor)| monitor.every.is_some());
    match scheduled.nth(free_cores) {
        Some((monitor, _)) if !has_base => {
            Err(error!("monitor `{}` has no core to run on", monitor.name)
                .at(&monitor.place)
                .help("leave a core free for it, or give a domain role = \"base\" to borrow from"))
        }
        _ => Ok(()),
    }
}

/// The index of the domain that `entry` names, if a monitor can watch it.
fn watch(entry: &Entry<'_>, declared: &Declared) -> Result<usize> {
    let name = entry.text()?.trim();
    declared.check_not_refused(name)?;
    let guests = || {
        declared
            .domains
            .iter()
            .filter(|domain| domain.role != Role::Monitor)
    };
    let names = || guests().map(|domain| domain.name.as_str());
    let Some(index) = names().position(|other| other == name) else {
        return Err(error!("there is no domain `{name}` to watch").suggest(name, names()));
    };
    let watched = &declared.domains[index];
    if watched.sandbox.is_some() {
        return Err(error!("the sandbox `{name}` cannot be watched")
            .help("the gate would be shut whenever it is not running"));
    }
    if watched.is_linux() && guests().any(|d| d.role == Role::Base && d.name != name) {
        return Err(
            error!("`{name}` is a Linux other than the base, and cannot be watched")
                .help("only the base's agent can ask for a baseline and reach the proxy"),
        );
    }
    Ok(index)
}

/// Returns the payload's name, and its contents if that is a path.
fn named_payload(entry: &Entry<'_>, source: &Source) -> Result<(String, Option<Payload>)> {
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
        Some(payload::parse(name, &file(source, entry)?)?),
    ))
}

fn enforces(table: &Table<'_>, is_built_in: bool, earlier: &[Domain]) -> Result<Option<bool>> {
    let mut others = earlier.iter().filter_map(Domain::monitor);
    table.optional("enforce", |entry| match entry.boolean()? {
        true if !is_built_in => Err(error!("`enforce` is only for {KERNEL_INTEGRITY}")),
        true if others.any(|other| other.enforces) => Err(error!("only one monitor can enforce")),
        enforces => Ok(enforces),
    })
}

fn settings(table: &Table<'_>, is_built_in: bool, source: &Source) -> Result<Vec<u8>> {
    let settings = table.optional("settings", |entry| match file(source, entry)? {
        _ if is_built_in => Err(error!("`pack` makes the settings of {KERNEL_INTEGRITY}")),
        bytes if bytes.len() as u64 > MAX_SETTINGS => Err(error!(
            "a payload has at most {} of settings",
            Size(MAX_SETTINGS)
        )),
        bytes => Ok(bytes),
    });
    Ok(settings?.unwrap_or_default())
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
            if is_memory.map_err(|error| error.at(&item.place))? {
                rights.memory = true;
            } else {
                rights.registers = true;
            }
        }
        if is_built_in && rights != usual {
            return Err(error!(
                "{KERNEL_INTEGRITY} needs both `memory` and `registers`"
            ));
        }
        Ok(rights)
    });
    Ok(access?.unwrap_or(usual))
}

fn version(table: &Table<'_>, payload: Option<&Payload>) -> Result<u64> {
    let version = table.optional("version", |entry| {
        match payload.map(|payload| &payload.form) {
            Some(PayloadForm::Signed(_)) => Err(error!("a signed payload has its own version")),
            _ => entry.integer(),
        }
    });
    Ok(version?.unwrap_or(1))
}

/// A length of time from `least` milliseconds to an hour.
fn milliseconds(entry: &Entry<'_>, least: u64) -> Result<Duration> {
    let time = entry.duration()?;
    let key = entry.key;
    let allowed = Duration::from_millis(least)..=Duration::from_secs(3600);
    if !allowed.contains(&time) || !time.subsec_nanos().is_multiple_of(1_000_000) {
        return Err(error!(
            "`{key}` is a whole number of milliseconds, from {least}ms to 60min"
        ));
    }
    Ok(time)
}
