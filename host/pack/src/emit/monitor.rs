//! Puts a monitor domain together: its runtime, configuration, payload and the payload's settings.

use bartizan_abi::image::{Banks, PAGE, Span};
use bartizan_abi::integrity::Check;
use bartizan_abi::machine::RAM;
use bartizan_abi::monitor::{CONFIG, Config, MAX_MEMORY, RUNTIME, SETTINGS, STAGING, flag};
use bartizan_abi::wire::Introduction;
use bartizan_kernel_map::{Error as MapError, KernelMap, Rules};
use zerocopy::{FromZeros, IntoBytes};

use crate::boot::{Boot, Contents};
use crate::elf::Elf;
use crate::error::{Result, error};
use crate::image::{self, Parts};
use crate::layout::Layout;
use crate::payload::Sealed;
use crate::program::Program;
use crate::system::{Domain, Initramfs, Kernel, Monitor, Role, System};
use crate::units::{Addresses, MIB, Size};

/// The one payload that is built in.
pub const KERNEL_INTEGRITY: &str = "kernel-integrity";

/// For Debian's kernels, whose sizes are unknown until they are fetched. [`System::fit`] gives a
/// larger one more.
const MEMORY_FOR_6_1: u64 = 36 * MIB;
const MEMORY_FOR_LATER: u64 = 44 * MIB;
/// For the copies of modules' code.
const MEMORY_FOR_MODULES: u64 = 8 * MIB;
/// For a payload of the user's own.
const MEMORY_FOR_FILE: u64 = 4 * MIB;

/// The RAM that `monitor` gets unless the system file says otherwise.
pub(crate) fn default_memory(monitor: &Monitor, watched: &Domain) -> Result<u64> {
    if monitor.own_payload().is_some() {
        return Ok(MEMORY_FOR_FILE + (monitor.settings.len() as u64).next_multiple_of(2 * MIB));
    }
    match watched.guest().map(|guest| &guest.kernel.value) {
        Some(Kernel::File(kernel)) => memory_for(monitor, watched, kernel),
        Some(Kernel::Debian(series)) if series.trim_end_matches("-rt") == "6.1" => {
            Ok(MEMORY_FOR_6_1)
        }
        _ => Ok(MEMORY_FOR_LATER),
    }
}

fn memory_for(monitor: &Monitor, watched: &Domain, kernel: &Program) -> Result<u64> {
    let map = kernel_map(monitor, watched, kernel)?;
    let settings = map.settings(RAM, &monitor.rules).len() as u64;
    let config = Config::new(settings, map.workspace() + MEMORY_FOR_MODULES);
    Ok(config.map_or(MAX_MEMORY, |config| config.memory()))
}

impl System {
    /// Gives each monitor of one of Debian's kernels the memory that this very kernel takes, where
    /// that is more than was set aside for it and the system file names no amount.
    pub fn fit(&mut self, parts: &mut dyn Parts) -> Result<()> {
        self.grow_monitors(parts)
            .map_err(|error| error.within(&self.source))
    }

    fn grow_monitors(&mut self, parts: &mut dyn Parts) -> Result<()> {
        for index in 0..self.domains.len() {
            let Some(monitor) = self.domains[index].monitor() else {
                continue;
            };
            let watched = &self.domains[monitor.watch];
            if let Some(guest) = watched.guest()
                && matches!(*guest.kernel, Kernel::Debian(_))
                && monitor.has_default_memory
                && monitor.own_payload().is_none()
            {
                let needed = memory_for(monitor, watched, &*image::kernel(guest, parts)?)?;
                let memory = &mut self.domains[index].memory;
                *memory = needed.max(*memory);
            }
        }
        let measurement = self.measurement.as_ref();
        self.layout = Layout::new(&self.hardware, &self.domains, &self.channels, measurement)?;
        Ok(())
    }
}

