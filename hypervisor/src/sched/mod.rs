//! What each physical core does next, and when it has to stop.
//!
//! The [scaler](bartizan_domain_scaler) says whose work a core has. A [`Core`] begins and ends that
//! work, keeps the deadlines that go with it, and takes the core's interrupts. It never stops work
//! itself: it marks the core as evicted, and the work [gives up](Core::carry_on) at its next pause.
//!
//! One core is also the service core, whose periodic tasks are the console, the SMMU's reports, the
//! board's watchdog, the domains' and, in tests, stress.

mod console;
mod interrupts;
mod monitors;
mod rate_limit;
mod service;
mod stress;
#[cfg(test)]
mod tests;

use bartizan_abi::image::{self, System, role};
use bartizan_domain_scaler::{Outcome, Scaler, Start, WorkItem};

use self::monitors::ScheduledMonitors;
use self::rate_limit::RateLimiter;
use self::service::Service;
use crate::domain::{Domain, LockedScaler};
use crate::ids::{CoreId, DomainId, VcpuId};
use crate::ipc::doorbell;
use crate::platform::gic::{Controller, EL2_TIMER, Priority};
use crate::platform::{Clock, NEVER, Platform, Processor};
use crate::state::Hypervisor;
use crate::vgic::{KICK, MAINTENANCE, RELIST, TURN};

/// How many microseconds a virtual core runs while another waits for the same physical one. With
/// the hand-over, that stays within 4 ms.
const SLICE: u64 = 3800;

/// Why a virtual core gives up its physical core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    /// It turned itself off.
    Off,
    /// Its domain is halting, or its time on this core is up. An instruction that trapped has had no
    /// effect unless it has also been skipped.
    Evicted,
}

/// What a step of work comes to: it goes on unless it has to leave.
pub type Flow<T = ()> = Result<T, Leave>;

/// A work item that a core has begun.
pub struct Work<P: Platform> {
    /// Whose it is.
    pub domain: &'static Domain<P>,
    /// What it is.
    pub item: WorkItem,
    /// Where the virtual core starts, if it has been turned on since it last ran.
    pub start: Option<Start>,
    /// It is a scheduled monitor's time slice.
    is_borrowed: bool,
}

/// One physical core's own state. No other core sees it.
#[repr(C)]
pub struct Core<P: Platform> {
    /// Which core it is.
    pub id: CoreId,
    /// It has to give its work up.
    evicted: bool,
    /// The virtual core that it is running.
    loaded: Option<(DomainId, VcpuId)>,
    /// What it shares with the others.
    pub hv: &'static Hypervisor<P>,
    /// The domain that it is working for.
    domain: Option<&'static Domain<P>>,
    deadlines: Deadlines,
    monitors: ScheduledMonitors<P>,
    signal_rate: RateLimiter,
    /// On the service core.
    service: Option<Service<P>>,
}

/// A core's own deadlines, in ticks. Its scheduled monitors and its service keep theirs.
struct Deadlines {
    /// When its virtual core has to make way for another.
    slice_end: u64,
    /// Until when it holds its domain's signals back.
    throttle_end: u64,
    /// When its work wants to be woken.
    sleep_end: u64,
    /// When its timer next fires for nothing but the change on its line, on the one core that nudges
    /// a GIC that [needs that](Controller::misses_linked_ends).
    nudge: u64,
}

/// The core that an interrupt disturbs least: a free one, a monitor's, and the base's last of all.
fn least_busy(system: &System) -> Option<CoreId> {
    CoreId::all(system.cores as usize).min_by_key(|core| {
        let owns = |domain: &&image::Domain| domain.cores.contains(&(core.index() as u8));
        let owner = system.domains.iter().find(owns);
        owner.map(|domain| (domain.role != role::MONITOR, domain.role == role::BASE))
    })
}

impl<P: Platform> Core<P> {
    /// Prepares the calling core, so that it can be kicked.
    pub fn new(hv: &'static Hypervisor<P>) -> Self {
        let id = P::Cpu::id().expect("too many cores");
        P::Cpu::configure(&hv.real_features);
        P::GIC.reset_core(id);
        for (intid, priority) in [
            (EL2_TIMER, Priority::Own),
            (MAINTENANCE, Priority::Request),
            (KICK, Priority::Request),
            (RELIST, Priority::Request),
            (TURN, Priority::Request),
        ] {
            P::GIC.set_priority(id, intid, priority);
            P::GIC.set_enabled(id, intid, true);
        }
        let nudges = P::GIC.misses_linked_ends() && least_busy(hv.image.system) == Some(id);
        Self {
            id,
            evicted: false,
            loaded: None,
            hv,
            domain: None,
            deadlines: Deadlines {
                slice_end: NEVER,
                throttle_end: NEVER,
                sleep_end: NEVER,
                nudge: if nudges { 0 } else { NEVER },
            },
            monitors: ScheduledMonitors::new(id),
            signal_rate: RateLimiter::new(P::Cpu::frequency()),
            service: None,
        }
    }

    /// Starts its timer, once every core can be kicked. The service core also starts its tasks, and
    /// finds each scheduled monitor its first core.
    pub fn start(&mut self) {
        if self.id == self.hv.service.id {
            self.service = Some(Service::new(self.hv));
            for monitor in self.hv.domains.iter().filter(|d| d.config.is_scheduled()) {
                self.monitors.arm_wakeup(monitor, 0, false);
            }
        }
        self.arm_timer();
    }

