//! A domain at run time: the state that its cores share.
//!
//! Each part has its own lock, in the [order](crate#lock-order) that the crate gives. Nothing here
//! asks the policy: what one domain does to another takes a [`Permit`], which its caller has got.

pub mod cores;
pub mod download;
mod halt;
pub mod load;
mod service_core;
mod shared_scaler;
mod signals;
mod supervisor;
mod table;
mod turns;

use core::fmt;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::{MESSAGE_MAX, reset};
use bartizan_abi::image::{
    self, MAX_CHANNELS, MAX_CORES, MAX_MONITORS, PAGE, Span, System, flag, role,
};
use bartizan_abi::supervision::Failure;
use heapless::{Deque, Vec};
use spin::once::Once;

use self::download::DownloadStore;
pub use self::halt::End;
pub use self::service_core::ServiceCore;
pub use self::shared_scaler::{CoreFlags, LockedScaler, SharedScaler};
pub use self::signals::{Signal, Signals};
use self::supervisor::Supervisor;
pub use self::table::Domains;
use crate::access::{Permit, Standing, may};
use crate::ids::{CoreId, DomainId, GuestAddr, PhysAddr};
use crate::lock::{BusyLock, Lock, LockGuard, Yield};
use crate::memory::GuestRam;
use crate::memory::tables::Tables;
use crate::platform::Platform;
use crate::platform::gic::InterfaceState;
use crate::vdev::console::TxQueue;
use crate::vdev::ports::{MAX_PORTS, Port, Ports};
use crate::vdev::uart::Uart;
use crate::vgic::{Intid, ListRegisters, Vgic};

/// One domain. The fields that exits use most come first, where one instruction reaches them.
#[repr(C)]
pub struct Domain<P: Platform> {
    /// Its place in the system.
    pub id: DomainId,
    /// One of [`reset`].
    pub last_reset: AtomicU8,
    /// A bit for each of the board's filters whose device it has.
    pub filters: AtomicU32,
    /// The channels that it may ring without asking.
    pub standing: Standing,
    /// What the boot image says about it.
    pub config: &'static image::Domain,
    /// Its interrupt controller.
    pub vgic: &'static BusyLock<Vgic>,
    /// How many virtual cores it has.
    pub vcpus: usize,
    /// What other domains' cores have left for its own to do.
    pub signals: Signals,
    /// If it is real-time, the tick from which it may be kicked for one of those.
    next_turn: AtomicU64,
    turn_gap: u64,
    /// The root of [`Self::stage2`], which never changes.
    pub stage2_root: PhysAddr,
    /// Its pages that are write-protected.
    pub protected: Protected,
    /// Its RAM, its downloads and its pager's pool, by physical address.
    pub memory: P::Ram,
    /// Its large parts.
    pub storage: &'static DomainStorage<P>,
    /// The core that sends its output.
    pub service: &'static ServiceCore<P>,
    /// Says which cores it has.
    pub scaler: &'static SharedScaler<P>,
    /// The interrupt by which each channel rings it, or 0.
    pub doorbells: [u8; MAX_CHANNELS],
    /// The monitors that watch it.
    pub monitors: Vec<DomainId, MAX_MONITORS>,
    /// What each port is for, by its number.
    pub port_list: Vec<Port, MAX_PORTS>,
    /// Its address space.
    pub stage2: Lock<Tables<'static>>,
    /// What it has yet to take, if it is a monitor. The oldest are kept.
    alarms: Lock<Deque<Alarm, 8>>,
    /// Its downloaded program.
    pub downloads: Lock<DownloadStore>,
    /// Its emulated UART.
    pub uart: Lock<Uart>,
    /// Its virtio console.
    pub ports: Lock<Ports>,
    /// Its measurer. The lock comes after that of the ports, and before stage 2's.
    pub measurer: Lock<Measurer>,
    /// Its watchdog and its restarts.
    pub supervisor: Supervisor,
    /// How many of its boots have failed.
    pub failures: AtomicU32,
}

