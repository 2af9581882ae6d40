//! Interrupt delivery under every interleaving of two cores and a device.
//!
//! Guests make each trap of a small set, from either core and at any moment, and virtual cores are
//! evicted and come back. Only those steps count towards the depth. Whatever a guest acknowledges or
//! reads has to agree with the [`reference`]. From every state, EL2 has to come to rest, and then each
//! core has to be offered its most urgent interrupt.

mod reference;
mod searches;
mod tests;

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use bartizan_hypervisor::vgic::{Change, Intid};

use self::reference::Interrupt;
use crate::gic::{DEVICE, TIMER};
use crate::machine::{Event, Intrusion, Machine, Step, Trap, Unlocked};
use crate::search::Model;

const SGI: Intid = Intid(5);

/// What a guest asks of its GIC.
#[derive(Clone, Copy, Debug)]
enum Request {
    Write(Change, Intid),
    Read(Change, Intid),
    Target(Intid, usize),
    Priority(Intid, u8),
    Forward(bool),
    /// [`SGI`], to virtual core 1.
    Send,
    Deactivate(Intid),
    Drive(Intid, bool),
    Pulse(Intid),
}

impl Request {
    fn trap(self) -> Trap {
        let bits = |change, intid: Intid, written| match intid.bank() {
            0 => Trap::Private(change as usize, written),
            bank => Trap::Access(change as usize + 4 * bank, 4, written),
        };
        match self {
            Self::Write(change, intid) => bits(change, intid, Some(intid.bit())),
            Self::Read(change, intid) => bits(change, intid, None),
            Self::Target(intid, core) => Trap::Access(0x800 + intid.index(), 1, Some(1 << core)),
            // No other interrupt in the word is in use.
            Self::Priority(intid, priority) if intid.bank() == 0 => {
                let word = u32::from_le_bytes([priority; 4]);
                Trap::Private(0x400 + intid.index() / 4 * 4, Some(word))
            }
            Self::Priority(intid, to) => Trap::Access(0x400 + intid.index(), 1, Some(to.into())),
            Self::Forward(on) => Trap::Access(0x000, 4, Some(on.into())),
            Self::Send => Trap::Send(0b10 << 16 | u32::from(SGI.0)),
            Self::Deactivate(intid) => Trap::Deactivate(intid),
            Self::Drive(intid, high) => Trap::Drive(intid, high),
            Self::Pulse(intid) => Trap::Pulse(intid),
        }
    }
}

/// What a search tries.
#[derive(Default)]
struct Scenario {
    /// How many list registers each core has.
    slots: usize,
    interrupts: Vec<Interrupt>,
    /// The physical lines that change.
    lines: &'static [Intid],
    /// What each core may ask.
    requests: [Vec<Request>; 2],
    ends_are_split: bool,
    /// How many steps may fall within one that holds the lock.
    intrusions: usize,
}

#[derive(Clone)]
struct Delivery {
    scenario: Rc<Scenario>,
    machine: Machine,
    interrupts: Vec<Interrupt>,
    is_forwarding: bool,
}

impl Hash for Delivery {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.machine, &self.interrupts, self.is_forwarding).hash(state);
    }
}

#[derive(Clone, Debug)]
struct Move {
    on: usize,
    step: Step,
    is_counted: bool,
    intrusions: Vec<Intrusion>,
}

impl Delivery {
    fn new(scenario: Scenario) -> Self {
        let mut machine = Machine::new(scenario.slots);
        machine.lines = scenario.lines;
        machine.outside.ends_are_split = scenario.ends_are_split;
        for it in &scenario.interrupts {
            let triggers = 0xC00 + it.intid.index() / 16 * 4;
            let others = machine.access(1, triggers, 4, None);
            let edge = u32::from(it.is_edge) << (it.intid.0 % 16 * 2 + 1);
            machine.access(1, triggers, 4, Some(others | edge));
            for request in [
                Request::Priority(it.intid, it.priority),
                Request::Target(it.intid, it.target),
                Request::Write(Change::Enable, it.intid),
            ] {
                machine.run(1, Step::Trap(request.trap()));
            }
        }
        machine.outside.events.take();
        Self {
            machine,
            interrupts: scenario.interrupts.clone(),
            is_forwarding: true,
            scenario: scenario.into(),
        }
    }

    fn interrupt(&mut self, intid: Intid) -> &mut Interrupt {
        let found = self.interrupts.iter_mut().find(|it| it.intid == intid);
        found.expect("an interrupt that nothing has raised")
    }

