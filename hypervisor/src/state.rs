//! The kernel: what joins the logic to the hardware.
//!
//! Each physical core runs one loop with its interrupts masked (`core_loop`). It sleeps, loads its
//! domain, or runs a virtual core (`runner`), whose exits come back as ordinary returns. Cores ask
//! things of each other by changing shared state and sending a kick.
//!
//! Locks nest in this order only: ports, a UART, then an outbox or a distributor; and a download
//! store, then the scaler. Any of those may be held around a check, which takes an audit log and then
//! the policy, alarms or an outbox; so an outbox never is.

#[path = "policy/audit.rs"]
mod audit;
#[path = "boot/board.rs"]
mod board;
#[path = "hypercall/mod.rs"]
mod calls;
#[path = "hypercall/control.rs"]
mod control;
#[path = "sched/mod.rs"]
mod core_loop;
#[path = "domain/mod.rs"]
mod domain;
#[path = "vcpu/mmio.rs"]
mod emulation;
#[path = "introspect/enforcement.rs"]
mod enforcement;
#[path = "lifecycle/mod.rs"]
mod faults;
#[path = "ipc/mailbox.rs"]
mod mailbox;
#[path = "measure/mod.rs"]
mod measurement;
#[path = "pager/mod.rs"]
mod paging;
#[path = "boot/panic.rs"]
mod panic;
#[path = "policy/mod.rs"]
mod policy;
#[path = "lifecycle/reset.rs"]
mod reboot;
#[path = "vcpu/mod.rs"]
mod runner;
#[path = "introspect/samples.rs"]
mod samples;
#[path = "sched/service.rs"]
mod service;
#[path = "domain/signals.rs"]
mod signals;
#[path = "policy/mappings.rs"]
mod spaces;
#[path = "boot/mod.rs"]
mod start;
#[path = "sched/stress.rs"]
mod stress;
#[path = "vcpu/system_registers.rs"]
mod system_registers;
#[path = "vcpu/ports.rs"]
mod traffic;
#[path = "sched/monitors.rs"]
mod visits;
#[path = "introspect/mod.rs"]
mod watching;

use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

use bartizan_abi::image::{MAX_DOMAINS, System};
use bartizan_domain_scaler::Wake;
use spin::once::Once;

pub use self::board::Board;
use self::domain::Domain;
pub use self::panic::panic;
use self::policy::Policy;
pub use self::runner::quick_interrupt;
pub use self::start::{first_core, other_core};
use crate::access::Permit;
use crate::arch::boot::Packed;
use crate::arch::ram::SystemRam;
use crate::cores::Cores;
use crate::features::IdRegisters;
use crate::firmware::Firmware;
use crate::ids::{CoreId, CoreSet, DomainId};
use crate::lock::{Lock, Yield};
use crate::vgic::Gic;

static KERNEL: Once<Kernel, Yield> = Once::new();
static DOMAINS: [Once<Domain, Yield>; MAX_DOMAINS] = [const { Once::new() }; _];

/// What all cores share.
struct Kernel {
    packed: Packed,
    ram: SystemRam,
    firmware: Firmware,
    /// The first core's. All cores are alike.
    real_features: IdRegisters,
    shown_features: Option<IdRegisters>,
    policy: Policy,
    measurements: measurement::Measurements,
    scaler: Lock<Cores>,
    /// A bit for each core that has to ask the scaler again.
    woken: AtomicU8,
    service_core: CoreId,
    /// The service core will look at the outboxes again without being told.
    console_awake: AtomicBool,
    /// How many of the domains that keep the run going have yet to stop.
    live_domains: AtomicUsize,
    /// A bit for each core that has yet to answer the watchdog's last kick.
    unanswered: AtomicU8,
    samples: samples::Samples,
    /// The run is over.
    ending: AtomicBool,
}

impl Kernel {
    fn system(&self) -> &'static System {
        self.packed.system
    }

    /// Every domain, for the kernel's own purposes. What it does for a domain needs a [`Permit`].
    fn domains(&self) -> impl Iterator<Item = &'static Domain> {
        DOMAINS.iter().map_while(Once::get)
    }

    fn domain(&self, id: DomainId) -> Option<&'static Domain> {
        DOMAINS[id.index()].get()
    }

    /// The domain that `permit` lets its subject act on.
    #[inline(always)]
    fn object<A: Copy>(&self, permit: &Permit<A>) -> &'static Domain {
        self.domain(permit.object()).expect("checked")
    }

    /// Kicks the cores that a change in the scaler concerns.
    fn wake(&self, gic: &impl Gic, Wake(cores): Wake) {
        if cores != CoreSet::EMPTY {
            self.woken.fetch_or(cores.0, Ordering::Release);
            cores.iter().for_each(|core| gic.kick(core));
        }
    }

    /// Tells the service core that an outbox has something in it.
    fn wake_console(&self, gic: &impl Gic) {
        if !self.console_awake.swap(true, Ordering::AcqRel) {
            gic.kick(self.service_core);
        }
    }

    /// Has the service core send the last output and turn the board off.
    fn end_run(&self, gic: &impl Gic) {
        self.ending.store(true, Ordering::Release);
        gic.kick(self.service_core);
    }
}
