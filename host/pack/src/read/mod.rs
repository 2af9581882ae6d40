//! Reads a system file: its top level here, and each kind of table in a module of its own.

mod boot_loader;
mod channel;
mod document;
mod domain;
mod integrity;
mod keys;
mod measurement;
mod monitor;
mod paging;
mod policy;
mod sandbox;

use std::io::ErrorKind;
use std::path::Path;

use bartizan_abi::image::{MAX_DOMAINS, MAX_NAME, PAGE};

pub(crate) use self::boot_loader::boot_loader;
use self::document::{Entry, Table};
pub(crate) use self::domain::cmdline;
pub(crate) use self::keys::trust;
pub(crate) use self::measurement::measurement;
pub(crate) use self::policy::access_control;
pub(crate) use bartizan_files::text::normalise;

use crate::board::Board;
use crate::channel::Channel;
use crate::devices::Request;
use crate::error::{Error, Mistakes, Place, Result, Source, error, every};
use crate::system::{Domain, Hardware};
use crate::units::{GIB, KIB, MIB, Size};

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
];
/// The console's tags for lines that come from no domain.
const RESERVED_NAMES: &[&str] = &["hv", "proxy", "agent"];
/// Anything less is more likely a number of MiB that has lost its unit.
const MIN_MEMORY: u64 = 64 * KIB;
const MAX_SYSTEM_FILE: u64 = MIB;
const MAX_GUEST_FILE: u64 = GIB;

/// Reads the text of a system file or a policy, which may come through a pipe.
pub(crate) fn text(path: &Path) -> Result<String> {
    let name = path.display();
    let bytes = bartizan_files::read_stream(path, MAX_SYSTEM_FILE);
    let bytes = bytes.map_err(|cause| error!("cannot read {name}: {cause}"))?;
    match bartizan_files::text::decode(&bytes) {
        Ok(text) => Ok(text.into_owned()),
        Err(cause) => Err(error!("cannot read {name}: {cause}").help("save it as UTF-8")),
    }
}

/// The hardware, the domains, what each domain asks for in the way of devices, and the channels.
type Contents = (Hardware, Vec<Domain>, Vec<Request>, Vec<Channel>);