    /// Takes its next work item, if it has one, and lets go of the scaler.
    #[inline(always)]
    pub fn begin_work(&mut self, mut scaler: LockedScaler) -> Option<Work<P>> {
        let now = P::Cpu::ticks();
        let next = scaler.take_work(self.id, now);
        self.evicted = false;
        let next = next.and_then(|(id, item)| Some((self.hv.domains.get(id)?, item)));
        let Some((domain, item)) = next else {
            self.update_slice(&scaler);
            return None;
        };
        self.domain = Some(domain);
        let is_borrowed = domain.config.is_scheduled();
        let mut start = None;
        if let WorkItem::Run(vcpu) = item {
            self.loaded = Some((domain.id, vcpu));
            start = scaler.take_start(domain.id, vcpu);
        }
        if is_borrowed && matches!(item, WorkItem::Run(_)) {
            self.monitors.mask_guest_irqs(domain);
            self.deadlines.slice_end = now + P::Cpu::ticks_in(SLICE);
            P::Cpu::set_timer(self.deadlines.slice_end);
        } else {
            self.update_slice(&scaler);
        }
        Some(Work {
            domain,
            item,
            start,
            is_borrowed,
        })
    }

    /// Sleeps until an interrupt, and handles that.
    #[inline(always)]
    pub fn idle(&mut self) -> LockedScaler<'static> {
        P::Cpu::sleep();
        self.interrupt(P::GIC.acknowledge());
        self.hv.scaler.lock()
    }

    /// Tells the scaler how `work` ended.
    #[inline(always)]
    pub fn end_work(&mut self, work: Work<P>, outcome: Outcome) -> LockedScaler<'static> {
        let hv = self.hv;
        self.domain = None;
        self.loaded = None;
        let mut scaler = hv.scaler.lock();
        hv.scaler
            .wake(scaler.leave(self.id, outcome, P::Cpu::ticks()));
        if let WorkItem::Finish(_) = work.item {
            doorbell::notify_monitors(hv.policy.caller(work.domain));
        }
        if !work.is_borrowed {
            return scaler;
        }

        self.deadlines.slice_end = NEVER;
        self.monitors
            .end_slice(hv.policy.caller(work.domain), &mut scaler);
        self.arm_timer();
        if scaler.owner(self.id).is_some() {
            return scaler;
        }
        // A free core may go from slice to slice, and has to take its kicks in between.
        drop(scaler);
        self.interrupt(P::GIC.acknowledge());
        self.interrupt(P::GIC.acknowledge());
        hv.scaler.lock()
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
        self.interrupt(P::GIC.acknowledge());
        self.carry_on()
    }

    /// Sleeps until the tick `end`, and handles interrupts meanwhile.
    pub fn sleep_until(&mut self, end: u64) -> Flow {
        while P::Cpu::ticks() < end && !self.evicted {
            self.deadlines.sleep_end = end;
            self.arm_timer();
            P::Cpu::sleep();
            self.deadlines.sleep_end = NEVER;
            self.interrupt(P::GIC.acknowledge());
        }
        self.carry_on()
    }

    /// [`SLEEP`](bartizan_abi::call::SLEEP), for the scheduled monitor that it is running.
    pub fn sleep_monitor(&mut self, monitor: &Domain<P>, until: u64) -> Flow {
        if monitor.signals.clear() {
            return Ok(());
        }
        self.monitors.wake_at = until;
        Err(Leave::Evicted)
    }

    /// Accounts for the time since `start`, which went on `domain`'s signals. If they have had more
    /// than their share, they are held back for a while.
    pub fn charge_signals(&mut self, domain: &Domain<P>, start: u64) {
        if let Some(end) =
            self.signal_rate
                .charge(domain.config.signal_share, start, P::Cpu::ticks())
        {
            domain.signals.hold();
            self.deadlines.throttle_end = end;
            self.arm_timer();
        }
    }

    /// Stops holding `domain`'s signals back.
    pub fn end_throttle(&mut self, domain: &Domain<P>) {
        if core::mem::replace(&mut self.deadlines.throttle_end, NEVER) != NEVER {
            domain.signals.release();
        }
    }

    /// Starts or stops timing a slice, as the core comes to be shared or ceases to be.
    #[inline(always)]
    fn update_slice(&mut self, scaler: &Scaler) {
        let shared = self.monitors.masks_irqs || self.domain.is_some() && scaler.is_shared(self.id);
        if shared != (self.deadlines.slice_end != NEVER) {
            self.deadlines.slice_end = if shared {
                P::Cpu::ticks() + P::Cpu::ticks_in(SLICE)
            } else {
                NEVER
            };
            self.arm_timer();
        }
    }

    /// Sets the timer for the earliest deadline. In a monitor's slice only the end of that counts.
    fn arm_timer(&self) {
        let own = &self.deadlines;
        if self.monitors.masks_irqs {
            return P::Cpu::set_timer(own.slice_end);
        }
        let task = self.service.as_ref().map_or(NEVER, Service::next_due);
        let own = own
            .slice_end
            .min(own.throttle_end)
            .min(own.nudge)
            .min(own.sleep_end);
        P::Cpu::set_timer(own.min(task).min(self.monitors.next_due()));
    }
}
