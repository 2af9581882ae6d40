//! One domain, as the boot image describes it.
//!
//! The methods here do arithmetic on the fields, for `pack` and the hypervisor alike. They do not
//! check that a domain makes sense: the hypervisor validates the whole system before it uses any of it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::mapping::{Banks, Devices, Fills, Loads, total};
use super::pager::{Local, Paging};
use super::wiring::Wiring;
use crate::base::list::list;
use crate::base::{MAX_CORES, MAX_INTIDS, MAX_NAME, PAGE, Span, unpadded};

/// Stands for "none" where a domain's index is expected.
pub const NO_DOMAIN: u32 = u32::MAX;

list!(
    /// The physical core of each of a domain's virtual cores.
    Cores: [u8; MAX_CORES]
);

/// Values of [`Domain::role`].
pub mod role {
    /// An ordinary domain.
    pub const GUEST: u32 = 0;
    /// The domain whose console is untagged and whose powering off ends the run.
    pub const BASE: u32 = 1;
    /// A domain that reads [`Domain::watch`](super::Domain::watch). It is never restarted, since
    /// that would lose its verdict.
    pub const MONITOR: u32 = 2;
}

/// Bits of [`Domain::flags`].
pub mod flag {
    /// The devices behind the board's SMMU reach this domain's RAM, and nothing else.
    pub const OWNS_SMMU_STREAMS: u32 = 1 << 1;
    /// The base can read and type on this domain's console, through the port `console.NAME`.
    pub const ATTACHABLE: u32 = 1 << 2;
    /// The base can read and write this paged domain's store, at its physical addresses.
    pub const EXPOSE_STORE: u32 = 1 << 3;
    /// This monitor has the watched domain's RAM at [`WATCH_WINDOW`](crate::machine::WATCH_WINDOW).
    pub const READS_MEMORY: u32 = 1 << 4;
    /// This monitor can sample the watched domain's control registers.
    pub const READS_REGISTERS: u32 = 1 << 5;
    /// This monitor can have the watched domain's code write-protected.
    pub const ENFORCES: u32 = 1 << 6;
    /// This domain has the [measurer's port](crate::measure::PORT).
    pub const MEASURES: u32 = 1 << 7;
    /// This domain's kernel runs only on cores that have pages of 16 KiB.
    pub const PAGES_16K: u32 = 1 << 8;
    /// This domain's kernel runs only on cores that have pages of 64 KiB.
    pub const PAGES_64K: u32 = 1 << 9;
    /// This domain takes an access outside itself as an abort of its own, and does not fault.
    pub const STRAYS_ABORT: u32 = 1 << 16;
    /// The base can restart this domain, though it is no sandbox.
    pub const RESTARTABLE: u32 = 1 << 17;
    /// This domain takes other domains' signals one at a time, and waits for none of their locks.
    pub const REAL_TIME: u32 = 1 << 18;
}

/// One domain.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Domain {
    /// ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// One of [`role`].
    pub role: u32,
    /// Any of [`flag`].
    pub flags: u32,
    /// For a monitor, the domain that it watches; otherwise [`NO_DOMAIN`].
    pub watch: u32,
    /// For a monitor, the domain that has its mailbox's other end; otherwise [`NO_DOMAIN`].
    pub relay: u32,
    /// One bit for each of [`Domain::devices`] that is not mapped, and is reached only through the
    /// board's filter for it.
    pub filtered: u32,
    /// One bit for each of the board's bus masters that this domain owns, as the board numbers
    /// them. They are stopped before the domain's RAM is reused.
    pub bus_masters: u32,
    /// Its own cores. A domain with none is a sandbox or a scheduled monitor, and has no real devices.
    pub cores: Cores,
    /// Where virtual core 0 starts, at EL1 with its MMU off.
    pub entry: u64,
    /// What virtual core 0 finds in `x0`.
    pub argument: u64,
    /// Its RAM, which is zeroed before each boot.
    pub ram: Banks,
    /// Real devices.
    pub devices: Devices,
    /// One bit for each of [`Domain::devices`] that replaces something which the board's emulator
    /// lacks. The real board withholds these.
    pub stand_ins: u64,
    /// One bit for each real shared interrupt, which keeps its INTID in the domain.
    pub interrupts: [u64; MAX_INTIDS / 64],
    /// Where its emulated devices are.
    pub emulated: Emulated,
    /// Copied in after the RAM is zeroed.
    pub loads: Loads,
    /// Written after the loads.
    pub fills: Fills,
    /// Physical memory for its translation tables: at least [`Domain::table_bytes`].
    pub tables: Span,
    /// For a sandbox, how many virtual cores it has, and so the most cores that it can be lent.
    pub max_cores: u32,
    /// Other domains' signals get one part in so many of each of its cores' time.
    pub signal_share: u32,
    /// Zeros unless its program can be replaced.
    pub downloads: Downloads,
    /// What is done when it fails.
    pub supervision: Supervision,
    /// Zeros unless it is paged.
    pub paging: Paging,
    /// Zeros unless it is a monitor that [enforces](crate::call::ENFORCE).
    pub protection: Protection,
    /// Its pins, and its shared devices.
    pub wiring: Wiring,
}

