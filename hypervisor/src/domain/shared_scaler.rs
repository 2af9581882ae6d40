//! The scaler as all cores share it: its lock, and the flags by which a core learns why it was kicked.
//!
//! No change waits for a core. It returns a [`Wake`], and the cores in that catch up when they take
//! their kicks.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::image::{self, System, role};
use bartizan_domain_scaler::{Kind, Wake};

use super::cores::Cores;
use crate::ids::{CoreId, CoreSet};
use crate::lock::{Lock, LockGuard};
use crate::platform::Platform;
use crate::vgic::Gic;

/// A flag for each core, which another raises and then kicks it. What the one wrote before it raised
/// the flag, the other sees once it has taken it, and the reverse.
#[derive(Default)]
pub struct CoreFlags(AtomicU8);

impl CoreFlags {
    /// Raises those of `cores`, and returns all that were raised before.
    pub fn raise(&self, cores: CoreSet) -> CoreSet {
        CoreSet(self.0.fetch_or(cores.0, Ordering::Release))
    }

    /// Lowers that of `core`, and says whether it was raised. If not, nothing is written.
    #[inline(always)]
    pub fn take(&self, core: CoreId) -> bool {
        let own = CoreSet::only(core).0;
        self.0.load(Ordering::Relaxed) & own != 0 && self.0.fetch_and(!own, Ordering::AcqRel) != 0
    }

    /// Whether any is raised.
    pub fn any(&self) -> bool {
        self.0.load(Ordering::Acquire) != 0
    }
}

/// The scaler under its lock, and the cores that have to ask it again.
#[repr(C)]
pub struct SharedScaler<P> {
    woken: CoreFlags,
    cores: Lock<Cores>,
    platform: PhantomData<fn() -> P>,
}

/// The scaler, while this core has its lock.
pub type LockedScaler<'a> = LockGuard<'a, Cores>;

impl<P: Platform> SharedScaler<P> {
    /// With every domain of `system` about to boot.
    pub fn new(system: &System) -> Self {
        let kinds = system.domains.iter().map(|config| kind(system, config));
        Self {
            woken: CoreFlags::default(),
            cores: Lock::new(kinds.collect()),
            platform: PhantomData,
        }
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> LockedScaler<'_> {
        self.cores.lock()
    }

    /// Kicks the cores that a change concerns.
    pub fn wake(&self, Wake(cores): Wake) {
        if cores != CoreSet::EMPTY {
            self.woken.raise(cores);
            cores.iter().for_each(|core| P::GIC.kick(core));
        }
    }

    /// Whether the calling `core` has been woken since it last asked.
    #[inline(always)]
    pub fn take_wake(&self, core: CoreId) -> bool {
        self.woken.take(core)
    }
}

/// How a domain comes by its cores.
fn kind(system: &System, config: &image::Domain) -> Kind {
    let cores = config
        .cores
        .iter()
        .filter_map(|&core| CoreId::new(core.into()));
    match config.role {
        _ if config.is_sandbox() => Kind::Sandbox(config.vcpus()),
        _ if config.is_scheduled() => {
            let owned = system.domains.iter().flat_map(|domain| domain.cores.iter());
            let all = CoreSet::first(system.cores as usize).0;
            Kind::Scheduled(CoreSet(owned.fold(all, |free, core| free & !(1 << core))))
        }
        role::BASE => Kind::Base(cores.collect()),
        _ => Kind::Fixed(cores.collect()),
    }
}
