//! The boot image, which `pack` writes and the hypervisor reads in place.
//!
//! ```text
//! 0            the hypervisor, starting with its Header, padded with zeros to its footprint
//! footprint    the System
//! page-aligned the guests' files, which stay in RAM as the private copies that resets reload
//! size - 8     TRAILER
//! ```
//!
//! The image is an arm64 Linux `Image` as far as a boot loader can tell. A device's identity file
//! is not part of it: the boot loader passes that as the initial RAM disk.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::pager::{Local, Paging};

/// The version of this format. The hypervisor and the system in one image always agree on it.
pub const VERSION: u32 = 1;
/// Opens [`Header::magic`] and [`System::magic`].
pub const MAGIC: [u8; 8] = *b"BARTIZAN";
/// The image's last bytes, by which the hypervisor knows that it was loaded whole.
pub const TRAILER: [u8; 8] = *b"NAZITRAB";

/// The unit of mapping.
pub const PAGE: u64 = 4096;
/// Every physical and guest-physical address is below this.
pub const ADDRESS_LIMIT: u64 = 1 << 39;
/// The most domains in a system, monitors included.
pub const MAX_DOMAINS: usize = 16;
/// The most cores on a board, and so in a domain.
pub const MAX_CORES: usize = 8;
/// The most monitors in a system.
pub const MAX_MONITORS: usize = 4;
/// The most channels in a system.
pub const MAX_CHANNELS: usize = 16;
/// Every interrupt's INTID is below this.
pub const MAX_INTIDS: usize = 256;
/// The longest name of a domain, in bytes.
pub const MAX_NAME: usize = 24;
/// The longest identity file, in bytes.
pub const MAX_IDENTITY: usize = 1024;
/// The most bytes that the hypervisor's footprint may take, so that a system can be laid out
/// before the hypervisor is built.
pub const MAX_FOOTPRINT: u64 = 2 << 20;
/// Stands for "none" where a domain's index is expected.
pub const NO_DOMAIN: u32 = u32::MAX;

/// The first bytes of the hypervisor, and so of the image.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// A branch over this header.
    pub code: [u32; 2],
    /// Linux's `text_offset`.
    pub text_offset: u64,
    /// The length of the whole image. `pack` fills it in.
    pub size: u64,
    /// The rest of Linux's header.
    pub linux: [u64; 5],
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// The GIC architecture that this hypervisor drives: 2 or 3.
    pub gic_version: u32,
    /// The physical address that the image must be loaded at.
    pub address: u64,
    /// The hypervisor's size in memory, in whole pages. The [`System`] follows it.
    pub footprint: u64,
}

/// A range of addresses or offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub start: u64,
    /// The number of bytes.
    pub size: u64,
}

impl Span {
    /// The `size` bytes at `start`.
    pub const fn new(start: u64, size: u64) -> Self {
        Self { start, size }
    }

    /// One past the last byte, or `u64::MAX` if that would wrap.
    pub const fn end(self) -> u64 {
        self.start.saturating_add(self.size)
    }

    /// Whether all of `other` lies inside. A span that wraps lies inside nothing.
    pub const fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end() <= self.end() && other.end() != u64::MAX
    }

    /// Whether the two share a byte.
    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end().min(other.end())
    }
}

/// Declares a list of bounded length that is stored in place.
macro_rules! list {
    ($(#[$doc:meta])* $name:ident: [$item:ty; $capacity:expr]) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name {
            len: u64,
            items: [$item; $capacity],
        }

        impl $name {
            /// The most items that fit.
            pub const CAPACITY: usize = $capacity;

            /// Appends `item`, or returns `None` if the list is full.
            #[must_use]
            pub fn push(&mut self, item: $item) -> Option<()> {
                *self.items.get_mut(self.len as usize)? = item;
                self.len += 1;
                Some(())
            }
        }

        impl core::ops::Deref for $name {
            type Target = [$item];

            fn deref(&self) -> &[$item] {
                &self.items[..(self.len as usize).min($capacity)]
            }
        }
    };
}

