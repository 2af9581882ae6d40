//! The parts of an image that the caller must build or fetch, and how each is asked for.
//!
//! A part is checked as closely as a file that the user names.

use std::borrow::Cow;
use std::path::PathBuf;

use bartizan_attestation::AllowList;
use bartizan_program::program::Program;

use crate::board::Board;
use crate::error::{Error, Result, error};
use crate::model::{Guest, Initramfs, Kernel, Measurement, Monitor, Paging, Payload};
use crate::plan::DomainPlan;
use crate::plan::estimate::MAX_WORKER;
use crate::read;

/// The pieces of an image that must be built or fetched. Each is asked for only if it is needed.
pub trait Parts {
    /// The ELF file of the hypervisor for `board` with that version of GIC.
    fn hypervisor(&mut self, board: &Board, gic: u32) -> anyhow::Result<Vec<u8>>;
    /// The ELF file of the monitor's runtime.
    fn monitor_runtime(&mut self) -> anyhow::Result<Vec<u8>>;
    /// The ELF file of a built-in payload, such as `kernel-integrity`.
    fn payload(&mut self, name: &str) -> anyhow::Result<Vec<u8>>;
    /// The `Image`, plain or gzipped, of a series of Debian kernels such as `6.1`.
    fn debian_kernel(&mut self, series: &str) -> anyhow::Result<Vec<u8>>;
    /// Whether those kernels come with their modules.
    fn has_debian_modules(&self) -> bool {
        true
    }
    /// The folder of those modules, if there is one.
    fn debian_modules(&mut self, _series: &str) -> anyhow::Result<Option<PathBuf>> {
        Ok(None)
    }
    /// What `make` gives, which is slow, and is always the same for one `name`.
    fn cached(
        &mut self,
        _name: &str,
        make: &dyn Fn() -> anyhow::Result<Vec<u8>>,
    ) -> anyhow::Result<Vec<u8>> {
        make()
    }
    /// The device tree at `file` among those that come with a series of Debian kernels.
    fn debian_tree(&mut self, series: &str, file: &str) -> anyhow::Result<Vec<u8>> {
        anyhow::bail!("these parts do not include {file} from debian:{series}")
    }
    /// The program that `kernel = "sample:NAME"` names.
    fn sample(&mut self, name: &str) -> anyhow::Result<Vec<u8>> {
        anyhow::bail!("these parts do not include the sample {name}")
    }
    /// The flat binary of the pager's worker, for a CPU with or without the crypto extension.
    fn pager_worker(&mut self, _crypto_extension: bool) -> anyhow::Result<Vec<u8>> {
        anyhow::bail!("these parts do not include it")
    }
    /// The generated initramfs of a Linux domain.
    fn initramfs(&mut self, request: &InitramfsRequest<'_>) -> anyhow::Result<Vec<u8>>;
}

/// What a Linux domain's initramfs must do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InitramfsRequest<'a> {
    /// The domain's name.
    pub domain: &'a str,
    /// The series of its kernel, or `None` for the user's own, which Debian's modules do not fit.
    pub debian_series: Option<&'a str>,
    /// The monitors whose messages it carries.
    pub monitors: Vec<&'a str>,
    /// The modules that drive its devices, without their dependencies. Any may be built in.
    pub modules: Vec<&'a str>,
    /// If its programs are measured, the expressions for the paths that no allow-list binds.
    pub measures: Option<Vec<&'a str>>,
}

/// The kernel that `guest` runs.
pub(super) fn kernel<'a>(guest: &'a Guest, parts: &mut dyn Parts) -> Result<Cow<'a, Program>> {
    let bytes = match &guest.kernel.value {
        Kernel::File(program) => return Ok(Cow::Borrowed(program)),
        Kernel::Debian(series) => parts.debian_kernel(series),
        Kernel::Sample(name) => parts.sample(name),
        Kernel::Unbuilt => Err(anyhow::anyhow!("it was not read")),
    };
    let title = &guest.title;
    let parse = |bytes| match Program::parse(bytes) {
        Ok(program) if guest.kernel.is_linux() && !program.is_linux() => Err(error!(
            "what stands for {title} is not an arm64 Linux Image"
        )),
        Ok(program) => Ok(Cow::Owned(program)),
        Err(error) => Err(Error::from(error).context(format!("cannot run {title}"))),
    };
    let program = bytes.map_err(missing(title)).and_then(parse);
    program.map_err(|error| error.at(&guest.kernel.place))
}

/// The initramfs of `guest`, if it has one.
pub(super) fn initramfs<'a>(
    plan: &DomainPlan<'_>,
    guest: &'a Guest,
    measurement: Option<&Measurement>,
    parts: &mut dyn Parts,
) -> Result<Option<Cow<'a, [u8]>>> {
    match &guest.initramfs {
        Initramfs::None => return Ok(None),
        Initramfs::File(bytes) => return Ok(Some(bytes.into())),
        Initramfs::Generated => {}
    }
    let modules = plan.domain.all_devices().flat_map(|device| &device.modules);
    let watchdog = (plan.emulated.watchdog != 0).then_some("sbsa_gwdt");
    let allowed = measurement.iter().flat_map(|it| &it.allowed);
    let request = InitramfsRequest {
        domain: &plan.domain.name,
        debian_series: match &guest.kernel.value {
            Kernel::Debian(series) => Some(series),
            Kernel::Sample(_) | Kernel::File(_) | Kernel::Unbuilt => None,
        },
        monitors: plan.relays.clone(),
        modules: watchdog
            .into_iter()
            .chain(modules.chain(plan.modules).map(String::as_str))
            .collect(),
        measures: plan
            .measures
            .then(|| allowed.flat_map(AllowList::excludes).collect()),
    };
    let bytes = parts
        .initramfs(&request)
        .map_err(missing("the initramfs"))?;
    Ok(Some(bytes.into()))
}

/// The payload that `monitor` runs.
pub(super) fn payload<'a>(monitor: &'a Monitor, parts: &mut dyn Parts) -> Result<Cow<'a, Payload>> {
    if let Some(own) = &monitor.file {
        return Ok(Cow::Borrowed(own));
    }
    let name = &monitor.payload;
    let file = parts.payload(name).map_err(missing(name))?;
    read::payload::parse(name, &file).map(Cow::Owned)
}

/// The pager's worker for a domain with these settings.
pub(super) fn worker(paging: &Paging, parts: &mut dyn Parts) -> Result<Vec<u8>> {
    let bytes = parts.pager_worker(paging.crypto_extension);
    let bytes = bytes.map_err(missing("the pager's worker"))?;
    if !(1..=MAX_WORKER).contains(&(bytes.len() as u64)) {
        return Err(error!("the pager's worker is empty or too large"));
    }
    Ok(bytes)
}

/// Names the `part` that the caller could not supply.
pub(super) fn missing(part: &str) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| error!("cannot get {part}: {cause:#}")
}
