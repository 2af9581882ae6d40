//! A system that has passed every check that needs no firmware.

use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::board::{Board, Device};
use crate::channel::Channel;
use crate::error::{Error, Place, Result, Source, all, error};
use crate::layout::Layout;
use crate::measurement::Measurement;
use crate::paging::Paging;
use crate::payload::Payload;
use crate::policy::AccessControl;
use crate::program::Program;
use crate::{boot, cmdline, devices, read, vendor};
use bartizan_keys::trust::Trust;

/// A checked system file, with the files that it names and its place in the board's memory.
pub struct System {
    pub(crate) source: Arc<Source>,
    file: Option<PathBuf>,
    pub(crate) hardware: Hardware,
    pub(crate) domains: Vec<Domain>,
    pub(crate) channels: Vec<Channel>,
    pub(crate) access: AccessControl,
    pub(crate) trust: Trust,
    pub(crate) measurement: Option<Measurement>,
    pub(crate) layout: Layout,
    pub(crate) boot_loader: BootLoader,
}

/// What a system file says to the board's boot loader.
pub(crate) struct BootLoader {
    pub trees: vendor::Choice,
    /// Further lines for `config.txt`.
    pub config: Vec<String>,
}

/// A board, with the choices that it leaves open made.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    pub board: &'static Board,
    pub gic: u32,
    pub cores: u32,
    pub memory: u64,
}

/// A value, and where the system file gives it.
#[derive(Clone)]
pub(crate) struct Located<T> {
    pub value: T,
    pub place: Place,
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// What a domain is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It sees a small `virt` machine.
    Guest,
    /// It has the console and the board's usual devices, and its RAM is one to one.
    Base,
    /// It watches another domain.
    Monitor,
}

/// A `[domain.NAME]` or `[monitor.NAME]`.
pub struct Domain {
    /// Its name.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// The physical core of each of its virtual cores.
    pub cores: Vec<u8>,
    /// Its RAM, in bytes.
    pub memory: u64,
    /// The real devices that it owns.
    pub devices: Vec<&'static Device>,
    /// Its settings as a sandbox, if it has no cores.
    pub sandbox: Option<Sandbox>,
    /// Its settings, if it is paged.
    pub paging: Option<Paging>,
    /// Whether the base can attach to its console.
    pub attachable: bool,
    pub(crate) address: Option<Located<u64>>,
    pub(crate) restart_on_fault: bool,
    pub(crate) software: Software,
    /// Where the file gives its name.
    pub(crate) place: Place,
    /// Where the file gives its memory, or else its name.
    pub(crate) memory_place: Place,
}

/// The limits of a domain that runs only on cores that it is lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sandbox {
    /// How many virtual cores it has, and so the most cores that it can be lent.
    pub max_cores: u32,
    /// The most bytes in a program that is downloaded into it.
    pub max_download: u64,
}

pub(crate) enum Software {
    Guest(Guest),
    Monitor(Monitor),
}

/// What a `[domain.NAME]` runs.
pub(crate) struct Guest {
    pub kernel: Located<Kernel>,
    /// The kernel's name in the system file.
    pub title: String,
    pub load_address: Option<Located<u64>>,
    pub cmdline: Located<String>,
    pub initramfs: Initramfs,
}

pub(crate) enum Kernel {
    /// A series, such as `6.1`.
    Debian(String),
    /// A program that ships with Bartizan, such as `sandbox`.
    Sample(&'static str),
    File(Program),
}

pub(crate) enum Initramfs {
    None,
    Generated,
    File(Vec<u8>),
}

/// What a `[monitor.NAME]` runs.
pub struct Monitor {
    /// The payload's name, or its path as the system file gives it.
    pub payload: String,
    /// The index of the watched domain.
    pub watch: usize,
    /// The index of the domain whose agent carries its messages.
    pub relay: usize,
    /// How long it sleeps between its own checks: on average, if it is scheduled.
    pub period: Duration,
    /// If it is scheduled, the time from the end of one of the proxy's runs to the next.
    pub every: Option<Duration>,
    /// How long the payload may work on one job.
    pub time_limit: Duration,
    /// What it may see.
    pub access: Rights,
    /// Whether the watched kernel's code is write-protected.
    pub enforces: bool,
    /// The version that `pack` signs the payload as.
    pub version: u64,
    /// The payload, if the system file gives its path.
    pub(crate) file: Option<Payload>,
    /// The settings of a payload that is the user's own.
    pub(crate) settings: Vec<u8>,
    /// What the built-in payload is asked to do.
    pub(crate) rules: bartizan_kernel_map::Rules,
    /// Whether the system file leaves its amount of RAM to be worked out.
    pub(crate) has_default_memory: bool,
    /// The types and variables of the watched kernel, if the system file names a file of them.
    pub(crate) debug_info: Option<bartizan_kernel_map::DebugInfo>,
    pub(crate) payload_place: Place,
}

/// What a monitor may see of the domain that it watches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Its RAM.
    pub memory: bool,
    /// Its cores' control registers.
    pub registers: bool,
}