pub(crate) fn system(boards: &'static [Board], source: &Source) -> Result<Contents> {
    let document = document::parse(&source.text)?;
    let top = Table::new("the system file", 0..0, document.get_ref());
    let known = top.allow(KEYS);
    let find = |entry: &Entry<'_>| Board::find_among(boards, entry.text()?);
    let board = top.required("board", r#""qemu-virt""#, find);
    let board = match board {
        Ok(board) => board.value,
        Err(error) => return Err(known.err().into_iter().chain([error]).collect()),
    };
    let mut mistakes = Mistakes::default();
    mistakes.note(known);
    let mut reader = Reader {
        source,
        hardware: hardware(board, &top, &mut mistakes),
        domains: Vec::new(),
        refused: Vec::new(),
        cores: Vec::new(),
    };

    let mut requests = Vec::new();
    for entry in mistakes.note(named_tables(&top, "domain")).iter().flatten() {
        let domain = (reader.check_name(entry)).and_then(|()| reader.domain(entry));
        let (domain, request) = mistakes.note(domain).unzip();
        reader.add(entry, domain);
        requests.extend(request);
    }
    if mistakes.are_none() {
        reader.check_something_runs()?;
    }
    for entry in mistakes
        .note(named_tables(&top, "monitor"))
        .iter()
        .flatten()
    {
        let monitor = (reader.check_name(entry)).and_then(|()| reader.monitor(entry));
        reader.add(entry, mistakes.note(monitor));
    }
    if reader.refused.is_empty() {
        mistakes.note(reader.check_scheduling());
        mistakes.note(reader.check_paging());
    }
    let channels = named_tables(&top, "channel").and_then(|entries| {
        every((entries.iter().enumerate()).map(|(number, entry)| reader.channel(entry, number)))
    });
    let channels = mistakes.note(channels).unwrap_or_default();

    if !mistakes.are_none() {
        // The rest of the file is read later. This much of it does not depend on the domains.
        mistakes.note(boot_loader(&reader.hardware, source));
        mistakes.note(trust(source, &[]));
        for (name, keys) in [("measurement", measurement::KEYS), ("policy", policy::KEYS)] {
            mistakes
                .note(top.optional(name, |entry| entry.table(format!("[{name}]"))?.allow(keys)));
        }
    }
    mistakes.finish()?;
    Ok((reader.hardware, reader.domains, requests, channels))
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

/// A choice that is refused is replaced by one with which the rest can be checked.
fn hardware(board: &'static Board, top: &Table<'_>, mistakes: &mut Mistakes) -> Hardware {
    let name = board.name;

    let gic = top.optional("gic", |entry| {
        let (gic, binaries) = (entry.integer()?, &board.firmware.binaries);
        let binary = binaries.iter().find(|binary| u64::from(binary.gic) == gic);
        binary.map(|binary| binary.gic).ok_or_else(|| {
            let versions: Vec<_> = binaries.iter().map(|b| b.gic.to_string()).collect();
            error!("{name} has no GICv{gic}").help(format!("use {}", versions.join(" or ")))
        })
    });

    let cores = top.optional("cores", |entry| match (entry.integer()?, board.cores.max) {
        (cores, _) if cores == u64::from(board.cores.default) => Ok(board.cores.default),
        (cores, Some(max)) if (1..=max.into()).contains(&cores) => Ok(cores as u32),
        (cores, Some(max)) => Err(error!("{name} can have 1 to {max} cores, not {cores}")),
        (_, None) => Err(error!("{name} always has {} cores", board.cores.default)),
    });

    let memory = top.optional("memory", |entry| {
        let (size, models, max) = (memory(entry)?, &board.memory.models, board.memory.max());
        let refusal = error!("{name} cannot have {} of memory", Size(size));
        if models.is_empty() && (size > max || !size.is_multiple_of(MIB)) {
            return Err(refusal.help(format!("use a whole number of MiB, up to {}", Size(max))));
        }
        if !models.is_empty() && !models.contains(&size) {
            let models: Vec<_> = models.iter().map(|&size| Size(size).to_string()).collect();
            return Err(refusal.help(format!("it is made with {}", models.join(", "))));
        }
        Ok(size)
    });

    let cores = mistakes.note(cores).unwrap_or(board.cores.max);
    Hardware {
        board,
        gic: (mistakes.note(gic).flatten()).unwrap_or(board.firmware.binaries[0].gic),
        cores: cores.unwrap_or(board.cores.default),
        memory: (mistakes.note(memory).flatten()).unwrap_or(board.memory.default),
    }
}

/// Reads an amount of RAM.
fn memory(entry: &Entry<'_>) -> Result<u64> {
    let size = entry.size()?;
    if size < MIN_MEMORY {
        let error = error!("{} of memory is less than {}", Size(size), Size(MIN_MEMORY));
        return Err(match entry.integer() {
            Ok(1..) => error.help(format!(
                r#"a bare number is bytes: did you mean "{size}MiB"?"#
            )),
            _ => error,
        });
    }
    if !size.is_multiple_of(PAGE) {
        return Err(error!("{} is not a whole number of 4KiB pages", Size(size))
            .help(r#"write it like "256KiB" or "16MiB""#));
    }
    Ok(size)
}

/// What has been read so far, against which each further table is checked.
struct Reader<'a> {
    /// Where relative paths start.
    source: &'a Source,
    hardware: Hardware,
    domains: Vec<Domain>,
    /// The names of those whose tables have a mistake.
    refused: Vec<String>,
    /// Each core that is taken, with its owner and where it was given.
    cores: Vec<(u8, String, Place)>,
}

impl Reader<'_> {
    fn add(&mut self, entry: &Entry<'_>, domain: Option<Domain>) {
        match domain {
            Some(domain) => self.domains.push(domain),
            None => self.refused.push(entry.key.to_owned()),
        }
    }

    /// Fails, with nothing to add, if the domain called `name` has been refused.
    fn check_not_refused(&self, name: &str) -> Result<()> {
        match self.refused.iter().any(|refused| refused == name) {
            true => Err(Error::consequence()),
            false => Ok(()),
        }
    }

    fn check_something_runs(&self) -> Result<()> {
        match self.domains.first() {
            None => Err(error!("the system has no domain")
                .at(&(0..0))
                .help("add a [domain.NAME] with `kernel`, `memory` and `cores`")),
            Some(first) if self.cores.is_empty() => {
                Err(error!("no domain has a core, so nothing would run")
                    .at(&first.place)
                    .help("add a line such as cores = [0]"))
            }
            Some(_) => Ok(()),
        }
    }

    /// Checks that `entry`'s key can name one more domain.
    fn check_name(&self, entry: &Entry<'_>) -> Result<()> {
        let name = entry.key;
        check_spelling(entry, "domain")?;
        let error = if RESERVED_NAMES.contains(&name) {
            error!("`{name}` cannot name a domain: the console's [{name}] tag is taken")
        } else if let Some(other) = self.domains.iter().find(|other| other.name == name) {
            error!("there is already a domain called `{name}`").against(&other.place, "here")
        } else if self.domains.len() == MAX_DOMAINS {
            error!("a system has at most {MAX_DOMAINS} domains, monitors included")
        } else {
            return Ok(());
        };
        Err(error.at(&entry.key_place))
    }

    /// Gives `core` to the domain called `owner`.
    fn claim_core(&mut self, core: u64, owner: &str, place: &Place) -> Result<u8> {
        let Hardware { board, cores, .. } = self.hardware;
        if core >= cores.into() {
            let (name, last) = (board.name, cores - 1);
            let error = error!("there is no core {core}: this {name} has cores 0 to {last}");
            return Err(match board.cores.max {
                Some(max) if core < max.into() => error
                    .at(place)
                    .help(format!("put cores = {} at the top of the file", core + 1)),
                _ => error.at(place),
            });
        }
        let core = core as u8;
        if let Some((_, other, there)) = self.cores.iter().find(|(taken, ..)| *taken == core) {
            let error = match other == owner {
                true => error!("core {core} is listed twice for `{owner}`"),
                false => error!("core {core} is given to both `{other}` and `{owner}`"),
            };
            return Err(error.at(place).against(there, "first given here"));
        }
        self.cores.push((core, owner.to_owned(), place.clone()));
        Ok(core)
    }

    /// Reads the file that `entry` names.
    fn file(&self, entry: &Entry<'_>) -> Result<Vec<u8>> {
        file(self.source, entry)
    }
}

/// Reads the file that `entry` of `source` names.
fn file(source: &Source, entry: &Entry<'_>) -> Result<Vec<u8>> {
    file_within(source, entry, MAX_GUEST_FILE)
}

/// Likewise, for a file of at most `limit` bytes.
fn file_within(source: &Source, entry: &Entry<'_>, limit: u64) -> Result<Vec<u8>> {
    let name = entry.text()?;
    let path = source.input(name);
    bartizan_files::read(&path, limit).map_err(|cause| {
        let error = error!("cannot read {}: {cause}", path.display());
        if cause.kind() == ErrorKind::NotFound && !name.starts_with('/') {
            return error.help("paths start from the system file's folder");
        }
        error
    })
}

/// Checks that `entry`'s key can name a `kind` of thing.
fn check_spelling(entry: &Entry<'_>, kind: &str) -> Result<()> {
    let name = entry.key;
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(error!("{name:?} cannot name a {kind}")
        .at(&entry.key_place)
        .help(format!("use up to {MAX_NAME} letters, digits, `-` and `_`")))
}
