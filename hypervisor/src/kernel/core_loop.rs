//! What a physical core does for ever: answer interrupts, and carry out its domain's duties.

use core::sync::atomic::{Ordering, fence};

use bartizan_abi::image::{Load, Loads, role};
use heapless::Vec;

use super::domain::Domain;
use super::runner::Runner;
use super::service::Service;
use super::{Board, Kernel};
use crate::arch::cpu;
use crate::arch::ram::Ram;
use crate::drivers::{Controller, EL2_TIMER, KICK, MAINTENANCE, SPURIOUS};
use crate::ids::{CoreId, GuestAddr};
use crate::load::Boot;
use crate::power::{Duty, Halt, Start};
use crate::vgic::Intid;

pub struct Core<B> {
    pub id: CoreId,
    pub kernel: &'static Kernel,
    domain: Option<&'static Domain>,
    /// On the service core.
    service: Option<Service<B>>,
}

impl<B: Board> Core<B> {
    /// Prepares the calling core.
    pub fn new(kernel: &'static Kernel) -> Self {
        let id = cpu::id().expect("too many cores");
        cpu::configure(&kernel.real_features);
        B::GIC.reset_core(id);
        for intid in [KICK, MAINTENANCE, EL2_TIMER] {
            B::GIC.set_enabled(id, intid, true);
        }
        let domain = kernel.domains().find(|domain| domain.cores.contains(&id));
        if let Some(domain) = domain {
            cpu::use_stage2(domain.id, domain.stage2.lock().root());
        }
        let service = None;
        Self {
            id,
            kernel,
            domain,
            service,
        }
    }

    pub fn run(mut self) -> ! {
        if self.id == self.kernel.service_core {
            self.service = Some(Service::new(self.kernel));
        }
        loop {
            self.poll();
            let duty = (self.domain).and_then(|d| Some((d, d.power.lock().take_duty(self.id)?)));
            match duty {
                Some((domain, Duty::Run(vcpu, start))) => {
                    Runner::run(&mut self, domain, vcpu, start)
                }
                Some((domain, Duty::Finish(halt))) => self.finish(domain, halt),
                None => cpu::sleep(),
            }
        }
    }

    /// Handles an interrupt, if one is pending. Whatever waits or works for long calls this often.
    pub fn poll(&mut self) {
        self.interrupt(B::GIC.acknowledge());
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
            Some(intid) if self.service.as_mut().is_some_and(|s| s.interrupt(intid)) => {}
            Some(intid)
                if self
                    .domain
                    .is_some_and(|d| d.vgic.lock().arrive(B::GIC, self.id, intid)) =>
            {
                return;
            }
            // It was disabled or rerouted on its way here.
            _ => {}
        }
        B::GIC.finish(acknowledged);
    }

    fn kicked(&mut self) {
        let (unanswered, own) = (&self.kernel.unanswered, 1 << self.id.index());
        if unanswered.load(Ordering::Relaxed) & own != 0 {
            unanswered.fetch_and(!own, Ordering::Relaxed);
        }
        if let Some(domain) = self.domain {
            domain.take_signals(B::GIC);
        }
        if let Some(service) = &mut self.service {
            service.kicked();
        }
    }

    /// Quietens a domain whose cores have all left, and boots it afresh if that is wanted.
    #[inline(never)]
    fn finish(&mut self, domain: &'static Domain, halt: Halt) {
        let (kernel, config) = (self.kernel, domain.config);
        let remark = |what| domain.remark(kernel, B::GIC, format_args!("{} {what}", config.name()));
        B::stop_bus_masters(config.bus_masters, || self.poll());
        domain.reset_devices(B::GIC);
        match halt {
            Halt::Boot => {}
            Halt::Restart => remark("restarting"),
            Halt::PowerOff | Halt::Stop => {
                remark(if halt == Halt::Stop {
                    "stopped"
                } else {
                    "powered off"
                });
                let last = config.role != role::MONITOR
                    && kernel.live_domains.fetch_sub(1, Ordering::AcqRel) == 1;
                if last || halt == Halt::PowerOff && domain.is_base() {
                    kernel.end_run(B::GIC);
                }
                return;
            }
        }

        let file = |load: &Load| kernel.packed.file(load.file).expect("validated");
        let files: Vec<_, { Loads::CAPACITY }> = config.loads.iter().map(file).collect();
        let boot = Boot {
            id: domain.id,
            generation: domain.generation.load(Ordering::SeqCst),
            domain: config,
            files: &files,
            firmware: &kernel.firmware,
        };
        // A monitor that sees any of the loading also sees the even generation.
        fence(Ordering::SeqCst);
        boot.load(&Ram, || self.poll());
        remark("started");
        domain.next_generation(kernel, B::GIC);
        domain.power.lock().boot(Start {
            entry: GuestAddr(config.entry),
            argument: config.argument,
        });
    }
}