fn kernel_map(monitor: &Monitor, watched: &Domain, kernel: &Program) -> Result<KernelMap> {
    let map = match kernel {
        Program::Image { bytes, linux, .. } if *linux => {
            let map = KernelMap::parse_with(bytes, monitor.debug_info.as_ref())
                .map_err(|cause| error!("{cause}"));
            map.and_then(|map| check_rules(&map, &monitor.rules).map(|()| map))
        }
        _ => Err(error!("its kernel is not a Linux Image")),
    };
    let context = format!("{KERNEL_INTEGRITY} cannot watch `{}`", watched.name);
    map.map_err(|error| error.context(context).at(&monitor.payload_place))
}

/// Refuses to leave out a check unless the system file says so.
fn check_rules(map: &KernelMap, rules: &Rules) -> Result<()> {
    let unavailable = || map.unavailable().iter();
    let unaccepted = unavailable().filter(|(check, _)| !rules.skipped.contains(check));
    let unaccepted = Vec::from_iter(unaccepted);
    let reason = |same: &[&(Check, MapError)]| {
        let names = Vec::from_iter(same.iter().map(|(check, _)| format!("`{}`", check.name())));
        let verb = if names.len() == 1 { "is" } else { "are" };
        format!("{} {verb} unavailable: {}", names.join(", "), same[0].1)
    };
    let reasons = Vec::from_iter(unaccepted.chunk_by(|a, b| a.1 == b.1).map(reason)).join("; ");
    if !reasons.is_empty() {
        let names = Vec::from_iter(unavailable().map(|(check, _)| check.name()));
        let in_vmlinux = |cause: &_| matches!(cause, MapError::NoTypes | MapError::Unlisted(_));
        let remedy = match unavailable().any(|(_, cause)| in_vmlinux(cause)) {
            true => r#"name the kernel's ELF file, as in debug_info = "vmlinux"; or, "#,
            false => "",
        };
        let help = format!("{remedy}to do without, write skip = {names:?}");
        return Err(error!("{reasons}").help(help));
    }
    Ok(())
}

/// The generated initramfs has no modules for a kernel that is a bare Image, so that kernel could
/// never ask for its reference unless these drivers are built in.
fn check_mailbox_drivers(
    map: &KernelMap,
    watched: &Domain,
    has_debian_modules: bool,
) -> Result<()> {
    let Some(guest) = watched.guest() else {
        return Ok(());
    };
    let is_debian = matches!(*guest.kernel, Kernel::Debian(_));
    let is_built_in = |probe| map.symbol(probe).is_some();
    if !matches!(guest.initramfs, Initramfs::Generated)
        || is_debian && has_debian_modules
        || ["virtio_mmio_probe", "virtcons_probe"]
            .into_iter()
            .all(is_built_in)
    {
        return Ok(());
    }
    let (kernel, remedy) = if is_debian {
        (format!("the Image that stands for {}", guest.title), "pass")
    } else {
        (guest.title.to_string(), "write `debian:6.12` and pass")
    };
    let error = error!("{kernel} cannot reach its monitor without modules").help(format!(
        "build in CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_CONSOLE, name an `initramfs` that has \
         them, or {remedy} the unpacked package with --kernel"
    ));
    Err(error.at(&guest.kernel.place))
}

/// Reads the runtime's ELF file.
pub(crate) fn runtime(file: &[u8]) -> Result<Elf> {
    linked_within(RUNTIME, file).map_err(|error| error.context("the monitor's runtime is unusable"))
}

pub(crate) fn linked_within(room: Span, file: &[u8]) -> Result<Elf> {
    let elf = Elf::parse(file)?;
    if !room.contains(elf.extent()) {
        let (extent, room) = (Addresses(elf.extent()), Addresses(room));
        return Err(error!("it is linked at {extent}, not within {room}"));
    }
    Ok(elf)
}

/// What the runtime and the payload are told.
pub(crate) struct Briefing {
    config: Config,
    settings: Vec<u8>,
}

