//! What becomes of a domain whose cores have all left.

use core::sync::atomic::Ordering;

use bartizan_abi::image::{Load, role};
use bartizan_domain_scaler::{Halt, Outcome, Start};

use super::Board;
use super::core_loop::Core;
use super::domain::Domain;
use crate::load::Boot;

impl<B: Board> Core<B> {
    /// Quietens `domain`, and loads it afresh if it is to boot.
    #[inline(never)]
    pub fn finish(&mut self, domain: &'static Domain, halt: Halt) -> Outcome {
        let (kernel, config) = (self.kernel, domain.config);
        let remark = |what| domain.remark(kernel, B::GIC, format_args!("{} {what}", config.name()));
        // Only a sandbox is evicted from this, and it has no bus masters.
        B::stop_bus_masters(config.bus_masters, || self.poll().unwrap_or(()));
        domain.reset_devices(B::GIC);
        super::enforcement::lift(domain);
        match halt {
            Halt::Boot => {}
            Halt::Restart => remark("restarting"),
            Halt::PowerOff | Halt::Stop => {
                remark(if halt == Halt::Stop {
                    "stopped"
                } else {
                    "powered off"
                });
                let last = keeps_run_going(config)
                    && kernel.live_domains.fetch_sub(1, Ordering::AcqRel) == 1;
                if last || halt == Halt::PowerOff && domain.is_base() {
                    kernel.end_run(B::GIC);
                }
                return Outcome::Off;
            }
        }

        let downloaded = domain.store.lock().installed().cloned();
        let boot = Boot {
            id: domain.id,
            generation: kernel.scaler.lock().generation(domain.id),
            domain: config,
            downloaded: downloaded.as_ref().map(|program| &program.segments[..]),
            firmware: &kernel.firmware,
        };
        let file = |load: &Load| kernel.packed.file(load.file).expect("validated");
        let loaded = match config.is_paged() {
            true => self.load_paged(domain, &boot),
            false => {
                (boot.load(&domain.memory, file, || self.poll())).map_err(|_| Outcome::Evicted)
            }
        };
        if let Err(outcome) = loaded {
            return outcome;
        }
        remark("started");
        let entry = downloaded.map_or(config.entry, |program| program.entry);
        Outcome::Loaded(Start {
            entry,
            argument: config.argument,
        })
    }
}

/// The run ends when the last such domain has stopped.
pub fn keeps_run_going(config: &bartizan_abi::image::Domain) -> bool {
    config.role != role::MONITOR && !config.is_sandbox()
}
