//! Reads a `[domain.NAME]`.

use bartizan_abi::image::PAGE;
use bartizan_program::compression;
use bartizan_program::program::Program;

use super::cores::CoreOwners;
use super::document::{Entry, Table};
use super::files::file;
use super::gpio;
use super::hardware::memory;
use super::loader;
use super::paging::paging;
use super::sandbox::sandbox;
use super::supervision;
use super::updates::updates;
use crate::board::{Board, BoardDevice, Owner, Risk};
use crate::error::{Error, Result, all, error, every};
use crate::model::{
    DeviceRequest, Domain, Guest, Hardware, Initramfs, Kernel, Role, Series, Software,
};
use crate::source::{Located, Purpose, Source};

const KEYS: &[&str] = &[
    "role",
    "kernel",
    "boot_loader",
    "memory",
    "cores",
    "cmdline",
    "initramfs",
    "load_address",
    "address",
    "devices",
    "pins",
    "accept",
    "attachable",
    "max_cores",
    "max_download",
    "updatable",
    "version",
    "paging",
];

/// What `kernel = "sample:NAME"` can name.
const SAMPLES: &[&str] = &["rtos", "sandbox", "self-test"];

/// Linux keeps 2048 bytes of its command line, and some of them are ours.
const MAX_CMDLINE: usize = 1900;

/// Reads the domain that follows the `earlier` ones, and claims its cores.
pub(super) fn domain(
    entry: &Entry<'_>,
    source: &Source,
    hardware: &Hardware,
    earlier: &[Domain],
    owners: &mut CoreOwners,
) -> Result<Domain> {
    let name = entry.key;
    let table = entry.table(format!("[domain.{name}]"))?;
    let _known = table.allow(&[KEYS, supervision::KEYS].concat());
    let role = table.optional("role", |entry| role(entry, earlier));
    let memory = table.required("memory", r#""16MiB""#, memory);
    let cores = table.optional("cores", |entry| owners.claim_list(entry, name));
    let address = table.optional("address", |entry| aligned(entry, PAGE));
    let attachable = table.optional("attachable", |entry| match role {
        Ok(Some(Role::Base)) => Err(error!("the base cannot attach to its own console")),
        _ => entry.boolean(),
    });
    let request = device_request(&table, hardware.board);
    let is_base = matches!(role, Ok(Some(Role::Base)));
    let guest = guest(&table, source, Wanted::of(source, name, is_base));
    all!(
        _known, role, memory, cores, address, attachable, request, guest
    );

    let role = role.unwrap_or(Role::Guest);
    let cores = cores.unwrap_or_default();
    if role == Role::Base && cores.is_empty() {
        return Err(error!("the base domain `{name}` has no core")
            .at(&entry.key_place)
            .help("add a line such as cores = [0]"));
    }
    let mut domain = Domain {
        name: name.to_owned(),
        role,
        attachable: attachable.unwrap_or(cores.is_empty()),
        cores,
        memory: memory.value,
        devices: Vec::new(),
        sandbox: None,
        paging: None,
        device_request: request,
        sharing: Default::default(),
        address,
        care: supervision::UNCARED_FOR,
        updates: None,
        software: Software::Guest(guest),
        place: entry.key_place.clone(),
        memory_place: memory.place,
    };
    domain.care = supervision::care(&table, &domain)?;
    domain.updates = updates(&table, &domain)?;
    domain.sandbox = sandbox(&table, &domain, hardware.cores)?;
    domain.paging = table.optional("paging", |entry| paging(entry, &domain, hardware.board))?;
    loader::check(&domain)?;
    Ok(domain)
}

fn role(entry: &Entry<'_>, earlier: &[Domain]) -> Result<Role> {
    let role = entry.choice(&[("base", Role::Base), ("guest", Role::Guest)])?;
    match earlier.iter().find(|other| other.role == Role::Base) {
        Some(base) if role == Role::Base => Err(error!("a system has at most one base domain")
            .against(&base.place, format!("`{}` is already the base", base.name))),
        _ => Ok(role),
    }
}

/// How far a domain's program is wanted, if it is a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Always,
    IfBuilt,
    /// Only to see whether it is Linux or U-Boot.
    UnlessBareMetal,
}

impl Wanted {
    fn of(source: &Source, name: &str, is_base: bool) -> Self {
        match &source.purpose {
            Purpose::Previewing(subject) if subject == name => Self::UnlessBareMetal,
            Purpose::Previewing(_) if !is_base => Self::IfBuilt,
            _ => Self::Always,
        }
    }
}

