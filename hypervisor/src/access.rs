//! The one check that every action of one domain on another passes.
//!
//! Such an action takes a [`Permit`], which only [`Guard::check`] can make, so forgetting the check
//! does not compile. The policy decides among the actions that the system makes possible: no rule
//! gives a domain a channel that it is no end of, or lets any but a monitor load a policy.

use bartizan_abi::image::{System, flag, role};
use bartizan_havc::class::{channel, console, core, device, domain, memory, payload, security};
use bartizan_havc::{Cache, Label, Permission, Server};

use crate::ids::DomainId;
use crate::lock::Yield;

/// The label of the hypervisor itself.
pub const HYPERVISOR: Label = Label(0);

/// What one domain may want to do to another. Where there is no other, it names itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Have its RAM mapped, read-only.
    ReadMemory,
    /// Sample its cores' control registers.
    ReadRegisters,
    /// Have its kernel's code write-protected.
    Protect,
    /// Run on one of its cores for a slice.
    Borrow,
    /// Run a new payload.
    LoadPayload,
    /// Have the store of this paged domain mapped, to read and to write.
    MapStore,
    /// Learn of its state, its resets and its faults.
    ReadStatus,
    /// Exchange mailbox messages with it.
    Message,
    /// Raise the doorbell of this monitor.
    Notify,
    /// Give it one of the base's cores.
    Lend,
    /// Give it a core that another sandbox has.
    Switch,
    /// Take a core from it.
    Reclaim,
    /// Have it boot, by giving it a core.
    Start,
    /// Have it boot afresh.
    Restart,
    /// Replace its program.
    Load,
    /// Read and type on its console.
    UseConsole,
    /// Share the memory of the channel with this index with it.
    UseChannel(usize),
    /// Ring it on the channel with this index.
    Ring(usize),
    /// Have the registers of the device with this label mapped.
    MapDevice(Label),
    /// Replace the policy.
    LoadPolicy,
    /// Take lines from the audit log.
    ReadAudit,
    /// Read the policy's version and the caches' counters.
    ReadCounters,
    /// Ask for decisions in a class that the policy defines for guests.
    Decide(bartizan_havc::Class),
}

impl Action {
    /// Whether it is checked only because its subject asked for it. The others are also checked when
    /// a policy loads or the other side stirs, so their denials are no evidence against the subject.
    pub fn is_requested(self) -> bool {
        use Action::*;
        !matches!(
            self,
            ReadMemory | Borrow | MapStore | Notify | UseConsole | UseChannel(_) | MapDevice(_)
        )
    }
}

/// Proof that [`Guard::check`] allowed an action on a domain. A policy that loads waits for every
/// core to take a kick, so a permit must not be kept across a pause.
#[derive(Debug)]
pub struct Permit {
    object: DomainId,
}

impl Permit {
    /// The domain that may be acted on.
    pub fn object(&self) -> DomainId {
        self.object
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
    pub is_offence: bool,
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
    pub fn check(
        self,
        subject: DomainId,
        action: Action,
        object: DomainId,
        log: impl FnOnce(Event),
    ) -> Option<Permit> {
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
                is_offence: !vector.allows(permission) && action.is_requested(),
            });
        }
        vector.allows(permission).then_some(Permit { object })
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
            Action::Notify => monitor(object)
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
            Action::Ring(index) => of_channel(index, channel::RING),
            Action::MapDevice(label) => Some((label, device::MAP)),
            // Only a monitor's runtime verifies signatures and tells the proxy.
            Action::LoadPolicy => monitor(subject).map(|_| (HYPERVISOR, security::LOAD_POLICY)),
            Action::ReadAudit => monitor(subject).map(|_| (HYPERVISOR, security::READ_AUDIT)),
            Action::ReadCounters => Some((HYPERVISOR, security::STATUS)),
            Action::Decide(class) => self
                .cache
                .serves(class)
                .then_some((HYPERVISOR, class.decide())),
        }
    }
}

#[cfg(test)]
mod tests {
    use bartizan_abi::image::Channel;
    use bartizan_havc::compile::Policy;
    use bartizan_havc::{Bank, Class, Name};
    use zerocopy::FromZeros;

    use super::*;
    use crate::testing::watched_system;

    #[test]
    fn not_even_a_permissive_policy_allows_what_the_system_does_not_provide_for() {
        let mut system = watched_system();
        // A `watch` means nothing without the role.
        let mut pretender = system.domains[1];
        pretender.role = role::GUEST;
        system.domains.push(pretender).unwrap();
        let mut channel = Channel::new_zeroed();
        channel.ends[1].domain = 2;
        system.channels.push(channel).unwrap();

        let text = "class door class door { open } type t; permissive t;";
        let (policy, label) = (Policy::compile(text).unwrap(), Name::new("t").unwrap());
        let (bytes, mut banks) = (policy.bytes(), vec![Bank::new_zeroed(), Bank::new_zeroed()]);
        let (server, cache) = (
            Server::new(banks.first_chunk_mut().unwrap()),
            Cache::new(32).unwrap(),
        );
        let copy = |at, into: &mut [u8]| into.copy_from_slice(&bytes[at..][..into.len()]);
        server
            .load([&label.0], 0, bytes.len(), copy, || ())
            .unwrap();
        server.refresh(&cache);

        let (system, server, cache) = (&system, &server, &cache);
        let guard = Guard {
            system,
            server,
            cache,
        };
        let allowed = |action| {
            let pairs = DomainId::all(4).flat_map(|s| DomainId::all(4).map(move |o| (s, o)));
            let pairs = pairs.filter(|&(s, o)| guard.check(s, action, o, drop).is_some());
            Vec::from_iter(pairs.map(|(s, o)| (s.index(), o.index())))
        };
        for action in [Action::ReadMemory, Action::Message] {
            assert_eq!(allowed(action), [(1, 0)]);
        }
        assert_eq!(allowed(Action::Notify), [(0, 1)]);
        assert_eq!(
            allowed(Action::ReadRegisters),
            [],
            "it has not declared that"
        );
        assert_eq!(allowed(Action::Ring(0)), [(0, 2), (2, 0)]);
        assert_eq!(allowed(Action::UseChannel(1)), []);
        for action in [Action::LoadPolicy, Action::ReadAudit, Action::LoadPayload] {
            assert_eq!(allowed(action), [(1, 0), (1, 1), (1, 2), (1, 3)]);
        }
        for class in [0, Class::FIRST_GUEST as u8, u8::MAX] {
            assert_eq!(allowed(Action::Decide(Class(class))), []);
        }
    }
}
