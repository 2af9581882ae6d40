//! Runs the payload at EL0, and decodes its calls and faults.
//!
//! The payload is signed, but its registers are still treated as hostile. No call makes the runtime
//! follow a pointer, and an unknown call or a fault ends the payload.

#![allow(unsafe_code)]

use core::arch::global_asm;
use core::fmt;
use core::mem::{self, offset_of};

use aarch64_cpu::registers::{ESR_EL1, FAR_EL1, Readable, SP_EL0, SPSR_EL1, TPIDR_EL0, Writeable};
use bartizan_abi::call::{ControlRegisters, Error};
use bartizan_abi::detail::Detail;
use bartizan_abi::image::MAX_CORES;
use bartizan_abi::monitor::{call, job};
use bartizan_abi::wire::{Finding, Source};
use bartizan_monitor_runtime::{Exit, Job};

use crate::payload_memory::STACK_TOP;
use crate::{console, hypervisor, timer};

/// Which vector the payload left by.
mod cause {
    pub const SYNCHRONOUS: u64 = 0;
    pub const INTERRUPT: u64 = 1;
    pub const OTHER: u64 = 2;
}

global_asm!(
    include_str!("payload.S"),
    synchronous = const cause::SYNCHRONOUS,
    interrupt = const cause::INTERRUPT,
    other = const cause::OTHER,
    sp = const offset_of!(Registers, sp),
    pc = const offset_of!(Registers, pc),
    state = const offset_of!(Registers, state),
);

unsafe extern "C" {
    fn enter_payload(registers: &mut Registers) -> u64;
}

/// The payload's registers.
#[repr(C)]
struct Registers {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    /// Always names EL0: it is only ever set here, or saved from there.
    state: u64,
}

pub struct PayloadContext {
    registers: Registers,
    /// The counter when its job began.
    job_began: u64,
    /// Each of the watched cores that has been sampled since, with `None` for one that is off.
    samples: [Option<Option<ControlRegisters>>; MAX_CORES],
    /// For its next finding or notice.
    detail: Detail,
}

impl PayloadContext {
    /// A payload that has yet to run. Nothing of an earlier one is left in a register.
    pub fn new(entry: u64) -> Self {
        TPIDR_EL0.set(0);
        SP_EL0.set(0);
        let mut x = [0; _];
        x[0] = STACK_TOP;
        Self {
            registers: Registers {
                x,
                sp: STACK_TOP,
                pc: entry,
                state: SPSR_EL1::M::EL0t.value,
            },
            job_began: 0,
            samples: [None; _],
            detail: Detail::NONE,
        }
    }

    /// Sets the result of the [`call::NEXT_JOB`] that the payload waits in.
    pub fn assign(&mut self, job: Job) {
        [self.registers.x[0], self.registers.x[1]] = match job {
            Job::TakeBaseline => [job::TAKE_BASELINE, 0],
            Job::Check(shuffle) => [job::CHECK, shuffle],
        };
        self.job_began = timer::ticks();
        self.samples = [None; _];
    }

    /// Runs the payload until its next exception that the rest of the runtime has to hear of.
    pub fn run(&mut self) -> Exit {
        loop {
            // SAFETY: `state` names EL0, which can reach nothing of the runtime's, and every way
            // back restores the registers that the C convention keeps.
            return match unsafe { enter_payload(&mut self.registers) } {
                cause::INTERRUPT => Exit::Preempted,
                cause::SYNCHRONOUS if ESR_EL1.matches_all(ESR_EL1::EC::SVC64) => {
                    match self.registers.x {
                        [call::REGISTER, core, index, ..] => match self.register(core, index) {
                            Ok(()) => continue,
                            Err(_) => {
                                self.fail(format_args!("asked for a register that it may not read"))
                            }
                        },
                        [call::DETAIL, low, high, ..] => {
                            let bytes = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
                            let text = bytes.split(|&byte| byte == 0).next();
                            self.detail.extend(text.unwrap_or_default());
                            continue;
                        }
                        [call::TIME, ..] => {
                            self.registers.x[0] = timer::now().as_micros() as u64;
                            continue;
                        }
                        _ => self.call(),
                    }
                }
                _ => {
                    let syndrome = ESR_EL1.get();
                    let address = FAR_EL1.get();
                    self.fail(format_args!(
                        "faulted: syndrome {syndrome:#x}, address {address:#x}"
                    ))
                }
            };
        }
    }

    /// Until the core has answered, the payload repeats its call, and so can be preempted.
    fn register(&mut self, core: u64, index: u64) -> Result<(), Error> {
        let slot = self.samples.get_mut(core as usize).ok_or(Error::Invalid)?;
        let sample = match slot.map_or_else(|| hypervisor::registers(core, self.job_began), Ok) {
            Err(Error::Again) => {
                self.registers.pc -= 4;
                hypervisor::relax();
                return Ok(());
            }
            other => *slot.insert(other?),
        };
        let words: [u64; 6] = zerocopy::transmute!(sample.unwrap_or_default());
        self.registers.x[1] = *words.get(index as usize).ok_or(Error::Invalid)?;
        self.registers.x[0] = sample.is_some().into();
        Ok(())
    }

    fn call(&mut self) -> Exit {
        let [_, address, source, ..] = self.registers.x;
        let source = source.try_into().map_or(Source::PAYLOAD, Source);
        let finding = Finding { source, address };
        let detail = mem::take(&mut self.detail);
        match self.registers.x {
            [call::NEXT_JOB, ..] => Exit::Finished,
            [call::REPORT, ..] => Exit::Found(finding),
            [call::FINDING, ..] => Exit::Reported(finding, detail),
            [call::NOTICE, ..] => Exit::Noticed(detail),
            [call::ABORT, line, ..] => self.fail(format_args!("panicked: line {line}")),
            [function, ..] => self.fail(format_args!("made unknown call {function:#x}")),
        }
    }

    fn fail(&self, how: fmt::Arguments) -> Exit {
        console::line(format_args!("payload {how}, pc {:#x}", self.registers.pc));
        Exit::Failed
    }
}
