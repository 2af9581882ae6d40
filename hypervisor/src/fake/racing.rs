//! What the fake platform does differently while its cores are the threads of a search.
//!
//! Kicks and timers are then steps, which other cores' steps can overtake. A core sleeps until it has an
//! interrupt, and keeps its own time. Guests are closures. Outside a search, none of this has any effect.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bartizan_abi::image::{MAX_CORES, Span, System};
use bartizan_interleave::thread::{self, Access};

use super::platform::{FakeContext, Step, hardware};
use crate::platform::gic::{EL2_TIMER, SPURIOUS};
use crate::platform::{Exit, NEVER};

/// A virtual core's program. It is called at each entry, once its last trap has been taken, and returns
/// its next trap. With none, it waits for an interrupt.
pub type Guest = Box<dyn FnMut(&FakeContext) -> Option<Step>>;

// The objects of steps and of data. A core's or a domain's index is added.
const INTERFACE: usize = 0x100;
const TIMER: usize = 0x200;
const RAM: usize = 0x300;

#[derive(Clone, Copy, Default)]
pub struct Core {
    /// The domain whose stage 2 it last used.
    pub domain: usize,
    /// The virtual core whose registers it has.
    pub vcpu: Option<usize>,
    /// It takes no interrupt but its timer's.
    is_masked: bool,
    ticks: u64,
}

#[derive(Default)]
pub struct Machine {
    pub system: Option<&'static System>,
    pub cores: [Core; MAX_CORES],
    /// By domain and virtual core, each with the trap that an interrupt has put off.
    pub guests: BTreeMap<(usize, usize), (Guest, Option<Step>)>,
    /// How far a core's clock moves each time that it is read.
    pub tick: u64,
}

thread_local!(pub static MACHINE: RefCell<Machine> = RefCell::default());

/// Changes the calling core, in a search.
fn own<T>(work: impl FnOnce(&mut Core) -> T) -> Option<T> {
    let core = thread::number()?;
    Some(MACHINE.with_borrow_mut(|machine| work(&mut machine.cores[core])))
}

/// The place of the pending interrupt that `core` would take.
fn most_urgent(core: usize) -> Option<usize> {
    let is_masked = MACHINE.with_borrow(|machine| machine.cores[core].is_masked);
    hardware(|hardware| {
        let pending = &hardware.pending[core];
        let timer = pending.iter().position(|&it| it == EL2_TIMER.0.into());
        timer.or((!is_masked && !pending.is_empty()).then_some(0))
    })
}

/// Tells the search whether `core` could sleep.
pub fn update(core: usize) {
    thread::set_open(INTERFACE + core, most_urgent(core).is_some());
}

/// Makes an interrupt pending, unless it is already.
#[track_caller]
pub fn pend(core: usize, intid: u32) {
    thread::step(INTERFACE + core, Access::Store, Relaxed);
    hardware(|hardware| {
        if !hardware.pending[core].contains(&intid) {
            hardware.pending[core].push_back(intid);
        }
    });
    update(core);
}

#[track_caller]
pub fn acknowledge(core: usize) -> u32 {
    thread::step(INTERFACE + core, Access::Load, Relaxed);
    take(core).unwrap_or(SPURIOUS)
}

fn take(core: usize) -> Option<u32> {
    let place = most_urgent(core)?;
    let intid = hardware(|hardware| hardware.pending[core].remove(place))?;
    let deadline = hardware(|hardware| hardware.timers[core]);
    if intid == EL2_TIMER.0.into() && deadline != NEVER {
        own(|core| core.ticks = core.ticks.max(deadline));
    }
    update(core);
    Some(intid)
}

#[track_caller]
pub fn sleep() {
    if let Some(core) = thread::number() {
        thread::step(INTERFACE + core, Access::Sleep, Relaxed);
    }
}

pub fn set_masked(is_masked: bool) {
    if let Some(core) = thread::number() {
        thread::step(INTERFACE + core, Access::Store, Relaxed);
        own(|core| core.is_masked = is_masked);
        update(core);
    }
}

pub fn ticks() -> Option<u64> {
    let tick = MACHINE.with_borrow(|machine| machine.tick);
    own(|core| {
        core.ticks += tick;
        core.ticks
    })
}

pub fn set_timer(deadline: u64) {
    if let Some(core) = thread::number() {
        thread::step(TIMER + core, Access::Store, Relaxed);
        thread::set_open(TIMER + core, deadline != NEVER);
    }
}

/// The thread of a core's timer. While that is set it can fire at any moment, so many `times`.
pub fn run_timer(core: usize, times: usize) {
    thread::line_up();
    for _ in 0..times {
        thread::step(TIMER + core, Access::Sleep, Relaxed);
        thread::set_open(TIMER + core, false);
        pend(core, EL2_TIMER.0.into());
    }
}

pub fn use_stage2(domain: usize) {
    own(|core| core.domain = domain);
}

/// Notes that the calling core has loaded a virtual one, or saved it.
pub fn set_vcpu(vcpu: Option<usize>) {
    if let Some(domain) = own(|core| core.domain) {
        own(|core| core.vcpu = vcpu);
        thread::data(RAM + domain..RAM + domain + 1, Access::Load);
    }
}

/// Checks that no core runs the domain whose `pages` are being zeroed.
pub fn scrub(pages: Span) {
    let Some(system) = thread::number().and(MACHINE.with_borrow(|machine| machine.system)) else {
        return;
    };
    let mut domains = system.domains.iter();
    let owner = domains.position(|domain| domain.ram.iter().any(|it| it.host.contains(pages)));
    let owner = owner.expect("it is a domain's RAM");
    let cores = MACHINE.with_borrow(|machine| machine.cores);
    let is_running = (cores.iter()).any(|core| core.domain == owner && core.vcpu.is_some());
    assert!(!is_running, "a domain runs while it is scrubbed");
    thread::data(RAM + owner..RAM + owner + 1, Access::Store);
}

/// Runs the guest that `core` has loaded, until its next exit.
pub fn run(core: usize, context: &mut FakeContext) -> Exit {
    let key = own(|core| (core.domain, core.vcpu.expect("it is loaded"))).expect("a search");
    let guest = MACHINE.with_borrow_mut(|machine| machine.guests.remove(&key));
    let (mut guest, put_off) = guest.unwrap_or_else(|| (Box::new(|_| None), None));
    let mut trap = put_off.or_else(|| guest(context));
    match trap {
        Some(_) => thread::step(INTERFACE + core, Access::Load, Relaxed),
        None => sleep(),
    }
    let exit = match take(core) {
        Some(intid) => Exit::Interrupt(intid),
        None => Exit::Trap(trap.take().expect("it is awake").prepare(context)),
    };
    MACHINE.with_borrow_mut(|machine| machine.guests.insert(key, (guest, trap)));
    exit
}