fn guest(table: &Table<'_>, source: &Source, wanted: Wanted) -> Result<Guest> {
    let example = r#""debian:6.1" or kernel = "app.elf""#;
    let kernel = table.required("kernel", example, |entry| kernel(entry, source, wanted));
    let load_address = table.optional("load_address", |entry| match &kernel {
        Ok(kernel) if !kernel.takes_load_address() => Err(error!(
            "`load_address` is only for raw binaries, and Images other than Linux"
        )
        .against(&kernel.place, "this says itself where it goes")),
        _ => aligned(entry, 4),
    });
    let initramfs = table.optional("initramfs", |entry| {
        if entry.is_false() {
            return Ok(Initramfs::None);
        }
        let bytes = file(source, entry)?;
        if bytes.is_empty() {
            Err(error!("{} is empty", entry.text()?).help("for none, write false"))
        } else {
            Ok(Initramfs::File(bytes))
        }
    });
    let cmdline = table.optional("cmdline", |entry| Ok(entry.locate(cmdline(entry.text()?)?)));
    all!(kernel, load_address, initramfs, cmdline);
    if let Some(Initramfs::File(bytes)) = initramfs.as_ref().filter(|_| kernel.is_linux()) {
        table.optional("initramfs", |_| {
            let checked = compression::check_initramfs(bytes).map_err(Error::from);
            checked.map_err(|error| error.context("Linux cannot unpack this initramfs"))
        })?;
    }
    let title = table.required("kernel", example, Entry::text)?.to_string();
    let mut guest = Guest {
        initramfs: initramfs.unwrap_or(if kernel.is_linux() {
            Initramfs::Generated
        } else {
            Initramfs::None
        }),
        cmdline: cmdline.unwrap_or_else(|| Located {
            value: String::new(),
            place: kernel.place.clone(),
        }),
        kernel,
        title,
        load_address,
        loader: None,
    };
    guest.loader = loader::loader(table, source, &guest)?;
    Ok(guest)
}

fn kernel(entry: &Entry<'_>, source: &Source, wanted: Wanted) -> Result<Kernel> {
    let name = entry.text()?;
    let lowered = name.trim().to_lowercase();
    if let Some(sample) = lowered.strip_prefix("sample:").map(str::trim) {
        let known = SAMPLES.iter().find(|known| **known == sample);
        return known.map(|name| Kernel::Sample(name)).ok_or_else(|| {
            error!("there is no sample called `{sample}`").suggest(sample, SAMPLES.iter().copied())
        });
    }
    let Some(series) = lowered.strip_prefix("debian:").map(str::trim) else {
        if source.input(name).is_dir() {
            return Err(error!("cannot run {name}: it is not a regular file").help(
                "name its Image, or write `debian:6.12` and pass an unpacked package with --kernel",
            ));
        }
        if wanted != Wanted::Always && source.input(name).try_exists().is_ok_and(|it| !it) {
            return Ok(Kernel::Unbuilt);
        }
        let program = Program::parse(file(source, entry)?).map_err(Error::from);
        let is_ready_made = |it: &Program| it.is_linux() || it.is_u_boot_for_virt();
        if wanted == Wanted::UnlessBareMetal && !program.as_ref().is_ok_and(is_ready_made) {
            return Ok(Kernel::Unbuilt);
        }
        let program = program.map_err(|error| error.context(format!("cannot run {name}")))?;
        return Ok(Kernel::File(program));
    };
    Series::parse(series)?;
    Ok(Kernel::Debian(series.to_owned()))
}

fn device_request(table: &Table<'_>, board: &'static Board) -> Result<DeviceRequest> {
    let mut accepted = Vec::new();
    if let Some(accept) = table.optional("accept", |entry| entry.table("`accept`"))? {
        accept.allow(&Risk::ALL.map(Risk::key))?;
        for risk in Risk::ALL {
            let devices = accept.optional(risk.key(), |entry| devices(entry, board))?;
            accepted.extend(devices.into_iter().flatten().map(|device| (risk, device)));
        }
    }
    let devices = table.optional("devices", |entry| devices(entry, board))?;
    let pins = table.optional("pins", |entry| gpio::pins(entry, board))?;
    Ok(DeviceRequest {
        devices,
        accepted,
        pins,
    })
}

fn devices(entry: &Entry<'_>, board: &'static Board) -> Result<Vec<Located<&'static BoardDevice>>> {
    let find = |item: &Entry<'_>| {
        let name = item.text()?.trim();
        let mut devices = board.devices.iter();
        let device = devices.find(|device| device.name.eq_ignore_ascii_case(name));
        device.map(|device| item.locate(device)).ok_or_else(|| {
            let free = board
                .devices
                .iter()
                .filter(|d| matches!(d.owner, None | Some(Owner::Base)));
            error!("{} has no device called `{name}`", board.name)
                .at(&item.place)
                .suggest(name, free.map(|device| device.name.as_str()))
        })
    };
    every(entry.items().iter().map(find))
}

fn aligned(entry: &Entry<'_>, align: u64) -> Result<Located<u64>> {
    match entry.integer()? {
        address if address.is_multiple_of(align) => Ok(entry.locate(address)),
        address => Err(error!("{address:#x} is not a multiple of {align:#x}")),
    }
}

/// Checks a command line, and joins its lines if it has several.
pub(crate) fn cmdline(text: &str) -> Result<String> {
    let lines: Vec<_> = text.trim().lines().map(str::trim).collect();
    let text = lines.join(" ");
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return Err(error!("a command line cannot hold control characters"));
    }
    if text.len() > MAX_CMDLINE {
        return Err(error!("a command line has at most {MAX_CMDLINE} bytes"));
    }
    Ok(text)
}
