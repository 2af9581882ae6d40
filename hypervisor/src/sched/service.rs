//! The service core's extra work: the console, the SMMU's reports and the watchdog. Each chore is
//! short and is paced by the EL2 timer, so no guest can make it take much of that core.

use core::marker::PhantomData;
use core::sync::atomic::Ordering;

use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::{MAX_DOMAINS, flag};
use heapless::Vec;

use super::domain::{Alarm, Domain};
use super::signals::Signal;
use super::{Board, Kernel, audit, start, stress};
use crate::arch::{cpu, crash};
use crate::console::{Progress, Source, Wire};
use crate::drivers::{Controller, Rank, Smmu};
use crate::ids::CoreId;
use crate::vgic::{Gic, Intid};

/// The most bytes sent in a millisecond. A real UART's FIFO fills long before.
const OUTPUT_BUDGET: usize = 256;
/// Milliseconds between looks at something that has to wait.
const RETRY: u64 = 10;
/// The fewest milliseconds between two reports of blocked DMA.
const DMA_PACE: u64 = 100;
/// Milliseconds between two feeds of the watchdog.
const WATCHDOG_PACE: u64 = 3000;
/// Milliseconds between two counts of dropped audit records.
const AUDIT_PACE: u64 = 1000;

#[derive(Clone, Copy)]
enum Chore {
    Output,
    Input,
    BlockedDma,
    Watchdog,
    Stress,
    Audit,
}

const CHORES: [Chore; 6] = [
    Chore::Output,
    Chore::Input,
    Chore::BlockedDma,
    Chore::Watchdog,
    Chore::Stress,
    Chore::Audit,
];

pub struct Service<B> {
    kernel: &'static Kernel,
    wire: Wire,
    sources: Vec<Source<'static>, MAX_DOMAINS>,
    /// The domain that gets what is typed.
    reader: Option<&'static Domain>,
    /// The SMMU, and the domain whose devices are behind it.
    dma: Option<(Smmu, &'static Domain)>,
    /// When each chore is next done.
    due: [Option<u64>; CHORES.len()],
    /// The first of those, in ticks.
    next_due: u64,
    board: PhantomData<B>,
}

impl<B: Board> Service<B> {
    /// Takes the hypervisor's shared interrupts for the calling core.
    #[inline(never)]
    pub fn new(kernel: &'static Kernel) -> Self {
        let reader = kernel.domains().nth(kernel.system().console_input as usize);
        let owner = kernel
            .domains()
            .find(|d| d.config.flags & flag::OWNS_SMMU_STREAMS != 0);
        let source = |domain: &'static Domain| Source {
            outbox: domain.outbox,
            name: domain.config.name(),
            tagged: !domain.is_base(),
            interactive: reader.is_some_and(|reader| reader.id == domain.id) || domain.is_base(),
        };
        let mut service = Self {
            kernel,
            wire: Wire::default(),
            sources: kernel.domains().map(source).collect(),
            reader,
            dma: B::SMMU.zip(owner),
            due: [None; _],
            next_due: cpu::NEVER,
            board: PhantomData,
        };
        let smmu = service.dma.map(|(smmu, _)| (smmu.event_intid, true));
        for (intid, edge) in [(B::SERIAL.intid, false)].into_iter().chain(smmu) {
            B::GIC.set_edge(intid, edge);
            B::GIC.set_rank(kernel.service_core, intid, Rank::Own);
            B::GIC.route(intid, kernel.service_core);
            B::GIC.set_enabled(kernel.service_core, intid, true);
        }
        CHORES.into_iter().for_each(|chore| service.perform(chore));
        service
    }

    /// When the caller should next call [`Self::do_due_chores`], in ticks.
    pub fn next_due(&self) -> u64 {
        self.next_due
    }

    #[inline(never)]
    pub fn do_due_chores(&mut self) {
        let now = cpu::now();
        for chore in CHORES {
            if self.due[chore as usize].is_some_and(|due| due <= now) {
                self.perform(chore);
            }
        }
    }

    /// Handles an interrupt, if it is one of the service's.
    #[inline(never)]
    pub fn interrupt(&mut self, intid: Intid) -> bool {
        if intid == B::SERIAL.intid {
            self.perform(Chore::Input);
        } else if self.dma.is_some_and(|(smmu, _)| smmu.event_intid == intid) {
            self.perform(Chore::BlockedDma);
        } else {
            return false;
        }
        true
    }

