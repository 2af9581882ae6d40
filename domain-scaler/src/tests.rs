//! An exhaustive search of a small system, and the refusals.
//!
//! The search takes a change and the waking of its cores as one step. The hypervisor's tests search what
//! lies between the two.

use std::collections::HashSet;

use bartizan_abi::control::{Refusal, state};

use super::*;

const START: Start = Start {
    entry: 0,
    argument: 0,
};
const BASE: DomainId = DomainId::FIRST;
const BIG: DomainId = DomainId::new(1).unwrap();
const SMALL: DomainId = DomainId::new(2).unwrap();
const FIXED: DomainId = DomainId::new(3).unwrap();
const MONITOR: DomainId = DomainId::new(4).unwrap();

fn core(index: usize) -> CoreId {
    CoreId::new(index).unwrap()
}

fn vcpu(index: usize) -> VcpuId {
    VcpuId::new(index).unwrap()
}

/// The scaler, and the cores that have been woken and have yet to look.
#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    scaler: Scaler,
    woken: CoreSet,
    /// To show that the search notices: nothing wakes these.
    deaf: CoreSet,
    /// The sandboxes that the base lends to.
    sandboxes: &'static [DomainId],
}

impl World {
    /// A base on cores 0 to 2, sandboxes of two virtual cores and of one, and a domain on core 3.
    /// The two with cores are running on their first.
    fn new() -> Self {
        let mut scaler = Scaler::default();
        scaler.add(Kind::Base([0, 1, 2].map(core).into()));
        scaler.add(Kind::Sandbox(2));
        scaler.add(Kind::Sandbox(1));
        scaler.add(Kind::Fixed([core(3)].into()));
        for first in [0, 3].map(core) {
            assert_eq!(
                scaler.take_work(first, 0).unwrap().1,
                WorkItem::Finish(Halt::Boot)
            );
            let _ = scaler.leave(first, Outcome::Loaded(START), 0);
            assert_eq!(
                scaler.take_work(first, 0).unwrap().1,
                WorkItem::Run(vcpu(0))
            );
            let id = scaler.owner(first).unwrap();
            assert_eq!(scaler.take_start(id, vcpu(0)), Some(START));
        }
        Self {
            scaler,
            woken: CoreSet::EMPTY,
            deaf: CoreSet::EMPTY,
            sandboxes: &[BIG, SMALL],
        }
    }

    /// With a scheduled monitor too.
    fn watched(sandboxes: &'static [DomainId]) -> Self {
        let mut world = Self {
            sandboxes,
            ..Self::new()
        };
        world.scaler.add(Kind::Scheduled(CoreSet::EMPTY));
        world
    }

    fn after<E>(&self, change: impl FnOnce(&mut Scaler) -> Result<Wake, E>) -> Option<Self> {
        let mut next = self.clone();
        let Ok(Wake(woken)) = change(&mut next.scaler) else {
            assert!(next == *self, "a refusal changed something");
            return None;
        };
        next.woken = next.woken | CoreSet(woken.0 & !self.deaf.0);
        // Only its parity and whether it is zero matter, and the search must end.
        for domain in &mut next.scaler.domains {
            domain.generation -= if domain.generation > 2 { 2 } else { 0 };
        }
        Some(next)
    }

    fn leaving(&self, core: CoreId, outcome: Outcome) -> Option<Self> {
        self.after::<()>(|s| Ok(Wake(s.leave(core, outcome, 0).0.with(core))))
    }

