//! Reads `[policy]`, which comes last because it speaks of everything else.

use std::path::PathBuf;
use std::sync::Arc;

use bartizan_abi::policy::MAX_LABELS;
use bartizan_havc::Cache;
use bartizan_havc::class::HYPERVISOR;
use bartizan_havc::compile;
use bartizan_keys::trust::Trust;

use super::document::{Document, Entry, Table};
use crate::error::{Result, error};
use crate::model::{Channel, Domain, Object, ObjectKind, PolicyChoices, Role, Types};
use crate::policy::Policy;
use crate::source::{Place, Source};

pub(super) const KEYS: &[&str] = &["file", "key", "version", "cache", "quarantine", "types"];

/// What `file = "sample:sandbox"` names.
const SANDBOX_SAMPLE: &str = include_str!("../../../../havc/policies/sandbox.te");

/// Each device is an object with a type, so `domains` must have been given their devices.
pub(crate) fn policy(
    document: &Document<'_>,
    domains: &[Domain],
    channels: &[Channel],
    trust: &Trust,
) -> Result<PolicyChoices> {
    let source = document.source;
    let top = document.top();
    let nothing = Default::default();
    let table = top.optional("policy", |entry| entry.table("[policy]"))?;
    let table = table.unwrap_or_else(|| Table::new("[policy]", 0..0, &nothing));
    table.allow(KEYS)?;
    let has_monitor = domains.iter().any(|domain| domain.role == Role::Monitor);
    let needs_monitor = |entry: &Entry<'_>, job: &str| {
        if !has_monitor {
            return Err(error!("`{}` needs a monitor, which {job}", entry.key));
        }
        Ok(())
    };

    let mut types = objects(domains, channels);
    let chosen = table.optional("types", |entry| assign(entry, &mut types))?;
    check_types(&types, &chosen.unwrap_or_default())?;

    let key = table.optional("key", |entry| {
        needs_monitor(entry, "verifies each policy")?;
        let ring = trust.keyring().ok_or_else(|| {
            error!("`key` names a key of the system's ring, and the system has none")
                .help("run `bartizan key new`, and name its folder as `ring` in [keys]")
        })?;
        Ok(ring.signer(entry.text()?)?.public.0)
    })?;
    let cache = table.optional("cache", |entry| {
        let entries = entry.integer()?;
        let found = Cache::SIZES
            .into_iter()
            .find(|&size| size as u64 == entries);
        found.ok_or_else(|| {
            error!("a cache cannot have {entries} entries")
                .help("use 32, 64, 128 or 256, or 0 for none")
        })
    })?;
    let quarantine = table.optional("quarantine", |entry| {
        needs_monitor(entry, "tells the proxy")?;
        let names = Vec::from_iter(domains.iter().map(|domain| domain.name.as_str()));
        let find = |item: &Entry<'_>| {
            let name = item.text()?;
            names
                .iter()
                .position(|other| *other == name)
                .ok_or_else(|| {
                    let error = error!("there is no domain called `{name}`").at(&item.place);
                    error.suggest(name, names.iter().copied())
                })
        };
        entry.items().iter().map(find).collect()
    })?;

    let written = table.optional("file", |entry| {
        let policy = match entry.text()? {
            name @ "sample:sandbox" => Policy::parse(SANDBOX_SAMPLE, name),
            _ => Policy::load(&regular_file(source, entry)?),
        }?;
        check_declared(&types, &policy)?;
        Ok(Arc::new(policy))
    })?;
    Ok(PolicyChoices {
        written,
        types,
        key,
        version: table.optional("version", Entry::integer)?.unwrap_or(0),
        cache_entries: cache.unwrap_or(Cache::MAX_ENTRIES),
        quarantine: quarantine.unwrap_or_default(),
    })
}