    /// True if it had something to do.
    pub fn kicked(&mut self) -> bool {
        if self.kernel.ending.load(Ordering::Acquire) && !crash::has_happened() {
            self.end();
        }
        let asleep = self.due[Chore::Output as usize].is_none();
        let woken = asleep && self.kernel.console_awake.load(Ordering::Acquire);
        if woken {
            self.perform(Chore::Output);
        }
        let counting = self.due[Chore::Audit as usize].is_none() && audit::counts_wait();
        if counting {
            self.perform(Chore::Audit);
        }
        woken || counting
    }

    #[cold]
    #[inline(never)]
    fn end(&mut self) -> ! {
        self.wire.flush(&self.sources, |byte| B::SERIAL.send(byte));
        start::die::<B>()
    }

    #[inline(never)]
    fn perform(&mut self, chore: Chore) {
        let delay = match chore {
            // More output would garble the report, and keep the UART from ever draining.
            _ if crash::has_happened() => None,
            Chore::Output => self.output(),
            Chore::Input => self.input(),
            Chore::BlockedDma => self.blocked_dma(),
            Chore::Watchdog => self.kernel.firmware.has_watchdog.then(|| self.call_roll()),
            Chore::Stress => B::STRESS_PERIOD.inspect(|_| stress::disturb::<B>(self.kernel)),
            Chore::Audit => audit::counts_wait().then(|| {
                audit::show_counts(self.kernel, B::GIC);
                AUDIT_PACE
            }),
        };
        self.due[chore as usize] = delay.map(|delay| cpu::now() + delay);
        let due = self.due.iter().flatten().min();
        self.next_due = due.map_or(cpu::NEVER, |due| due * cpu::ticks_per_millisecond());
    }

    fn output(&mut self) -> Option<u64> {
        let send = |byte| B::SERIAL.try_send(byte);
        let progress = self
            .wire
            .pump(&self.sources, cpu::now(), OUTPUT_BUDGET, send);
        for base in self.kernel.domains().filter(|domain| domain.is_base()) {
            if base.uart.lock().is_blocked() {
                base.signal(B::GIC, Signal::Uart);
            }
        }
        match progress {
            Progress::Busy => Some(1),
            Progress::Waiting => Some(RETRY),
            Progress::Idle => {
                // A writer that still saw the console awake sent no kick.
                self.kernel.console_awake.swap(false, Ordering::AcqRel);
                let missed = self
                    .sources
                    .iter()
                    .any(|source| !source.outbox.lock().is_empty());
                missed.then_some(1)
            }
        }
    }

    /// What the reader has no room for waits in the UART.
    fn input(&mut self) -> Option<u64> {
        let reader = self.reader?;
        let drained = reader.uart.lock().receive(|| B::SERIAL.receive());
        reader.signal(B::GIC, Signal::Uart);
        B::SERIAL.listen(drained);
        (!drained).then_some(RETRY)
    }

    /// No guest can keep its core from answering, so one that does not has hung in EL2.
    fn call_roll(&self) -> u64 {
        let cores = self.kernel.system().cores as usize;
        if self
            .kernel
            .unanswered
            .swap(u8::MAX >> (8 - cores), Ordering::Relaxed)
            == 0
        {
            B::feed_watchdog();
        }
        CoreId::all(cores).for_each(|core| B::GIC.kick(core));
        WATCHDOG_PACE
    }

    fn blocked_dma(&mut self) -> Option<u64> {
        let ((smmu, owner), kernel) = (self.dma?, self.kernel);
        let blocked = smmu.take_blocked();
        B::GIC.set_enabled(kernel.service_core, smmu.event_intid, blocked.is_none());
        let (stream, address) = blocked?;
        let (name, at) = (owner.config.name(), address.0);
        let report = format_args!("blocked DMA of {name}: stream {stream:#x}, address {at:#x}");
        owner.remark(kernel, B::GIC, report);
        let source = AlarmSource::Dma;
        owner.raise_alarm(
            kernel,
            B::GIC,
            Alarm {
                source,
                address,
                pc: 0,
            },
        );
        Some(DMA_PACE)
    }
}
