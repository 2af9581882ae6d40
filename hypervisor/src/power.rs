//! Whether a domain and each of its virtual cores is running, and on which physical core.

use bartizan_abi::image::MAX_CORES;
use heapless::Vec;

use crate::ids::{CoreId, GuestAddr, VcpuId};

/// Where a virtual core starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    /// Its first instruction.
    pub entry: GuestAddr,
    /// Its `x0`.
    pub argument: u64,
}

/// The state of a virtual core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Off, and gone from its physical core.
    Off,
    /// Turned on, and not yet picked up.
    Starting(Start),
    /// Loaded on its physical core.
    Running,
    /// On, with all its state saved.
    Saved,
}

/// Why a domain's cores all turn off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// To boot for the first time.
    Boot,
    /// To boot afresh.
    Restart,
    /// For good, at its own request.
    PowerOff,
    /// For good, after a fault.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// Its cores are being saved, so that each can resume on the next one's physical core.
    Rotating,
    /// Its cores are leaving.
    Halting(Halt),
    /// They have left.
    Halted,
}

/// What a physical core should do next for its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Run a virtual core, from a [`Start`] or else from its saved state, then call
    /// [`Power::leave`].
    Run(VcpuId, Option<Start>),
    /// Finish a halt, now that every core has left. A boot ends with [`Power::boot`].
    Finish(Halt),
}

/// One domain's power state. After a change, the caller wakes the physical cores that it concerns.
pub struct Power {
    phase: Phase,
    states: [State; MAX_CORES],
    cores: Vec<CoreId, MAX_CORES>,
}

impl Power {
    /// A domain that is about to boot, with a virtual core on each of `cores`.
    pub fn new(cores: Vec<CoreId, MAX_CORES>) -> Self {
        Self {
            phase: Phase::Halting(Halt::Boot),
            states: [State::Off; MAX_CORES],
            cores,
        }
    }

    /// The state of `vcpu`, if the domain has it.
    pub fn state(&self, vcpu: VcpuId) -> Option<State> {
        self.states[..self.cores.len()].get(vcpu.index()).copied()
    }

    /// Where `vcpu` runs.
    pub fn core(&self, vcpu: VcpuId) -> CoreId {
        self.cores[vcpu.index()]
    }

    /// Whether every running virtual core has to leave its physical core.
    pub fn is_evicting(&self) -> bool {
        self.phase != Phase::Running
    }

    /// Starts virtual core 0 of a domain whose memory is ready.
    pub fn boot(&mut self, start: Start) {
        self.phase = Phase::Running;
        self.turn_on(VcpuId::FIRST, start);
    }

    /// Turns on a virtual core that is off.
    pub fn turn_on(&mut self, vcpu: VcpuId, start: Start) {
        self.states[vcpu.index()] = State::Starting(start);
    }

    /// Begins to turn every core off. False if that has begun already: the first reason stands.
    pub fn halt(&mut self, halt: Halt) -> bool {
        let first = matches!(self.phase, Phase::Running | Phase::Rotating);
        if first {
            self.phase = Phase::Halting(halt);
        }
        first
    }

    /// Begins to move each virtual core to the next one's physical core.
    pub fn rotate(&mut self) {
        if self.phase == Phase::Running && self.any_running() {
            self.phase = Phase::Rotating;
        }
    }

    /// Records that `vcpu` has left its physical core, as [`State::Off`] or [`State::Saved`].
    pub fn leave(&mut self, vcpu: VcpuId, state: State) {
        self.states[vcpu.index()] = state;
        if self.phase == Phase::Rotating && !self.any_running() {
            let first = self.cores.remove(0);
            self.cores.extend([first]);
            self.phase = Phase::Running;
        }
    }

    /// Hands `core` its next duty, if it has one.
    pub fn take_duty(&mut self, core: CoreId) -> Option<Duty> {
        let vcpu = VcpuId::new(self.cores.iter().position(|&own| own == core)?)?;
        match (self.phase, self.states[vcpu.index()]) {
            (Phase::Running, state @ (State::Starting(_) | State::Saved)) => {
                self.states[vcpu.index()] = State::Running;
                let start = match state {
                    State::Starting(start) => Some(start),
                    _ => None,
                };
                Some(Duty::Run(vcpu, start))
            }
            (Phase::Halting(halt), _) if vcpu == VcpuId::FIRST && !self.any_running() => {
                self.phase = Phase::Halted;
                self.states = [State::Off; MAX_CORES];
                Some(Duty::Finish(halt))
            }
            _ => None,
        }
    }

    fn any_running(&self) -> bool {
        self.states.contains(&State::Running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{core, vcpu};

    const START: Start = Start {
        entry: GuestAddr(0x4000_0000),
        argument: 7,
    };

    /// Virtual cores 0 and 1 running on physical cores 2 and 3.
    fn running() -> Power {
        let mut power = Power::new([core(2), core(3)].into());
        assert_eq!(power.take_duty(core(3)), None);
        assert_eq!(power.take_duty(core(2)), Some(Duty::Finish(Halt::Boot)));
        power.boot(START);
        power.turn_on(vcpu(1), START);
        for index in 0..2 {
            let duty = Duty::Run(vcpu(index), Some(START));
            assert_eq!(power.take_duty(core(2 + index)), Some(duty));
        }
        power
    }

    #[test]
    fn a_halt_finishes_once_and_only_after_every_core_has_left() {
        let mut power = running();
        assert!(power.halt(Halt::Restart));
        assert!(!power.halt(Halt::PowerOff));
        power.leave(vcpu(0), State::Saved);
        assert_eq!(power.take_duty(core(2)), None);
        power.leave(vcpu(1), State::Saved);
        assert_eq!(power.take_duty(core(2)), Some(Duty::Finish(Halt::Restart)));
        assert_eq!(power.take_duty(core(2)), None);
    }

    #[test]
    fn a_core_turned_on_during_a_halt_never_runs() {
        let mut power = running();
        power.leave(vcpu(1), State::Off);
        power.halt(Halt::Restart);
        power.turn_on(vcpu(1), START);
        assert_eq!(power.take_duty(core(3)), None);
        power.leave(vcpu(0), State::Saved);
        power.take_duty(core(2));
        power.boot(START);
        assert_eq!(power.take_duty(core(3)), None);
    }

    #[test]
    fn a_saved_core_resumes_elsewhere_only_once_that_core_is_free() {
        let mut power = running();
        power.rotate();
        power.leave(vcpu(0), State::Saved);
        assert_eq!(power.take_duty(core(2)), None);
        power.leave(vcpu(1), State::Saved);
        assert_eq!(power.take_duty(core(2)), Some(Duty::Run(vcpu(1), None)));
        assert_eq!(power.take_duty(core(3)), Some(Duty::Run(vcpu(0), None)));
        assert_eq!(power.take_duty(core(0)), None);
    }
}
