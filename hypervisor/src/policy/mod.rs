//! The policy in force: loading one, and what guests may ask about it.

use core::cell::RefCell;
use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::call::Error;
use bartizan_abi::control::Refusal;
use bartizan_abi::image::{MAX_CORES, System};
use bartizan_abi::measure::name;
use bartizan_abi::policy::{Answer, Names, Outcome, Question, Status, operation};
use bartizan_havc::audit::Record;
use bartizan_havc::{self as havc, Cache, Class, Label, Name, Permission, Server, Type, Vector};
use sha2::{Digest, Sha256};
use spin::once::Once;
use zerocopy::FromBytes;

use super::control::{Data, data};
use super::domain::Domain;
use super::runner::Runner;
use super::signals::Signal;
use super::{Board, Kernel, audit, spaces};
use crate::access::{Action, Event, Guard, Permit, may};
use crate::arch::boot::Packed;
use crate::arch::cpu;
use crate::arch::ram::SystemRam;
use crate::ids::{CoreSet, DomainId, GuestAddr};
use crate::lock::{Lock, Yield};
use crate::memory::locate;
use crate::vgic::Gic;

static CACHES: [Once<Cache, Yield>; MAX_CORES] = [const { Once::new() }; _];

pub struct Policy {
    server: Server<'static, Yield>,
    caches: [&'static Cache; MAX_CORES],
    /// Held for the whole of a load.
    loading: Lock<()>,
    /// A bit for each core that may still be acting on the last policy.
    pub stale: AtomicU8,
}

impl Policy {
    /// Puts the boot image's policy in force. `None` if that is damaged.
    #[inline(never)]
    pub fn new(packed: &Packed, ram: &mut SystemRam) -> Option<Self> {
        let settings = &packed.system.policy;
        let (server, table) = (
            Server::new(ram.policy_banks()?),
            packed.file(settings.table)?,
        );
        let copy = |at, into: &mut [u8]| into.copy_from_slice(&table[at..][..into.len()]);
        server
            .load(settings.types(), settings.version, table.len(), copy, || ())
            .ok()?;
        for cache in &CACHES {
            let empty = Cache::new(settings.cache_entries as usize)?;
            server.refresh(cache.call_once(|| empty));
        }
        Some(Self {
            server,
            caches: CACHES.each_ref().map(Once::wait),
            loading: Lock::new(()),
            stale: AtomicU8::new(0),
        })
    }

    /// The calling core's cache.
    fn cache(&self) -> &'static Cache {
        self.caches[cpu::id().unwrap_or_default().index()]
    }

    /// The log's line about `event`, if the policy in force has names for all of it.
    pub fn record(&self, event: Event) -> Option<Record> {
        self.server
            .record(event.source, event.target, event.permission)
    }

    /// Swaps in a table that `copy` hands over piece by piece. The permit is spent on that, though
    /// there are pauses: the caller holds `loading`, so no other load can revoke it.
    fn replace(
        &self,
        _: Permit<may::LoadPolicy>,
        kernel: &Kernel,
        sizes: (u64, usize),
        mut copy: impl FnMut(usize, &mut [u8]),
        pause: impl FnMut(),
    ) -> Result<(), havc::Refusal> {
        let hash = RefCell::new(Sha256::new());
        let copy = |at, into: &mut [u8]| {
            copy(at, into);
            hash.borrow_mut().update(into);
        };
        let measure = || kernel.record(hash.take().finalize().into(), [name::POLICY_UPDATE, ""]);
        self.server
            .load_noting(kernel.system().policy.types(), sizes, copy, pause, measure)
    }

    fn status(&self, _: Permit<may::ReadCounters>, system: &System) -> Status {
        let counters = self.caches.map(Cache::counters);
        Status {
            version: self.server.version().unwrap_or(0),
            cache_entries: system.policy.cache_entries,
            cores: system.cores,
            counters: counters.map(|core| [core.hits, core.misses, core.evictions]),
        }
    }

    /// A decision in a class that the policy defines for guests.
    fn decide(&self, permit: Permit<may::Decide>, source: Label, target: Label) -> Vector {
        self.server
            .lookup(self.cache(), source, target, permit.action().0)
    }

    /// Drops the calling core's decisions under an older policy.
    #[inline(never)]
    pub fn refresh(&self) {
        self.server.refresh(self.cache());
    }
}

impl Kernel {
    /// Asks the policy whether `subject` may do `action` to `object`, and logs what it wants logged.
    #[inline(always)]
    pub fn check<A: Copy + Into<Action>>(
        &self,
        gic: &impl Gic,
        subject: &Domain,
        action: A,
        object: DomainId,
    ) -> Option<Permit<A>> {
        let (system, server, cache) = (self.system(), &self.policy.server, self.policy.cache());
        let log = |event| audit::log(self, gic, subject, event);
        Guard {
            system,
            server,
            cache,
        }
        .check(subject.id, action, object, log)
    }

    /// Asks without a record, before an action that the other side has set off. Otherwise that side
    /// could fill the subject's log with denials, or have it blamed for one.
    pub fn would_allow(&self, subject: &Domain, action: Action, object: DomainId) -> bool {
        let (system, server, cache) = (self.system(), &self.policy.server, self.policy.cache());
        Guard {
            system,
            server,
            cache,
        }
        .check(subject.id, action, object, |_| {})
        .is_some()
    }
}