impl System {
    /// Reads and checks the system file at `path`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut system = Self::parse(&read::text(path)?, path)?;
        // A link, such as `/dev/stdin`, stands for the file that it leads to.
        let file = match path.is_symlink() {
            true => path.canonicalize().ok(),
            false => Some(path.to_owned()),
        };
        system.file = file.filter(|file| file.is_file());
        Ok(system)
    }

    /// Checks `text` as if it were the file at `path`, which need not exist.
    pub fn parse(text: &str, path: impl Into<PathBuf>) -> Result<Self> {
        Self::parse_among(Board::all(), text, path.into())
    }

    /// The system that a board runs when it is given none.
    pub fn default_for(board: &Board) -> Result<Self> {
        let path = format!("boards/{}/system.toml", board.name);
        Self::parse(board.default_system, path)
    }

    /// A system that tests a board's timer, GIC, cores and memory, and reports on the console.
    pub fn self_test_for(board: &Board) -> Result<Self> {
        let (name, last) = (board.name, board.cores.default - 1);
        let text = format!(
            "board = '{name}'
             domain.self-test = {{ kernel = 'sample:self-test', memory = '64MiB', cores = '0-{last}' }}"
        );
        Self::parse(&text, "self-test.toml")
    }

    pub(crate) fn parse_among(boards: &'static [Board], text: &str, path: PathBuf) -> Result<Self> {
        let text = read::normalise(text);
        let source = Arc::new(Source::new(path, text));
        let check = || {
            let (hardware, mut domains, requests, channels) = read::system(boards, &source)?;
            let _assigned = devices::assign(&hardware, &mut domains, &requests);
            let trust = read::trust(&source, &domains);
            let measurement = read::measurement(&source, &domains);
            let boot_loader = read::boot_loader(&hardware, &source);
            all!(_assigned, trust, measurement, boot_loader);
            let measurer = measurement.as_ref().and_then(|m| m.measurer(&domains));
            let layout = Layout::new(&hardware, &domains, &channels, measurement.as_ref());
            let access = read::access_control(&source, &domains, &channels, &trust, measurer);
            all!(layout, access);
            let system = Self {
                source: Arc::clone(&source),
                file: None,
                layout,
                boot_loader,
                access,
                measurement,
                trust,
                hardware,
                domains,
                channels,
            };
            boot::rehearse(&system).map(|()| system)
        };
        check().map_err(|error: Error| error.within(&source))
    }

    /// The regular file that it was loaded from, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Whether its image has [reference values](crate::Image::reference).
    pub fn has_reference(&self) -> bool {
        self.measurement.is_some()
    }

    /// The system file, and every file that it names.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.source.inputs()
    }

    /// Each series of Debian kernels that it takes a kernel or the board's device tree from.
    pub fn debian_series(&self) -> BTreeSet<&str> {
        let guests = self.domains.iter().filter_map(Domain::guest);
        let kernels = guests.filter_map(|guest| match &*guest.kernel {
            Kernel::Debian(series) => Some(series.as_str()),
            _ => None,
        });
        kernels.chain(self.tree_series()).collect()
    }

    /// Whether any domain gets the generated initramfs.
    pub fn has_generated_initramfs(&self) -> bool {
        let mut guests = self.domains.iter().filter_map(Domain::guest);
        guests.any(|guest| matches!(guest.initramfs, Initramfs::Generated))
    }

    /// Its board.
    pub fn board(&self) -> &'static Board {
        self.hardware.board
    }

    /// The board's GIC version.
    pub fn gic(&self) -> u32 {
        self.hardware.gic
    }

    /// How many cores the board has.
    pub fn cores(&self) -> u32 {
        self.hardware.cores
    }

    /// The board's RAM, in bytes.
    pub fn memory(&self) -> u64 {
        self.hardware.memory
    }

    /// Its domains in the order of the file, then its monitors. The boot image keeps this order.
    pub fn domains(&self) -> &[Domain] {
        &self.domains
    }

    /// Its channels, in the order of the file. The boot image keeps this order.
    pub fn channels(&self) -> &[Channel] {
        &self.channels
    }

    /// The base domain, if there is one.
    pub fn base(&self) -> Option<&Domain> {
        self.domains.iter().find(|domain| domain.role == Role::Base)
    }

    /// Its monitors.
    pub fn monitors(&self) -> impl Iterator<Item = &Domain> {
        self.domains.iter().filter(|d| d.role == Role::Monitor)
    }

    /// The keys that its image trusts.
    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// What it measures, if anything.
    pub fn measurement(&self) -> Option<&Measurement> {
        self.measurement.as_ref()
    }

    /// Where everything is in physical memory. Packing does not change it.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Adds `words` to the command line of the domain called `name`.
    pub fn append_cmdline(&mut self, name: &str, words: &str) -> Result<()> {
        let domain = self.domains.iter_mut().find(|domain| domain.name == name);
        let Some(Software::Guest(guest)) = domain.map(|domain| &mut domain.software) else {
            return Err(error!("the system has no domain called `{name}`"));
        };
        guest.cmdline.value = read::cmdline(&format!("{} {words}", *guest.cmdline))?;
        cmdline::check(self).map_err(|error| error.within(&self.source))
    }

    /// The core for the hypervisor's own interrupts: an idle one, or else the base's first.
    pub(crate) fn service_core(&self) -> u8 {
        let idle = |core: &u8| self.domains.iter().all(|d| !d.cores.contains(core));
        let idle = (0..self.cores() as u8).find(idle);
        idle.or_else(|| Some(self.base()?.cores[0])).unwrap_or(0)
    }
}

