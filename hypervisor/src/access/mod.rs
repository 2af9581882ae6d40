//! The one check that every action of one domain on another passes.
//!
//! Whatever carries out such an action takes the [`Permit`] for it, and finds there whom to act on.
//! Only [`Guard::check`] makes one, so neither a missing check nor the wrong one compiles. In each pair
//! below the first example compiles, and the second differs only in its mistake. The permit has to be
//! for that action:
//!
//! ```
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! fn restart(cores: &mut Cores, permit: Permit<may::Restart>) {
//!     let _ = cores.restart(&permit);
//! }
//! ```
//! ```compile_fail,E0308
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! fn restart(cores: &mut Cores, permit: Permit<may::ReadStatus>) {
//!     let _ = cores.restart(&permit);
//! }
//! ```
//!
//! It cannot be made up, or turned on another domain:
//!
//! ```
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! fn restart(cores: &mut Cores, permit: Permit<may::Restart>, object: DomainId) {
//!     let permit @ Permit { .. } = permit;
//!     let _ = cores.restart(&permit);
//! }
//! ```
//! ```compile_fail,E0451
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! fn restart(cores: &mut Cores, permit: Permit<may::Restart>, object: DomainId) {
//!     let permit = Permit { object, ..permit };
//!     let _ = cores.restart(&permit);
//! }
//! ```
//!
//! Without one, the scaler can only be read:
//!
//! ```
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! # use bartizan_domain_scaler::Scaler;
//! fn restart(cores: &mut Scaler, sandbox: DomainId) {
//!     let _ = Scaler::restart(cores, sandbox);
//! }
//! ```
//! ```compile_fail,E0596
//! # use bartizan_hypervisor::{access::{Permit, may}, domain::cores::Cores, ids::DomainId};
//! # use bartizan_domain_scaler::Scaler;
//! fn restart(cores: &mut Cores, sandbox: DomainId) {
//!     let _ = Scaler::restart(cores, sandbox);
//! }
//! ```
//!
//! The policy decides among the actions that the system makes possible: no rule gives a domain a
//! channel that it is no end of, or lets any but a monitor load a policy.

pub mod may;
mod standing;

use bartizan_abi::image::{System, flag, role};
use bartizan_havc::class::{
    channel, console, core, device, domain, measurement, memory, payload, security,
};
use bartizan_havc::{Cache, Label, Permission, Server};

pub use self::may::Action;
pub use self::standing::Standing;
use crate::ids::DomainId;
use crate::lock::Yield;

/// The label of the hypervisor itself.
pub const HYPERVISOR: Label = Label(0);

/// Proof that [`Guard::check`] allowed the action `A`. A policy that loads waits for every core to
/// take a kick, so a permit must not be kept across a pause.
#[derive(Debug)]
pub struct Permit<A> {
    subject: DomainId,
    object: DomainId,
    action: A,
}

impl<A: Copy> Permit<A> {
    /// The domain that may act.
    pub fn subject(&self) -> DomainId {
        self.subject
    }

    /// The domain that may be acted on.
    pub fn object(&self) -> DomainId {
        self.object
    }

    /// What may be done.
    pub fn action(&self) -> A {
        self.action
    }
}

/// A decision that the policy wants logged.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// Who acts.
    pub source: Label,
    /// What is acted on.
    pub target: Label,
    /// How.
    pub permission: Permission,
    /// The subject asked for the action, and was refused.
    pub is_violation: bool,
}

/// A system and the policy in force, as one core sees them.
#[derive(Clone, Copy)]
pub struct Guard<'a, 'banks> {
    /// The system.
    pub system: &'a System,
    /// The policy.
    pub server: &'a Server<'banks, Yield>,
    /// That core's cache.
    pub cache: &'a Cache,
}

impl Guard<'_, '_> {
    /// Decides whether `subject` may do `action` to `object`.
    #[inline(always)]
    pub fn check<A: Copy + Into<Action>>(
        self,
        subject: DomainId,
        action: A,
        object: DomainId,
        log: impl FnOnce(Event),
    ) -> Option<Permit<A>> {
        let permit = Permit {
            subject,
            object,
            action,
        };
        let action = action.into();
        if action == Action::ReadStatus && subject == object {
            return Some(permit);
        }
        let (target, permission) = self.question(subject, action, object)?;
        let source = self.label(subject);
        let vector = self
            .server
            .lookup(self.cache, source, target, permission.class);
        if vector.logs(permission) {
            log(Event {
                source,
                target,
                permission,
                is_violation: !vector.allows(permission) && action.is_requested(),
            });
        }
        vector.allows(permission).then_some(permit)
    }

    fn label(self, domain: DomainId) -> Label {
        Label(self.system.policy.domains[domain.index()].into())
    }

    /// What to ask the policy, if the action is possible at all.
    #[inline(always)]
    fn question(
        self,
        subject: DomainId,
        action: Action,
        object: DomainId,
    ) -> Option<(Label, Permission)> {
        let config = |id: DomainId| self.system.domains.get(id.index());
        let monitor = |id| config(id).filter(|config| config.role == role::MONITOR);
        let is = |index: u32, id: DomainId| index as usize == id.index();
        let watches =
            |right| monitor(subject).filter(|m| is(m.watch, object) && m.flags & right != 0);
        let of_object = |permission| config(object).map(|_| (self.label(object), permission));
        let of_channel = |index: usize, permission| {
            let ends = self
                .system
                .channels
                .get(index)?
                .ends
                .map(|end| end.domain as usize);
            let pair = [subject.index(), object.index()];
            let label = Label(self.system.policy.channels[index].into());
            (ends == pair || ends == [pair[1], pair[0]]).then_some((label, permission))
        };
        match action {
            Action::ReadMemory => watches(flag::READS_MEMORY).and(of_object(memory::READ)),
            Action::ReadRegisters => watches(flag::READS_REGISTERS).and(of_object(core::INSPECT)),
            Action::Protect => watches(flag::ENFORCES).and(of_object(memory::PROTECT)),
            Action::Borrow => monitor(subject).and(of_object(core::BORROW)),
            Action::LoadPayload => {
                let label = Label(self.system.policy.payloads[subject.index()].into());
                monitor(subject).map(|_| (label, payload::LOAD))
            }
            Action::MapStore => config(object)
                .filter(|paged| paged.flags & flag::EXPOSE_STORE != 0)
                .and(of_object(memory::MAP_STORE)),
            Action::Message => monitor(subject)
                .filter(|m| is(m.relay, object))
                .and(of_object(domain::MESSAGE)),
            Action::NotifyMonitor => monitor(object)
                .filter(|m| is(m.watch, subject) || is(m.relay, subject))
                .and(of_object(domain::NOTIFY)),
            Action::ReadStatus => of_object(domain::STATUS),
            Action::Lend => of_object(core::LEND),
            Action::Switch => of_object(core::SWITCH),
            Action::Reclaim => of_object(core::RECLAIM),
            Action::Start => of_object(domain::START),
            Action::Restart => of_object(domain::RESTART),
            Action::Load => of_object(domain::LOAD),
            Action::UseConsole => of_object(console::USE),
            Action::UseChannel(index) => of_channel(index, channel::USE),
            Action::NotifyChannel(index) => of_channel(index, channel::RING),
            Action::MapDevice(label) => Some((label, device::MAP)),
            // Only a monitor's runtime verifies signatures and tells the proxy.
            Action::LoadPolicy => monitor(subject).map(|_| (HYPERVISOR, security::LOAD_POLICY)),
            Action::ReadAudit => monitor(subject).map(|_| (HYPERVISOR, security::READ_AUDIT)),
            Action::Quote => monitor(subject).map(|_| (HYPERVISOR, measurement::QUOTE)),
            Action::Extend => Some((HYPERVISOR, measurement::EXTEND)),
            Action::ReadCounters => Some((HYPERVISOR, security::STATUS)),
            Action::Decide(class) => self
                .cache
                .serves(class)
                .then_some((HYPERVISOR, class.decide())),
        }
    }
}

#[cfg(test)]
mod tests;