impl<B: Board> Runner<'_, B> {
    /// Checks what this domain asks to do to `object`, where a few instructions do not matter.
    #[inline(always)]
    pub fn may_do<A: Copy + Into<Action>>(&self, action: A, object: DomainId) -> Option<Permit<A>> {
        self.check(action.into(), object)?.narrow(action)
    }

    #[inline(never)]
    fn check(&self, action: Action, object: DomainId) -> Option<Permit<Action>> {
        self.core.kernel.check(B::GIC, self.domain, action, object)
    }

    /// Checks an action that concerns no other domain.
    pub fn may<A: Copy + Into<Action>>(&self, action: A) -> Option<Permit<A>> {
        self.may_do(action, self.domain.id)
    }

    /// [`LOAD`](bartizan_abi::policy::LOAD). An eviction waits until it is over.
    #[cold]
    #[inline(never)]
    pub fn load_policy(
        &mut self,
        from: GuestAddr,
        length: u64,
        version: u64,
    ) -> Result<u64, Error> {
        let (kernel, own) = (self.core.kernel, self.domain.ram());
        let (policy, system) = (&kernel.policy, kernel.system());
        let loading = policy.loading.try_lock();
        let permit = self.may(may::LoadPolicy).ok_or(Error::Denied)?;
        locate(own.banks, from, length)?;
        let this = self.core.id;
        let mut pause = || self.pause().unwrap_or(());
        let copy = |at, into: &mut [u8]| own.read(from.offset(at as u64), into).expect("located");
        let loaded = match loading {
            Some(_) => policy.replace(permit, kernel, (version, length as usize), copy, &mut pause),
            None => Err(havc::Refusal::Busy),
        };
        if let Err(refusal) = loaded {
            let Outcome(code) = match refusal {
                havc::Refusal::Table(_) => Outcome::MALFORMED,
                havc::Refusal::NotNewer => Outcome::NOT_NEWER,
                havc::Refusal::MissingType(_) => Outcome::MISSING_TYPE,
                havc::Refusal::Busy => Outcome::INTERRUPTED,
            };
            return Ok(code.into());
        }

        policy.refresh();
        // A core takes a kick only between actions, and no guest can keep it from that.
        let cores = CoreSet::first(system.cores as usize).without(this);
        policy.stale.store(cores.0, Ordering::Release);
        cores.iter().for_each(|core| B::GIC.kick(core));
        while policy.stale.load(Ordering::Acquire) != 0 {
            pause();
        }
        for domain in kernel.domains() {
            spaces::follow_policy(kernel, B::GIC, domain, &mut pause);
            // What the old policy held up may now move.
            (0..domain.port_list.len()).for_each(|port| domain.signal(B::GIC, Signal::Port(port)));
        }
        self.domain.remark(
            kernel,
            B::GIC,
            format_args!("policy version {version} is in force"),
        );
        Ok(Outcome::LOADED.0.into())
    }

    /// Carries out one of the control requests of [`operation`].
    #[inline(never)]
    pub fn policy_request(&self, operation: u16, body: &[u8]) -> Result<Data, Refusal> {
        let (kernel, malformed) = (self.core.kernel, Refusal::Malformed);
        Ok(match operation {
            operation::STATUS => {
                let permit = self.may(may::ReadCounters).ok_or(Refusal::Denied)?;
                data(kernel.policy.status(permit, kernel.system()))
            }
            operation::RESOLVE => {
                data(self.resolve(Names::ref_from_bytes(body).or(Err(malformed))?)?)
            }
            operation::DECIDE => {
                data(self.decide(Question::read_from_bytes(body).or(Err(malformed))?)?)
            }
            _ => return Err(Refusal::Unsupported),
        })
    }

    /// A domain that may not ask about the class learns nothing of the other names.
    fn resolve(&self, names: &Names) -> Result<Question, Refusal> {
        let policy = &self.core.kernel.policy;
        let (class, sequence, rest) = policy.server.with_table(|table, sequence| {
            let class = table.find_class(&Name(names.class));
            let permission = class.and_then(|c| table.find_permission(c, &Name(names.permission)));
            let [source, target] = [names.source, names.target].map(|n| table.find_type(&Name(n)));
            (class, sequence as u64, source.zip(target).zip(permission))
        });
        let class = class.ok_or(Refusal::Denied)?;
        policy.refresh();
        self.under(sequence, self.may(may::Decide(class)))?;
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

    fn decide(&self, question: Question) -> Result<Answer, Refusal> {
        let (kernel, class) = (self.core.kernel, Class(question.class));
        let [source, target] = [question.source, question.target].map(|of| Label::of(Type(of)));
        let permission = Permission::new(class, question.permission);
        if question.permission != permission.bit() || question.reserved != 0 {
            return Err(Refusal::Malformed);
        }
        // Numbers from another policy mean something else, and must not be logged as a denial.
        kernel.policy.refresh();
        self.under(question.sequence, Some(()))?;
        let permit = self.may(may::Decide(class));
        let lookup = |permit| kernel.policy.decide(permit, source, target);
        let vector = self.under(question.sequence, permit.map(lookup))?;
        if vector.logs(permission) {
            let is_offence = false;
            audit::log(
                kernel,
                B::GIC,
                self.domain,
                Event {
                    source,
                    target,
                    permission,
                    is_offence,
                },
            );
        }
        Ok(Answer {
            allowed: vector.allows(permission).into(),
            vector: vector.allowed(),
        })
    }

    /// What was just `granted`, if this core's decisions come from the policy with that number.
    fn under<T>(&self, sequence: u64, granted: Option<T>) -> Result<T, Refusal> {
        match self.core.kernel.policy.cache().sequence() as u64 == sequence {
            true => granted.ok_or(Refusal::Denied),
            false => Err(Refusal::Stale),
        }
    }
}
