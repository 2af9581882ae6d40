//! Turning domains and their virtual cores on and off. A virtual core counts as off only once it has
//! left its physical one, and a halt is finished only once all of them have.

use bartizan_abi::control::state;

use crate::ids::{CoreSet, DomainId, VcpuId, VcpuSet};
use crate::{Kind, Phase, Scaler, Wake};

/// Where a virtual core starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Start {
    /// The guest-physical address of its first instruction.
    pub entry: u64,
    /// Its `x0`.
    pub argument: u64,
}

/// The state of a virtual core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Off, and gone from its physical core.
    Off,
    /// Turned on, and yet to run.
    Starting,
    /// Running or saved.
    On,
}

/// Why a virtual core cannot be turned on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CannotStart {
    /// It is not off, or the domain has no such core.
    NotOff,
    /// There is no physical core for it.
    NoCore,
}

/// Why a domain's cores all turn off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Halt {
    /// To boot for the first time.
    Boot,
    /// To boot afresh.
    Restart,
    /// At its own request.
    PowerOff,
    /// After a fault.
    Stop,
}

impl Scaler {
    /// The state of `vcpu`, if the domain has it.
    #[inline(always)]
    pub fn vcpu_state(&self, domain: DomainId, vcpu: VcpuId) -> Option<State> {
        let domain = self.domain(domain);
        (vcpu.index() < domain.kind.vcpus()).then_some(match domain.starts[vcpu.index()] {
            _ if !domain.on.contains(vcpu) => State::Off,
            Some(_) => State::Starting,
            None => State::On,
        })
    }

    /// The virtual cores of `domain` that are on.
    pub fn vcpus_on(&self, domain: DomainId) -> VcpuSet {
        self.domain(domain).on
    }

    /// One of [`state`].
    #[inline(always)]
    pub fn state(&self, domain: DomainId) -> u32 {
        let domain = self.domain(domain);
        match domain.phase {
            Phase::Running if matches!(domain.kind, Kind::Scheduled(_)) => state::RUNNING,
            Phase::Running | Phase::Rotating if domain.owned == CoreSet::EMPTY => state::SUSPENDED,
            Phase::Running | Phase::Rotating => state::RUNNING,
            Phase::Halting(halt) | Phase::Finishing(halt) | Phase::Halted(halt) => match halt {
                Halt::Boot | Halt::Restart => state::FRESH,
                Halt::PowerOff => state::OFF,
                Halt::Stop => state::FAULTED,
            },
        }
    }

    /// Turns even when a halt begins, and odd again when the domain has been loaded afresh.
    pub fn generation(&self, domain: DomainId) -> u64 {
        self.domain(domain).generation
    }

    /// Turns on a virtual core, at the request of another. That takes a physical core which the
    /// domain owns, so it fails for one that has been lent.
    pub fn turn_on(
        &mut self,
        id: DomainId,
        vcpu: VcpuId,
        start: Start,
    ) -> Result<Wake, CannotStart> {
        if self.vcpu_state(id, vcpu) != Some(State::Off) {
            return Err(CannotStart::NotOff);
        }
        let domain = self.domain_mut(id);
        let cores = match domain.kind.own_cores().get(vcpu.index()) {
            Some(&own) => domain.owned & CoreSet::only(own),
            None if domain.on.count() < domain.owned.count() => domain.owned,
            None => CoreSet::EMPTY,
        };
        if cores == CoreSet::EMPTY {
            return Err(CannotStart::NoCore);
        }
        domain.on = domain.on.with(vcpu);
        domain.waiting = domain.waiting.with(vcpu);
        domain.starts[vcpu.index()] = Some(start);
        Ok(Wake(cores))
    }

    /// Begins to turn off all of a running domain's cores. If that has begun, the first reason stands.
    pub fn halt(&mut self, domain: DomainId, halt: Halt) -> Wake {
        let domain = self.domain_mut(domain);
        if !matches!(domain.phase, Phase::Running | Phase::Rotating) {
            return Wake(CoreSet::EMPTY);
        }
        domain.phase = Phase::Halting(halt);
        domain.generation += 1;
        Wake(domain.owned | domain.busy)
    }
}
