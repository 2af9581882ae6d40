//! A platform in memory, with a GICv2. It records what is done to it as [`Event`]s, and its guests
//! follow a script of [`Step`]s. Its time moves only when a test moves it.

mod gic;
mod guest;
mod memory;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use bartizan_abi::call::ControlRegisters;
use bartizan_abi::image::{MAX_CORES, Span};
use bartizan_abi::pager::worker::INTACT;
use bartizan_domain_scaler::Start;
use bartizan_havc::Bank;
use bartizan_interleave::Snapshot;
use bartizan_interleave::thread::{self, Access};
use zerocopy::FromZeros;

pub use self::guest::*;
pub use self::memory::*;
use super::racing;
use super::system::ALL_RAM;
use crate::config::validate::{Extent, Validated};
use crate::ids::{CoreId, DomainId, GuestAddr, PhysAddr, VcpuId};
use crate::memory::PhysicalMemory;
use crate::platform::features::IdRegisters;
use crate::platform::gic::{Controller, InterfaceState, Priority};
use crate::platform::syndrome::{Encoding, Syndrome, class};
use crate::platform::*;
use crate::vgic::{Change, Entry, Gic, Intid, ListRegisters, Maintenance, Version};

pub const SERIAL_INTID: Intid = Intid(33);
pub const SMMU_INTID: Intid = Intid(106);

/// Something that was done to the hardware.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Kick(usize),
    Sleep,
    InvalidatePage(u64),
    InvalidateAll,
    InvalidateIcache,
    Zero(Span),
    Flush(Span),
    StopBusMasters(u32),
    FeedWatchdog,
    PriorityMask(Priority),
    /// A physical interrupt was made pending.
    Pend(Intid),
    /// A worker ran, with these first registers.
    Worker(Vec<u64>),
}

#[derive(Default)]
pub struct Hardware {
    /// The core that is running.
    pub core: usize,
    /// In microseconds.
    pub ticks: u64,
    pub timers: [u64; MAX_CORES],
    pub pending: [VecDeque<u32>; MAX_CORES],
    /// What the running guest does next.
    pub script: VecDeque<Step>,
    /// Its registers each time that it was entered.
    pub entries: Vec<FakeContext>,
    /// How the worker's next runs end. After these it finds every page intact.
    pub worker_exits: VecDeque<WorkerExit>,
    pub typed: VecDeque<u8>,
    pub sent: Vec<u8>,
    pub blocked_dma: Option<(u32, GuestAddr)>,
    /// An SError that is pending.
    pub system_error: Option<Syndrome>,
    /// The addresses of all that the hypervisor keeps outside the fake's RAM.
    pub own: Vec<Range<usize>>,
    lists: [[u64; 4]; MAX_CORES],
    fault_address: u64,
    events: Vec<Event>,
    ram: Vec<u8>,
}

impl Hardware {
    /// Returns to the state that it has while no guest is loaded, with these interrupts `pending`.
    pub fn restart(&mut self, pending: [VecDeque<u32>; MAX_CORES]) {
        self.pending = pending;
        self.lists = Default::default();
        self.events.clear();
    }
}

thread_local!(static HARDWARE: RefCell<Hardware> = RefCell::default());

pub fn hardware<T>(work: impl FnOnce(&mut Hardware) -> T) -> T {
    HARDWARE.with_borrow_mut(|hardware| {
        hardware.core = thread::number().unwrap_or(hardware.core);
        work(hardware)
    })
}

/// Where a span of the fake's RAM is in the host's.
pub fn host_addresses(span: Span) -> Range<usize> {
    hardware(|hardware| {
        if hardware.ram.is_empty() {
            hardware.ram = vec![0; ALL_RAM.size as usize];
        }
        let start = hardware.ram.as_mut_ptr().expose_provenance() + span.start as usize;
        start..start + span.size as usize
    })
}

/// Notes that `value` is part of the hypervisor's state.
pub fn note_as_own<T: ?Sized>(value: &T) {
    hardware(|hardware| hardware.own.push(Snapshot::addresses(value)));
}

pub fn take_events() -> Vec<Event> {
    hardware(|hardware| hardware.events.split_off(0))
}

fn record(event: Event) {
    hardware(|hardware| hardware.events.push(event));
}

/// The platform, and each of its devices.
#[derive(Clone, Copy)]
pub struct Fake;

