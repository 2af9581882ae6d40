//! The service core's periodic tasks. Each is short and is paced by the EL2 timer, so no guest can
//! make it take much of that core. A task returns the milliseconds until its next turn, or `None`
//! to wait for an interrupt or a kick.

use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::flag;

use super::console::Console;
use super::stress::Stress;
use crate::domain::{Domain, End, Signal};
use crate::ids::CoreSet;
use crate::ipc::doorbell;
use crate::platform::gic::{Controller, Priority};
use crate::platform::{Clock, Iommu, NEVER, Platform, Processor, SerialPort, SharedDevices};
use crate::state::Hypervisor;
use crate::vgic::{Gic, Intid};

/// The fewest milliseconds between two reports of blocked DMA.
const DMA_PERIOD: u64 = 100;
/// Milliseconds between two feeds of the watchdog.
const WATCHDOG_PERIOD: u64 = 3000;
/// Milliseconds between two counts of dropped audit records.
const AUDIT_PERIOD: u64 = 1000;
/// Microseconds between two polls of the shared devices. A PL011 that interrupts with its FIFO half
/// full has room for 1,400 more at 115200 baud.
const POLL_PERIOD: u64 = 500;

#[derive(Clone, Copy)]
enum Task {
    Output,
    Input,
    BlockedDma,
    Watchdog,
    Stress,
    Audit,
    Deadline,
    Supervise,
}

const TASKS: [Task; 8] = [
    Task::Output,
    Task::Input,
    Task::BlockedDma,
    Task::Watchdog,
    Task::Stress,
    Task::Audit,
    Task::Deadline,
    Task::Supervise,
];

pub struct Service<P: Platform> {
    hv: &'static Hypervisor<P>,
    console: Console<P>,
    /// The SMMU, and the domain whose devices are behind it.
    dma: Option<(P::Smmu, &'static Domain<P>)>,
    stress: Stress,
    /// When each task next runs, in milliseconds.
    due: [Option<u64>; TASKS.len()],
    /// The first of those, in ticks.
    next_due: u64,
    /// When the shared devices are next polled, in ticks.
    next_poll: u64,
    /// When a real-time domain's signal next has its turn, in ticks.
    next_turn: u64,
}

impl<P: Platform> Service<P> {
    /// Takes the hypervisor's shared interrupts for the calling core, and runs each task once.
    #[inline(never)]
    pub fn new(hv: &'static Hypervisor<P>) -> Self {
        let owner = hv
            .domains
            .iter()
            .find(|d| d.config.flags & flag::OWNS_SMMU_STREAMS != 0);
        let polls = hv.domains.iter().any(|it| it.config.wiring.polled != 0);
        let mut service = Self {
            hv,
            console: Console::new(hv.domains, hv.image.system.console_input as usize),
            dma: P::SMMU.zip(owner),
            stress: Stress::default(),
            due: [None; _],
            next_due: NEVER,
            next_poll: if polls { 0 } else { NEVER },
            next_turn: NEVER,
        };
        let core = hv.service.id;
        let smmu = service.dma.map(|(smmu, _)| (smmu.event_intid(), true));
        let serial = (!service.console.is_polled).then(|| (P::SERIAL.intid(), false));
        for (intid, edge) in serial.into_iter().chain(smmu) {
            P::GIC.set_edge(intid, edge);
            P::GIC.set_priority(core, intid, Priority::Own);
            P::GIC.route(intid, core);
            P::GIC.set_enabled(core, intid, true);
        }
        if hv.firmware.is_trial && hv.image.system.trial_ms != 0 {
            let deadline = P::Cpu::now() + hv.image.system.trial_ms;
            hv.service.set_deadline(deadline);
        }
        TASKS.into_iter().for_each(|task| service.run(task));
        service
    }

    /// When the caller should next call [`Self::run_due_tasks`], in ticks.
    pub fn next_due(&self) -> u64 {
        self.next_due.min(self.next_turn).min(self.next_poll)
    }

    #[inline(never)]
    pub fn run_due_tasks(&mut self) {
        if self.next_poll <= P::Cpu::ticks() {
            self.poll_shared_devices();
        }
        self.pace();
        let now = P::Cpu::now();
        for task in TASKS {
            if self.due[task as usize].is_some_and(|due| due <= now) {
                self.run(task);
            }
        }
    }

    /// Handles an interrupt, if it is one of the service's.
    #[inline(never)]
    pub fn interrupt(&mut self, intid: Intid) -> bool {
        if intid == P::SERIAL.intid() && !self.console.is_polled {
            self.run(Task::Input);
        } else if self
            .dma
            .is_some_and(|(smmu, _)| smmu.event_intid() == intid)
        {
            self.run(Task::BlockedDma);
        } else {
            return false;
        }
        true
    }