impl Debug for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Domain {
    /// Whether it runs Linux.
    pub fn is_linux(&self) -> bool {
        self.guest().is_some_and(|guest| guest.kernel.is_linux())
    }

    /// What it gets under QEMU in place of devices that QEMU lacks.
    pub(crate) fn stand_ins(&self) -> impl Iterator<Item = &'static Device> {
        (self.devices.iter()).filter_map(|device| device.qemu.stand_in.as_deref())
    }

    /// Its devices, and their stand-ins.
    pub(crate) fn all_devices(&self) -> impl Iterator<Item = &'static Device> {
        self.devices.iter().copied().chain(self.stand_ins())
    }

    /// How many cores it sees.
    pub fn virtual_cores(&self) -> u32 {
        let own = self.cores.len().max(1) as u32;
        self.sandbox.map_or(own, |sandbox| sandbox.max_cores)
    }

    /// Its settings as a monitor, if it is one.
    pub fn monitor(&self) -> Option<&Monitor> {
        match &self.software {
            Software::Monitor(monitor) => Some(monitor),
            Software::Guest(_) => None,
        }
    }

    pub(crate) fn guest(&self) -> Option<&Guest> {
        match &self.software {
            Software::Guest(guest) => Some(guest),
            Software::Monitor(_) => None,
        }
    }
}

impl Monitor {
    /// Its payload, unless that is `kernel-integrity`, whether built in or in a file.
    pub(crate) fn own_payload(&self) -> Option<&Payload> {
        (self.file.as_ref()).filter(|file| !file.is_kernel_integrity())
    }
}

impl Kernel {
    pub fn is_linux(&self) -> bool {
        match self {
            Self::Debian(_) => true,
            Self::Sample(_) => false,
            Self::File(program) => program.is_linux(),
        }
    }
}

/// The names of the monitors whose messages the domain at `index` carries.
pub(crate) fn relayed_by(domains: &[Domain], index: usize) -> Vec<&str> {
    let is_relayed = |domain: &&Domain| domain.monitor().is_some_and(|m| m.relay == index);
    let monitors = domains.iter().filter(is_relayed);
    monitors.map(|domain| domain.name.as_str()).collect()
}