impl Platform for Fake {
    type Cpu = Self;
    type Context = FakeContext;
    type Worker = FakeWorker;
    type Ram = FakeRam;
    type Gic = Self;
    type Serial = Self;
    type Smmu = Self;
    type Filters = ();
    type Shared = ();

    const GIC: &Self = &Self;
    const SERIAL: Self = Self;
    const SMMU: Option<Self> = Some(Self);
    const STRESS_PERIOD: Option<u64> = None;

    fn stop_bus_masters(masters: u32, _: impl FnMut()) {
        record(Event::StopBusMasters(masters));
    }

    fn feed_watchdog() {
        record(Event::FeedWatchdog);
    }

    fn power_off() -> ! {
        panic!("the board is off");
    }
}

impl Processor for Fake {
    fn id() -> Option<CoreId> {
        CoreId::new(hardware(|hardware| hardware.core))
    }

    fn configure(_: &IdRegisters) {}

    fn sleep() {
        racing::sleep();
        record(Event::Sleep);
    }

    fn is_interrupted() -> bool {
        false
    }

    fn relax() {
        thread::relax();
    }

    fn complete_writes() {}

    fn has_crashed() -> bool {
        false
    }
}

impl crate::platform::Sha256Vectors for Fake {
    fn compress_with_extension(state: &mut [u32; 8], blocks: &[[u8; 64]]) -> bool {
        sha2::block_api::compress256(state, blocks);
        true
    }

    fn compress_quarters(states: &mut [[u32; 4]; 8], blocks: &[[u8; 64]]) {
        let quarter = blocks.len() / 4;
        for lane in 0..4 {
            let mut state = states.map(|words| words[lane]);
            Self::compress_with_extension(&mut state, &blocks[lane * quarter..][..quarter]);
            for (words, word) in states.iter_mut().zip(state) {
                words[lane] = word;
            }
        }
    }
}

impl Clock for Fake {
    fn ticks() -> u64 {
        racing::ticks().unwrap_or_else(|| hardware(|hardware| hardware.ticks))
    }

    fn frequency() -> u64 {
        1_000_000
    }

    fn set_timer(deadline: u64) {
        racing::set_timer(deadline);
        hardware(|hardware| hardware.timers[hardware.core] = deadline);
    }
}

impl Tlb for Fake {
    fn use_stage2(domain: DomainId, _: PhysAddr) {
        racing::use_stage2(domain.index());
    }

    fn invalidate_page(_: DomainId, address: u64) {
        record(Event::InvalidatePage(address));
    }

    fn invalidate_all() {
        record(Event::InvalidateAll);
    }

    fn invalidate_page_locally(address: u64) {
        record(Event::InvalidatePage(address));
    }

    fn invalidate_icache_locally() {
        record(Event::InvalidateIcache);
    }
}

/// A guest's MMU is off, and its VBAR_EL1 is 0x100 plus the number of the core that it is loaded on.
impl LoadedGuest for Fake {
    fn unmapped_address() -> GuestAddr {
        GuestAddr(hardware(|hardware| hardware.fault_address))
    }

    fn abort_address(_: Syndrome) -> Option<GuestAddr> {
        Some(Self::unmapped_address())
    }

    fn translate(address: u64) -> Option<GuestAddr> {
        Some(GuestAddr(address))
    }

    fn loaded_controls() -> ControlRegisters {
        ControlRegisters {
            vbar: 0x100 + hardware(|hardware| hardware.core) as u64,
            ..ControlRegisters::default()
        }
    }

    fn take_system_error() -> Option<Syndrome> {
        hardware(|hardware| hardware.system_error.take())
    }
}

impl SerialPort for Fake {
    fn intid(&self) -> Intid {
        SERIAL_INTID
    }

    fn try_send(&self, byte: u8) -> bool {
        hardware(|hardware| hardware.sent.push(byte));
        true
    }

    fn receive(&self) -> Option<u8> {
        hardware(|hardware| hardware.typed.pop_front())
    }

    fn listen(&self, _: bool) {}
}

impl Iommu for Fake {
    fn event_intid(&self) -> Intid {
        SMMU_INTID
    }

    fn take_blocked(&self) -> Option<(u32, GuestAddr)> {
        hardware(|hardware| hardware.blocked_dma.take())
    }
}
