//! A platform in memory, with a GICv2. It records what is done to it as [`Event`]s, and its guests
//! follow a script of [`Step`]s. Its time moves only when a test moves it.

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

/// One exit of a guest's.
#[derive(Clone)]
pub enum Step {
    /// It sets its registers from `x0` up, and traps at an address.
    Trap(Syndrome, Vec<u64>, u64),
    /// It is interrupted by whatever is pending on its core.
    Interrupt,
}

impl Step {
    /// Sets the registers as a trap leaves them.
    pub fn prepare(self, context: &mut FakeContext) -> Syndrome {
        let Self::Trap(syndrome, registers, address) = self else {
            panic!("it is no trap");
        };
        context.x[..registers.len()].copy_from_slice(&registers);
        hardware(|hardware| hardware.fault_address = address);
        syndrome
    }
}

/// The syndrome of a 32-bit instruction.
pub fn syndrome(class: u64, details: u64) -> Syndrome {
    Syndrome(class << 26 | 1 << 25 | details)
}

pub fn hvc(function: u32, arguments: &[u64]) -> Step {
    let registers = [&[function.into()], arguments].concat();
    Step::Trap(syndrome(class::HVC, 0), registers, 0)
}

/// ISV, a word in `w0`, and a translation fault.
const WORD_ACCESS: u64 = 1 << 24 | 2 << 22 | 0b111;

/// `ldr w0` from an address that is not mapped.
pub fn load(address: u64) -> Step {
    Step::Trap(syndrome(class::DATA_ABORT, WORD_ACCESS), vec![], address)
}

/// `str w0`, likewise.
pub fn store(address: u64, value: u32) -> Step {
    let write = syndrome(class::DATA_ABORT, WORD_ACCESS | 1 << 6);
    Step::Trap(write, vec![value.into()], address)
}

/// `str w0` to a page that is read-only.
pub fn refused_store(address: u64, value: u32) -> Step {
    let write = syndrome(class::DATA_ABORT, WORD_ACCESS | 1 << 6 | 0b1000);
    Step::Trap(write, vec![value.into()], address)
}

#[derive(Clone, Default)]
pub struct FakeContext {
    x: [u64; 32],
    pc: u64,
    /// How many undefined instructions it has been told of.
    pub undefined: u32,
    /// The interrupts that were listed as pending when it was last entered.
    pub interrupts: heapless::Vec<u8, 4>,
    debug: u64,
}

impl Registers for FakeContext {
    fn get(&self, index: usize) -> u64 {
        self.x[index]
    }

    fn set(&mut self, index: usize, value: u64) {
        self.x[index] = value;
        self.x[31] = 0;
    }

    fn pc(&self) -> u64 {
        self.pc
    }

    fn set_pc(&mut self, pc: u64) {
        self.pc = pc;
    }

    fn skip(&mut self, syndrome: Syndrome) {
        self.pc += syndrome.length();
    }
}

impl Context for FakeContext {
    fn reset(&mut self, start: Start) {
        *self = Self::default();
        self.pc = start.entry;
        self.x[0] = start.argument;
    }

    fn load(&self, vcpu: VcpuId, _: &IdRegisters) {
        racing::set_vcpu(Some(vcpu.index()));
    }

    fn save(&mut self) {
        racing::set_vcpu(None);
    }

    /// Once it is saved, its VBAR_EL1 is its PC.
    fn controls(&self) -> ControlRegisters {
        ControlRegisters {
            vbar: self.pc,
            ..ControlRegisters::default()
        }
    }

