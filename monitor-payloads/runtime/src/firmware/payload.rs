//! Runs the payload at EL0, and decodes its calls and faults.

#![allow(unsafe_code)]

use core::arch::global_asm;
use core::fmt;
use core::mem::offset_of;

use aarch64_cpu::registers::{ESR_EL1, FAR_EL1, Readable, SPSR_EL1};
use bartizan_abi::monitor::{Environment, PayloadHeader, call, job};
use bartizan_abi::wire::{Finding, Source};
use bartizan_monitor_runtime::layout::PAYLOAD_STACK;
use bartizan_monitor_runtime::{Exit, Job};

use crate::console;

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
    sp = const offset_of!(Payload, sp),
    pc = const offset_of!(Payload, pc),
    state = const offset_of!(Payload, state),
);

unsafe extern "C" {
    fn enter_payload(registers: &mut Payload) -> u64;
}

/// The payload's registers.
#[repr(C)]
pub struct Payload {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    /// Always names EL0: it is only ever set here, or saved from there.
    state: u64,
}

impl Payload {
    /// A payload that has yet to run, with `environment` at the top of its stack.
    pub fn new(header: &PayloadHeader, environment: Environment) -> Self {
        let sp = PAYLOAD_STACK.end() - size_of::<Environment>().next_multiple_of(16) as u64;
        // SAFETY: the stack is mapped writable, and no Rust object of the runtime's lies in it.
        unsafe { (sp as *mut Environment).write(environment) };
        let mut x = [0; _];
        x[0] = sp;
        Self {
            x,
            sp,
            pc: header.entry,
            state: SPSR_EL1::M::EL0t.value,
        }
    }

    /// Sets the result of the [`call::NEXT_JOB`] that the payload waits in.
    pub fn assign(&mut self, job: Job) {
        self.x[0] = match job {
            Job::TakeReference => job::TAKE_REFERENCE,
            Job::Check => job::CHECK,
        };
    }

    /// Runs the payload until its next exception.
    pub fn run(&mut self) -> Exit {
        // SAFETY: `state` names EL0, which can reach nothing of the runtime's, and every way back
        // restores the registers that the C convention keeps.
        match unsafe { enter_payload(self) } {
            cause::INTERRUPT => Exit::Preempted,
            cause::SYNCHRONOUS if ESR_EL1.matches_all(ESR_EL1::EC::SVC64) => self.call(),
            _ => {
                let (syndrome, address) = (ESR_EL1.get(), FAR_EL1.get());
                self.fail(format_args!(
                    "faulted: syndrome {syndrome:#x}, address {address:#x}"
                ))
            }
        }
    }

    fn call(&self) -> Exit {
        match self.x {
            [call::NEXT_JOB, ..] => Exit::Finished,
            [call::REPORT, address, source, ..] => Exit::Found(Finding {
                source: source.try_into().map_or(Source::PAYLOAD, Source),
                address,
            }),
            [call::ABORT, line, ..] => self.fail(format_args!("panicked: line {line}")),
            [function, ..] => self.fail(format_args!("made unknown call {function:#x}")),
        }
    }

    fn fail(&self, how: fmt::Arguments) -> Exit {
        console::line(format_args!("payload {how}, pc {:#x}", self.pc));
        Exit::Failed
    }
}