    /// Everything that one core or the base's agent could do next.
    fn steps(&self) -> impl Iterator<Item = Self> {
        let mut steps = std::vec::Vec::new();
        for core in CoreId::all(3) {
            for &sandbox in self.sandboxes {
                steps.extend(self.after(|s| s.lend(BASE, core, sandbox)));
                steps.extend(self.after(|s| s.reclaim(BASE, core, sandbox)));
                for &other in self.sandboxes {
                    steps.extend(self.after(|s| s.switch(BASE, core, sandbox, other)));
                }
            }
            let work = self.scaler.cores[core.index()].work;
            if self.woken.contains(core) {
                let mut next = self.clone();
                next.woken = next.woken.without(core);
                match work {
                    None => {
                        if let Some((id, WorkItem::Run(vcpu))) = next.scaler.take_work(core, 0) {
                            next.scaler.take_start(id, vcpu);
                        }
                    }
                    Some(_) if next.scaler.must_leave(core) => {
                        next = next.leaving(core, Outcome::Evicted).unwrap()
                    }
                    Some(_) => {}
                }
                steps.extend([next]);
            }
            match work {
                Some(Work {
                    vcpu: None, domain, ..
                }) => {
                    let boots = self.scaler.state(domain) == state::FRESH;
                    steps.extend(self.leaving(
                        core,
                        if boots {
                            Outcome::Loaded(START)
                        } else {
                            Outcome::Off
                        },
                    ));
                }
                Some(Work {
                    domain: MONITOR, ..
                }) => {
                    steps.extend(self.leaving(core, Outcome::Evicted));
                    steps.extend(self.leaving(core, Outcome::Off));
                    steps.extend(self.after::<()>(|s| Ok(s.halt(MONITOR, Halt::Stop))));
                }
                Some(Work { domain, .. }) if domain != SMALL && core.index() != 0 => {
                    steps.extend(self.leaving(core, Outcome::Off));
                    if domain == BIG {
                        steps.extend(self.after(|s| s.turn_on(BIG, vcpu(1), START)));
                        steps.extend(self.after::<()>(|s| Ok(s.halt(BIG, Halt::Stop))));
                        steps.extend(
                            self.leaving(core, Outcome::Evicted)
                                .filter(|_| self.scaler.is_shared(core)),
                        );
                    }
                }
                _ => {}
            }
        }
        steps.extend(self.after(|s| s.turn_on(BASE, vcpu(1), START)));
        steps.extend(self.after(|s| s.restart(self.sandboxes[0])));
        if self.scaler.domains.len() > MONITOR.index() {
            // Being told to wait is no refusal, since it takes a place in the queue.
            steps.extend(self.after::<()>(|s| {
                let core = s.schedule(MONITOR, 0, |_| true);
                Ok(Wake(core.into_iter().fold(CoreSet::EMPTY, CoreSet::with)))
            }));
        }
        steps.into_iter()
    }

    fn check(&self) {
        let scaler = &self.scaler;
        for core in CoreId::all(4) {
            let owners: Vec<_, 4> = DomainId::all(4)
                .filter(|&d| scaler.cores(d).contains(core))
                .collect();
            assert_eq!(
                owners[..],
                [scaler.owner(core).unwrap()],
                "exactly one owner"
            );
            if !self.woken.contains(core) {
                assert!(
                    !scaler.must_leave(core),
                    "an eviction that nobody announced"
                );
                let idle = scaler.cores[core.index()].work.is_none();
                assert!(
                    !idle || scaler.clone().take_work(core, 0).is_none(),
                    "a lost wake-up"
                );
                let is_borrowed = scaler.cores[core.index()].borrower.is_some();
                assert!(!idle || !is_borrowed, "a core is borrowed for nothing");
            }
        }
        assert_eq!(
            [0, 3].map(|index| scaler.owner(core(index))),
            [Some(BASE), Some(FIXED)]
        );

        let work: Vec<Work, 4> = scaler.cores.iter().filter_map(|state| state.work).collect();
        for (index, one) in work.iter().enumerate() {
            for other in work[..index]
                .iter()
                .filter(|other| other.domain == one.domain)
            {
                assert!(
                    one.vcpu.is_some() && other.vcpu.is_some(),
                    "it runs while it is scrubbed"
                );
                assert_ne!(one.vcpu, other.vcpu, "one virtual core in two places");
            }
        }
        let base = scaler.domain(BASE);
        assert!(
            base.on
                .iter()
                .all(|on| base.owned.contains(core(on.index()))),
            "a core on while lent"
        );
        for domain in &scaler.domains {
            assert_eq!(domain.generation % 2 == 1, domain.phase == Phase::Running);
        }
    }
}

/// Checks each state that `start` can reach, and returns them.
fn search(start: World) -> HashSet<World> {
    let mut seen = HashSet::new();
    let mut frontier = vec![start];
    while let Some(world) = frontier.pop() {
        world.check();
        frontier.extend(world.steps().filter(|next| seen.insert(next.clone())));
    }
    println!("{} states", seen.len());
    seen
}

#[test]
fn under_every_interleaving_each_core_has_one_owner_and_misses_no_work() {
    let seen = search(World::new());
    assert!(seen.len() > 10_000);
    assert!(seen.iter().any(|world| world.scaler.is_shared(core(2))));
}