    fn run(&mut self, lists: &ListRegisters) -> Exit {
        const CPU_OFF: u32 = 0x8400_0002;
        assert!(lists.is_filled());
        if let Some(core) = thread::number() {
            return racing::run(core, self);
        }
        let listed = (0..4).map(|slot| Fake.read_list(slot));
        self.interrupts = listed
            .filter(|entry| entry.pending)
            .map(|entry| entry.intid.0)
            .collect();
        hardware(|hardware| hardware.entries.push(self.clone()));
        match hardware(|hardware| hardware.script.pop_front()) {
            Some(Step::Interrupt) => Exit::Interrupt(Fake.acknowledge()),
            step => Exit::Trap(step.unwrap_or(hvc(CPU_OFF, &[])).prepare(self)),
        }
    }

    /// It is at EL0 while its `x30` is 1.
    fn is_privileged(&self) -> bool {
        self.x[30] != 1
    }

    fn raise(&mut self, syndrome: Syndrome, _: &IdRegisters) {
        self.undefined += u32::from(syndrome == Syndrome::UNDEFINED);
    }

    fn is_at_vector(&self) -> bool {
        false
    }

    fn use_pmu(&mut self) -> bool {
        true
    }

    fn snapshot(&self) -> bartizan_abi::supervision::Registers {
        std::array::from_fn(|index| *self.x[..31].get(index).unwrap_or(&self.pc))
    }

    fn read_debug(&mut self, _: Encoding) -> u64 {
        self.debug
    }

    fn write_debug(&mut self, _: Encoding, value: u64, _: &IdRegisters) {
        self.debug = value;
    }
}

/// It copies nothing.
#[derive(Default)]
pub struct FakeWorker(Vec<u64>);

impl Worker<FakeContext> for FakeWorker {
    fn new(_: DomainId, _: PhysAddr, arguments: [u64; 5]) -> Self {
        Self(arguments.into())
    }

    fn set_arguments(&mut self, values: &[u64]) {
        self.0 = values.into();
    }

    fn run(&mut self, _: Option<&FakeContext>, _: &ListRegisters) -> WorkerExit {
        record(Event::Worker(self.0.clone()));
        hardware(|hardware| hardware.worker_exits.pop_front()).unwrap_or(WorkerExit::Ready(INTACT))
    }
}

pub struct FakeMemory(pub Validated<'static>);

impl SystemMemory for FakeMemory {
    type Ram = FakeRam;

    fn domain(&self, id: DomainId) -> FakeRam {
        FakeRam::private(self.0.domain(id))
    }

    fn channel(&self, index: usize) -> FakeRam {
        FakeRam {
            extent: self.0.channel(index),
            is_shared: true,
        }
    }

    fn measurements(&self) -> FakeRam {
        FakeRam::private(self.0.measurements())
    }

    fn table_pool(&self, id: DomainId) -> &'static [AtomicU64] {
        let words = self.0.system().domains[id.index()].tables.size / 8;
        let pool = Vec::from_iter((0..words).map(|_| AtomicU64::new(0))).leak();
        note_as_own(pool);
        pool
    }

    fn pager_entries(&mut self, id: DomainId) -> &'static mut [u8] {
        let words = self.0.system().domains[id.index()].local().entries.size / 8;
        zerocopy::IntoBytes::as_mut_bytes(vec![0u64; words as usize].leak())
    }

    fn policy_banks(&mut self) -> Option<&'static mut [Bank; 2]> {
        let banks = Vec::from_iter((0..2).map(|_| Bank::new_zeroed())).leak();
        note_as_own(banks);
        banks.first_chunk_mut()
    }
}

/// Like the real one, it panics outside its owner's extent.
pub struct FakeRam {
    extent: Extent<'static>,
    /// It is a channel's, whose other end runs on another core.
    is_shared: bool,
}

impl FakeRam {
    fn private(extent: Extent<'static>) -> Self {
        Self {
            extent,
            is_shared: false,
        }
    }