/// Briefs the monitor `domain`, whose watched domain runs `kernel`.
pub(crate) fn brief(
    system: &System,
    domain: &Domain,
    monitor: &Monitor,
    kernel: &Program,
    has_debian_modules: bool,
) -> Result<Briefing> {
    let watched = &system.layout.domains[monitor.watch];
    let (settings, least) = match monitor.own_payload() {
        Some(_) => (monitor.settings.clone(), 0),
        None => {
            let map = kernel_map(monitor, &system.domains[monitor.watch], kernel)?;
            check_mailbox_drivers(&map, &system.domains[monitor.watch], has_debian_modules)?;
            let address = kernel.locate(watched.ram[0].guest, None).entry;
            if !address.is_multiple_of(PAGE) {
                let error = error!("the watched kernel's `text_offset` is not a whole page");
                return Err(error.at(&monitor.payload_place));
            }
            (map.settings(address, &monitor.rules), map.workspace())
        }
    };
    let taken = SETTINGS - RAM + (settings.len() as u64).next_multiple_of(PAGE);
    let workspace = domain.memory.saturating_sub(taken).max(least);

    let error = match Config::new(settings.len() as u64, workspace) {
        Some(config) if config.workspace.end() - RAM <= domain.memory => {
            let target = &system.domains[monitor.watch];
            let has_agent = target.is_linux() || target.role == Role::Base;
            let enforce = if monitor.enforces { flag::ENFORCE } else { 0 };
            let config = Config {
                gic_version: system.gic(),
                flags: enforce
                    | if has_agent {
                        0
                    } else {
                        flag::REFERENCE_UNASKED
                    },
                period_ms: monitor.period.as_millis() as u64,
                time_limit_ms: monitor.time_limit.as_millis() as u64,
                introduction: introduce(system, domain, monitor),
                watched: if monitor.access.memory {
                    watched.banks()
                } else {
                    Banks::new_zeroed()
                },
                watched_cores: target.virtual_cores().into(),
                policy_key: system.policy_key().unwrap_or_default(),
                policy_version: system.policy_version(),
                ..config
            };
            return Ok(Briefing { config, settings });
        }
        Some(config) => error!("monitor `{}` has too little memory", domain.name)
            .help(format!(r#"give it memory = "{}""#, Size(config.memory()))),
        None => error!("a monitor has at most {} of memory", Size(MAX_MEMORY)),
    };
    Err(error.at(&domain.memory_place))
}

fn introduce(system: &System, domain: &Domain, monitor: &Monitor) -> Introduction {
    let mut introduction = Introduction {
        index: system
            .monitors()
            .take_while(|m| m.name != domain.name)
            .count() as u8,
        count: system.monitors().count() as u8,
        scheduled: monitor.every.is_some().into(),
        every_ms: (monitor.every.unwrap_or_default().as_millis() as u32).into(),
        ..Introduction::SOLE
    };
    introduction.monitor[..domain.name.len()].copy_from_slice(domain.name.as_bytes());
    introduction
}

/// What goes into the monitor's RAM.
pub(crate) fn boot(mut briefing: Briefing, runtime: &Elf, payload: &Sealed) -> Boot {
    let config = &mut briefing.config;
    config.introduction.payload = payload.claims.name;
    config.payload_length = payload.file.len() as u64;
    config.flags |= if payload.is_release { flag::RELEASE } else { 0 };
    config.signers[..payload.signers.len()].copy_from_slice(&payload.signers);

    let contents = Contents {
        entry: runtime.entry,
        kernel: runtime.extent(),
        tree: None,
        initramfs: None,
    };
    let mut boot = Boot::new(contents, CONFIG.start, Config::FILLS.to_vec());
    boot.load_elf("runtime", runtime);
    boot.load("config", CONFIG.start, briefing.config.as_bytes());
    boot.load("payload", STAGING.start, &payload.file);
    boot.load("settings", SETTINGS, &briefing.settings);
    boot
}
