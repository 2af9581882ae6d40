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
    let policy = Policy::compile(text).unwrap();
    let label = Name::new("t").unwrap();
    let bytes = policy.bytes();
    let mut banks = Vec::from_iter((0..2).map(|_| Bank::new_zeroed()));
    let server = Server::new(banks.first_chunk_mut().unwrap());
    let cache = Cache::new(32).unwrap();
    let copy = |at, into: &mut [u8]| into.copy_from_slice(&bytes[at..][..into.len()]);
    server
        .load([&label.0], (0, bytes.len()), copy, || (), || ())
        .unwrap();
    server.refresh(&cache);

    let system = &system;
    let server = &server;
    let cache = &cache;
    let guard = Guard {
        system,
        server,
        cache,
    };
    let allowed = |action: Action| {
        let pairs = DomainId::all(4).flat_map(|s| DomainId::all(4).map(move |o| (s, o)));
        let pairs = pairs.filter(|&(s, o)| guard.check(s, action, o, drop).is_some());
        Vec::from_iter(pairs.map(|(s, o)| (s.index(), o.index())))
    };
    for action in [Action::ReadMemory, Action::Message] {
        assert_eq!(allowed(action), [(1, 0)]);
    }
    assert_eq!(allowed(Action::NotifyMonitor), [(0, 1)]);
    assert_eq!(
        allowed(Action::ReadRegisters),
        [],
        "it has not declared that"
    );
    assert_eq!(allowed(Action::NotifyChannel(0)), [(0, 2), (2, 0)]);
    assert_eq!(allowed(Action::UseChannel(1)), []);
    for action in [
        Action::LoadPolicy,
        Action::ReadAudit,
        Action::LoadPayload,
        Action::Quote,
    ] {
        assert_eq!(allowed(action), [(1, 0), (1, 1), (1, 2), (1, 3)]);
    }
    for class in [0, Class::FIRST_GUEST as u8, u8::MAX] {
        assert_eq!(allowed(Action::Decide(Class(class))), []);
    }
}

impl<A> Permit<A> {
    /// A permit that nobody checked.
    pub fn forged(action: A) -> Self {
        let first = DomainId::new(0).unwrap();
        Self {
            subject: first,
            object: first,
            action,
        }
    }
}