    fn with(&self, span: Span, access: Access, work: impl FnOnce(&mut [u8])) {
        assert!(self.extent.contains(span), "{span:x?}");
        let addresses = host_addresses(span);
        match span.size {
            _ if !self.is_shared => {}
            // The real one copies an aligned word with one access.
            4 if span.start.is_multiple_of(4) => thread::step(addresses.start, access, Relaxed),
            _ => thread::data(addresses, access),
        }
        hardware(|hardware| work(&mut hardware.ram[span.start as usize..span.end() as usize]));
    }
}

impl PhysicalMemory for FakeRam {
    fn read(&self, from: PhysAddr, into: &mut [u8]) {
        self.with(
            Span::new(from.0, into.len() as u64),
            Access::Load,
            |bytes| into.copy_from_slice(bytes),
        );
    }

    fn write(&self, to: PhysAddr, bytes: &[u8]) {
        self.with(Span::new(to.0, bytes.len() as u64), Access::Store, |into| {
            into.copy_from_slice(bytes)
        });
    }

    fn zero(&self, pages: Span) {
        racing::scrub(pages);
        self.with(pages, Access::Store, |bytes| bytes.fill(0));
        record(Event::Zero(pages));
    }

    fn flush(&self, span: Span) {
        record(Event::Flush(span));
    }
}

/// No guest acknowledges an interrupt, so a list register holds only a number that is pending.
impl Gic for Fake {
    const VERSION: Version = Version::V2;

    fn change(&self, _: CoreId, bank: usize, mask: u32, change: Change) {
        if change == Change::Pend {
            Intid::each(bank, mask).for_each(|intid| record(Event::Pend(intid)));
        }
    }

    fn state(&self, _: CoreId, _: usize, _: Change) -> u32 {
        0
    }

    fn set_edge(&self, _: Intid, _: bool) {}

    fn route(&self, _: Intid, _: CoreId) {}

    fn send_sgi(&self, core: CoreId, intid: Intid) {
        if thread::number().is_some() {
            return racing::pend(core.index(), intid.0.into());
        }
        hardware(|hardware| hardware.pending[core.index()].push_back(intid.0.into()));
        record(Event::Kick(core.index()));
    }

    fn list_count(&self) -> usize {
        4
    }

    fn vacant(&self) -> u32 {
        let lists = hardware(|hardware| hardware.lists[hardware.core]);
        lists
            .iter()
            .rfold(0, |mask, &list| mask << 1 | u32::from(list == 0))
    }

    fn read_list(&self, slot: usize) -> Entry {
        let list = hardware(|hardware| hardware.lists[hardware.core][slot]);
        Entry {
            intid: Intid(list as u8),
            pending: list != 0,
            ..Entry::default()
        }
    }

    fn write_list(&self, slot: usize, encoded: u64) {
        hardware(|hardware| hardware.lists[hardware.core][slot] = encoded);
    }

    fn encode(entry: Entry) -> u64 {
        0x100 | u64::from(entry.intid.0)
    }

    fn request(&self, _: Maintenance) {}

    fn unlisted_ends(&self) -> u32 {
        0
    }
}

impl Controller for Fake {
    fn guest_interface(&self) -> Option<Span> {
        None
    }

    fn reset_core(&self, _: CoreId) {}

    fn set_priority(&self, _: CoreId, _: Intid, _: Priority) {}

    fn set_priority_mask(&self, lowest: Priority) {
        racing::set_masked(lowest == Priority::Own);
        record(Event::PriorityMask(lowest));
    }

    fn acknowledge(&self) -> u32 {
        if let Some(core) = thread::number() {
            return racing::acknowledge(core);
        }
        hardware(|hardware| hardware.pending[hardware.core].pop_front()).unwrap_or(1023)
    }

    fn number(acknowledged: u32) -> u32 {
        acknowledged
    }

    fn drop_priority(&self, _: u32) {}

    fn deactivate(&self, _: u32) {}

    fn load(&self, _: &InterfaceState) {}

    fn save(&self) -> InterfaceState {
        InterfaceState::default()
    }

    fn guest_has_eoimode1(&self) -> bool {
        false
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
