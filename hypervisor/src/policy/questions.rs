//! What guests may ask about the policy: its status, and decisions in the classes that it defines
//! for them. An answer always comes from the policy that numbered the question.

use bartizan_abi::control::Refusal;
use bartizan_abi::policy::{Answer, Names, Question, Status};
use bartizan_havc::{Cache, Class, Label, Name, Permission, Type};

use super::{Caller, Policy};
use crate::access::{Event, Permit, may};
use crate::platform::Platform;

/// [`STATUS`](bartizan_abi::policy::operation::STATUS).
pub fn status<P: Platform>(policy: &Policy<P>, _: Permit<may::ReadCounters>) -> Status {
    let counters = policy.caches.map(Cache::counters);
    Status {
        version: policy.server.version().unwrap_or(0),
        cache_entries: policy.system.policy.cache_entries,
        cores: policy.system.cores,
        counters: counters.map(|core| [core.hits, core.misses, core.evictions]),
    }
}

/// [`RESOLVE`](bartizan_abi::policy::operation::RESOLVE). A domain that may not ask about the class
/// learns nothing of the other names.
#[inline(never)]
pub fn resolve<P: Platform>(caller: Caller<P>, names: &Names) -> Result<Question, Refusal> {
    let policy = caller.policy;
    let (class, sequence, rest) = policy.server.with_table(|table, sequence| {
        let class = table.find_class(&Name(names.class));
        let permission = class.and_then(|c| table.find_permission(c, &Name(names.permission)));
        let source = table.find_type(&Name(names.source));
        let target = table.find_type(&Name(names.target));
        (class, sequence as u64, source.zip(target).zip(permission))
    });
    let class = class.ok_or(Refusal::Denied)?;
    policy.server.refresh(policy.cache());
    may_decide(caller, class, sequence)?;
    let ((Type(source), Type(target)), permission) = rest.ok_or(Refusal::UnknownName)?;
    Ok(Question {
        sequence,
        source,
        target,
        class: class.0,
        permission: permission.bit(),
        reserved: 0,
    })
}

/// [`DECIDE`](bartizan_abi::policy::operation::DECIDE).
#[inline(never)]
pub fn decide<P: Platform>(caller: Caller<P>, question: Question) -> Result<Answer, Refusal> {
    let policy = caller.policy;
    let class = Class(question.class);
    let source = Label::of(Type(question.source));
    let target = Label::of(Type(question.target));
    let permission = Permission::new(class, question.permission);
    if question.permission != permission.bit() || question.reserved != 0 {
        return Err(Refusal::Malformed);
    }
    policy.server.refresh(policy.cache());
    let may::Decide(class) = may_decide(caller, class, question.sequence)?.action();
    let vector = policy.server.lookup(policy.cache(), source, target, class);
    // A miss may have moved this core on to a newer policy.
    require_sequence(policy, question.sequence)?;
    if vector.logs(permission) {
        let event = Event {
            source,
            target,
            permission,
            is_violation: false,
        };
        policy.log(caller.domain, event);
    }
    Ok(Answer {
        allowed: vector.allows(permission).into(),
        vector: vector.allowed(),
    })
}

/// Checks that `caller` may ask about `class`. Under another policy than the one with that `sequence`
/// number it would be another class, so a denial there is neither logged nor a finding.
#[inline(never)]
fn may_decide<P: Platform>(
    caller: Caller<P>,
    class: Class,
    sequence: u64,
) -> Result<Permit<may::Decide>, Refusal> {
    let Caller { domain, policy } = caller;
    let mut logged = None;
    let log = |event| logged = Some(event);
    let permit = (policy.guard()).check(domain.id, may::Decide(class), domain.id, log);
    require_sequence(policy, sequence)?;
    logged.inspect(|&event| policy.log(domain, event));
    permit.ok_or(Refusal::Denied)
}

/// Fails unless this core's decisions come from the policy with that number.
fn require_sequence<P: Platform>(policy: &Policy<P>, sequence: u64) -> Result<(), Refusal> {
    let is_current = policy.cache().sequence() as u64 == sequence;
    is_current.then_some(()).ok_or(Refusal::Stale)
}
