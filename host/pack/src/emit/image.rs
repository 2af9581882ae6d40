//! Joins the hypervisor, the system's description and the domains' files into a boot image.

use std::borrow::Cow;
use std::path::Path;

use bartizan_abi::image::{
    self as abi, Header, Load, Loads, MAGIC, MAX_FOOTPRINT, NO_DOMAIN, PAGE, Span, TRAILER,
    VERSION, flag,
};
use bartizan_abi::measure::{self, Digest};
use bartizan_abi::policy::MAX_TABLE;
use bartizan_attestation::{AllowList, Reference};
use dtoolkit::model::DeviceTree;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::board::Board;
use crate::boot::{self, Boot, Contents, Piece};
use crate::describe::describe;
use crate::elf::Elf;
use crate::error::{Error, Result, error};
use crate::measurement::{Inventory, Measurement};
use crate::paging::Paging;
use crate::payload::Payload;
use crate::program::Program;
use crate::system::{
    Domain, Guest, Hardware, Initramfs, Kernel, Monitor, Role, Software, System, relayed_by,
};
use crate::units::{Addresses, MIB, Size};
use crate::{monitor, page_size, vendor};

/// The room that the image keeps for each paged domain's worker.
const MAX_WORKER: u64 = MIB / 4;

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

/// A boot image.
pub struct Image {
    address: u64,
    bytes: Vec<u8>,
    contents: Vec<(String, Contents)>,
    board_tree: Option<Vec<u8>>,
    reference: Option<Reference>,
    qemu_arguments: &'static [String],
}

impl Image {
    /// The file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where it is in physical memory.
    pub fn span(&self) -> Span {
        Span::new(self.address, self.bytes.len() as u64)
    }

    /// Where the files of the domain called `name` go.
    pub fn contents(&self, name: &str) -> Option<&Contents> {
        let (_, contents) = self.contents.iter().find(|(other, _)| other == name)?;
        Some(contents)
    }

    /// The device tree for the boot loader to pass, if it has none of its own.
    pub fn board_tree(&self) -> Option<&[u8]> {
        self.board_tree.as_deref()
    }

    /// What a device that boots it will list, if it measures anything.
    pub fn reference(&self) -> Option<&Reference> {
        self.reference.as_ref()
    }

    /// What its kernels need of QEMU, after [the system's arguments](System::qemu_arguments).
    pub fn qemu_arguments(&self) -> &[String] {
        self.qemu_arguments
    }

    /// Writes the file. Whatever happens, `path` holds what it held before or the whole image.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        bartizan_files::replace(path, &self.bytes, bartizan_files::SHARED)
            .map_err(|cause| error!("cannot write {}: {cause}", path.display()))
    }

    /// Adds `bytes` on a page of their own, and returns their offsets.
    fn append(&mut self, bytes: &[u8]) -> Span {
        let start = self.bytes.len().next_multiple_of(PAGE as usize);
        self.bytes.resize(start, 0);
        self.bytes.extend(bytes);
        Span::new(start as u64, bytes.len() as u64)
    }
}

impl System {
    /// Makes the boot image. The same system and parts always give the same bytes.
    pub fn pack(&self, parts: &mut dyn Parts) -> Result<Image> {
        self.assemble(parts).map_err(|e| e.within(&self.source))
    }