/// The parts of a domain that are too large to pass through a stack on their way into it.
#[repr(C)]
pub struct DomainStorage<P: Platform> {
    /// Holds a message while one of the domain's own cores copies it. No other domain's core uses
    /// it, so whatever a wrong length might show is something that this domain was let see.
    pub buffer: Lock<MessageBuffer>,
    /// Its virtual cores. Each is locked for as long as it runs.
    pub vcpus: [Lock<Option<VcpuState<P>>>; MAX_CORES],
    /// Its console output, and the hypervisor's lines about it.
    pub tx_queue: Lock<TxQueue>,
    /// Its last failure, until a monitor takes that.
    pub failure: Lock<Option<Failure>>,
    vgic: Once<BusyLock<Vgic>, Yield>,
}

impl<P: Platform> DomainStorage<P> {
    /// With nothing in it.
    pub const fn empty() -> Self {
        Self {
            buffer: Lock::new(MessageBuffer([0; _])),
            vcpus: [const { Lock::new(None) }; _],
            tx_queue: Lock::new(TxQueue::new()),
            failure: Lock::new(None),
            vgic: Once::new(),
        }
    }

    /// Resets the interrupt controller, with the domain's physical interrupts. The first call builds
    /// it, in a stack frame that is gone before the domain's own is needed.
    #[inline(never)]
    pub fn reset_vgic(&self, config: &image::Domain) {
        let vgic = self.vgic.call_once(|| BusyLock::new(Vgic::default()));
        vgic.lock()
            .reset(P::GIC, config.vcpus(), &config.interrupts);
    }
}

/// Room for any message. It is aligned, so that it is copied a word at a time.
#[repr(align(8))]
pub struct MessageBuffer(pub [u8; MESSAGE_MAX]);

/// A virtual core that has been turned on. Its private interrupts stay in the [`Vgic`].
pub struct VcpuState<P: Platform> {
    /// Its registers.
    pub context: P::Context,
    /// Its GIC CPU interface.
    pub interface: InterfaceState,
    /// What it knows about its list registers.
    pub lists: ListRegisters,
    /// How many chunks a flush by set and way had done when it was interrupted.
    pub flushed: usize,
}

/// Something that the hypervisor has seen, for a monitor.
#[derive(Clone, Copy)]
pub struct Alarm {
    /// What kind of thing.
    pub source: AlarmSource,
    /// The address concerned.
    pub address: GuestAddr,
    /// The instruction at fault, or 0.
    pub pc: u64,
}

/// What has become of a domain's measurer in this boot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measurer {
    /// It has not started.
    Awaited,
    /// Its hooks store to this page, which is write-protected.
    Present(GuestAddr),
    /// It has gone, or came too late.
    Lost,
}

/// A range of pages in one word, so that it is read with no lock: the first page, then how many.
#[derive(Default)]
pub struct Protected(AtomicU64);

impl Protected {
    /// The range.
    pub fn get(&self) -> Span {
        let both = self.0.load(Ordering::Acquire);
        Span::new((both >> 32) * PAGE, u64::from(both as u32) * PAGE)
    }

    /// Replaces the range.
    pub fn set(&self, pages: Span) {
        let both = (pages.start / PAGE) << 32 | (pages.size / PAGE);
        self.0.store(both, Ordering::Release);
    }
}

impl<P: Platform> Domain<P> {
    /// Domain `id` of `system`, before its first boot. Its interrupt controller has been
    /// [reset](DomainStorage::reset_vgic).
    pub fn new(
        system: &'static System,
        id: DomainId,
        stage2: Tables<'static>,
        memory: P::Ram,
        storage: &'static DomainStorage<P>,
        service: &'static ServiceCore<P>,
        scaler: &'static SharedScaler<P>,
    ) -> Self {
        let config = &system.domains[id.index()];
        let watches = |other: &DomainId| system.domains[other.index()].watch as usize == id.index();
        let port_list = Port::all(system, id);
        let doorbell = |index| {
            let channel: &image::Channel = system.channels.get(index)?;
            u8::try_from(channel.ends[channel.end_of(id.index())?].intid).ok()
        };
        Self {
            id,
            last_reset: AtomicU8::new(reset::BOARD),
            filters: AtomicU32::new(0),
            standing: Standing::default(),
            measurer: Lock::new(Measurer::Awaited),
            supervisor: Supervisor::default(),
            failures: AtomicU32::new(0),
            config,
            vcpus: config.vcpus(),
            signals: Signals::default(),
            next_turn: AtomicU64::new(0),
            turn_gap: turns::gap::<P>(config.signal_share),
            stage2_root: stage2.root(),
            protected: Protected::default(),
            memory,
            storage,
            service,
            scaler,
            doorbells: core::array::from_fn(|index| doorbell(index).unwrap_or(0)),
            monitors: DomainId::all(system.domains.len())
                .filter(watches)
                .collect(),
            vgic: storage.vgic.wait(),
            stage2: Lock::new(stage2),
            alarms: Lock::default(),
            downloads: Lock::default(),
            uart: Lock::default(),
            ports: Lock::new(Ports::new(port_list.len())),
            port_list,
        }
    }

