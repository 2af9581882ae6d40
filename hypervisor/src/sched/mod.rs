//! What a physical core does for ever: answer interrupts, and carry out its owner's duties.

use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::image::{self, System, role};
use bartizan_domain_scaler::{Duty, Scaler};

use super::domain::Domain;
use super::runner::{Flow, Leave, Runner};
use super::service::Service;
use super::visits::Visits;
use super::{Board, Kernel};
use crate::arch::cpu::{self, NEVER};
use crate::drivers::{Controller, EL2_TIMER, KICK, MAINTENANCE, Rank, SPURIOUS};
use crate::ids::{CoreId, CoreSet, DomainId, VcpuId};
use crate::pace::Pace;
use crate::vgic::{Change, Gic, Intid};

/// How many microseconds a virtual core runs while another waits for the same physical one. With
/// the hand-over, that stays within 4 ms.
const SLICE: u64 = 3800;
/// Microseconds between two nudges of a GIC that [needs them](Controller::misses_linked_ends).
const NUDGE: u64 = 10_000;

pub struct Core<B> {
    pub id: CoreId,
    pub kernel: &'static Kernel,
    /// The domain that it is working for.
    domain: Option<&'static Domain>,
    /// The virtual core that it is running.
    loaded: Option<(DomainId, VcpuId)>,
    /// It has to give that work up.
    pub evicted: bool,
    pub visits: Visits,
    /// When its virtual core has to make way for another.
    slice_end: u64,
    pace: Pace,
    /// Until when it holds its domain's signals back.
    rest_end: u64,
    /// When its timer next fires for nothing but the change on its line, on the one core that nudges.
    nudge: u64,
    /// On the service core.
    service: Option<Service<B>>,
}

/// The core that an interrupt disturbs least: a free one, a monitor's, and the base's last of all.
fn least_busy(system: &System) -> Option<CoreId> {
    CoreId::all(system.cores as usize).min_by_key(|core| {
        let owns = |domain: &&image::Domain| domain.cores.contains(&(core.index() as u8));
        let owner = system.domains.iter().find(owns);
        owner.map(|domain| (domain.role != role::MONITOR, domain.role == role::BASE))
    })
}

impl<B: Board> Core<B> {
    /// Prepares the calling core.
    pub fn new(kernel: &'static Kernel) -> Self {
        let id = cpu::id().expect("too many cores");
        cpu::configure(&kernel.real_features);
        B::GIC.reset_core(id);
        for (intid, rank) in [
            (EL2_TIMER, Rank::Own),
            (KICK, Rank::Request),
            (MAINTENANCE, Rank::Request),
        ] {
            B::GIC.set_rank(id, intid, rank);
            B::GIC.set_enabled(id, intid, true);
        }
        let nudges = B::GIC.misses_linked_ends() && least_busy(kernel.system()) == Some(id);
        Self {
            id,
            kernel,
            domain: None,
            loaded: None,
            evicted: false,
            visits: Visits::default(),
            slice_end: NEVER,
            pace: Pace::new(cpu::frequency()),
            rest_end: NEVER,
            nudge: if nudges { 0 } else { NEVER },
            service: None,
        }
    }

    pub fn run(mut self) -> ! {
        let kernel = self.kernel;
        if self.id == kernel.service_core {
            self.service = Some(Service::new(kernel));
            for monitor in kernel.domains().filter(|d| d.config.is_scheduled()) {
                self.mind(monitor, 0, false);
            }
        }
        self.set_alarm();
        let mut scaler = kernel.scaler.lock();
        loop {
            let now = cpu::ticks();
            let duty = scaler.take_duty(self.id, now);
            self.evicted = false;
            let Some((domain, duty)) = duty.and_then(|(id, duty)| Some((kernel.domain(id)?, duty)))
            else {
                self.time_slice(&scaler);
                drop(scaler);
                cpu::sleep();
                self.interrupt(B::GIC.acknowledge());
                scaler = kernel.scaler.lock();
                continue;
            };
            self.domain = Some(domain);
            let is_visit = domain.config.is_scheduled();
            let outcome = match duty {
                Duty::Run(vcpu) => {
                    self.loaded = Some((domain.id, vcpu));
                    let start = scaler.take_start(domain.id, vcpu);
                    if is_visit {
                        self.shield(domain);
                        self.slice_end = now + cpu::ticks_in(SLICE);
                        cpu::set_alarm(self.slice_end);
                    } else {
                        self.time_slice(&scaler);
                    }
                    drop(scaler);
                    Runner::run(&mut self, domain, vcpu, start)
                }
                Duty::Finish(halt) => {
                    self.time_slice(&scaler);
                    drop(scaler);
                    self.finish(domain, halt)
                }
            };
            (self.domain, self.loaded) = (None, None);
            scaler = kernel.scaler.lock();
            kernel.wake(B::GIC, scaler.leave(self.id, outcome, cpu::ticks()));
            if let Duty::Finish(_) = duty {
                domain.ring_monitors(kernel, B::GIC);
            }
            if is_visit {
                self.slice_end = NEVER;
                self.see_off(domain, &mut scaler);
                self.set_alarm();
                // A free core may go from slice to slice, and has to take its kicks in between.
                if scaler.owner(self.id).is_none() {
                    drop(scaler);
                    self.interrupt(B::GIC.acknowledge());
                    self.interrupt(B::GIC.acknowledge());
                    scaler = kernel.scaler.lock();
                }
            }
        }
    }

