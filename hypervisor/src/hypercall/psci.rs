//! PSCI 1.1 and the architecture calls of SMCCC 1.1, as guests see them.
//!
//! A call concerns only the caller's own domain: it names that domain's virtual cores and RAM, and its
//! "system" is that domain. No call reaches the firmware. Unknown functions are not supported.

use bartizan_abi::image::Mapping;
use bartizan_domain_scaler::{Halt, Start, State, Wake};

use crate::domain::cores::Cores;
use crate::ids::{DomainId, GuestAddr, VcpuId};
use crate::memory::locate;

/// Set in a function's number when its arguments have 64 bits.
const SMC64: u32 = 1 << 30;

const SMCCC_VERSION: u32 = 0x8000_0000;
pub(super) const SMCCC_ARCH_FEATURES: u32 = 0x8000_0001;
pub(super) const WORKAROUND_2: u32 = 0x8000_7FFF;
const VERSION: u32 = 0x8400_0000;
const CPU_SUSPEND: u32 = 0x8400_0001;
const CPU_OFF: u32 = 0x8400_0002;
const CPU_ON: u32 = 0x8400_0003;
const AFFINITY_INFO: u32 = 0x8400_0004;
const MIGRATE_INFO_TYPE: u32 = 0x8400_0006;
const SYSTEM_OFF: u32 = 0x8400_0008;
const SYSTEM_RESET: u32 = 0x8400_0009;
const FEATURES: u32 = 0x8400_000A;
const SYSTEM_RESET2: u32 = 0x8400_0012;

/// The call worked.
pub const SUCCESS: i64 = 0;
const NOT_SUPPORTED: i64 = -1;
pub(super) const NOT_REQUIRED: i64 = -2;
const INVALID_PARAMETERS: i64 = -2;
const DENIED: i64 = -3;
const ALREADY_ON: i64 = -4;
const ON_PENDING: i64 = -5;
const INVALID_ADDRESS: i64 = -9;

const VERSION_1_1: i64 = 0x1_0001;
const NO_TRUSTED_OS: i64 = 2;
const POWER_STATE_RESERVED: u32 = 0xFCFE_0000;
const WARM_RESET: u32 = 0;

/// What a call leaves for the caller's core to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Return this.
    Return(i64),
    /// Wake the cores that could run a newly started virtual core, and return [`SUCCESS`].
    Started(Wake),
    /// Wait for an interrupt, and return [`SUCCESS`]. Every suspend state is a standby state.
    Standby,
    /// Turn off.
    TurnOff,
    /// Halt the domain.
    Halt(Halt),
}

/// Answers the calls that change nothing. `state` says how one of the caller's virtual cores is, if
/// it has that one.
#[inline(always)]
pub fn query(
    function: u32,
    [first, second]: [u64; 2],
    state: impl FnOnce(VcpuId) -> Option<State>,
) -> Option<i64> {
    Some(match function {
        VERSION | SMCCC_VERSION => VERSION_1_1,
        MIGRATE_INFO_TYPE => NO_TRUSTED_OS,
        FEATURES => match narrow(first as u32) {
            VERSION..=AFFINITY_INFO | SYSTEM_OFF..=FEATURES => SUCCESS,
            MIGRATE_INFO_TYPE | SYSTEM_RESET2 | SMCCC_VERSION => SUCCESS,
            _ => NOT_SUPPORTED,
        },
        SMCCC_ARCH_FEATURES => match first as u32 {
            SMCCC_VERSION | SMCCC_ARCH_FEATURES => SUCCESS,
            _ => NOT_SUPPORTED,
        },
        _ if function & !SMC64 == AFFINITY_INFO => {
            let target = VcpuId::new(argument(function, first) as usize);
            match target.filter(|_| second as u32 == 0).and_then(state) {
                Some(State::On) => 0,
                Some(State::Off) => 1,
                Some(State::Starting) => 2,
                None => INVALID_PARAMETERS,
            }
        }
        _ => return None,
    })
}

/// A register, cut to the width of `function`'s arguments.
fn argument(function: u32, register: u64) -> u64 {
    match function & SMC64 {
        0 => register & u64::from(u32::MAX),
        _ => register,
    }
}

/// `function` in its 32-bit form, if it has both.
fn narrow(function: u32) -> u32 {
    match function & !SMC64 {
        both @ (CPU_SUSPEND | CPU_ON | AFFINITY_INFO | SYSTEM_RESET2) => both,
        _ => function,
    }
}

