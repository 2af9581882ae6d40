//! A payload that misbehaves on request.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use core::arch::asm;

use bartizan_payload::{Finding, Payload, Watched};
use bartizan_probe::*;

bartizan_payload::entry!(Probe);

struct Probe<'a> {
    order: &'a [u64; 2],
}

impl<'a> Payload<'a> for Probe<'a> {
    const NAME: &'static str = "probe";

    fn new(_: &'a [u8], workspace: &'a mut [u64]) -> Option<Self> {
        let order = workspace.first_chunk()?;
        let probe = Self { order };
        probe.obey();
        Some(probe)
    }

    fn take_reference(&mut self, _: &impl Watched) -> Result<(), Finding> {
        Ok(())
    }

    fn check(&mut self, _: &impl Watched) -> Result<(), Finding> {
        self.obey();
        Ok(())
    }
}

impl Probe<'_> {
    fn word(&self, index: usize) -> u64 {
        // SAFETY: the pointer comes from a reference. The read is volatile as tests write there.
        unsafe { (&raw const self.order[index]).read_volatile() }
    }

    fn obey(&self) {
        while self.word(0) == HANG {}
        let (order, address) = (self.word(0), self.word(1));
        // SAFETY: each of these is meant to end the payload, which otherwise panics at once.
        unsafe {
            match order {
                HANG | BEHAVE => return,
                READ => asm!("ldr {0}, [{0}]", inout(reg) address => _),
                WRITE => asm!("str xzr, [{}]", in(reg) address),
                EXECUTE => asm!("br {}", in(reg) address, options(noreturn)),
                HYPERCALL => asm!("hvc #0", clobber_abi("C")),
                STOP_TIMER => asm!("msr cntv_ctl_el0, xzr"),
                MASK_INTERRUPTS => asm!("msr daifset, #2"),
                CALL => asm!("svc #0", inout("x0") address => _),
                _ => {}
            }
        }
        panic!("still running");
    }
}
