//! Puts a monitor domain together: its runtime, configuration, payload and the payload's settings.

use bartizan_abi::bundle::CHUNK;
use bartizan_abi::image::{Banks, PAGE};
use bartizan_abi::integrity::Check;
use bartizan_abi::machine::RAM;
use bartizan_abi::monitor::{CONFIG, Config, MAX_MEMORY, RUNTIME, SETTINGS, STAGING, flag};
use bartizan_abi::wire::Introduction;
use bartizan_kernel_map::KernelMap;
use bartizan_program::elf::Elf;
use bartizan_program::program::Program;
use zerocopy::{FromZeros, IntoBytes};

use super::boot::{Boot, Contents};
use super::parts::{self, Parts};
use super::payload::Sealed;
use super::{modules, release};
use crate::error::{Result, error};
use crate::model::{Domain, Initramfs, Kernel, Model, Monitor, Role, monitors};
use crate::plan::DomainPlan;
use crate::read::payload::linked_within;
use crate::read::watched_kernel::{kernel_map, memory_for};
use crate::units::Size;

/// The domain that a monitor watches.
pub(super) struct Watched<'a> {
    pub plan: &'a DomainPlan<'a>,
    pub kernel: &'a Program,
    /// Whether its kernel comes with modules, if that kernel stands for one of Debian's.
    pub has_debian_modules: bool,
}

/// What the runtime and the payload are told.
pub(super) struct Setup {
    config: Config,
    settings: Vec<u8>,
}

/// The RAM that `monitor` needs for the kernel of `watched`, if its default was only a guess: that
/// kernel is Debian's, the payload is `kernel-integrity` and the system file names no amount.
pub(crate) fn memory_for_fetched_kernel(
    monitor: &Monitor,
    watched: &Domain,
    parts: &mut dyn Parts,
) -> Result<Option<u64>> {
    if let Some(guest) = watched.guest()
        && matches!(*guest.kernel, Kernel::Debian(_))
        && monitor.has_default_memory
        && monitor.own_payload().is_none()
    {
        let kernel = parts::kernel(guest, parts)?;
        return memory_for(monitor, watched, &kernel).map(Some);
    }
    Ok(None)
}

/// Works out what the monitor `own` is told, and checks that it has the memory for that.
/// A rehearsal has no `parts`, and leaves out the catalogue of modules.
pub(super) fn set_up(
    model: &Model,
    own: &DomainPlan<'_>,
    monitor: &Monitor,
    watched: &Watched<'_>,
    parts: Option<&mut dyn Parts>,
) -> Result<Setup> {
    let domain = own.domain;
    let (settings, least_workspace) = match monitor.own_payload() {
        Some(_) => (monitor.settings.clone(), 0),
        None => integrity_settings(model, monitor, watched, parts)?,
    };
    let buffer = model.release.as_ref().map_or(0, |_| CHUNK as u64);
    let sized = divide_memory(domain, settings.len() as u64, least_workspace + buffer);
    let mut sized = sized.map_err(|error| error.at(&domain.memory_place))?;
    sized.workspace.size -= buffer;
    let mut introduction = introduce(&model.domains, domain, monitor);
    if let Some(release) = &model.release {
        introduction.flags |= Introduction::TAKES_UPDATES;
        sized.release = release::describe(model, release, own, sized.workspace.end())?;
    }

    let target = watched.plan.domain;
    let mut flags = 0;
    if monitor.enforces {
        flags |= flag::ENFORCE;
    }
    // Only Linux and the base have an agent that could ask for the baseline to be taken.
    if !target.is_linux() && target.role != Role::Base {
        flags |= flag::REFERENCE_UNASKED;
    }
    let config = Config {
        gic_version: model.hardware.gic,
        flags,
        period_ms: monitor.period.as_millis() as u64,
        time_limit_ms: monitor.time_limit.as_millis() as u64,
        introduction,
        watched: if monitor.access.memory {
            watched.plan.placement.banks()
        } else {
            Banks::new_zeroed()
        },
        watched_cores: target.virtual_cores().into(),
        policy_key: model.policy.key.unwrap_or_default(),
        policy_version: model.policy.version,
        ..sized
    };
    Ok(Setup { config, settings })
}

