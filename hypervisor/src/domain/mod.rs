//! A domain at run time: the state that its cores share.

use core::fmt;
use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::reset;
use bartizan_abi::image::{self, MAX_CORES, MAX_DOMAINS, MAX_MONITORS, System, role};
use bartizan_domain_scaler::Kind;
use heapless::{Deque, Vec};

use super::Kernel;
use super::enforcement::Protected;
use super::measurement::measurer;
use super::signals::{Signal, Signals};
use crate::access::{Permit, may};
use crate::arch::context::Context;
use crate::arch::ram::Ram;
use crate::console::Outbox;
use crate::devices::ports::{MAX_PORTS, Port, Ports};
use crate::devices::uart::Uart;
use crate::download::Store;
use crate::drivers::Interface;
use crate::ids::{CoreId, CoreSet, DomainId, GuestAddr, PhysAddr};
use crate::lock::{BusyLock, Lock};
use crate::memory::GuestRam;
use crate::tables::Tables;
use crate::vgic::{Gic, Intid, Lists, Vgic};

// These are too large to pass through a stack on the way into a `Domain`.
static OUTBOXES: [Lock<Outbox>; MAX_DOMAINS] = [const { Lock::new(Outbox::new()) }; _];
static SAVED: [SavedCores; MAX_DOMAINS] = [const { [const { Lock::new(None) }; _] }; _];

/// Each is locked for as long as that virtual core runs.
type SavedCores = [Lock<Option<SavedCore>>; MAX_CORES];

/// A virtual core that is on. Its private interrupts stay in the [`Vgic`].
pub struct SavedCore {
    pub context: Context,
    pub interface: Interface,
    pub lists: Lists,
    /// How many chunks a flush by set and way had done when it was interrupted.
    pub flushed: usize,
}

/// Something that the hypervisor has seen, for a monitor.
#[derive(Clone, Copy)]
pub struct Alarm {
    pub source: AlarmSource,
    pub address: GuestAddr,
    /// The instruction at fault, or 0.
    pub pc: u64,
}

pub struct Domain {
    pub id: DomainId,
    pub config: &'static image::Domain,
    pub vcpus: usize,
    /// The monitors that watch it.
    pub monitors: Vec<DomainId, MAX_MONITORS>,
    pub vgic: BusyLock<Vgic>,
    pub stage2: Lock<Tables<'static>>,
    pub stage2_root: PhysAddr,
    pub protected: Protected,
    pub memory: Ram,
    pub uart: Lock<Uart>,
    pub outbox: &'static Lock<Outbox>,
    pub ports: Lock<Ports>,
    /// What each port is for, by its number.
    pub port_list: Vec<Port, MAX_PORTS>,
    /// What a monitor has yet to take. The oldest are kept.
    alarms: Lock<Deque<Alarm, 8>>,
    pub store: Lock<Store>,
    pub signals: Signals,
    /// One of [`measurer`].
    pub measurer: AtomicU8,
    /// One of [`reset`].
    pub last_reset: AtomicU8,
    pub saved: &'static SavedCores,
}

/// How a domain comes by its cores.
pub fn kind(system: &System, config: &image::Domain) -> Kind {
    let cores = config
        .cores
        .iter()
        .filter_map(|&core| CoreId::new(core.into()));
    match config.role {
        _ if config.is_sandbox() => Kind::Sandbox(config.vcpus()),
        _ if config.is_scheduled() => {
            let owned = system.domains.iter().flat_map(|domain| domain.cores.iter());
            let all = CoreSet::first(system.cores as usize).0;
            Kind::Visitor(CoreSet(owned.fold(all, |free, core| free & !(1 << core))))
        }
        role::BASE => Kind::Base(cores.collect()),
        _ => Kind::Fixed(cores.collect()),
    }
}