#[test]
fn a_scheduled_monitor_keeps_no_core_from_its_work() {
    let seen = search(World::watched(&[SMALL]));
    for core in CoreId::all(3) {
        assert!(
            seen.iter()
                .any(|world| world.scaler.working_for(core) == Some(MONITOR))
        );
    }
}

#[test]
#[ignore = "a soak"]
fn a_scheduled_monitor_keeps_no_core_from_its_work_at_depth() {
    search(World::watched(&[BIG]));
}

#[test]
#[should_panic = "a lost wake-up"]
fn the_search_notices_a_core_that_is_not_woken() {
    let deaf = CoreSet::only(core(2));
    search(World {
        deaf,
        ..World::new()
    });
}

#[test]
fn each_impossible_request_has_its_own_refusal() {
    use Refusal::*;
    let scaler = &mut World::new().scaler;
    assert_eq!(scaler.lend(BASE, core(0), BIG), Err(LastCore));
    assert_eq!(scaler.lend(BASE, core(3), BIG), Err(NotLendable));
    assert_eq!(scaler.lend(FIXED, core(3), BIG), Err(NotLendable));
    assert_eq!(scaler.lend(BASE, core(1), FIXED), Err(NotASandbox));
    assert_eq!(scaler.reclaim(BASE, core(3), FIXED), Err(NotASandbox));
    assert_eq!(scaler.restart(BASE), Err(NotASandbox));
    assert_eq!(scaler.reclaim(BASE, core(1), BIG), Err(NotLent));

    assert!(scaler.lend(BASE, core(1), SMALL).is_ok());
    assert_eq!(scaler.lend(BASE, core(1), BIG), Err(AlreadyLent));
    assert_eq!(scaler.lend(BASE, core(2), SMALL), Err(EnoughCores));
    assert_eq!(
        scaler.turn_on(BASE, vcpu(1), START),
        Err(CannotStart::NoCore)
    );
    assert!(scaler.turn_on(BASE, vcpu(2), START).is_ok());
    assert_eq!(scaler.can_lend(BASE, core(2), BIG), Ok(()));
    assert_eq!(scaler.lend(BASE, core(2), BIG), Err(CoreIsOn));
}

#[test]
fn virtual_cores_take_turns_on_one_core_and_their_time_is_counted() {
    let scaler = &mut World::new().scaler;
    for lent in [1, 2] {
        assert!(scaler.lend(BASE, core(lent), BIG).is_ok());
    }
    scaler.take_work(core(1), 0);
    let _ = scaler.leave(core(1), Outcome::Loaded(START), 100);
    assert!(scaler.turn_on(BIG, vcpu(1), START).is_ok());
    assert!(scaler.reclaim(BASE, core(2), BIG).is_ok());
    for (turn, start) in [(0, Some(START)), (1, Some(START)), (0, None), (1, None)] {
        assert_eq!(
            scaler.take_work(core(1), 100),
            Some((BIG, WorkItem::Run(vcpu(turn))))
        );
        assert_eq!(scaler.take_start(BIG, vcpu(turn)), start);
        assert!(scaler.is_shared(core(1)));
        let _ = scaler.leave(core(1), Outcome::Evicted, 110);
    }
    scaler.take_work(core(1), 200);
    assert_eq!(scaler.ticks(BIG, 202), 42);
}

#[test]
fn a_rotated_core_resumes_elsewhere_only_once_all_have_left() {
    let scaler = &mut World::new().scaler;
    assert!(scaler.turn_on(BASE, vcpu(1), START).is_ok());
    scaler.take_work(core(1), 0);
    assert_eq!(scaler.rotate(BASE), Wake(CoreSet(0b11)));
    let _ = scaler.leave(core(0), Outcome::Evicted, 0);
    assert_eq!(scaler.take_work(core(0), 0), None);
    assert_eq!(
        scaler.leave(core(1), Outcome::Evicted, 0),
        Wake(CoreSet(0b101))
    );
    assert_eq!(
        scaler.take_work(core(1), 0),
        Some((BASE, WorkItem::Run(vcpu(0))))
    );
    assert_eq!(
        scaler.take_work(core(2), 0),
        Some((BASE, WorkItem::Run(vcpu(1))))
    );
}