    fn assemble(&self, parts: &mut dyn Parts) -> Result<Image> {
        let board_tree = self.board_tree(parts)?;
        let mut inventory = Inventory::default();
        let (kernels, boots) = self.boots(parts, board_tree.as_ref(), &mut inventory)?;
        let hypervisor = parts.hypervisor(self.board(), self.gic());
        let hypervisor = hypervisor.map_err(missing("the hypervisor"))?;
        let (bytes, fixed) = flatten(&self.hardware, &hypervisor)
            .map_err(|error| error.context("the hypervisor is unusable"))?;
        let mut image = Image {
            address: self.layout.image.start,
            bytes,
            contents: Vec::new(),
            board_tree: board_tree.map(vendor::for_boot_loader),
            reference: None,
            qemu_arguments: &[],
        };

        let base = self.domains.iter().position(|d| d.role == Role::Base);
        let running = self.domains.iter().position(|d| !d.cores.is_empty());
        let mut system = abi::System {
            magic: MAGIC,
            version: VERSION,
            cores: self.cores(),
            service_core: self.service_core().into(),
            console_input: base.or(running).map_or(NO_DOMAIN, |index| index as u32),
            ..abi::System::new_zeroed()
        };
        let system_at = image.append(system.as_bytes());
        inventory.add("hypervisor", fixed);
        inventory.add("system", system_at);

        for (index, boot) in boots.into_iter().enumerate() {
            let (domain, placements) = (&self.domains[index], &self.layout.domains);
            let mut entry = describe(&self.hardware, &self.domains, placements, index)?;
            (entry.entry, entry.argument) = (boot.contents.entry, boot.argument);
            entry.flags |= if self.measures(index) {
                flag::MEASURES
            } else {
                0
            };
            let pages = kernels.get(index).and_then(|kernel| page_size::of(kernel));
            entry.flags |= page_size::flags(pages);
            if pages.is_some_and(|size| !self.board().cores.page_sizes.contains(&size)) {
                image.qemu_arguments = &self.board().qemu.every_page_size;
            }
            image.contents.push((domain.name.clone(), boot.contents));
            for &fill in &boot.fills {
                let pushed = entry.fills.push(fill);
                pushed.ok_or_else(|| too_many(domain, "values filled in at boot"))?;
            }
            if let Some(paging) = &domain.paging {
                let worker = image.append(&worker(paging, parts)?);
                inventory.add(&format!("{}/pager", domain.name), worker);
                let local = placements[index].local;
                entry.paging = paging.describe(domain, local, &kernels[index], worker)?;
            }
            let loads = boot.into_loads(&placements[index]);
            check_loads(domain, &loads)?;
            if domain.sandbox.is_some() {
                entry.sandbox.program_loads =
                    loads.iter().filter(|l| l.is_program()).count() as u32;
            }
            for load in loads {
                let (guest, file) = (load.address, image.append(&load.bytes));
                inventory.add(&format!("{}/{}", domain.name, load.label), file);
                let pushed = entry.loads.push(Load { guest, file });
                pushed.expect("the loads were counted");
            }
            system
                .domains
                .push(entry)
                .expect("the domains were counted");
        }

        for channel in self.describe_channels() {
            let pushed = system.channels.push(channel);
            pushed.expect("the channels were counted");
        }

        let table = image.append(self.policy().bytes());
        system.policy = self.access.describe(self, table);
        inventory.add("policy", table);
        if let Some(measurement) = &self.measurement {
            let allowed = image.append(&inventory.enforced(measurement));
            inventory.add("allow-list", allowed);
            system.measure = measure::Settings {
                memory: self.layout.measurements,
                items: image.append(inventory.items.as_bytes()),
                allowed,
                enforces: measurement.enforces.into(),
            };
        }

        let size = (image.bytes.len() + TRAILER.len()).next_multiple_of(PAGE as usize);
        image.bytes.resize(size - TRAILER.len(), 0);
        image.bytes.extend(TRAILER);
        image.bytes[system_at.start as usize..][..size_of_val(&system)]
            .copy_from_slice(system.as_bytes());
        let size_at = std::mem::offset_of!(Header, size);
        image.bytes[size_at..][..8].copy_from_slice(&(size as u64).to_le_bytes());

        if !self.layout.image.contains(image.span()) {
            let (size, room) = (Size(size as u64), Addresses(self.layout.image));
            return Err(
                error!("the boot image, of {size}, outgrows its memory at {room}")
                    .help("give the domains less memory, or the board more"),
            );
        }
        image.reference = (self.measurement.as_ref())
            .map(|measurement| inventory.reference(measurement, &image.bytes));
        Ok(image)
    }

    /// Whether the programs of the domain at `index` are measured.
    fn measures(&self, index: usize) -> bool {
        self.measurement
            .as_ref()
            .is_some_and(|measurement| measurement.programs == Some(index))
    }

