//! A domain of two virtual cores, with the real distributor, driven as the run loop drives it.
//!
//! It moves by [`Step`]s. A step under the distributor's lock excludes any other such step, but between
//! its accesses to the GIC the other core and the device can take [`Unlocked`] ones.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};

use bartizan_hypervisor::testing::{core, vcpu};
use bartizan_hypervisor::vgic::*;

use crate::gic::{DEVICE, Hardware, TIMER, View};

/// What a guest does that traps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trap {
    /// An access to the distributor: its offset, its size, and the value if it is a write.
    Access(usize, usize, Option<u32>),
    /// An access to a word of virtual core 1's private bank, as GICv3 allows from any core.
    Private(usize, Option<u32>),
    /// A write of GICD_SGIR.
    Send(u32),
    /// A write of GICV_DIR.
    Deactivate(Intid),
    /// An access to an emulated device, which drives its line.
    Drive(Intid, bool),
    /// A doorbell.
    Pulse(Intid),
}

/// A step that takes no lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unlocked {
    /// The guest reads GICV_IAR.
    Acknowledge,
    /// The guest writes GICV_EOIR.
    End,
    /// A physical line changes.
    Toggle(Intid),
    /// EL2 reads GICC_IAR.
    Take(Intid),
    /// EL2 tries the quick path with what it has taken.
    Forward,
}

/// Something that a core does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It needs no lock.
    Unlocked(Unlocked),
    /// It makes the first or a later attempt at a trap.
    Trap(Trap),
    /// It handles an interrupt that the quick path has left.
    Handle,
    /// It tries to fill its list registers.
    Fill,
    /// Its virtual core is evicted, even from the middle of a trap.
    Leave,
    /// Its virtual core comes back, on this physical one.
    Enter(usize),
}

/// Something that a guest could observe.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Event {
    /// A virtual core has acknowledged an interrupt.
    Acknowledged(usize, Entry),
    /// An end has deactivated one.
    Ended(Intid),
    /// A physical line has changed.
    Toggled(Intid),
    /// A virtual core's trap is over, and has read this.
    Completed(usize, Trap, u32),
}

/// Where a virtual core is in the run loop, and in its guest's handlers.
#[derive(Clone, Default, Hash)]
pub struct Cpu {
    /// The interrupt that EL2 has taken, and whether the quick path has left it.
    taken: Option<(Intid, bool)>,
    /// The trap that waits for another core.
    trap: Option<Trap>,
    /// What the guest has acknowledged and not ended, innermost last.
    pub nested: Vec<Entry>,
}

/// All that is outside the distributor's lock.
#[derive(Clone, Default)]
pub struct Outside {
    /// The real GIC.
    pub hardware: RefCell<Hardware>,
    /// The two virtual cores.
    pub cpus: RefCell<[Cpu; 2]>,
    /// What has happened since these were last taken.
    pub events: RefCell<Vec<Event>>,
    /// The guests have `EOImode` 1.
    pub ends_are_split: bool,
}

impl Hash for Outside {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&*self.hardware.borrow(), &*self.cpus.borrow()).hash(state);
    }
}

impl Outside {
    fn view<'a>(&'a self, on: usize, meanwhile: &'a dyn Fn()) -> View<'a> {
        View {
            hardware: &self.hardware,
            on,
            meanwhile,
        }
    }

    fn offer(&self, on: usize) -> Option<usize> {
        let running = self.cpus.borrow()[on].nested.last().map(|it| it.priority);
        self.hardware.borrow().offer(on, running.unwrap_or(u8::MAX))
    }

    fn is_in_guest(&self, lists: &ListRegisters) -> bool {
        let cpu = &self.cpus.borrow()[lists.vcpu().index()];
        lists.is_filled() && cpu.taken.is_none() && cpu.trap.is_none()
    }

    /// What the core that has `lists` can do with no lock.
    fn unlocked_steps(&self, lists: &ListRegisters) -> Vec<Unlocked> {
        let on = lists.vcpu().index();
        let hardware = self.hardware.borrow();
        let cpu = &self.cpus.borrow()[on];
        let mut steps = Vec::new();
        match cpu.taken {
            _ if hardware.interfaces[on].core.is_none() => {}
            Some((_, is_left)) => steps.extend((!is_left).then_some(Unlocked::Forward)),
            None => {
                let all = [MAINTENANCE, RELIST, TIMER, DEVICE].into_iter();
                steps.extend((all.filter(|&it| hardware.signals(on, it))).map(Unlocked::Take));
            }
        }
        if self.is_in_guest(lists) {
            steps.extend(self.offer(on).map(|_| Unlocked::Acknowledge));
            steps.extend(cpu.nested.last().map(|_| Unlocked::End));
        }
        steps
    }

