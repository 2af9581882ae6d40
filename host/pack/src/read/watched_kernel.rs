//! Reads the kernel that `kernel-integrity` is to watch, and works out how much RAM that takes.
//!
//! A check that the kernel cannot support is never dropped in silence: the system file must skip
//! it.

use bartizan_abi::integrity::Check;
use bartizan_abi::machine::RAM;
use bartizan_abi::monitor::{Config, MAX_MEMORY};
use bartizan_kernel_map::{Error as MapError, KernelMap, Rules};
use bartizan_program::program::Program;

use crate::error::{Result, error};
use crate::model::{Domain, KERNEL_INTEGRITY, Kernel, Monitor};
use crate::units::MIB;

/// For Debian's kernels, whose sizes are unknown until they are fetched. `System::fit` gives a
/// larger one more.
const MEMORY_FOR_6_1: u64 = 36 * MIB;
const MEMORY_FOR_LATER: u64 = 44 * MIB;
/// For the catalogue of modules, and the copies of those that are loaded.
const MEMORY_FOR_MODULES: u64 = 8 * MIB;
/// For a payload of the user's own.
const MEMORY_FOR_FILE: u64 = 4 * MIB;

/// The RAM that `monitor` gets unless the system file says otherwise.
pub(super) fn default_memory(monitor: &Monitor, watched: &Domain) -> Result<u64> {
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

/// The RAM that `kernel-integrity` needs to watch `kernel`.
pub(crate) fn memory_for(monitor: &Monitor, watched: &Domain, kernel: &Program) -> Result<u64> {
    let map = kernel_map(monitor, watched, kernel)?;
    let settings = map.settings(RAM, &monitor.rules).len() as u64;
    let config = Config::new(settings, map.workspace() + MEMORY_FOR_MODULES);
    Ok(config.map_or(MAX_MEMORY, |config| config.memory()))
}

/// The map of `kernel`, which the domain `watched` runs, if it supports what `monitor` asks for.
pub(crate) fn kernel_map(
    monitor: &Monitor,
    watched: &Domain,
    kernel: &Program,
) -> Result<KernelMap> {
    let map = match kernel {
        Program::Image { bytes, linux, .. } if *linux => {
            let map = KernelMap::parse_with(bytes, monitor.debug_info.as_ref())
                .map_err(|cause| error!("{cause}"));
            map.and_then(|map| {
                check_rules(&map, &monitor.rules)?;
                check_module_files(&map, monitor, watched)?;
                Ok(map)
            })
        }
        _ => Err(error!("its kernel is not a Linux Image")),
    };
    let context = format!("{KERNEL_INTEGRITY} cannot watch `{}`", watched.name);
    map.map_err(|error| error.context(context).at(&monitor.payload_place))
}

/// Refuses a kernel of the user's own whose modules have not been thought of, since the first one that
/// it loaded would end in a quarantine.
fn check_module_files(map: &KernelMap, monitor: &Monitor, watched: &Domain) -> Result<()> {
    let is_own = watched
        .guest()
        .is_some_and(|it| matches!(*it.kernel, Kernel::File(_)));
    let is_checked = map.has_modules() && !monitor.rules.skips(Check::ModuleFiles);
    if is_own && is_checked && monitor.module_files.is_none() {
        return Err(error!("its kernel can load modules, and their files are not named").help(
            r#"give the monitor module_files = ["lib/modules/RELEASE"], or [] if it loads none; or, to do without, write skip = ["module-files"]"#,
        ));
    }
    Ok(())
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
        let remedy = if unavailable().any(|(_, cause)| in_vmlinux(cause)) {
            r#"name the kernel's ELF file, as in debug_info = "vmlinux"; or, "#
        } else {
            ""
        };
        let help = format!("{remedy}to do without, write skip = {names:?}");
        return Err(error!("{reasons}").help(help));
    }
    Ok(())
}