    /// The kernel of each domain but the monitors, and the state in which each domain starts.
    fn boots(
        &self,
        parts: &mut dyn Parts,
        board_tree: Option<&DeviceTree>,
        inventory: &mut Inventory,
    ) -> Result<(Vec<Cow<'_, Program>>, Vec<Boot>)> {
        let mut kernels = Vec::new();
        let mut boots = Vec::new();
        for (index, domain) in self.domains.iter().enumerate() {
            boots.push(match &domain.software {
                Software::Guest(guest) => {
                    kernels.push(kernel(guest, parts)?);
                    let initramfs = self.initramfs(index, guest, parts)?;
                    if let Some(initramfs) = initramfs.as_ref().filter(|_| self.measures(index)) {
                        inventory.carry(initramfs).map_err(|cause| {
                            error!("cannot list the programs in the initramfs of `{}`: {cause}", domain.name)
                                .help("make it again, as `newc` cpio, plain or compressed by gzip, zstd, `xz --check=crc32` or `lz4 -l`")
                        })?;
                    }
                    boot::guest(
                        self,
                        index,
                        guest,
                        &kernels[index],
                        initramfs.as_deref(),
                        board_tree,
                    )?
                }
                // Monitors come last, so the watched domain's kernel is here already.
                Software::Monitor(settings) => {
                    let watched = &kernels[settings.watch];
                    let briefing = monitor::brief(self, domain, settings, watched, parts.has_debian_modules())?;
                    let runtime = parts.monitor_runtime();
                    let runtime = runtime.map_err(missing("the monitor's runtime"))?;
                    let payload = payload(settings, parts)?.seal(settings.version, &self.trust);
                    let payload = payload.map_err(|error| error.at(&settings.payload_place))?;
                    monitor::boot(briefing, &monitor::runtime(&runtime)?, &payload)
                }
            });
        }
        Ok((kernels, boots))
    }

    fn initramfs<'a>(
        &self,
        index: usize,
        guest: &'a Guest,
        parts: &mut dyn Parts,
    ) -> Result<Option<Cow<'a, [u8]>>> {
        let domain = &self.domains[index];
        let modules = domain.all_devices().flat_map(|device| &device.modules);
        let allowed = self
            .measurement
            .iter()
            .flat_map(|measurement| &measurement.allowed);
        let request = InitramfsRequest {
            domain: &domain.name,
            debian_series: match &guest.kernel.value {
                Kernel::Debian(series) => Some(series),
                Kernel::Sample(_) | Kernel::File(_) => None,
            },
            monitors: relayed_by(&self.domains, index),
            modules: modules.map(String::as_str).collect(),
            measures: self
                .measures(index)
                .then(|| allowed.flat_map(AllowList::excludes).collect()),
        };
        Ok(match &guest.initramfs {
            Initramfs::None => None,
            Initramfs::File(bytes) => Some(bytes.into()),
            Initramfs::Generated => {
                let bytes = parts.initramfs(&request);
                Some(bytes.map_err(missing("the initramfs"))?.into())
            }
        })
    }
}

pub(crate) fn kernel<'a>(guest: &'a Guest, parts: &mut dyn Parts) -> Result<Cow<'a, Program>> {
    let bytes = match &guest.kernel.value {
        Kernel::File(program) => return Ok(Cow::Borrowed(program)),
        Kernel::Debian(series) => parts.debian_kernel(series),
        Kernel::Sample(name) => parts.sample(name),
    };
    let title = &guest.title;
    let fetch = || match Program::parse(bytes.map_err(missing(title))?) {
        Ok(program) if guest.kernel.is_linux() && !program.is_linux() => Err(error!(
            "what stands for {title} is not an arm64 Linux Image"
        )),
        Ok(program) => Ok(Cow::Owned(program)),
        Err(error) => Err(Error::from(error).context(format!("cannot run {title}"))),
    };
    fetch().map_err(|error| error.at(&guest.kernel.place))
}

fn payload<'a>(settings: &'a Monitor, parts: &mut dyn Parts) -> Result<Cow<'a, Payload>> {
    if let Some(own) = &settings.file {
        return Ok(Cow::Borrowed(own));
    }
    let name = &settings.payload;
    let file = parts.payload(name).map_err(missing(name))?;
    Payload::parse(name, &file).map(Cow::Owned)
}

fn worker(paging: &Paging, parts: &mut dyn Parts) -> Result<Vec<u8>> {
    let bytes = parts.pager_worker(paging.crypto_extension);
    let bytes = bytes.map_err(missing("the pager's worker"))?;
    match (1..=MAX_WORKER).contains(&(bytes.len() as u64)) {
        true => Ok(bytes),
        false => Err(error!("the pager's worker is empty or too large")),
    }
}