list!(
    /// A system's domains. A domain's index here is its identifier.
    Domains: [Domain; MAX_DOMAINS]
);
list!(
    /// A system's channels. A channel's index here is its identifier.
    Channels: [Channel; MAX_CHANNELS]
);
list!(
    /// The physical core of each of a domain's virtual cores.
    Cores: [u8; MAX_CORES]
);
list!(
    /// Ranges of RAM.
    Banks: [Mapping; 4]
);
list!(
    /// Ranges of device registers.
    Devices: [Mapping; 24]
);
list!(
    /// Ranges of a paged domain that stay resident.
    Pins: [Mapping; 16]
);
list!(
    /// Files to copy into a domain.
    Loads: [Load; 16]
);
list!(
    /// Values to fill in at each boot.
    Fills: [Fill; 8]
);

/// Everything that the hypervisor knows about a system.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct System {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// [`VERSION`].
    pub version: u32,
    /// How many cores the hypervisor starts, from core 0 up.
    pub cores: u32,
    /// The core that serves the physical console and the hypervisor's other devices.
    pub service_core: u32,
    /// The domain that gets what is typed on the console.
    pub console_input: u32,
    /// The domains.
    pub domains: Domains,
    /// The channels.
    pub channels: Channels,
    /// Access control.
    pub policy: crate::policy::Settings,
    /// Integrity measurement.
    pub measure: crate::measure::Settings,
}

/// One [`channel`](crate::channel).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Channel {
    /// ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// Physical memory: the first end's half, then the second's.
    pub memory: Span,
    /// In two different domains.
    pub ends: [End; 2],
}

/// How a domain reaches a channel.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct End {
    /// The domain.
    pub domain: u32,
    /// Its doorbell, if it maps the memory.
    pub intid: u32,
    /// Where it finds its own half, with the other one after it. With 0 it maps nothing, and the
    /// hypervisor works this end for it, behind the port `channel.NAME`.
    pub guest: u64,
}

impl Channel {
    /// The channel's name.
    pub fn name(&self) -> &str {
        unpadded(&self.name)
    }

    /// The half that an end writes.
    pub fn half(&self, end: usize) -> Span {
        let size = self.memory.size / 2;
        Span::new(self.memory.start + end as u64 % 2 * size, size)
    }

    /// Which end is `domain`'s.
    pub fn end_of(&self, domain: usize) -> Option<usize> {
        self.ends
            .iter()
            .position(|end| end.domain as usize == domain)
    }

    /// How much an end that maps the memory adds to its [`Domain::table_bytes`].
    pub fn table_bytes(&self) -> u64 {
        (self.memory.size.div_ceil(2 << 20) + 3) * PAGE
    }
}

/// The text of a name that is padded with zeros.
pub fn unpadded(name: &[u8]) -> &str {
    let name = name.split(|&byte| byte == 0).next();
    name.and_then(|name| str::from_utf8(name).ok())
        .unwrap_or("?")
}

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
    /// After a fault the domain boots afresh. Without this it stays stopped.
    pub const RESTART_ON_FAULT: u32 = 1 << 0;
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
    /// Likewise of 64 KiB.
    pub const PAGES_64K: u32 = 1 << 9;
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
    /// Zero.
    pub reserved: u32,
    /// One bit for each of the board's bus masters that this domain owns, as the board numbers
    /// them. They are stopped before the domain's RAM is reused.
    pub bus_masters: u32,
    /// Its own cores. A domain with none is a sandbox or a scheduled monitor, and has no real devices.
    pub cores: Cores,
    /// Where virtual core 0 starts, at EL1 with its MMU off.
    pub entry: u64,
    /// What it finds in `x0`.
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
    /// Zeros unless it is a sandbox.
    pub sandbox: Sandbox,
    /// Zeros unless it is paged.
    pub paging: Paging,
}