    fn take(&self, lists: &ListRegisters, step: Unlocked) {
        let on = lists.vcpu().index();
        let offer = self.offer(on);
        let cpu = &mut self.cpus.borrow_mut()[on];
        let mut events = self.events.borrow_mut();
        match step {
            Unlocked::Acknowledge => {
                let Some(slot) = offer else { return };
                let entry = &mut self.hardware.borrow_mut().interfaces[on].lists[slot];
                entry.pending = false;
                entry.active = true;
                cpu.nested.push(Entry {
                    intid: entry.intid,
                    priority: entry.priority,
                    ..Entry::default()
                });
                events.push(Event::Acknowledged(on, *entry));
            }
            Unlocked::End => {
                if let Some(entry) = cpu.nested.pop().filter(|_| !self.ends_are_split) {
                    self.hardware.borrow_mut().end(on, entry.intid);
                    events.push(Event::Ended(entry.intid));
                }
            }
            Unlocked::Toggle(intid) => {
                self.hardware.borrow_mut().toggle(1, intid);
                events.push(Event::Toggled(intid));
            }
            Unlocked::Take(intid) => {
                self.hardware.borrow_mut().acknowledge(on, intid);
                assert!(lists.expect(intid), "a stray interrupt");
                // Only a guest's interrupt can be forwarded.
                cpu.taken = Some((intid, matches!(intid, RELIST | MAINTENANCE)));
            }
            Unlocked::Forward => {
                let (intid, _) = cpu.taken.expect("it has taken one");
                let is_listed = lists.try_forward(&self.view(on, &|| ()), intid.0.into());
                cpu.taken = (!is_listed).then_some((intid, true));
            }
        }
    }
}

/// A step that the other core or a device takes in the middle of a locked one, before the access to
/// the GIC that has this number.
pub type Intrusion = (usize, Unlocked);

/// The domain.
#[derive(Clone, Hash)]
pub struct Machine {
    /// Its hardware and its guests.
    pub outside: Outside,
    /// The physical lines that change by themselves. The timer is that of virtual core 1.
    pub lines: &'static [Intid],
    vgic: Vgic,
    lists: [ListRegisters; 2],
}

impl Machine {
    /// With so many list registers. Forwarding is on, and the first 32 SPIs are aimed at core 0.
    pub fn new(slots: usize) -> Self {
        let outside = Outside::default();
        for interface in &mut outside.hardware.borrow_mut().interfaces {
            interface.lists = vec![Entry::default(); slots];
        }
        let gic = outside.view(0, &|| ());
        let mut vgic = Vgic::default();
        vgic.reset(&gic, 2, &[1 << DEVICE.0, 0, 0, 0]);
        let mut machine = Self {
            vgic,
            lists: [0, 1].map(|index| ListRegisters::new(&gic, vcpu(index))),
            lines: &[],
            outside,
        };
        (0..2).for_each(|on| machine.run(on, Step::Enter(on)));
        machine.access(0, 0x000, 4, Some(1));
        for word in (32..64).step_by(4) {
            machine.access(0, 0x800 + word, 4, Some(0x0101_0101));
        }
        machine
    }

    /// Whether a virtual core is on a physical one.
    pub fn is_loaded(&self, on: usize) -> bool {
        self.outside.hardware.borrow().interfaces[on].core.is_some()
    }

    /// Whether its guest is running, and so can trap.
    pub fn is_in_guest(&self, on: usize) -> bool {
        self.outside.is_in_guest(&self.lists[on])
    }

    /// Whether it is where the run loop looks for an eviction.
    pub fn can_leave(&self, on: usize) -> bool {
        self.is_loaded(on) && self.outside.cpus.borrow()[on].taken.is_none()
    }

    /// What a core can do next, other than to begin a trap, to leave or to enter.
    pub fn steps(&self, on: usize) -> Vec<Step> {
        let unlocked = self.outside.unlocked_steps(&self.lists[on]);
        let mut steps = Vec::from_iter(unlocked.into_iter().map(Step::Unlocked));
        let cpu = &self.outside.cpus.borrow()[on];
        steps.extend(match (cpu.taken, cpu.trap) {
            (Some((_, is_left)), _) => is_left.then_some(Step::Handle),
            (None, Some(trap)) => Some(Step::Trap(trap)),
            _ => (self.is_loaded(on) && !self.lists[on].is_filled()).then_some(Step::Fill),
        });
        steps
    }

