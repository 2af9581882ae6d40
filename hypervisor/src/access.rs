//! The one check that every action of one domain on another passes.
//!
//! Such an action takes a [`Permit`], which only [`check`] can make, so forgetting the check does
//! not compile.

use bartizan_abi::image::{System, role};

use crate::ids::DomainId;

/// What one domain may want to do to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Have its RAM mapped, read-only.
    ReadMemory,
    /// Learn of its resets and faults.
    ReadStatus,
    /// Exchange mailbox messages with it.
    Message,
    /// Raise its doorbell interrupt.
    Notify,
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
    let watches = |monitor: DomainId, watched: DomainId| {
        system.domains.get(monitor.index()).is_some_and(|monitor| {
            monitor.role == role::MONITOR && monitor.watch as usize == watched.index()
        })
    };
    let allowed = match action {
        Action::ReadMemory | Action::ReadStatus | Action::Message => watches(subject, object),
        Action::Notify => watches(object, subject),
    };
    allowed.then_some(Permit { object })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::watched_system;

    #[test]
    fn only_a_monitor_and_the_domain_that_it_watches_may_act_on_each_other() {
        let mut system = watched_system();
        // A `watch` means nothing without the role.
        let mut pretender = system.domains[1];
        pretender.role = role::GUEST;
        system.domains.push(pretender).unwrap();

        let allowed = |action| {
            let pairs = DomainId::all(4).flat_map(|s| DomainId::all(4).map(move |o| (s, o)));
            pairs
                .filter(|&(s, o)| check(&system, s, action, o).is_some())
                .map(|(s, o)| (s.index(), o.index()))
                .collect::<Vec<_>>()
        };
        for action in [Action::ReadMemory, Action::ReadStatus, Action::Message] {
            assert_eq!(allowed(action), [(1, 0)]);
        }
        assert_eq!(allowed(Action::Notify), [(0, 1)]);
    }
}
