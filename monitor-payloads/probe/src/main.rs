//! A payload that misbehaves on request.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::monitor::PAYLOAD_STACK;
use bartizan_payload::{Finding, Payload, Watched};
use bartizan_probe::*;

bartizan_payload::entry!(Probe);

struct Probe<'a> {
    order: &'a [u64; 2],
}

impl<'a> Payload<'a> for Probe<'a> {
    const NAME: &'static str = "probe";

    fn new(_: &'a [u8], workspace: &'a mut [u64]) -> Option<Self> {
        leave_marks();
        *workspace.get_mut(2)? = MARK;
        let order = workspace.first_chunk()?;
        let probe = Self { order };
        while probe.word(0) == HANG {}
        if probe.word(0) != SAMPLE {
            probe.obey();
        }
        Some(probe)
    }

    fn take_reference(&mut self, _: &impl Watched) -> Result<(), Finding> {
        Ok(())
    }

    fn check(&mut self, watched: &impl Watched) -> Result<(), Finding> {
        if self.word(0) == SAMPLE {
            watched.registers(0);
        }
        self.obey();
        Ok(())
    }
}

fn leave_marks() {
    static DATA: AtomicU64 = AtomicU64::new(0);
    // SAFETY: the far end of the stack is writable, and no frame reaches it.
    let stack = unsafe { AtomicU64::from_ptr(PAYLOAD_STACK.start as *mut u64) };
    let thread: u64;
    // SAFETY: nothing else uses that register.
    unsafe { asm!("mrs {}, tpidr_el0", "msr tpidr_el0, {}", out(reg) thread, in(reg) MARK) };
    let found = [&DATA, stack].map(|word| word.swap(MARK, Relaxed));
    assert!(found == [0; 2] && thread == 0);
}

impl Probe<'_> {
    fn word(&self, index: usize) -> u64 {
        // SAFETY: the pointer comes from a reference. The read is volatile as tests write there.
        unsafe { (&raw const self.order[index]).read_volatile() }
    }

    fn obey(&self) {
        while self.word(0) == HANG {}
        let order = self.word(0);
        let address = self.word(1);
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
                SCRIBBLE => asm!(
                    ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30",
                    "mov x\\n, x0",
                    ".endr",
                    "udf #0",
                    in("x0") MARK,
                    options(noreturn),
                ),
                _ => {}
            }
        }
        panic!("still running");
    }
}
