//! Loading a policy while the base acts: each decision is that of one policy, is logged as it was made,
//! and none of the old policy's takes effect once the load has returned.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::collections::BTreeSet;

use bartizan_abi::channel::WRITTEN;
use bartizan_abi::policy::{self as abi, Answer, Names, Outcome};
use bartizan_virtio::mmio::register::QUEUE_NOTIFY;
use zerocopy::FromZeros;

use super::*;
use crate::fake::Driver;
use crate::fake::platform::store;
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;
use crate::vdev::ports::Port;

/// The base's rule for its channel.
const LINK: &str = "base_t link_t";

/// The monitor is about to load `new`. Any core of the base's but the first is idle.
struct Reload {
    rig: Rig,
    race: Race,
    length: u64,
}

impl Reload {
    /// A load ends by signalling each port, which multiplies the runs. So the base has none for its
    /// monitor, and need not have any.
    fn new(cores: usize, has_ports: bool, denied: &[&str], new: &[u8]) -> Self {
        let rig = boot(cores as u8 - 1, None, denied, |system| {
            let domains = std::mem::replace(&mut system.domains, FromZeros::new_zeroed());
            for mut domain in domains.iter().copied() {
                domain.emulated.mailbox *= u64::from(has_ports);
                if domain.relay == BASE as u32 {
                    domain.relay = EYES as u32;
                }
                system.domains.push(domain).unwrap();
            }
        });
        rig.audit_lines();
        rig.write(EYES, BUFFER, new);
        Self {
            rig,
            race: Race {
                cores,
                ..Race::default()
            },
            length: new.len() as u64,
        }
    }

    /// The monitor's program, which calls `then` once the load has returned.
    fn monitor(&self, then: impl FnOnce() + 'static) -> ((usize, usize), Guest) {
        let moves = [
            line_up(),
            trap(hvc(abi::LOAD, &[BUFFER, self.length, 1])),
            act(|context| assert_eq!(context.get(0), Outcome::LOADED.0.into())),
            act(|_| then()),
        ];
        ((EYES, 0), script(moves))
    }
}