/// The settings of `kernel-integrity`, and the bytes of workspace that it needs.
fn integrity_settings(
    model: &Model,
    monitor: &Monitor,
    watched: &Watched<'_>,
    parts: Option<&mut dyn Parts>,
) -> Result<(Vec<u8>, u64)> {
    let DomainPlan {
        domain, placement, ..
    } = *watched.plan;
    let mut map = kernel_map(monitor, domain, watched.kernel)?;
    if let Program::Image { bytes, .. } = watched.kernel
        && watched.plan.measures
    {
        let expected = map.expect_measurer(bytes);
        expected.map_err(|cause| error!("{cause}").at(&monitor.payload_place))?;
    }
    check_mailbox_drivers(&map, domain, watched.has_debian_modules)?;
    let address = watched.kernel.locate(placement.ram[0].guest, None).entry;
    if !address.is_multiple_of(PAGE) {
        let error = error!("the watched kernel's `text_offset` is not a whole page");
        return Err(error.at(&monitor.payload_place));
    }
    let mut settings = map.settings(address, &monitor.rules);
    if let Program::Image { bytes, .. } = watched.kernel
        && let Some(parts) = parts
        && map.has_modules()
        && !monitor.rules.skips(Check::ModuleFiles)
    {
        let erratum = !model.hardware.board.free_of_erratum_843419;
        settings.extend(modules::catalogue(
            monitor,
            watched.plan,
            (bytes, &map),
            erratum,
            parts,
        )?);
    }
    Ok((settings, map.workspace()))
}

/// A configuration whose workspace is all the RAM of `domain` that `settings` bytes leave.
fn divide_memory(domain: &Domain, settings: u64, least_workspace: u64) -> Result<Config> {
    let taken = SETTINGS - RAM + settings.next_multiple_of(PAGE);
    let workspace = domain.memory.saturating_sub(taken).max(least_workspace);
    let Some(config) = Config::new(settings, workspace) else {
        return Err(error!(
            "a monitor has at most {} of memory",
            Size(MAX_MEMORY)
        ));
    };
    if config.workspace.end() - RAM > domain.memory {
        let help = format!(r#"give it memory = "{}""#, Size(config.memory()));
        return Err(error!("monitor `{}` has too little memory", domain.name).help(help));
    }
    Ok(config)
}

/// The generated initramfs has no modules for a kernel that is a bare Image, so that kernel could
/// never ask for its baseline unless these drivers are built in.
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
pub(super) fn runtime(file: &[u8]) -> Result<Elf> {
    linked_within(RUNTIME, file).map_err(|error| error.context("the monitor's runtime is unusable"))
}

/// How the monitor `domain`, which is among `domains`, introduces itself to the proxy.
fn introduce(domains: &[Domain], domain: &Domain, monitor: &Monitor) -> Introduction {
    let earlier = monitors(domains).take_while(|(other, _)| other.name != domain.name);
    let mut introduction = Introduction {
        index: earlier.count() as u8,
        count: monitors(domains).count() as u8,
        scheduled: monitor.every.is_some().into(),
        every_ms: (monitor.every.unwrap_or_default().as_millis() as u32).into(),
        ..Introduction::SOLE
    };
    introduction.monitor[..domain.name.len()].copy_from_slice(domain.name.as_bytes());
    introduction
}

/// What goes into the monitor's RAM.
pub(super) fn boot(mut setup: Setup, runtime: &Elf, payload: &Sealed) -> Boot {
    let config = &mut setup.config;
    config.introduction.payload = payload.claims.name;
    config.payload_length = payload.file.len() as u64;
    if payload.is_release {
        config.flags |= flag::RELEASE;
    }
    config.signers[..payload.signers.len()].copy_from_slice(&payload.signers);

    let contents = Contents {
        entry: runtime.entry,
        kernel: runtime.extent(),
        tree: None,
        initramfs: None,
    };
    let mut boot = Boot::new(contents, CONFIG.start, Config::FILLS.to_vec());
    boot.load_elf("runtime", runtime);
    boot.load("config", CONFIG.start, setup.config.as_bytes());
    boot.load("payload", STAGING.start, &payload.file);
    boot.load("settings", SETTINGS, &setup.settings);
    boot
}
