//! The policy in force, and the check that asks it.
//!
//! Each core asks through its own cache, so a check that hits takes no lock. Whatever the policy
//! wants logged goes to the [`audit`] log. A handler gets a [`Caller`], and asks that for permits.

pub mod audit;
pub mod filtered;
mod load;
pub mod mappings;
pub mod questions;
#[cfg(test)]
mod tests;

use bartizan_abi::call::Error;
use bartizan_abi::image::{MAX_CORES, System};
use bartizan_havc::{Bank, Cache, Server};
use spin::once::Once;

use self::audit::AuditLog;
pub use self::load::{LoadRequest, load};
use crate::access::{Action, Event, Guard, Permit};
use crate::config::image::BootImage;
use crate::domain::{CoreFlags, Domain, Domains};
use crate::ids::DomainId;
use crate::lock::{Lock, Yield};
use crate::platform::{Platform, Processor};

/// The parts of the policy that are too large to pass through a stack.
pub struct PolicyStorage {
    caches: [Once<Cache, Yield>; MAX_CORES],
    audit: AuditLog,
}

impl PolicyStorage {
    /// With nothing in it.
    pub const fn empty() -> Self {
        Self {
            caches: [const { Once::new() }; _],
            audit: AuditLog::empty(),
        }
    }
}

/// The policy in force, and what it rules over.
pub struct Policy<P: Platform> {
    /// The system, which says what is possible at all.
    pub system: &'static System,
    /// Its domains.
    pub domains: &'static Domains<P>,
    /// What has been logged.
    pub audit: &'static AuditLog,
    /// The cores that may still be acting on the last policy.
    pub stale: CoreFlags,
    /// The board is an emulator, and so has other devices to map.
    is_emulated: bool,
    server: Server<'static, Yield>,
    caches: [&'static Cache; MAX_CORES],
    /// Held for the whole of a load.
    loading: Lock<()>,
}

impl<P: Platform> Policy<P> {
    /// Puts the boot image's policy in force. `None` if that is damaged.
    #[inline(never)]
    pub fn new(
        image: &BootImage,
        domains: &'static Domains<P>,
        banks: &'static mut [Bank; 2],
        storage: &'static PolicyStorage,
        is_emulated: bool,
    ) -> Option<Self> {
        let settings = &image.system.policy;
        let server = Server::new(banks);
        let table = image.file(settings.table)?;
        let copy = |at, into: &mut [u8]| into.copy_from_slice(&table[at..][..into.len()]);
        let first = (settings.version, table.len());
        let loaded = server.load(settings.types(), first, copy, || (), || ());
        loaded.ok()?;
        for cache in &storage.caches {
            let empty = Cache::new(settings.cache_entries as usize)?;
            server.refresh(cache.call_once(|| empty));
        }
        Some(Self {
            system: image.system,
            domains,
            audit: &storage.audit,
            stale: CoreFlags::default(),
            is_emulated,
            server,
            caches: storage.caches.each_ref().map(Once::wait),
            loading: Lock::new(()),
        })
    }

    /// The calling core's cache.
    fn cache(&self) -> &'static Cache {
        self.caches[P::Cpu::id().unwrap_or_default().index()]
    }

    /// A core drops its decisions under an older policy only here, so a load costs it nothing until
    /// its next check.
    #[inline(always)]
    fn guard(&self) -> Guard<'_, 'static> {
        let cache = self.cache();
        self.server.refresh(cache);
        Guard {
            system: self.system,
            server: &self.server,
            cache,
        }
    }

    /// Makes the real-time domains' [standing](crate::access::Standing) decisions anew.
    pub fn renew_standing(&self) {
        for domain in self.domains.iter().filter(|domain| domain.is_real_time()) {
            domain.standing.renew(self.guard(), domain.id);
        }
    }

    /// `domain`, as the subject of checks.
    pub fn caller(&self, domain: &'static Domain<P>) -> Caller<'_, P> {
        Caller {
            domain,
            policy: self,
        }
    }

    #[cold]
    #[inline(never)]
    fn log(&self, subject: &Domain<P>, event: Event) {
        let record = || {
            self.server
                .record(self.cache(), event.source, event.target, event.permission)
        };
        let quarantines = self.system.policy.quarantine >> subject.id.index() & 1 != 0;
        let is_finding = quarantines && event.is_violation;
        self.audit.log(self.domains, subject, is_finding, record);
    }
}

/// The domain that a handler works for. It reaches any other only through a permit.
pub struct Caller<'a, P: Platform> {
    /// The domain.
    pub domain: &'static Domain<P>,
    /// The policy that it is under.
    pub policy: &'a Policy<P>,
}

impl<P: Platform> Copy for Caller<'_, P> {}

impl<P: Platform> Clone for Caller<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Caller<'_, P> {
    /// Asks whether it may do `action` to `object`, and logs what the policy wants logged. The check
    /// is compiled into each use, where all but its own action's part falls away.
    #[inline(always)]
    pub fn may_do<A: Copy + Into<Action>>(self, action: A, object: DomainId) -> Option<Permit<A>> {
        let log = |event| self.policy.log(self.domain, event);
        self.policy
            .guard()
            .check(self.domain.id, action, object, log)
    }

    /// Checks an action that concerns no other domain.
    pub fn may<A: Copy + Into<Action>>(self, action: A) -> Option<Permit<A>> {
        self.may_do(action, self.domain.id)
    }

    /// Checks this monitor's action on the domain that it watches.
    pub fn on_watched<A: Copy + Into<Action>>(self, action: A) -> Result<Permit<A>, Error> {
        let id = DomainId::new(self.domain.config.watch as usize);
        id.and_then(|id| self.may_do(action, id))
            .ok_or(Error::Denied)
    }

    /// Checks this monitor's action on the domain that relays for it.
    pub fn on_relay<A: Copy + Into<Action>>(self, action: A) -> Result<Permit<A>, Error> {
        let id = DomainId::new(self.domain.config.relay as usize);
        id.and_then(|id| self.may_do(action, id))
            .ok_or(Error::Denied)
    }

    /// Asks without a record, before an action that the other side has set off. Otherwise that side
    /// could fill this domain's log with denials, or have it blamed for one.
    pub fn would_allow(self, action: Action, object: DomainId) -> bool {
        let permit = self
            .policy
            .guard()
            .check(self.domain.id, action, object, |_| {});
        permit.is_some()
    }

    /// The domain that `permit` lets it act on.
    #[inline(always)]
    pub fn object<A: Copy>(self, permit: &Permit<A>) -> &'static Domain<P> {
        self.policy.domains.object(permit)
    }
}