/// Handles a call that is no [`query`] from `domain`, which has this `ram`.
#[inline(always)]
pub fn call(
    scaler: &mut Cores,
    domain: DomainId,
    ram: &[Mapping],
    function: u32,
    arguments: [u64; 3],
) -> Effect {
    let [first, entry, argument] = arguments.map(|register| argument(function, register));
    let start = Start { entry, argument };
    let target =
        VcpuId::new(first as usize).and_then(|vcpu| Some((vcpu, scaler.vcpu_state(domain, vcpu)?)));

    Effect::Return(match narrow(function) {
        CPU_SUSPEND if first as u32 & POWER_STATE_RESERVED != 0 => INVALID_PARAMETERS,
        CPU_SUSPEND => return Effect::Standby,
        CPU_OFF => return Effect::TurnOff,
        CPU_ON => match target {
            None => INVALID_PARAMETERS,
            Some((_, State::On)) => ALREADY_ON,
            Some((_, State::Starting)) => ON_PENDING,
            Some(_) if !entry.is_multiple_of(4) || locate(ram, GuestAddr(entry), 4).is_err() => {
                INVALID_ADDRESS
            }
            Some((vcpu, State::Off)) => match scaler.turn_on(domain, vcpu, start) {
                Ok(wake) => return Effect::Started(wake),
                // The domain has no core to run it on, as when it has lent that one.
                Err(_) => DENIED,
            },
        },
        SYSTEM_OFF => return Effect::Halt(Halt::PowerOff),
        SYSTEM_RESET => return Effect::Halt(Halt::Restart),
        SYSTEM_RESET2 if first as u32 == WARM_RESET => return Effect::Halt(Halt::Restart),
        SYSTEM_RESET2 => INVALID_PARAMETERS,
        _ => NOT_SUPPORTED,
    })
}

#[cfg(test)]
mod tests {
    use bartizan_domain_scaler::{Kind, Outcome, WorkItem};

    use super::*;
    use crate::ids::CoreSet;
    use crate::testing::{core, mapping};

    const RAM: u64 = 0x4000_0000;
    const STARTED: Effect = Effect::Started(Wake(CoreSet(1 << 3)));

    fn ask(scaler: &mut Cores, function: u32, arguments: [u64; 3]) -> Effect {
        let state = |vcpu| scaler.vcpu_state(DomainId::FIRST, vcpu);
        if let Some(answer) = query(function, [arguments[0], arguments[1]], state) {
            return Effect::Return(answer);
        }
        call(
            scaler,
            DomainId::FIRST,
            &[mapping(RAM, 0, 0x1000)],
            function,
            arguments,
        )
    }

    fn booted() -> Cores {
        let mut scaler = Cores::from_iter([Kind::Fixed([core(2), core(3)].into())]);
        scaler.take_work(core(2), 0);
        let entry = RAM;
        let argument = 0;
        let _ = scaler.leave(core(2), Outcome::Loaded(Start { entry, argument }), 0);
        run(&mut scaler, 2);
        scaler
    }

    fn run(scaler: &mut Cores, on: usize) {
        let Some((id, WorkItem::Run(vcpu))) = scaler.take_work(core(on), 0) else {
            panic!("core {on} has nothing to run");
        };
        assert!(scaler.take_start(id, vcpu).is_some());
    }

    #[test]
    fn a_core_is_off_only_once_it_has_left() {
        let scaler = &mut booted();
        let info = |scaler: &mut Cores| ask(scaler, AFFINITY_INFO, [1, 0, 0]);
        assert_eq!(info(scaler), Effect::Return(1));
        assert_eq!(ask(scaler, CPU_ON, [1, RAM, 0]), STARTED);
        assert_eq!(info(scaler), Effect::Return(2));
        assert_eq!(ask(scaler, CPU_ON, [1, RAM, 0]), Effect::Return(ON_PENDING));
        run(scaler, 3);
        assert_eq!(ask(scaler, CPU_OFF, [0; 3]), Effect::TurnOff);
        assert_eq!(info(scaler), Effect::Return(0));
        let _ = scaler.leave(core(3), Outcome::Off, 0);
        assert_eq!(info(scaler), Effect::Return(1));
    }

    #[test]
    fn only_the_domains_own_cores_and_memory_can_be_named() {
        let scaler = &mut booted();
        for target in [2, 3, 8, 0x101, 1 << 32 | 1, u64::MAX] {
            let effect = ask(scaler, CPU_ON | SMC64, [target, RAM, 0]);
            assert_eq!(effect, Effect::Return(INVALID_PARAMETERS));
        }
        for entry in [0, RAM + 2, RAM + 0x1000, 1 << 32 | RAM] {
            let effect = ask(scaler, CPU_ON | SMC64, [1, entry, 0]);
            assert_eq!(effect, Effect::Return(INVALID_ADDRESS));
        }
        let effect = ask(scaler, CPU_ON, [1 << 32 | 1, 1 << 32 | RAM, 0]);
        assert_eq!(effect, STARTED);
    }

    #[test]
    fn features_names_exactly_the_functions_that_exist() {
        for function in (VERSION..VERSION + 0x20).flat_map(|narrow| [narrow, narrow | SMC64]) {
            let listed = ask(&mut booted(), FEATURES, [function.into(), 0, 0]);
            let called = ask(&mut booted(), function, [VERSION.into(), 0, 0]);
            let missing = Effect::Return(NOT_SUPPORTED);
            assert_eq!(listed == missing, called == missing, "{function:#x}");
        }
    }
}
