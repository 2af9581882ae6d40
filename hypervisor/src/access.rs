//! The one check that every action of one domain on another passes.
//!
//! Such an action takes a [`Permit`], which only [`check`] can make, so forgetting the check does
//! not compile.

use bartizan_abi::image::{System, flag, role};

use crate::ids::DomainId;

/// What one domain may want to do to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Have its RAM mapped, read-only.
    ReadMemory,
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
}

/// Proof that [`check`] allowed an action on a domain.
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

/// Decides whether `subject` may do `action` to `object`.
pub fn check(
    system: &System,
    subject: DomainId,
    action: Action,
    object: DomainId,
) -> Option<Permit> {
    let (actor, target) = (
        system.domains.get(subject.index())?,
        system.domains.get(object.index())?,
    );
    let watches = actor.role == role::MONITOR && actor.watch as usize == object.index();
    let manages = actor.role == role::BASE;
    let allowed = match action {
        Action::ReadMemory | Action::Message => watches,
        Action::ReadStatus => watches || manages || subject == object,
        Action::Notify => target.role == role::MONITOR && target.watch as usize == subject.index(),
        Action::Lend | Action::Switch | Action::Reclaim | Action::Restart | Action::Load => {
            manages && target.is_sandbox()
        }
        Action::UseConsole => manages && target.flags & flag::ATTACHABLE != 0,
        Action::UseChannel(index) | Action::Ring(index) => {
            let channel = system.channels.get(index)?;
            channel.end_of(subject.index())? != channel.end_of(object.index())?
        }
    };
    allowed.then_some(Permit { object })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::watched_system;

    #[test]
    fn each_action_is_allowed_only_to_the_domain_whose_role_needs_it() {
        let mut system = watched_system();
        // A `watch` means nothing without the role.
        let mut pretender = system.domains[1];
        pretender.role = role::GUEST;
        pretender.cores = zerocopy::FromZeros::new_zeroed();
        system.domains.push(pretender).unwrap();

        let allowed = |action| {
            let pairs = DomainId::all(4).flat_map(|s| DomainId::all(4).map(move |o| (s, o)));
            pairs
                .filter(|&(s, o)| check(&system, s, action, o).is_some())
                .map(|(s, o)| (s.index(), o.index()))
                .collect::<Vec<_>>()
        };
        for action in [Action::ReadMemory, Action::Message] {
            assert_eq!(allowed(action), [(1, 0)]);
        }
        assert_eq!(allowed(Action::Notify), [(0, 1)]);
        assert_eq!(allowed(Action::Lend), [(0, 2)]);
        assert_eq!(allowed(Action::UseConsole), []);
    }
}
