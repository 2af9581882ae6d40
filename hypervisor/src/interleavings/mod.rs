//! The whole hypervisor under every interleaving of a few cores.
//!
//! Each core runs the real main loop on the [fake platform](racing), as a thread of
//! [`bartizan_interleave`]. Any atomic access, lock, kick or timer can come between any two of another
//! core's. A run ends when every core sleeps, and nothing may then be left undone.

#![allow(unsafe_code)]

mod channels;
mod handover;
mod policy;

use std::cell::RefCell;
use std::collections::VecDeque;

use bartizan_abi::call;
use bartizan_abi::control::{Refusal, Reply, Request, operation};
use bartizan_abi::image::{self, PAGE, Span, System, flag};
use bartizan_abi::machine::RAM;
use bartizan_interleave::thread::{self, Body};
use bartizan_interleave::{Bug, Search, Snapshot};
use zerocopy::{FromBytes, IntoBytes};

use crate::config::image::BootImage;
use crate::fake::platform::{Fake, FakeContext, Step, hardware, host_addresses, hvc};
use crate::fake::racing::{self, Guest, MACHINE, Machine};
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig, request};
use crate::ids::GuestAddr;
use crate::main_loop;
use crate::platform::{Clock, NEVER, Registers};
use crate::sched::Core;
use crate::state::Hypervisor;
use crate::testing::{core, mapping};

type Hv = &'static Hypervisor<Fake>;

/// A second sandbox or monitor, if the system has one.
const TWIN: usize = 3;

/// The base on so many cores, its monitor on the next, the sandbox, and perhaps a `twin` of one of those.
fn boot(base: u8, twin: Option<usize>, denied: &[&str], change: impl FnOnce(&mut System)) -> Rig {
    let image = boot_image(denied, |domains| {
        domains.truncate(PAGED);
        twin.into_iter().for_each(|model| add_twin(domains, model));
        for (index, domain) in domains.iter_mut().enumerate() {
            let cores = match index {
                BASE => 0..base,
                EYES => base..base + 1,
                _ => 0..0,
            };
            let blank = image::Domain::empty();
            domain.cores = blank.cores;
            cores.for_each(|core| domain.cores.push(core).unwrap());
            domain.flags &= !(flag::MEASURES | flag::ATTACHABLE);
            domain.tables.size = 16 * PAGE;
            // Each further piece of its RAM would be one more pause in its boot, just like the last.
            if index >= SANDBOX {
                let bank = mapping(RAM, domain.ram[0].host.start, PAGE);
                domain.ram = blank.ram;
                domain.ram.push(bank).unwrap();
            }
        }
    });
    let system = Box::leak(Box::new(*image.system));
    system.cores = u32::from(base) + 1;
    system.service_core = base.into();
    system.policy.domains[TWIN] = twin.map_or(0, |model| system.policy.domains[model]);
    change(system);
    Rig::boot(BootImage { system, ..image })
}

/// Lends the sandbox a core before the search, and boots it there if that is its first.
fn lend(rig: &mut Rig, core: usize) {
    let is_first = rig.hv.scaler.lock().generation(rig.domain(SANDBOX).id) == 0;
    let lend = request(operation::LEND, SANDBOX, core as u32);
    rig.request(BASE, lend, &[]).unwrap();
    rig.take_interrupts(core);
    if is_first {
        rig.turn(core);
    }
}

/// A search that starts from the state of a [`Rig`].
#[derive(Clone, Copy, Default)]
struct Race {
    /// How many cores run, from core 0 up.
    cores: usize,
    /// How often the timer of each can fire.
    timeouts: usize,
    /// As [`Machine::tick`].
    tick: u64,
    /// A bug to seed, and its file.
    bug: Option<(Bug, &'static str)>,
}

/// The programs of one run, each with its domain and virtual core.
type Guests = Vec<((usize, usize), Guest)>;

impl Race {
    /// `start` makes the guests of each run, and a check for its end. Returns the number of runs.
    fn search<C: FnOnce()>(self, rig: &Rig, mut start: impl FnMut() -> (Guests, C)) -> usize {
        let hv = rig.hv;
        let system = hv.image.system;
        let ram = system.domains.iter().map(|domain| domain.ram[0].host);
        let ram = ram.chain([system.channels[0].memory, system.measure.memory]);
        let ranges = ram.map(host_addresses).chain(hardware(|it| it.own.clone()));
        // SAFETY: the rig leaks all of it, and outlives the snapshot. The hypervisor has no heap, and
        // a context of the fake's owns nothing either. No core runs between two runs.
        let snapshot = unsafe { Snapshot::take(ranges) };
        let pending = hardware(|hardware| hardware.pending.clone());
        let restore = || {
            snapshot.restore();
            hardware(|hardware| hardware.restart(pending.clone()));
        };
        let search = Search {
            bug: self.bug,
            ..Search::default()
        };
        let runs = search.run(|| {
            restore();
            let (guests, check) = start();
            MACHINE.set(Machine {
                system: Some(system),
                guests: (guests.into_iter().map(|(key, it)| (key, (it, None)))).collect(),
                tick: self.tick,
                ..Machine::default()
            });
            (self.threads(hv), move || {
                (0..self.cores).for_each(|core| check_at_rest(hv, core));
                check();
            })
        });
        restore();
        runs
    }