/// What only a sandbox has.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sandbox {
    /// How many virtual cores it has, and so the most cores that it can be lent.
    pub vcpus: u32,
    /// How many of its first loads are the program, which a download replaces. The rest stay, and a
    /// download must lie below them.
    pub program_loads: u32,
    /// Physical memory for two downloads, an even number of pages: the one in use and the next.
    pub downloads: Span,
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
    /// Level-triggered.
    pub uart_intid: u32,
    /// Level-triggered.
    pub mailbox_intid: u32,
}

/// Whole pages of physical memory, as a domain sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Mapping {
    /// The guest-physical address.
    pub guest: u64,
    /// The physical range.
    pub host: Span,
}

impl Mapping {
    /// The guest-physical range.
    pub const fn guest_span(&self) -> Span {
        Span::new(self.guest, self.host.size)
    }

    /// An upper bound on the tables below the root that this mapping needs.
    fn tables(&self) -> u64 {
        const BLOCK: u64 = 2 << 20;
        let touched = |unit: u64| self.guest_span().end().div_ceil(unit) - self.guest / unit;
        let blocks_fit = self.guest % BLOCK == self.host.start % BLOCK;
        touched(1 << 30) + if blocks_fit { 2 } else { touched(BLOCK) }
    }
}

fn total(mappings: &[Mapping]) -> u64 {
    let sizes = mappings.iter().map(|mapping| mapping.host.size);
    sizes.fold(0, u64::saturating_add)
}

/// Bytes of the image that go into a domain's RAM.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Load {
    /// The guest-physical address. The whole load lies in one bank.
    pub guest: u64,
    /// Offsets from the start of the image.
    pub file: Span,
}

/// Values of [`Fill::kind`].
pub mod fill {
    /// Random bytes that no other fill or boot shares.
    pub const SEED: u64 = 1;
    /// The identity file, cut or padded with zeros to fit. Monitors only.
    pub const IDENTITY: u64 = 2;
    /// The six bytes of the board's Ethernet address. Left as loaded if the firmware gave none.
    pub const MAC_ADDRESS: u64 = 3;
    /// Turns a device tree's `status` to `fail` on the board's emulator.
    pub const FAIL_IF_EMULATED: u64 = 4;
    /// Turns a device tree's `status` to `fail` on the real board.
    pub const FAIL_IF_REAL: u64 = 5;
}

/// A value that is known only on the device.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Fill {
    /// One of [`fill`].
    pub kind: u64,
    /// Where it goes, in guest-physical addresses: at most [`MAX_IDENTITY`] bytes.
    pub guest: Span,
}

impl Domain {
    /// Tables kept in hand for splitting blocks while the domain runs.
    pub const SPARE_TABLES: u64 = 16;

    /// A domain with nothing in it.
    pub fn empty() -> Self {
        Self {
            watch: NO_DOMAIN,
            relay: NO_DOMAIN,
            ..Self::new_zeroed()
        }
    }

    /// The domain's name.
    pub fn name(&self) -> &str {
        unpadded(&self.name)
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
            0 => (self.sandbox.vcpus as usize).clamp(1, MAX_CORES),
            own => own,
        }
    }

    /// The devices that it gets on the real board, or on that board's emulator.
    pub fn fitted_devices(&self, emulated: bool) -> impl Iterator<Item = &Mapping> {
        let fitted = move |index: usize| emulated || self.stand_ins & 1 << index == 0;
        let devices = self.devices.iter().enumerate();
        devices.filter_map(move |(index, device)| fitted(index).then_some(device))
    }

    /// How large [`Domain::tables`] must be, given the domain that this one watches.
    pub fn table_bytes(&self, watched: Option<&Domain>) -> u64 {
        let count = |mappings: &[Mapping]| mappings.iter().map(Mapping::tables).sum::<u64>();
        let (root, gic_cpu) = (1, 2);
        let cores = root + gic_cpu + count(&self.ram) + count(&self.devices);
        let window = watched.map_or(0, |watched| count(&watched.ram));
        let streams = match self.flags & flag::OWNS_SMMU_STREAMS {
            0 => 0,
            _ => root + count(&self.ram),
        };
        (cores + window + streams + Self::SPARE_TABLES) * PAGE
    }
}