    /// Handles a kick. True if it had something to do.
    pub fn kicked(&mut self) -> bool {
        if self.hv.service.is_ending() && !P::Cpu::has_crashed() {
            self.end();
        }
        let woken = self.due[Task::Output as usize].is_none() && self.hv.service.is_console_awake();
        if woken {
            self.run(Task::Output);
        }
        let counting =
            self.due[Task::Audit as usize].is_none() && self.hv.policy.audit.counts_wait();
        if counting {
            self.run(Task::Audit);
        }
        let is_timed = self.hv.service.deadline().is_some();
        if is_timed {
            self.run(Task::Deadline);
        }
        self.pace() | woken | counting | is_timed
    }

    /// Kicks the real-time domains whose signals have waited for their turn. True if any had to wait.
    fn pace(&mut self) -> bool {
        if !self.hv.service.take_pacer_request() && self.next_turn == NEVER {
            return false;
        }
        let waits = |it: &&Domain<P>| it.is_real_time() && it.signals.are_waiting();
        let turns = self
            .hv
            .domains
            .iter()
            .filter(waits)
            .filter_map(Domain::offer_signals);
        self.next_turn = turns.min().unwrap_or(NEVER);
        true
    }

    #[cold]
    #[inline(never)]
    fn end(&mut self) -> ! {
        self.console.flush();
        P::power_off()
    }

    #[inline(never)]
    fn run(&mut self, task: Task) {
        let hv = self.hv;
        let delay = match task {
            // More output would garble the report, and keep the UART from ever draining.
            _ if P::Cpu::has_crashed() => None,
            Task::Output => self.console.output(hv.domains, hv.service),
            Task::Input => self.console.input(),
            Task::BlockedDma => self.report_blocked_dma(),
            Task::Watchdog => hv.firmware.has_watchdog.then(|| self.ping_cores()),
            Task::Supervise => hv.domains.iter().filter_map(|it| self.supervise(it)).min(),
            Task::Stress => P::STRESS_PERIOD.inspect(|_| self.stress.disturb(hv.domains)),
            Task::Audit => hv.policy.audit.counts_wait().then(|| {
                hv.policy.audit.show_counts(hv.domains);
                AUDIT_PERIOD
            }),
            Task::Deadline => hv.service.deadline().map(|deadline| {
                let left = deadline.checked_sub(P::Cpu::now() + 1);
                left.unwrap_or_else(|| self.end()) + 1
            }),
        };
        self.due[task as usize] = delay.map(|delay| P::Cpu::now() + delay);
        let due = self.due.iter().flatten().min();
        self.next_due = due.map_or(NEVER, |due| due * P::Cpu::ticks_per_millisecond());
    }

    /// Tells each domain that has a polled line high. Only its own access brings that down again.
    fn poll_shared_devices(&mut self) {
        P::Shared::sample();
        for domain in self.hv.domains.iter() {
            P::Shared::lines(&domain.config.wiring, u32::MAX, |_, is_high| {
                if is_high {
                    domain.signal(Signal::PolledLines);
                }
            });
        }
        self.next_poll = P::Cpu::ticks() + P::Cpu::ticks_in(POLL_PERIOD);
    }

    /// Feeds the watchdog if every core answered the last ping. No guest can keep its core from
    /// answering, so one that does not has hung in EL2.
    fn ping_cores(&self) -> u64 {
        let cores = CoreSet::first(self.hv.image.system.cores as usize);
        if self.hv.unanswered.raise(cores) == CoreSet::EMPTY {
            P::feed_watchdog();
        }
        cores.iter().for_each(|core| P::GIC.kick(core));
        WATCHDOG_PERIOD
    }

    /// Halts `domain` if its watchdog has expired. Nobody says when that is armed or fed, so the next
    /// look is never more than a period away.
    fn supervise(&self, domain: &'static Domain<P>) -> Option<u64> {
        let period = Some(domain.config.supervision.watchdog_ms.into()).filter(|&ms| ms != 0)?;
        // With the lock, the boot that is halted is the one whose deadline was read.
        let scaler = domain.scaler.lock();
        let left = domain.supervisor.time_left(P::Cpu::now());
        if left.is_none() && scaler.generation(domain.id) % 2 == 1 {
            domain.begin_halt(scaler, End::Watchdog);
            doorbell::notify_monitors(self.hv.policy.caller(domain));
        }
        Some(left.map_or(period, |left| period.min(left + 1)))
    }

    /// While transfers keep being blocked, the SMMU's interrupt is off and the timer takes its place.
    fn report_blocked_dma(&self) -> Option<u64> {
        let (smmu, owner) = self.dma?;
        let blocked = smmu.take_blocked();
        P::GIC.set_enabled(self.hv.service.id, smmu.event_intid(), blocked.is_none());
        let (stream, address) = blocked?;
        let name = owner.config.name();
        let at = address.0;
        let line = format_args!("blocked DMA of {name}: stream {stream:#x}, address {at:#x}");
        owner.log(line);
        doorbell::raise_alarm(self.hv.policy.caller(owner), AlarmSource::Dma, address, 0);
        Some(DMA_PERIOD)
    }
}