fn fresh_vgic(gic: &impl Gic, config: &image::Domain) -> Vgic {
    let first = config
        .cores
        .first()
        .and_then(|&core| CoreId::new(core.into()));
    Vgic::new(
        gic,
        config.vcpus(),
        first.unwrap_or_default(),
        &config.interrupts,
    )
}

impl Domain {
    pub fn new(
        gic: &impl Gic,
        system: &'static System,
        id: DomainId,
        stage2: Tables<'static>,
        memory: Ram,
    ) -> Self {
        let config = &system.domains[id.index()];
        let watches = |other: &DomainId| system.domains[other.index()].watch as usize == id.index();
        let port_list = Port::all(system, id);
        Self {
            id,
            config,
            vcpus: config.vcpus(),
            monitors: DomainId::all(system.domains.len())
                .filter(watches)
                .collect(),
            vgic: BusyLock::new(fresh_vgic(gic, config)),
            stage2_root: stage2.root(),
            stage2: Lock::new(stage2),
            protected: Protected::default(),
            memory,
            uart: Lock::default(),
            outbox: &OUTBOXES[id.index()],
            ports: Lock::new(Ports::new(port_list.len())),
            port_list,
            alarms: Lock::default(),
            store: Lock::default(),
            signals: Signals::default(),
            measurer: AtomicU8::new(measurer::AWAITED),
            last_reset: AtomicU8::new(reset::BOARD),
            saved: &SAVED[id.index()],
        }
    }

    pub fn is_base(&self) -> bool {
        self.config.role == role::BASE
    }

    /// As much of its RAM as is always there.
    pub fn ram(&self) -> GuestRam<'_, Ram> {
        GuestRam {
            banks: match self.config.is_paged() {
                true => &self.config.paging.pins,
                false => &self.config.ram,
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
    pub fn remark(&self, kernel: &Kernel, gic: &impl Gic, line: fmt::Arguments) {
        self.outbox.lock().remark(line);
        kernel.wake_console(gic);
    }

    pub fn signal(&self, gic: &impl Gic, signal: Signal) {
        self.signals.raise(gic, signal);
    }

    /// The caller holds the device's lock, so that changes of level arrive in order.
    pub fn drive_line(&self, gic: &impl Gic, intid: u32, high: bool) {
        if let Some(intid) = Intid::shared(intid) {
            self.vgic.lock().set_line(gic, intid, high);
        }
    }

    pub fn ring_monitor(&self, kernel: &Kernel, gic: &impl Gic, monitor: DomainId) {
        if let Some(permit) = kernel.check(gic, self, may::Notify, monitor) {
            kernel.notify(gic, permit);
        }
    }

    /// Rings the monitors that watch it.
    pub fn ring_monitors(&self, kernel: &Kernel, gic: &impl Gic) {
        for &monitor in &self.monitors {
            self.ring_monitor(kernel, gic, monitor);
        }
    }

    pub fn raise_alarm(&self, kernel: &Kernel, gic: &impl Gic, alarm: Alarm) {
        for monitor in self.monitors.iter().filter_map(|&id| kernel.domain(id)) {
            monitor.take_note(alarm);
        }
        self.ring_monitors(kernel, gic);
    }

    pub fn take_note(&self, alarm: Alarm) {
        // With the queue full, the monitor has reason enough already.
        let _ = self.alarms.lock().push_back(alarm);
    }

    /// This monitor's oldest alarm, if it may learn of the faults of the domain that it watches.
    pub fn take_alarm(&self, _: Permit<may::ReadStatus>) -> Option<Alarm> {
        self.alarms.lock().pop_front()
    }

    /// Returns its interrupts and emulated devices to their state at power-on.
    #[inline(never)]
    pub fn reset_devices(&self, gic: &impl Gic) {
        self.uart.lock().reset();
        self.ports.lock().reset();
        self.measurer.store(measurer::AWAITED, Ordering::Relaxed);
        let mut vgic = self.vgic.lock();
        *vgic = fresh_vgic(gic, self.config);
    }
}
