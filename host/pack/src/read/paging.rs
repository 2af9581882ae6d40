//! Reads a domain's `paging`.

use bartizan_abi::image::{PAGE, Span};
use bartizan_abi::pager::{Policy, Primitive};

use super::document::Entry;
use super::pins::{self, no_sections};
use crate::board::Board;
use crate::error::{Result, error};
use crate::model::{Domain, POLICIES, PRIMITIVES, Paging, Pin, Role, base_index};
use crate::source::Located;
use crate::units::Size;

const KEYS: &[&str] = &[
    "local",
    "mode",
    "primitive",
    "policy",
    "pin",
    "crypto_extension",
    "expose_store",
];

/// Reads the `paging` of `domain`, whose other keys have been read.
pub(super) fn paging(entry: &Entry<'_>, domain: &Domain, board: &Board) -> Result<Paging> {
    check_pageable(domain).map_err(|error| error.at(&entry.key_place))?;
    let table = entry.table("`paging`")?;
    table.allow(KEYS)?;
    let local = table.required("local", r#""256KiB""#, |entry| local(entry, domain))?;
    let seals = |entry: &Entry<'_>| entry.choice(&[("hashed", false), ("sealed", true)]);
    let seals = table.required("mode", r#""sealed""#, seals)?.value;

    let extension = table.optional("crypto_extension", |entry| match entry.boolean()? {
        true if !board.crypto_extension => Err(error!(
            "the cores of {} have no crypto extension",
            board.name
        )),
        wanted => Ok(wanted),
    })?;
    let crypto_extension = extension.unwrap_or(board.crypto_extension);
    let fastest = match (seals, crypto_extension) {
        (false, true) => Primitive::Sha256,
        (false, false) => Primitive::Poly1305,
        (true, true) => Primitive::AesGcm,
        (true, false) => Primitive::ChaCha20Poly1305,
    };
    let primitive = table.optional("primitive", |entry| primitive(entry, seals))?;
    let policy = table.optional("policy", |entry| entry.choice(&POLICIES))?;
    let pins = |entry: &Entry<'_>| entry.items().iter().map(|i| pin(i, domain)).collect();
    let expose_store = table.optional("expose_store", Entry::boolean)?;
    Ok(Paging {
        local: local.value,
        primitive: primitive.unwrap_or(fastest),
        policy: policy.unwrap_or(Policy::ScanResistant),
        crypto_extension,
        expose_store: expose_store.unwrap_or(false),
        pins: table.optional("pin", pins)?.unwrap_or_default(),
        local_place: local.place,
    })
}

/// Checks what the paged domains need of the others, once all have been read.
pub(super) fn check_neighbours(domains: &[Domain]) -> Result<()> {
    let has_base = base_index(domains).is_some();
    for (index, domain) in domains.iter().enumerate() {
        let Some(paging) = &domain.paging else {
            continue;
        };
        let name = &domain.name;
        let watches = |other: &&Domain| other.monitor().is_some_and(|m| m.watch == index);
        if let Some(monitor) = domains.iter().find(watches) {
            return Err(error!("the paged domain `{name}` cannot be watched")
                .at(&monitor.place)
                .help("a monitor reads RAM, and most of a paged domain is not there to read"));
        }
        if paging.expose_store && !has_base {
            let error = error!("there is no base domain to expose the store of `{name}` to");
            return Err(error.at(&domain.place));
        }
        pins::foreseen(domain, paging)?;
    }
    Ok(())
}

fn check_pageable(domain: &Domain) -> Result<()> {
    let name = &domain.name;
    match domain.cores.len() {
        _ if domain.role == Role::Base => Err(error!("the base domain `{name}` cannot be paged")
            .help("its RAM is mapped one to one, for its devices")),
        0 => Err(error!("the sandbox `{name}` cannot be paged")
            .help("give it a core of its own, with a line such as cores = [2]")),
        1 => Ok(()),
        count => Err(error!(
            "a paged domain has one core, and `{name}` has {count}"
        )),
    }
}

fn local(entry: &Entry<'_>, domain: &Domain) -> Result<u64> {
    let local = Size(entry.size()?);
    let memory = Size(domain.memory);
    if !local.0.is_multiple_of(PAGE) {
        return Err(error!("a `local` pool of {local} is not whole 4KiB pages"));
    }
    if local.0 > memory.0 {
        return Err(error!(
            "a `local` pool of {local} is more than the domain's {memory} of memory"
        ));
    }
    Ok(local.0)
}

fn primitive(entry: &Entry<'_>, seals: bool) -> Result<Primitive> {
    let primitive = entry.choice(&PRIMITIVES)?;
    if primitive.seals() == seals {
        return Ok(primitive);
    }
    let fitting = PRIMITIVES.iter().filter(|(_, p)| p.seals() == seals);
    let fitting: Vec<_> = fitting.map(|(word, _)| *word).collect();
    let mode = if seals { "sealed" } else { "hashed" };
    Err(error!("`{}` is not for the mode `{mode}`", entry.text()?)
        .help(format!("choose `{}`", fitting.join("` or `"))))
}

fn pin(item: &Entry<'_>, domain: &Domain) -> Result<Located<Pin>> {
    if let Ok(name) = item.text() {
        return if domain.is_linux() {
            Err(no_sections(name).at(&item.place))
        } else {
            Ok(item.locate(Pin::Section(name.trim().to_owned())))
        };
    }
    let table = item.table("a pinned range")?;
    table.allow(&["address", "size"])?;
    let address = table.required("address", "0x4000_0000", Entry::integer)?;
    let size = table.required("size", r#""64KiB""#, Entry::size)?;
    Ok(item.locate(Pin::Range(Span::new(*address, *size))))
}