/// What the hypervisor needs of a monitor's [`integrity`](crate::integrity) settings to write-protect
/// the watched kernel.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Protection {
    /// Where the monitor finds those settings.
    pub settings: Span,
    /// The pages to protect, in the watched domain.
    pub pages: Span,
    /// The [`Site`](crate::integrity::Site)s, as offsets from the start of the image.
    pub sites: Span,
    /// As in the [`PatchTable`](crate::integrity::PatchTable).
    pub tracers: [i64; 4],
    /// Likewise.
    pub code_size: u32,
    /// Likewise, as 1 or 0.
    pub direct_calls: u16,
    /// A bit for each [`Feature`](crate::integrity::Feature) that is not forbidden.
    pub features: u16,
}

/// How a program is replaced: a sandbox's as the base likes, and another domain's by a signed one.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Downloads {
    /// Physical memory for two downloads, an even number of pages: the one in use and the next.
    pub store: Span,
    /// How many of its first loads are the program, which a download replaces. The rest stay, and a
    /// download must lie below them.
    pub program_loads: u64,
    /// The version of the boot image's program, or 0 if no signed one can replace it.
    pub version: u64,
    /// What a signed program has to have as its [`layout`](crate::program::Manifest::layout).
    pub layout: [u8; 32],
}

/// A domain's watchdog and its restarts. Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Supervision {
    /// The longest time between two feeds of its watchdog, or 0 if it has none.
    pub watchdog_ms: u32,
    /// The longest time from its start to the first.
    pub boot_ms: u32,
    /// After so many restarts in a row, a failure stops it. With 0, the first failure does.
    pub max_restarts: u32,
    /// The wait before the second of those. The first has none, and each later one twice the last's.
    pub delay_ms: u32,
    /// No wait is longer.
    pub max_delay_ms: u32,
    /// A boot that lasts so long ends the row.
    pub stable_ms: u32,
}

impl Supervision {
    /// The wait before a restart that follows `earlier` ones in a row.
    pub fn delay(&self, earlier: u32) -> u64 {
        let doubled = |times: u32| u64::from(self.delay_ms) << times.min(u32::BITS);
        earlier
            .checked_sub(1)
            .map_or(0, doubled)
            .min(self.max_delay_ms.into())
    }
}

/// The guest-physical addresses and INTIDs of a domain's emulated devices.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Emulated {
    /// The distributor: one page with GICv2, 64 KiB with GICv3.
    pub gic_distributor: u64,
    /// With GICv2 the CPU interface's two pages; with GICv3 the first redistributor.
    pub gic_cpu: u64,
    /// The PL011's page.
    pub uart: u64,
    /// The page of a DMA-coherent virtio-mmio console, or 0 for none. Its ports are `monitor.NAME` for
    /// each monitor that it relays, `control`, and any for channels and consoles.
    pub mailbox: u64,
    /// The two pages of the watchdog, or 0 for none: its refresh frame, then its control frame.
    pub watchdog: u64,
    /// The PL011's interrupt, which is level-triggered.
    pub uart_intid: u32,
    /// The virtio console's interrupt, which is level-triggered.
    pub mailbox_intid: u32,
}

impl Domain {
    /// Tables kept in hand for splitting blocks while the domain runs.
    pub const SPARE_TABLES: u64 = 16;

    /// The domain's name.
    pub fn name(&self) -> &str {
        unpadded(&self.name)
    }

    /// How many tables its stage 2 keeps in hand. No table is given back, and the page of a
    /// measurer's hooks may lie in another block at each boot.
    pub fn spare_tables(&self) -> u64 {
        let blocks = self.memory().div_ceil(512 * PAGE);
        let measures = self.flags & flag::MEASURES != 0;
        Self::SPARE_TABLES
            + if measures {
                blocks + blocks.div_ceil(512)
            } else {
                0
            }
    }

    /// Whether it runs only on cores that it is lent.
    pub fn is_sandbox(&self) -> bool {
        self.cores.is_empty() && self.role != role::MONITOR
    }

    /// Whether it is a monitor that runs only on cores that it borrows.
    pub fn is_scheduled(&self) -> bool {
        self.cores.is_empty() && self.role == role::MONITOR
    }

    /// Whether its RAM is only a store for its pages.
    pub fn is_paged(&self) -> bool {
        self.paging.local.size != 0
    }

    /// How many bytes of RAM it has.
    pub fn memory(&self) -> u64 {
        total(&self.ram)
    }

    /// The parts of its local memory, if it is paged.
    pub fn local(&self) -> Local {
        let frames = self.paging.frames.saturating_mul(PAGE);
        let pool = frames.saturating_add(total(&self.paging.pins));
        Local::new(self.paging.local.start, self.memory(), pool)
    }

    /// How many virtual cores it has.
    pub fn vcpus(&self) -> usize {
        match self.cores.len() {
            0 => (self.max_cores as usize).clamp(1, MAX_CORES),
            own => own,
        }
    }
}
