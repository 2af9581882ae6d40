//! What becomes of a domain whose cores have all left.
//!
//! Its DMA is stopped before its RAM is touched, and it boots from the image's private copy, so
//! nothing of one boot reaches the next. A load that is evicted is begun anew.

use core::sync::atomic::Ordering;

use bartizan_abi::board::POWER_OFF_DELAY;
use bartizan_abi::call::AlarmSource;
use bartizan_abi::image::Load;
use bartizan_domain_scaler::{Halt, Outcome, Start};

use super::failure;
use crate::domain::load::Boot;
use crate::domain::{Domain, Measurer};
use crate::ids::GuestAddr;
use crate::measure::measurer;
use crate::pager::Failure;
use crate::platform::syndrome::Syndrome;
use crate::platform::{Clock, Filters, LoadedGuest, Platform, SharedDevices};
use crate::policy::filtered;
use crate::sched::{Core, Flow};
use crate::state::{Hypervisor, keeps_run_going};

/// Quietens `domain`, and loads it afresh if it is to boot.
#[inline(never)]
pub fn finish_halt<P: Platform>(
    core: &mut Core<P>,
    domain: &'static Domain<P>,
    halt: Halt,
) -> Outcome {
    P::Shared::reset(&domain.config.wiring);
    // Only a sandbox is evicted from this, and it has no bus masters.
    P::stop_bus_masters(domain.config.bus_masters, || core.poll().unwrap_or(()));
    if P::Filters::ANY {
        filtered::reset(core.hv.policy.caller(domain), || core.poll().unwrap_or(()));
    }
    if let Some(Syndrome(esr)) = P::Cpu::take_system_error() {
        domain.log(format_args!("bus error in a reset, syndrome {esr:#x}"));
    }
    let failed = domain.supervisor.failed.lock().take();
    if let Some((vcpu, cause)) = failed {
        failure::record(domain, vcpu, cause, halt);
    }
    domain.reset_devices();
    core.hv.enforcement.lift(domain);
    measurer::end(domain, Measurer::Awaited);
    match halt {
        Halt::Boot => load(core, domain),
        Halt::Restart => {
            announce(domain, "restarting");
            if back_off(core, domain).is_err() {
                return Outcome::Evicted;
            }
            load(core, domain)
        }
        Halt::PowerOff | Halt::Stop => stop(core.hv, domain, halt),
    }
}

fn announce<P: Platform>(domain: &Domain<P>, what: &str) {
    domain.log(format_args!("{} {what}", domain.config.name()));
}

/// Waits on the domain's own core, which has nothing else to do.
fn back_off<P: Platform>(core: &mut Core<P>, domain: &Domain<P>) -> Flow {
    let end = domain.supervisor.not_before();
    if let left @ 1.. = end.saturating_sub(P::Cpu::now()) {
        domain.log(format_args!("{} waits {left} ms", domain.config.name()));
    }
    core.sleep_until(end * P::Cpu::ticks_per_millisecond())
}

fn stop<P: Platform>(hv: &Hypervisor<P>, domain: &Domain<P>, halt: Halt) -> Outcome {
    let asked = halt == Halt::PowerOff;
    if let most @ 1.. = domain.config.supervision.max_restarts
        && !asked
        && domain.supervisor.streak() > most
    {
        let name = domain.config.name();
        domain.log(format_args!(
            "giving up on {name}, whose `max_restarts` is {most}"
        ));
    }
    announce(domain, if asked { "powered off" } else { "stopped" });
    let own = 1 << domain.id.index();
    let is_last = hv.stopped.fetch_or(own, Ordering::AcqRel) == !own;
    if is_last || asked && domain.is_base() {
        match hv.image.system.trial_ms {
            0 => hv.service.end_run(),
            _ => hv.service.set_deadline(P::Cpu::now() + POWER_OFF_DELAY),
        }
    }
    Outcome::Off
}

fn load<P: Platform>(core: &mut Core<P>, domain: &'static Domain<P>) -> Outcome {
    let hv = core.hv;
    let config = domain.config;
    let downloaded = domain.downloads.lock().installed().cloned();
    let boot = Boot {
        id: domain.id,
        generation: domain.generation(),
        domain: config,
        downloaded: downloaded.as_ref().map(|program| &program.segments[..]),
        firmware: &hv.firmware,
    };
    if config.is_paged() {
        let interrupt = |acknowledged| core.interrupt(acknowledged);
        if let Err(failure) = hv.pagers.load(domain, &hv.image, &boot, interrupt) {
            return paged_load_failed(core, domain, failure);
        }
    } else {
        let file = |load: &Load| hv.image.file(load.file).expect("validated");
        if boot.load(&domain.memory, file, || core.poll()).is_err() {
            return Outcome::Evicted;
        }
    }
    announce(domain, "started");
    hv.stopped.fetch_and(
        !(u32::from(keeps_run_going(config)) << domain.id.index()),
        Ordering::AcqRel,
    );
    domain.supervisor.start(&config.supervision, P::Cpu::now());
    Outcome::Loaded(Start {
        entry: downloaded.map_or(config.entry, |program| program.entry),
        argument: config.argument,
    })
}

/// A domain that restarts on a fault is loaded again after tampering. Any other stays stopped.
#[cold]
fn paged_load_failed<P: Platform>(
    core: &mut Core<P>,
    domain: &'static Domain<P>,
    failure: Failure,
) -> Outcome {
    let name = domain.config.name();
    let cause = failure.cause();
    match failure {
        Failure::Worker => domain.log(format_args!("cannot load {name}: {cause}")),
        Failure::Tampered(address @ GuestAddr(at)) => {
            domain.log(format_args!("cannot load {name}: {cause}, address {at:#x}"));
            core.hv
                .domains
                .alarm_every_monitor(AlarmSource::Pager, address);
            if domain.count_failure() == Halt::Restart {
                return Outcome::Evicted;
            }
        }
    }
    finish_halt(core, domain, Halt::Stop)
}