    /// Takes a step, with `intrusions` in it. Returns those that could have followed them.
    pub fn take(&mut self, on: usize, step: Step, intrusions: &[Intrusion]) -> Vec<Intrusion> {
        let Self { outside, vgic, .. } = self;
        let [lists, others] = self
            .lists
            .get_disjoint_mut([on, 1 - on])
            .expect("two cores");
        let accesses = Cell::new(0);
        let possible = RefCell::new(Vec::new());
        let meanwhile = || {
            let now = accesses.replace(accesses.get() + 1);
            for &(_, step) in intrusions.iter().filter(|(at, _)| *at == now) {
                outside.take(others, step);
            }
            // Before the first access, it would be the same as a step of its own.
            if now > 0 && intrusions.iter().all(|(at, _)| *at <= now) {
                let toggles = self.lines.iter().map(|&line| Unlocked::Toggle(line));
                let steps = outside.unlocked_steps(others).into_iter().chain(toggles);
                possible.borrow_mut().extend(steps.map(|step| (now, step)));
            }
        };
        let gic = &outside.view(on, &meanwhile);
        match step {
            Step::Unlocked(step) => outside.take(lists, step),
            Step::Trap(trap) => {
                let result = attempt(vgic, gic, lists, trap);
                outside.cpus.borrow_mut()[on].trap = result.is_none().then_some(trap);
                let completed = result.map(|value| Event::Completed(on, trap, value));
                outside.events.borrow_mut().extend(completed);
            }
            Step::Handle => {
                let taken = outside.cpus.borrow_mut()[on].taken.take();
                let (intid, _) = taken.expect("it has taken one");
                let is_own = vgic.interrupt(gic, lists, intid);
                assert_eq!(is_own, matches!(intid, RELIST | MAINTENANCE));
            }
            Step::Fill => vgic.fill(gic, lists),
            Step::Leave => {
                vgic.detach(gic, lists);
                outside.cpus.borrow_mut()[on].trap = None;
                let interface = &mut outside.hardware.borrow_mut().interfaces[on];
                interface.core = None;
                interface.must_relist = false;
            }
            Step::Enter(index) => {
                outside.hardware.borrow_mut().interfaces[on].core = Some(core(index));
                vgic.attach(vcpu(on), core(index));
            }
        }
        possible.into_inner()
    }

    /// Lets both cores finish all that they have to do in EL2.
    pub fn settle(&mut self) {
        let is_guests =
            |step: &Step| matches!(step, Step::Unlocked(Unlocked::Acknowledge | Unlocked::End));
        for _ in 0..64 {
            let mut is_quiet = true;
            for on in 0..2 {
                if let Some(step) = self.steps(on).into_iter().find(|it| !is_guests(it)) {
                    self.take(on, step, &[]);
                    is_quiet = false;
                }
            }
            if is_quiet {
                return;
            }
        }
        panic!("the exits never end");
    }

    /// Takes a step and settles, and forgets earlier events.
    pub fn run(&mut self, on: usize, step: Step) {
        self.outside.events.take();
        self.take(on, step, &[]);
        self.settle();
    }

    /// Runs a read of the distributor, or a write if there is a value.
    pub fn access(&mut self, on: usize, offset: usize, size: usize, written: Option<u32>) -> u32 {
        self.run(on, Step::Trap(Trap::Access(offset, size, written)));
        match self.outside.events.take()[..] {
            [Event::Completed(.., value)] => value,
            _ => panic!("the access never ends"),
        }
    }

    /// Runs a read of GICV_IAR.
    pub fn acknowledge(&mut self, on: usize) -> Option<Entry> {
        self.run(on, Step::Unlocked(Unlocked::Acknowledge));
        match self.outside.events.take()[..] {
            [Event::Acknowledged(_, entry)] => Some(entry),
            _ => None,
        }
    }

    /// Runs a write of GICV_EOIR, for the innermost interrupt.
    pub fn end(&mut self, on: usize) -> Option<Intid> {
        let innermost = self.outside.cpus.borrow()[on].nested.last().copied();
        self.run(on, Step::Unlocked(Unlocked::End));
        innermost.map(|entry| entry.intid)
    }
}

/// `None` if the trap has to wait for the other core.
fn attempt(vgic: &mut Vgic, gic: &View, lists: &mut ListRegisters, trap: Trap) -> Option<u32> {
    let mut access = |register, written| match written {
        Some(value) => vgic.write(gic, lists, register, value).map(|()| 0),
        None => vgic.read(gic, lists, register).map(|value| value as u32),
    };
    match trap {
        Trap::Access(offset, size, written) => {
            return access(v2::distributor(vcpu(gic.on), 2, offset, size), written);
        }
        Trap::Private(offset, written) => {
            return access(v2::distributor(vcpu(1), 2, offset, 4), written);
        }
        Trap::Send(request) => vgic.send(gic, lists, v2::sgi(lists.vcpu(), request)),
        Trap::Deactivate(intid) => vgic.deactivate(gic, lists, intid)?,
        Trap::Drive(intid, high) => vgic.set_line(gic, lists, intid, high),
        Trap::Pulse(intid) => vgic.raise(gic, lists, intid, vcpu(0)),
    }
    Some(0)
}