pub(crate) fn missing(part: &str) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| error!("cannot get {part}: {cause:#}")
}

pub(crate) fn too_many(domain: &Domain, what: &str) -> Error {
    error!(
        "`{}` has more {what} than a boot image can hold",
        domain.name
    )
    .at(&domain.place)
}

pub(crate) fn check_loads(domain: &Domain, loads: &[Piece]) -> Result<()> {
    match loads.len() <= Loads::CAPACITY {
        true => Ok(()),
        false => Err(too_many(domain, "scattered segments")),
    }
}

/// The hypervisor as it lies in memory, once it is known to be the right one, and the part of it
/// that never changes: its code and constants.
fn flatten(hardware: &Hardware, file: &[u8]) -> Result<(Vec<u8>, Span)> {
    let elf = Elf::parse(file)?;
    let header = Header::read_from_prefix(&elf.segments[0].bytes).ok();
    let Some((header, _)) = header.filter(|(header, _)| header.magic == MAGIC) else {
        return Err(error!("it does not start with Bartizan's header"));
    };
    let (address, extent) = (hardware.board.firmware.address, elf.extent());
    if header.version != VERSION {
        let version = header.version;
        return Err(error!(
            "it reads version {version} of the boot image, not {VERSION}"
        ));
    }
    if header.gic_version != hardware.gic {
        return Err(error!(
            "it drives a GICv{}, not a GICv{}",
            header.gic_version, hardware.gic
        ));
    }
    if header.address != address || extent.start != address {
        return Err(error!(
            "it is not linked at {address:#x}, as {} needs",
            hardware.board.name
        ));
    }
    let footprint = header.footprint;
    if !(extent.size..=MAX_FOOTPRINT).contains(&footprint) || !footprint.is_multiple_of(PAGE) {
        let (size, max) = (extent.size, MAX_FOOTPRINT);
        return Err(error!(
            "its footprint, {footprint:#x}, is not whole pages from {size:#x} to {max:#x}"
        ));
    }

    let mut bytes = vec![0; footprint as usize];
    for segment in &elf.segments {
        let offset = (segment.memory.start - address) as usize;
        bytes[offset..][..segment.bytes.len()].copy_from_slice(&segment.bytes);
    }
    let constants = elf
        .sections
        .iter()
        .find(|section| section.name == ".rodata");
    let end = constants
        .map_or(elf.segments[0].memory, |section| section.loaded)
        .end();
    Ok((bytes, Span::new(0, end - address)))
}

/// How much room to keep for the image, counting generously for parts that are not yet known.
pub(crate) fn estimate(domains: &[Domain], measurement: Option<&Measurement>) -> u64 {
    const DEBIAN_KERNEL: u64 = 48 * MIB;
    const GENERATED_INITRAMFS: u64 = 12 * MIB;
    const SAMPLE: u64 = MIB;
    const MONITOR: u64 = 3 * MIB;
    /// A device tree, and the padding around and between loads.
    const OVERHEAD: u64 = MIB / 4;

    let files = |guest: &Guest| {
        let kernel = match &guest.kernel.value {
            Kernel::Debian(_) => DEBIAN_KERNEL,
            Kernel::Sample(_) => SAMPLE,
            Kernel::File(program) => program.file_size(),
        };
        let initramfs = match &guest.initramfs {
            Initramfs::None => 0,
            Initramfs::Generated => GENERATED_INITRAMFS,
            Initramfs::File(bytes) => bytes.len() as u64,
        };
        kernel + initramfs + OVERHEAD
    };
    let files: u64 = domains
        .iter()
        .map(|d| d.guest().map_or(MONITOR, files) + d.paging.as_ref().map_or(0, |_| MAX_WORKER))
        .sum();
    let enforced = measurement
        .filter(|m| m.enforces)
        .and_then(|m| m.allowed.as_ref());
    let allowed = enforced.map_or(0, |list| list.digests.len() * size_of::<Digest>());
    (MAX_FOOTPRINT + (size_of::<abi::System>() + MAX_TABLE + allowed) as u64 + files)
        .next_multiple_of(2 * MIB)
}