/// The world with a scheduled monitor that has booted on core 1, and the base running on all its cores.
fn with_monitor(free: CoreSet) -> (Scaler, DomainId) {
    let mut scaler = World::new().scaler;
    let monitor = MONITOR;
    scaler.add(Kind::Scheduled(free));
    let first = scaler.schedule(monitor, 0, |_| true).unwrap();
    assert_eq!(
        scaler.take_work(first, 0),
        Some((monitor, WorkItem::Finish(Halt::Boot)))
    );
    let _ = scaler.leave(first, Outcome::Loaded(START), 0);
    for index in [1, 2] {
        let _ = scaler.turn_on(BASE, vcpu(index), START).unwrap();
        scaler.take_work(core(index), 0).unwrap();
    }
    (scaler, monitor)
}

/// Takes `monitor` through a slice of four ticks from `now`, and returns where that was.
fn slice(scaler: &mut Scaler, monitor: DomainId, now: u64) -> Result<usize, NotScheduled> {
    let core = scaler.schedule(monitor, now, |_| true)?;
    assert_eq!(
        scaler.schedule(monitor, now, |_| true),
        Err(NotScheduled::Needless)
    );
    let host = scaler.cores[core.index()].work.map(|work| work.domain);
    assert_eq!(scaler.must_leave(core), host.is_some());
    let _ = scaler.leave(core, Outcome::Evicted, now);
    assert_eq!(scaler.take_work(core, now).unwrap().0, monitor);

    // Nothing that the base does ends it.
    let mut meddled = scaler.clone();
    let _ = (
        meddled.lend(BASE, core, SMALL),
        meddled.halt(BASE, Halt::Restart),
    );
    assert!(!meddled.must_leave(core));

    let _ = scaler.leave(core, Outcome::Evicted, now + 4);
    assert_eq!(scaler.take_work(core, now + 4).map(|(id, _)| id), host);
    Ok(core.index())
}

#[test]
fn a_scheduled_monitor_prefers_a_free_core() {
    let (mut scaler, monitor) = with_monitor(CoreSet::only(core(4)));
    assert_eq!(
        [0, 4, 8].map(|now| slice(&mut scaler, monitor, now)),
        [Ok(4); 3]
    );
}

#[test]
fn a_scheduled_monitor_borrows_the_bases_cores_in_turn_and_no_others() {
    let (mut scaler, monitor) = with_monitor(CoreSet::EMPTY);
    let hosts = [0, 4, 8, 12].map(|now| slice(&mut scaler, monitor, now));
    assert_eq!(hosts, [2, 0, 1, 2].map(Ok));
    assert_eq!(
        scaler.schedule(monitor, 99, |base| base != BASE),
        Err(NotScheduled::Later)
    );

    // With one core left, the base keeps half of it.
    for (index, sandbox) in [(1, BIG), (2, SMALL)] {
        let _ = scaler.leave(core(index), Outcome::Off, 20);
        let _ = scaler.lend(BASE, core(index), sandbox).unwrap();
    }
    let hosts = [20, 24, 27, 28].map(|now| slice(&mut scaler, monitor, now));
    assert_eq!(
        hosts,
        [
            Ok(0),
            Err(NotScheduled::Later),
            Err(NotScheduled::Later),
            Ok(0)
        ]
    );
}

#[test]
fn a_scheduled_monitor_that_waits_is_not_overtaken_and_one_that_is_refused_holds_nobody_up() {
    let (mut scaler, eager) = with_monitor(CoreSet::EMPTY);
    let patient = DomainId::new(5).unwrap();
    scaler.add(Kind::Scheduled(CoreSet::EMPTY));
    for now in [0, 1, 2] {
        slice(&mut scaler, eager, now).unwrap();
    }
    assert_eq!(
        scaler.schedule(patient, 3, |_| true),
        Err(NotScheduled::Later)
    );
    let mut refused = scaler.clone();

    assert_eq!(slice(&mut scaler, eager, 20), Err(NotScheduled::Later));
    assert!(scaler.schedule(patient, 20, |_| true).is_ok());
    assert!(slice(&mut scaler, eager, 21).is_ok());

    assert_eq!(
        refused.schedule(patient, 20, |_| false),
        Err(NotScheduled::Later)
    );
    assert!(slice(&mut refused, eager, 20).is_ok());
}