    /// Whether it is the base domain.
    pub fn is_base(&self) -> bool {
        self.config.role == role::BASE
    }

    /// Whether its interrupts must not wait for its neighbours.
    pub fn is_real_time(&self) -> bool {
        self.config.flags & flag::REAL_TIME != 0
    }

    /// Takes a lock of its own that other domains' cores take too, unless it is real-time and would
    /// have to wait.
    #[inline(always)]
    pub fn lock_promptly<'a, T>(&self, lock: &'a Lock<T>) -> Option<LockGuard<'a, T>> {
        lock.try_lock()
            .or_else(|| (!self.is_real_time()).then(|| lock.lock()))
    }

    /// Its [generation](bartizan_domain_scaler::Scaler::generation).
    pub fn generation(&self) -> u64 {
        self.scaler.lock().generation(self.id)
    }

    /// As much of its RAM as is always there.
    pub fn ram(&self) -> GuestRam<'_, P::Ram> {
        GuestRam {
            banks: if self.config.is_paged() {
                &self.config.paging.pins
            } else {
                &self.config.ram
            },
            protected: self.protected.get(),
            memory: &self.memory,
        }
    }

    /// The number of a port, if it has it.
    pub fn port(&self, port: Port) -> Option<usize> {
        self.port_list.iter().position(|&own| own == port)
    }

    /// Prints a line about this domain, after whatever it has printed itself.
    pub fn log(&self, line: fmt::Arguments) {
        self.storage.tx_queue.lock().log(line);
        self.service.wake_console();
    }

    /// Whether more can be printed without taking the room that is kept for reports of faults.
    pub fn has_output_room(&self) -> bool {
        self.storage.tx_queue.lock().has_room()
    }

    /// Leaves something for one of its own cores to do.
    pub fn signal(&self, signal: Signal) {
        if !self.is_real_time() {
            self.signals.raise(P::GIC, signal);
        } else if self.signals.raise_quietly(signal) {
            self.ask_for_turn();
        }
    }

    /// Says whether `core` runs it from now on.
    #[inline(always)]
    pub fn listen(&self, core: CoreId, listens: bool) {
        if self.signals.listen(P::GIC, core, listens) && self.is_real_time() {
            self.ask_for_turn();
        }
    }

    /// Drives an emulated device's interrupt line. The caller runs the domain, and holds the device's
    /// lock, so that changes of level arrive in order.
    pub fn drive_line(&self, lists: &mut ListRegisters, intid: u32, high: bool) {
        if let Some(intid) = Intid::shared(intid) {
            self.vgic.lock().set_line(P::GIC, lists, intid, high);
        }
    }

    /// Queues an alarm for this monitor, without ringing it.
    pub fn queue_alarm(&self, source: AlarmSource, address: GuestAddr, pc: u64) {
        let alarm = Alarm {
            source,
            address,
            pc,
        };
        // With the queue full, the monitor has reason enough already.
        let _ = self.alarms.lock().push_back(alarm);
    }

    /// This monitor's oldest alarm, if it may learn of the faults of the domain that it watches.
    pub fn take_alarm(&self, _: Permit<may::ReadStatus>) -> Option<Alarm> {
        self.alarms.lock().pop_front()
    }

    /// Returns its interrupts and emulated devices to their state at power-on. Its cores have left.
    #[inline(never)]
    pub fn reset_devices(&self) {
        // The next boot may run another program.
        self.storage.buffer.lock().0.fill(0);
        self.uart.lock().reset();
        self.ports.lock().reset();
        self.storage.reset_vgic(self.config);
    }
}
