//! Reads the part of a system file that the rest refers to: the board, the domains, the monitors
//! and the channels.

use super::cores::CoreOwners;
use super::document::{Document, Entry, Table};
use super::names::{Declared, check_domain_name};
use super::{
    boot_loader, channel, domain, hardware, keys, measurement, monitor, paging, policy, release,
};
use crate::board::Board;
use crate::error::{Mistakes, Result, error, every};
use crate::model::{Channel, Domain, Hardware};

const KEYS: &[&str] = &[
    "board",
    "gic",
    "cores",
    "memory",
    "device_tree",
    "overlays",
    "config_txt",
    "domain",
    "monitor",
    "channel",
    "policy",
    "keys",
    "measurement",
    "release",
];

/// What a system file declares. No domain has been given its devices yet.
pub(crate) struct Declarations {
    pub hardware: Hardware,
    pub domains: Vec<Domain>,
    pub channels: Vec<Channel>,
}

/// Reads a system for one of `boards`.
pub(crate) fn declarations(
    document: &Document<'_>,
    boards: &'static [Board],
) -> Result<Declarations> {
    let source = document.source;
    let top = document.top();
    let known = top.allow(KEYS);
    let find = |entry: &Entry<'_>| Board::find_among(boards, entry.text()?);
    let board = match top.required("board", r#""qemu-virt""#, find) {
        Ok(board) => board.value,
        Err(error) => return Err(known.err().into_iter().chain([error]).collect()),
    };
    let mut mistakes = Mistakes::default();
    mistakes.note(known);
    let hardware = hardware::hardware(board, &top, &mut mistakes);
    let mut declared = Declared::default();
    let mut cores = CoreOwners::new(hardware);

    let entries = mistakes.note(named_tables(&top, "domain"));
    for entry in entries.iter().flatten() {
        let domain = check_domain_name(entry, &declared.domains)
            .and_then(|()| domain::domain(entry, source, &hardware, &declared.domains, &mut cores));
        declared.add(entry, mistakes.note(domain));
    }
    if mistakes.are_none() {
        check_something_runs(&declared.domains)?;
    }
    let entries = mistakes.note(named_tables(&top, "monitor"));
    for entry in entries.iter().flatten() {
        let monitor = check_domain_name(entry, &declared.domains)
            .and_then(|()| monitor::monitor(entry, source, &declared, &mut cores));
        declared.add(entry, mistakes.note(monitor));
    }
    if declared.is_complete() {
        mistakes.note(monitor::check_scheduling(&declared.domains, cores.free()));
        mistakes.note(paging::check_neighbours(&declared.domains));
        mistakes.note(super::supervision::check_watched(&declared.domains));
    }
    let channels = named_tables(&top, "channel").and_then(|entries| {
        let numbered = entries.iter().enumerate();
        every(numbered.map(|(number, entry)| channel::channel(entry, number, &declared)))
    });
    match mistakes.note(channels) {
        Some(channels) if mistakes.are_none() => Ok(Declarations {
            hardware,
            domains: declared.domains,
            channels,
        }),
        _ => {
            note_the_rest(document, board, &mut mistakes);
            Err(mistakes.into_error())
        }
    }
}

/// Adds the mistakes in the rest of a file that is refused already, as far as they show without its
/// domains.
fn note_the_rest(document: &Document<'_>, board: &Board, mistakes: &mut Mistakes) {
    mistakes.note(boot_loader::boot_loader(document, board));
    mistakes.note(keys::trust(document, &[]));
    for (name, keys) in [
        ("measurement", measurement::KEYS),
        ("policy", policy::KEYS),
        ("release", release::KEYS),
    ] {
        let allow = |entry: &Entry<'_>| entry.table(format!("[{name}]"))?.allow(keys);
        mistakes.note(document.top().optional(name, allow));
    }
}

/// The entry of each `[KIND.NAME]`.
fn named_tables<'a>(top: &Table<'a>, kind: &str) -> Result<Vec<Entry<'a>>> {
    let tables = top.optional(kind, |entry| {
        let tables = entry.table(kind)?.entries;
        for named in &tables {
            named.table(kind)?;
        }
        Ok(tables)
    });
    let help = format!("give each {kind} a table with its name in the heading: [{kind}.NAME]");
    Ok(tables.map_err(|e| e.help(help))?.unwrap_or_default())
}

fn check_something_runs(domains: &[Domain]) -> Result<()> {
    let Some(first) = domains.first() else {
        return Err(error!("the system has no domain")
            .at(&(0..0))
            .help("add a [domain.NAME] with `kernel`, `memory` and `cores`"));
    };
    if domains.iter().all(|domain| domain.cores.is_empty()) {
        return Err(error!("no domain has a core, so nothing would run")
            .at(&first.place)
            .help("add a line such as cores = [0]"));
    }
    Ok(())
}
