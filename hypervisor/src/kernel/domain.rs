//! A domain at run time: the state that its cores share, and its life cycle.

use core::fmt;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::{self, MAX_CORES, MAX_DOMAINS, System, flag, role};
use bartizan_abi::machine::{DOORBELL_INTID, WATCH_WINDOW};
use heapless::{Deque, Vec};

use super::Kernel;
use crate::Lock;
use crate::access::{self, Action};
use crate::arch::context::Context;
use crate::arch::ram::{self, Ram};
use crate::console::Outbox;
use crate::devices::mailbox::Mailbox;
use crate::devices::uart::Uart;
use crate::drivers::{Controller, Interface};
use crate::ids::{CoreId, DomainId, GuestAddr, PhysAddr};
use crate::memory::GuestRam;
use crate::power::{Halt, Power};
use crate::tables::{self, Attributes, Tables};
use crate::vgic::{Gic, Intid, Vgic};

/// Too large to pass through a stack on the way into a [`Domain`].
static OUTBOXES: [Lock<Outbox>; MAX_DOMAINS] = [const { Lock::new(Outbox::new()) }; _];

/// A reason for a domain's first core to update one of its interrupts. Other domains' cores use
/// these, and so never wait for its distributor.
#[derive(Clone, Copy)]
pub enum Signal {
    Uart = 1 << 0,
    Mailbox = 1 << 1,
    Doorbell = 1 << 2,
}

/// A virtual core that is not running. Its private interrupts stay in the [`Vgic`].
#[derive(Default)]
pub struct SavedCore {
    pub context: Context,
    pub interface: Interface,
}

pub struct Domain {
    pub id: DomainId,
    pub config: &'static image::Domain,
    /// The physical cores that it has.
    pub cores: Vec<CoreId, MAX_CORES>,
    /// The monitor that watches it.
    pub monitor: Option<DomainId>,
    pub vgic: Lock<Vgic>,
    pub power: Lock<Power>,
    pub stage2: Lock<Tables<'static>>,
    pub uart: Lock<Uart>,
    pub outbox: &'static Lock<Outbox>,
    pub mailbox: Lock<Mailbox>,
    /// For its monitor. The oldest are kept.
    pub alarms: Lock<Deque<(AlarmSource, GuestAddr), 8>>,
    /// Odd while it runs.
    pub generation: AtomicU64,
    signals: AtomicU32,
    /// Each is locked for as long as that virtual core runs.
    pub saved: [Lock<SavedCore>; MAX_CORES],
}

/// Builds a domain's stage 2, and the tables for its devices' DMA if it needs them.
pub fn build_tables(
    gic: &impl Controller,
    system: &System,
    id: DomainId,
) -> Result<(Tables<'static>, Option<PhysAddr>), tables::Error> {
    let config = &system.domains[id.index()];
    let map = |tables: &mut Tables, offset: u64, mappings: &[image::Mapping], attributes| {
        (mappings.iter()).try_for_each(|m| tables.map(offset + m.guest, m.host, attributes))
    };
    let mut stage2 = Tables::new(
        ram::table_pool(config.tables),
        PhysAddr(config.tables.start),
    );
    map(&mut stage2, 0, &config.ram, Attributes::GUEST_RAM)?;
    map(&mut stage2, 0, &config.devices, Attributes::GUEST_DEVICE)?;
    if let Some(page) = gic.guest_interface() {
        stage2.map(config.emulated.gic_cpu, page, Attributes::GUEST_DEVICE)?;
    }
    let watched = DomainId::new(config.watch as usize);
    if let Some(permit) = watched.and_then(|to| access::check(system, id, Action::ReadMemory, to)) {
        let ram = &system.domains[permit.object().index()].ram;
        map(&mut stage2, WATCH_WINDOW, ram, Attributes::GUEST_READ_ONLY)?;
    }
    if config.flags & flag::OWNS_SMMU_STREAMS == 0 {
        return Ok((stage2, None));
    }
    let mut dma = stage2.split_pool(image::Domain::SPARE_TABLES as usize)?;
    map(&mut dma, 0, &config.ram, Attributes::GUEST_RAM)?;
    Ok((stage2, Some(dma.root())))
}