/// The base rings its channel, while a policy is loaded that `allows` that or not, unlike the old one.
/// If its cache `is_warm`, it has rung once before.
fn ring(cores: usize, allows: bool, is_warm: bool, bug: Option<(Bug, &'static str)>) {
    let [old, new] = [!allows, allows].map(|allows| if allows { &[][..] } else { &[LINK] });
    let mut reload = Reload::new(cores, false, old, &policy(new));
    reload.race.bug = bug;
    let rig = &reload.rig;
    let rung = &rig.domain(SANDBOX).signals;
    let is_loaded = &*Box::leak(Box::new(AtomicBool::new(false)));
    let outcomes = RefCell::new(BTreeSet::new());
    let runs = reload.race.search(rig, || {
        is_loaded.store(false, SeqCst);
        let monitor = reload.monitor(|| {
            rung.clear();
            is_loaded.store(true, SeqCst);
        });
        let results = shared::<Vec<bool>>();
        let ring = || {
            let is_late = shared();
            let (own, results) = (is_late.clone(), results.clone());
            [
                act(move |_| _ = own.replace(is_loaded.load(SeqCst))),
                trap(hvc(call::CHANNEL_RING, &[0])),
                act(move |context| {
                    let is_new = (context.get(0) == 0) == allows;
                    assert!(is_new || !is_late.take(), "the old policy still decides");
                    results.borrow_mut().push(is_new);
                }),
            ]
        };
        let early = ring().into_iter().filter(|_| is_warm);
        let base = script(early.chain([line_up()]).chain(ring()).chain(ring()));
        let outcomes = &outcomes;
        let check = move || {
            let results = results.take();
            assert!(results.is_sorted(), "the old policy came back");
            assert!(allows || !rung.clear(), "the old policy still decides");
            let denials = results.iter().filter(|&&is_new| is_new != allows).count();
            let mut lines = rig.audit_lines();
            lines.retain(|line| line.contains("{ ring }"));
            assert_eq!(lines.len(), denials);
            assert!(lines.iter().all(|it| it.contains("denied")), "{lines:?}");
            outcomes.borrow_mut().insert(results);
        };
        (vec![monitor, ((BASE, 0), base)], check)
    });
    assert_eq!(outcomes.take().len(), 3, "the load can come at any time");
    println!("{runs} runs");
}

/// The base asks whether it may open the door of `target`, while a policy is loaded that says the same,
/// but numbers its types and classes differently.
fn question(cores: usize, target: &'static str, is_allowed: bool) {
    let reload = Reload::new(cores, false, &[], &renumbered_policy());
    let rig = &reload.rig;
    let hv = rig.hv;
    let outcomes = RefCell::new(BTreeSet::new());
    let runs = reload.race.search(rig, || {
        let answer = shared();
        let own = answer.clone();
        let names = Names::new(["base_t", target, "door", "open"]).unwrap();
        let of = |operation| request(operation, BASE, 0);
        let result = move |context: &FakeContext| {
            let result = reply(hv, context);
            assert!(matches!(result, Ok(_) | Err(Refusal::Stale)), "{result:?}");
            result.ok()
        };
        let base = script([
            line_up(),
            Box::new(move |_| Some(ask(hv, of(abi::operation::RESOLVE), names.as_bytes()))),
            Box::new(move |context| Some(ask(hv, of(abi::operation::DECIDE), &result(context)?))),
            act(move |context| {
                let answer = result(context).map(|it| Answer::read_from_bytes(&it).unwrap());
                own.replace(answer.map(|answer| answer.allowed != 0));
            }),
        ]);
        let outcomes = &outcomes;
        let check = move || {
            let answer = answer.take();
            assert_ne!(answer, Some(!is_allowed));
            let denial = format!(
                "avc:  denied  {{ open }} for  scontext=u:r:base_t tcontext=u:r:{target} \
                 tclass=door permissive=0"
            );
            let expected = Vec::from_iter((answer == Some(false)).then_some(denial));
            assert_eq!(rig.audit_lines(), expected);
            outcomes.borrow_mut().insert(answer);
        };
        (vec![reload.monitor(|| ()), ((BASE, 0), base)], check)
    });
    assert_eq!(outcomes.take().len(), 2, "it is answered, or is stale");
    println!("{runs} runs");
}

/// The base writes a byte to its channel's port, while a policy is loaded that first allows that.
fn held_up(cores: usize) {
    let reload = Reload::new(cores, true, &[LINK], &policy(&[]));
    let rig = &reload.rig;
    let port = Driver::open(rig.domain(BASE), Port::Channel(0));
    port.write(b"x");
    let counter = rig.hv.image.system.channels[0].half(0).start + WRITTEN as u64;
    let runs = reload.race.search(rig, || {
        let notify = store(MAILBOX + QUEUE_NOTIFY as u64, port.input() as u32 + 1);
        let base = script([line_up(), trap(notify)]);
        let check = || {
            let mut written = 0u32;
            rig.hv.channels[0].read(PhysAddr(counter), written.as_mut_bytes());
            assert_eq!(written, 1, "it is held up for ever");
        };
        (vec![reload.monitor(|| ()), ((BASE, 0), base)], check)
    });
    println!("{runs} runs");
}

#[test]
fn nothing_that_a_load_forbids_happens_once_it_has_returned() {
    ring(2, false, true, None);
}

#[test]
fn a_denial_during_a_load_is_logged_as_a_denial() {
    ring(2, true, true, None);
}

#[test]
fn a_question_during_a_load_is_answered_and_logged_in_its_own_terms_or_is_stale() {
    question(2, "eyes_t", false);
}

#[test]
fn what_the_old_policy_held_up_moves() {
    held_up(2);
}

#[test]
#[ignore = "a soak"]
fn each_decision_is_that_of_one_policy_at_depth() {
    for (allows, is_warm) in [(false, true), (false, false), (true, true), (true, false)] {
        ring(3, allows, is_warm, None);
    }
    question(2, "paged_t", true);
}

#[test]
#[should_panic = "the old policy still decides"]
fn the_search_notices_a_cache_that_is_not_flushed() {
    ring(2, false, true, Some((Bug::NoStores, "havc/src/cache.rs")));
}

#[test]
#[should_panic = "hangs"]
fn the_search_notices_a_stale_flag_that_comes_back() {
    ring(3, false, true, Some((Bug::Torn, "domain/shared_scaler.rs")));
}