/// Refuses a policy that lacks one of a system's `types`.
pub(crate) fn check_declared(types: &Types, policy: &Policy) -> Result<()> {
    let own = policy.find_type(HYPERVISOR);
    own.map_err(|error| error.help(format!("add `type {HYPERVISOR};` to it")))?;
    for object in &types.0 {
        let key = object.kind.key();
        let help = format!("declare it, or set {key}.{} in [policy.types]", object.name);
        let found = policy.find_type(&object.type_name);
        found.map_err(|error| error.help(help).at(&object.place))?;
    }
    Ok(())
}

/// Opening a pipe could wait for ever.
fn regular_file(source: &Source, entry: &Entry<'_>) -> Result<PathBuf> {
    let path = source.input(entry.text()?);
    if path.exists() && !path.is_file() {
        return Err(error!("{} is not a regular file", path.display()));
    }
    Ok(path)
}

/// Every object, with the type that its name gives it.
fn objects(domains: &[Domain], channels: &[Channel]) -> Types {
    let mut objects = Vec::new();
    let mut add = |kind: ObjectKind, name: &str, place: &Place| {
        objects.push(Object {
            kind,
            name: name.to_owned(),
            type_name: kind.default_type(name),
            place: place.clone(),
        });
    };
    for domain in domains {
        add(ObjectKind::Domain, &domain.name, &domain.place);
    }
    for channel in channels {
        add(ObjectKind::Channel, &channel.name, &channel.place);
    }
    let mut devices = Vec::new();
    for domain in domains {
        for device in &domain.devices {
            // Several domains may have pins.
            if devices.contains(&&device.name) {
                continue;
            }
            devices.push(&device.name);
            add(ObjectKind::Device, &device.name, &domain.place);
        }
        if domain.role == Role::Monitor {
            add(ObjectKind::Payload, &domain.name, &domain.place);
        }
    }
    Types(objects)
}

/// Applies `[policy.types]`, and returns the indices of the objects that it names.
fn assign(entry: &Entry<'_>, Types(objects): &mut Types) -> Result<Vec<usize>> {
    let table = entry.table("[policy.types]")?;
    table.allow(&ObjectKind::ALL.map(ObjectKind::key))?;
    let mut chosen = Vec::new();
    for kind in ObjectKind::ALL {
        let named = table.optional(kind.key(), |entry| Ok(entry.table(kind.key())?.entries))?;
        for entry in named.unwrap_or_default() {
            let found = objects
                .iter()
                .position(|o| o.kind == kind && o.name == entry.key);
            let Some(index) = found else {
                let choices = objects.iter().filter(|o| o.kind == kind).map(|o| &*o.name);
                let error = error!("the system has no {} called `{}`", kind.key(), entry.key);
                return Err(error.at(&entry.key_place).suggest(entry.key, choices));
            };
            let name = entry.text()?;
            let is_one_word = name.bytes().all(bartizan_havc::Name::permits);
            if !is_one_word || compile::Policy::compile(&format!("type {name};")).is_err() {
                return Err(error!("{name:?} cannot name a type")
                    .at(&entry.place)
                    .help("use a letter and then up to 39 letters, digits, `_` and `-`"));
            }
            objects[index].type_name = name.to_owned();
            objects[index].place = entry.place;
            chosen.push(index);
        }
    }
    Ok(chosen)
}

/// Objects share a type only by choice.
fn check_types(types: &Types, chosen: &[usize]) -> Result<()> {
    let Types(objects) = types;
    let unchosen = objects
        .iter()
        .enumerate()
        .filter(|(index, _)| !chosen.contains(index));
    let mut taken = vec![HYPERVISOR];
    for (_, object) in unchosen {
        let Object {
            kind,
            name,
            type_name,
            place,
        } = object;
        if taken.contains(&&**type_name) {
            return Err(error!(
                "{} `{name}` would have the type `{type_name}`, which is taken",
                kind.key()
            )
            .at(place)
            .help(format!(
                "rename it, or set {}.{name} in [policy.types]",
                kind.key()
            )));
        }
        taken.push(type_name);
    }
    if types.labels().len() > MAX_LABELS {
        let error = error!("a system's objects have at most {MAX_LABELS} types between them");
        return Err(error
            .at(&(0..0))
            .help("give several the same one in [policy.types]"));
    }
    Ok(())
}