    /// Brings the reference up to date with one step's events. False if a guest has done what the
    /// architecture leaves unpredictable.
    fn observe(&mut self) -> bool {
        let mut history = self.interrupts.clone();
        let mut has_risen = false;
        for event in self.machine.outside.events.take() {
            match event {
                Event::Acknowledged(on, entry) => {
                    assert!(self.is_forwarding, "the distributor is off");
                    self.interrupt(entry.intid).acknowledge(on, entry);
                }
                Event::Ended(intid) => self.interrupt(intid).change(Change::Deactivate),
                Event::Toggled(intid) => {
                    let it = self.interrupt(intid);
                    it.drive(!it.line);
                    has_risen |= it.line && it.is_edge;
                }
                Event::Completed(on, trap, value) => {
                    let mut requests = self.scenario.requests[on].iter();
                    let request = *requests.find(|it| it.trap() == trap).expect("it asked");
                    if !self.complete(on, request, value, &history) {
                        return false;
                    }
                    if let Request::Write(Change::Pend | Change::Unpend, DEVICE) = request
                        && has_risen
                    {
                        // The edge came during the write, and so may count as after it.
                        self.interrupt(DEVICE).allow_another(0);
                    }
                }
            }
            history.extend(&self.interrupts);
        }
        true
    }

    /// `history` has each state that the interrupts have had during the request's last attempt.
    fn complete(&mut self, on: usize, request: Request, value: u32, history: &[Interrupt]) -> bool {
        let cpus = self.machine.outside.cpus.borrow().clone();
        let is_nested = |intid| (cpus.iter().flat_map(|it| &it.nested)).any(|it| it.intid == intid);
        match request {
            Request::Write(Change::Deactivate, intid)
            | Request::Deactivate(intid)
            | Request::Priority(intid, _)
                if is_nested(intid) =>
            {
                return false;
            }
            Request::Write(change, intid) => self.interrupt(intid).change(change),
            // The timer of an evicted core is stopped, and has no line to read.
            Request::Read(Change::Pend, TIMER) if !self.machine.is_loaded(1) => {}
            Request::Read(change, intid) => {
                let agrees = |it: &Interrupt| match (change, value & it.intid.bit() != 0) {
                    (Change::Activate, is_set) => it.is_active == is_set,
                    (_, true) => it.may_be_pending(),
                    (_, false) => !it.must_be_pending(),
                };
                let mut states = history.iter().filter(|it| it.intid == intid);
                assert!(states.any(agrees), "it reads the wrong state");
            }
            Request::Target(intid, core) => self.interrupt(intid).target = core,
            Request::Priority(intid, priority) => self.interrupt(intid).priority = priority,
            Request::Forward(is_on) => self.is_forwarding = is_on,
            Request::Send => self.interrupt(SGI).signal(on),
            Request::Deactivate(intid) => self.interrupt(intid).change(Change::Deactivate),
            Request::Drive(intid, high) => self.interrupt(intid).drive(high),
            Request::Pulse(intid) => self.interrupt(intid).signal(0),
        }
        true
    }
}

impl Model for Delivery {
    type Step = Move;

    fn steps(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        let mut add = |on, step, is_counted| {
            moves.push(Move {
                on,
                step,
                is_counted,
                intrusions: Vec::new(),
            })
        };
        for on in 0..2 {
            for step in self.machine.steps(on) {
                add(on, step, false);
            }
            if self.machine.is_in_guest(on) {
                for request in &self.scenario.requests[on] {
                    add(on, Step::Trap(request.trap()), true);
                }
            }
            if self.machine.can_leave(on) {
                add(on, Step::Leave, true);
            } else if !self.machine.is_loaded(on) {
                // Virtual core 1 can come back on another physical one.
                (on..=2 * on).for_each(|core| add(on, Step::Enter(core), false));
            }
        }
        for &line in self.scenario.lines {
            assert!(matches!(line, DEVICE | TIMER));
            add(1, Step::Unlocked(Unlocked::Toggle(line)), false);
        }
        moves
    }

    fn is_counted(step: &Move) -> bool {
        step.is_counted
    }

    fn take(&mut self, step: &Move, variants: &mut Vec<Move>) -> bool {
        let further = self.machine.take(step.on, step.step, &step.intrusions);
        if step.intrusions.len() < self.scenario.intrusions {
            variants.extend(further.into_iter().map(|intrusion| Move {
                intrusions: [&step.intrusions[..], &[intrusion]].concat(),
                ..*step
            }));
        }
        self.observe()
    }

    fn check(&self) {
        self.machine.outside.hardware.borrow().check_isolation();
        let mut rested = self.clone();
        rested.machine.settle();
        if !rested.observe() || !rested.is_forwarding {
            return;
        }
        let hardware = rested.machine.outside.hardware.borrow();
        for it in &rested.interrupts {
            let is_due = it.must_be_pending() && it.is_enabled && !it.is_active;
            let offer = hardware.offer(it.target, it.priority + 1);
            let is_lost = is_due && rested.machine.is_loaded(it.target) && offer.is_none();
            assert!(!is_lost, "it is not offered: {it:?}");
        }
    }
}
