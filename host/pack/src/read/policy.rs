//! Reads `[policy]`, which comes last because it speaks of everything else.

use std::path::PathBuf;

use bartizan_abi::policy::MAX_LABELS;
use bartizan_havc::Cache;
use bartizan_havc::class::HYPERVISOR;
use bartizan_havc::compile;

use super::document::{self, Entry, Table};
use crate::channel::Channel;
use crate::error::{Place, Result, Source, error};
use crate::policy::{self, AccessControl, Object, Policy, SANDBOX_SAMPLE, Sort, Types};
use crate::system::{Domain, Role};
use bartizan_keys::trust::Trust;

pub(super) const KEYS: &[&str] = &["file", "key", "version", "cache", "quarantine", "types"];

pub(crate) fn access_control(
    source: &Source,
    domains: &[Domain],
    channels: &[Channel],
    trust: &Trust,
    measurer: Option<&Domain>,
) -> Result<AccessControl> {
    let (document, nothing) = (document::parse(&source.text)?, Default::default());
    let top = Table::new("the system file", 0..0, document.get_ref());
    let table = top.optional("policy", |entry| entry.table("[policy]"))?;
    let table = table.unwrap_or_else(|| Table::new("[policy]", 0..0, &nothing));
    table.allow(KEYS)?;
    let needs_monitor = |entry: &Entry<'_>, job: &str| match domains
        .iter()
        .any(|domain| domain.role == Role::Monitor)
    {
        true => Ok(()),
        false => Err(error!("`{}` needs a monitor, which {job}", entry.key)),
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
        types.check(&policy).map(|()| policy)
    })?;
    let needs = policy::needs(&types, domains, channels, key.is_some(), measurer);
    Ok(AccessControl {
        is_derived: written.is_none(),
        policy: match written {
            Some(policy) => policy,
            None => Policy::parse(&policy::derive(&types, &needs), "derived policy")?,
        },
        types,
        needs,
        key,
        version: table.optional("version", Entry::integer)?.unwrap_or(0),
        cache_entries: cache.unwrap_or(Cache::MAX_ENTRIES),
        quarantine: quarantine.unwrap_or_default(),
    })
}

/// Opening a pipe could wait for ever.
fn regular_file(source: &Source, entry: &Entry<'_>) -> Result<PathBuf> {
    let path = source.input(entry.text()?);
    match path.exists() && !path.is_file() {
        true => Err(error!("{} is not a regular file", path.display())),
        false => Ok(path),
    }
}

/// Every object, with the type that its name gives it.
fn objects(domains: &[Domain], channels: &[Channel]) -> Types {
    let mut objects = Vec::new();
    let mut add = |sort: Sort, name: &str, place: &Place| {
        objects.push(Object {
            sort,
            name: name.to_owned(),
            type_name: sort.default_type(name),
            place: place.clone(),
        });
    };
    for domain in domains {
        add(Sort::Domain, &domain.name, &domain.place);
    }
    for channel in channels {
        add(Sort::Channel, &channel.name, &channel.place);
    }
    for domain in domains {
        for device in &domain.devices {
            add(Sort::Device, &device.name, &domain.place);
        }
        if domain.role == Role::Monitor {
            add(Sort::Payload, &domain.name, &domain.place);
        }
    }
    Types(objects)
}

/// Applies `[policy.types]`, and returns the indices of the objects that it names.
fn assign(entry: &Entry<'_>, Types(objects): &mut Types) -> Result<Vec<usize>> {
    let table = entry.table("[policy.types]")?;
    table.allow(&Sort::ALL.map(Sort::key))?;
    let mut chosen = Vec::new();
    for sort in Sort::ALL {
        let named = table.optional(sort.key(), |entry| Ok(entry.table(sort.key())?.entries))?;
        for entry in named.unwrap_or_default() {
            let found = objects
                .iter()
                .position(|o| o.sort == sort && o.name == entry.key);
            let Some(index) = found else {
                let choices = objects.iter().filter(|o| o.sort == sort).map(|o| &*o.name);
                let error = error!("the system has no {} called `{}`", sort.key(), entry.key);
                return Err(error.at(&entry.key_place).suggest(entry.key, choices));
            };
            let name = entry.text()?;
            let is_one_word = name.bytes().all(bartizan_havc::Name::permits);
            if !is_one_word || compile::Policy::compile(&format!("type {name};")).is_err() {
                return Err(error!("{name:?} cannot name a type")
                    .at(&entry.place)
                    .help("use a letter and then up to 39 letters, digits, `_` and `-`"));
            }
            (objects[index].type_name, objects[index].place) = (name.to_owned(), entry.place);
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
    for (
        _,
        Object {
            sort,
            name,
            type_name,
            place,
        },
    ) in unchosen
    {
        if taken.contains(&&**type_name) {
            return Err(error!(
                "{} `{name}` would have the type `{type_name}`, which is taken",
                sort.key()
            )
            .at(place)
            .help(format!(
                "rename it, or set {}.{name} in [policy.types]",
                sort.key()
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