    fn threads(self, hv: Hv) -> Vec<Body> {
        let cores = (0..self.cores).map(|index| Box::new(move || run_core(hv, index)) as Body);
        let timer = |index| Box::new(move || racing::run_timer(index, self.timeouts)) as Body;
        let timers = (0..self.cores).filter(|_| self.timeouts > 0).map(timer);
        cores.chain(timers).collect()
    }
}

fn run_core(hv: Hv, index: usize) {
    racing::update(index);
    Fake::set_timer(NEVER);
    let mut core = Core::new(hv);
    let mut scaler = hv.scaler.lock();
    loop {
        scaler = main_loop::turn(&mut core, scaler);
    }
}

fn has_timer(core: usize) -> bool {
    hardware(|hardware| hardware.timers[core]) != NEVER
}

/// What holds for every core that sleeps, whatever has happened.
fn check_at_rest(hv: Hv, index: usize) {
    let id = core(index);
    let real = MACHINE.with_borrow(|machine| machine.cores[index]);
    let mut scaler = bartizan_domain_scaler::Scaler::clone(&hv.scaler.lock());
    let Some(domain) = scaler.working_for(id) else {
        assert_eq!(real.vcpu, None, "core {index} keeps a guest");
        assert_eq!(scaler.take_work(id, 0), None, "core {index} misses work");
        return;
    };
    let vcpu = crate::testing::vcpu(real.vcpu.expect("its work has come to a stop"));
    assert_eq!(real.domain, domain.index());
    assert_eq!(scaler.place(domain, vcpu), Some(id));
    assert!(!scaler.must_leave(id), "core {index} misses work");
    let is_timed = !scaler.is_shared(id) || has_timer(index);
    assert!(is_timed, "a virtual core waits for core {index} for ever");
    let signals = &hv.domains.get(domain).unwrap().signals;
    assert!(!signals.are_waiting(), "a signal is never taken");
}

/// One move of a guest's, which finds the result of its last trap in `x0`.
type Move = Box<dyn FnOnce(&FakeContext) -> Option<Step>>;

/// A guest that makes these moves, and then waits.
fn script(moves: impl IntoIterator<Item = Move>) -> Guest {
    let mut moves = VecDeque::from_iter(moves);
    Box::new(move |context| std::iter::from_fn(|| moves.pop_front()).find_map(|it| it(context)))
}

/// A guest that follows a script, and then goes on as `rest`.
fn after(moves: impl IntoIterator<Item = Move>, mut rest: Guest) -> Guest {
    let mut first = script(moves);
    Box::new(move |context| first(context).or_else(|| rest(context)))
}

fn trap(step: Step) -> Move {
    Box::new(|_| Some(step))
}

/// A move that takes no trap.
fn act(work: impl FnOnce(&FakeContext) + 'static) -> Move {
    Box::new(|context| {
        work(context);
        None
    })
}

/// The search begins once each guest has come this far.
fn line_up() -> Move {
    act(|_| thread::line_up())
}

/// The call with which the base makes a control request.
fn ask(hv: Hv, request: Request, body: &[u8]) -> Step {
    let message = [request.as_bytes(), body].concat();
    let ram = hv.domains.iter().next().unwrap().ram();
    ram.write(GuestAddr(BUFFER), &message).unwrap();
    hvc(call::CONTROL, &[BUFFER, message.len() as u64, PAGE])
}

/// What that call has returned.
fn reply(hv: Hv, context: &FakeContext) -> Result<Vec<u8>, Refusal> {
    let mut bytes = vec![0; call::Error::check(context.get(0)).unwrap() as usize];
    let ram = hv.domains.iter().next().unwrap().ram();
    ram.read(GuestAddr(BUFFER), &mut bytes).unwrap();
    let (reply, data) = Reply::read_from_prefix(&bytes).unwrap();
    Refusal::from_code(reply.refusal).map_or(Ok(data.to_vec()), Err)
}

/// A request of the base's about a domain and a core. It may be refused.
fn order(hv: Hv, (operation, domain, core): (u16, usize, u32)) -> Move {
    Box::new(move |_| Some(ask(hv, request(operation, domain, core), &[])))
}

/// What a run's guests share with its check.
fn shared<T: Default>() -> std::rc::Rc<RefCell<T>> {
    Default::default()
}

fn ring_of(hv: Hv, end: usize) -> Span {
    let half = hv.image.system.channels[0].half(end);
    Span::new(half.start + PAGE, half.size - PAGE)
}