impl Domain {
    pub fn new(
        gic: &impl Gic,
        system: &'static System,
        id: DomainId,
        stage2: Tables<'static>,
    ) -> Self {
        let config = &system.domains[id.index()];
        let cores: Vec<_, _> = config
            .cores
            .iter()
            .filter_map(|&c| CoreId::new(c.into()))
            .collect();
        let watches = |other: &DomainId| system.domains[other.index()].watch as usize == id.index();
        Self {
            id,
            config,
            monitor: DomainId::all(system.domains.len()).find(watches),
            vgic: Lock::new(Vgic::new(gic, &cores, &config.interrupts)),
            power: Lock::new(Power::new(cores.clone())),
            cores,
            stage2: Lock::new(stage2),
            uart: Lock::default(),
            outbox: &OUTBOXES[id.index()],
            mailbox: Lock::default(),
            alarms: Lock::default(),
            generation: AtomicU64::new(0),
            signals: AtomicU32::new(0),
            saved: Default::default(),
        }
    }

    pub fn is_base(&self) -> bool {
        self.config.role == role::BASE
    }

    pub fn ram(&self) -> GuestRam<'static, Ram> {
        GuestRam {
            banks: &self.config.ram,
            memory: &Ram,
        }
    }

    /// Prints a line about this domain, after whatever it has printed itself.
    pub fn remark(&self, kernel: &Kernel, gic: &impl Gic, line: fmt::Arguments) {
        self.outbox.lock().remark(line);
        kernel.wake_console(gic);
    }

    pub fn kick_all(&self, gic: &impl Gic) {
        self.cores.iter().for_each(|&core| gic.kick(core));
    }

    pub fn signal(&self, gic: &impl Gic, signal: Signal) {
        let earlier = self.signals.fetch_or(signal as u32, Ordering::AcqRel);
        if let (0, Some(&first)) = (earlier, self.cores.first()) {
            gic.kick(first);
        }
    }

    /// Acts on its signals, on one of its own cores.
    pub fn take_signals(&self, gic: &impl Gic) {
        if self.signals.load(Ordering::Relaxed) == 0 {
            return;
        }
        let signals = self.signals.swap(0, Ordering::AcqRel);
        if signals & Signal::Uart as u32 != 0 {
            let mut uart = self.uart.lock();
            uart.set_room(!self.is_base() || self.outbox.lock().has_room());
            self.drive_line(gic, self.config.emulated.uart_intid, uart.interrupt());
        }
        if signals & Signal::Mailbox as u32 != 0 {
            let mailbox = self.mailbox.lock();
            self.drive_line(gic, self.config.emulated.mailbox_intid, mailbox.interrupt());
        }
        if signals & Signal::Doorbell as u32 != 0 {
            self.vgic.lock().pulse(gic, Intid(DOORBELL_INTID as u8));
        }
    }

    /// The caller holds the device's lock, so that changes of level arrive in order.
    pub fn drive_line(&self, gic: &impl Gic, intid: u32, high: bool) {
        if let Some(intid) = Intid::new(intid).filter(|intid| intid.bank() != 0) {
            self.vgic.lock().set_line(gic, intid, high);
        }
    }

    /// Its monitor, if it may get that monitor's attention.
    pub fn watcher(&self, kernel: &Kernel) -> Option<&'static Self> {
        kernel.reach(self, Action::Notify, self.monitor?)
    }

    pub fn ring_monitor(&self, kernel: &Kernel, gic: &impl Gic) {
        if let Some(monitor) = self.watcher(kernel) {
            monitor.signal(gic, Signal::Doorbell);
        }
    }

    pub fn raise_alarm(&self, kernel: &Kernel, gic: &impl Gic, source: AlarmSource, at: GuestAddr) {
        // With the queue full, the monitor has reason enough already.
        let _ = self.alarms.lock().push_back((source, at));
        self.ring_monitor(kernel, gic);
    }

    /// Records that it has stopped or started running.
    pub fn next_generation(&self, kernel: &Kernel, gic: &impl Gic) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.ring_monitor(kernel, gic);
    }

    /// Has every core leave. A monitor stays stopped, since a restart would lose its verdict.
    pub fn halt(&self, kernel: &Kernel, gic: &impl Gic, halt: Halt) {
        let halt = match halt {
            Halt::Restart if self.config.role == role::MONITOR => Halt::Stop,
            _ => halt,
        };
        let mut power = self.power.lock();
        if power.halt(halt) {
            self.next_generation(kernel, gic);
            self.kick_all(gic);
        }
    }

    /// Returns its interrupts and emulated devices to their state at power-on.
    pub fn reset_devices(&self, gic: &impl Gic) {
        *self.uart.lock() = Uart::default();
        *self.mailbox.lock() = Mailbox::default();
        let mut vgic = self.vgic.lock();
        *vgic = Vgic::new(gic, &self.cores, &self.config.interrupts);
    }
}