    /// Whether it may go on with its work.
    pub fn carry_on(&self) -> Flow {
        if self.evicted {
            Err(Leave::Evicted)
        } else {
            Ok(())
        }
    }

    /// Handles an interrupt, if one is pending. Long work calls this often.
    pub fn poll(&mut self) -> Flow {
        self.interrupt(B::GIC.acknowledge());
        self.carry_on()
    }

    /// Handles an acknowledged interrupt. The list registers are folded, or not in use.
    pub fn interrupt(&mut self, acknowledged: u32) {
        let number = B::Gic::number(acknowledged);
        if number >= SPURIOUS {
            return;
        }
        B::GIC.drop_priority(acknowledged);
        match Intid::new(number) {
            Some(KICK) => {
                // A kick sent from now on is a new one, and what an earlier one announced is seen.
                B::GIC.finish(acknowledged);
                cpu::complete_writes();
                return self.kicked();
            }
            // Folding has dealt with it.
            Some(MAINTENANCE) => {}
            Some(EL2_TIMER) => self.alarm(),
            Some(intid) if self.service.as_mut().is_some_and(|s| s.interrupt(intid)) => {
                self.set_alarm()
            }
            Some(intid) if self.hand_over(intid) => return,
            _ => {}
        }
        B::GIC.finish(acknowledged);
    }

    /// Gives a physical interrupt to its domain. False if it came here only because it was on its way
    /// while that domain left this core, and has been sent round again.
    fn hand_over(&self, intid: Intid) -> bool {
        let anchored =
            |domain: &&Domain| domain.config.cores.first() == Some(&(self.id.index() as u8));
        let domain = self.domain.or_else(|| self.kernel.domains().find(anchored));
        let taken = domain.is_some_and(|domain| domain.vgic.lock().arrive(B::GIC, self.id, intid));
        if !taken && intid.bank() != 0 {
            // Whatever its trigger: no line raises one again that software pended.
            B::GIC.change(self.id, intid.bank(), intid.bit(), Change::Pend);
        }
        taken
    }

    fn kicked(&mut self) {
        let own = CoreSet::only(self.id).0;
        let take = |cores: &AtomicU8| {
            cores.load(Ordering::Relaxed) & own != 0 && cores.fetch_and(!own, Ordering::AcqRel) != 0
        };
        take(&self.kernel.unanswered);
        if take(&self.kernel.policy.stale) {
            self.kernel.policy.refresh();
        }
        if take(&self.kernel.woken) && self.domain.is_some() {
            let scaler = self.kernel.scaler.lock();
            self.evicted |= scaler.must_leave(self.id);
            if !self.evicted {
                self.time_slice(&scaler);
            }
        }
        self.kernel.samples.answer(self.id, self.loaded);
        let minding = self.visits.minds_any();
        if minding {
            self.rouse(cpu::ticks());
        }
        if self.service.as_mut().is_some_and(Service::kicked) || minding {
            self.set_alarm();
        }
    }

    /// Starts or stops measuring a slice, as need be.
    #[inline(always)]
    fn time_slice(&mut self, scaler: &Scaler) {
        let shared = self.visits.is_shielded || self.domain.is_some() && scaler.is_shared(self.id);
        if shared != (self.slice_end != NEVER) {
            self.slice_end = if shared {
                cpu::ticks() + cpu::ticks_in(SLICE)
            } else {
                NEVER
            };
            self.set_alarm();
        }
    }

    /// Accounts for the time since `start`, which went on `domain`'s signals.
    pub fn charge(&mut self, domain: &Domain, start: u64) {
        if let Some(end) = self.pace.charge(start, cpu::ticks()) {
            domain.signals.hold();
            self.rest_end = end;
            self.set_alarm();
        }
    }

    /// Stops holding `domain`'s signals back.
    pub fn end_rest(&mut self, domain: &Domain) {
        if core::mem::replace(&mut self.rest_end, NEVER) != NEVER {
            domain.signals.release();
        }
    }

    fn alarm(&mut self) {
        let now = cpu::ticks();
        if self.slice_end <= now {
            (self.evicted, self.slice_end) = (true, NEVER);
        }
        if self.visits.is_shielded {
            return self.set_alarm();
        }
        if self.visits.minds_any() {
            self.rouse(now);
        }
        if let Some(domain) = self.domain.filter(|_| self.rest_end <= now) {
            self.end_rest(domain);
        }
        if self.nudge <= now {
            self.nudge = now + cpu::ticks_in(NUDGE);
        }
        if let Some(service) = self.service.as_mut().filter(|s| s.next_due() <= now) {
            service.do_due_chores();
        }
        self.set_alarm();
    }

    fn set_alarm(&self) {
        if self.visits.is_shielded {
            return cpu::set_alarm(self.slice_end);
        }
        let chore = self.service.as_ref().map_or(NEVER, Service::next_due);
        let own = self.slice_end.min(self.rest_end).min(self.nudge);
        cpu::set_alarm(own.min(chore).min(self.visits.next_due()));
    }
}
