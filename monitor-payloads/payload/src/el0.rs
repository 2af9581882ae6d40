//! The payload's side of the runtime's calls, and its window on the watched domain.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::panic::PanicInfo;
use core::slice;
use core::sync::atomic::AtomicU64;

use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_abi::monitor::{Environment, PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, call, job};

use crate::{Memory, Payload, Span};

global_asm!(
    include_str!("header.S"),
    start = const PAYLOAD.start,
    magic = const u64::from_le_bytes(PAYLOAD_MAGIC),
    version = const PAYLOAD_VERSION,
);

/// The entry point's argument. Only the runtime can make one, and it makes one only.
#[repr(transparent)]
pub struct Start(&'static Environment);

impl Start {
    /// Does the runtime's jobs for ever.
    pub fn run<P: Payload<'static>>(self) -> ! {
        let Environment {
            settings,
            workspace,
            watched,
        } = self.0;
        // SAFETY: the runtime maps the settings for good, and nothing writes them.
        let settings = unsafe { slice::from_raw_parts(settings.start as _, settings.size as _) };
        let words = workspace.size as usize / size_of::<u64>();
        // SAFETY: the workspace is whole writable pages that hold nothing else, and this consumes
        // the only `Start`, so no other reference to them is ever made.
        let workspace = unsafe { slice::from_raw_parts_mut(workspace.start as _, words) };

        let mut payload = P::new(settings, workspace).expect("usable settings");
        let window = Window::new(watched);
        loop {
            let outcome = match runtime(call::NEXT_JOB, 0, 0) {
                job::TAKE_REFERENCE => payload.take_reference(&window),
                job::CHECK => payload.check(&window),
                _ => panic!("unknown job"),
            };
            if let Err(finding) = outcome {
                runtime(call::REPORT, finding.address, finding.source.0.into());
            }
        }
    }
}

fn runtime(function: u64, x1: u64, x2: u64) -> u64 {
    let result;
    // SAFETY: the runtime changes no register but x0, and none of the payload's memory.
    unsafe {
        asm!("svc #0", inout("x0") function => result, in("x1") x1, in("x2") x2, options(nostack));
    }
    result
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let line = info.location().map_or(0, |location| location.line());
    loop {
        runtime(call::ABORT, line.into(), 0);
    }
}

struct Window {
    banks: &'static [Span],
    /// The smallest data-cache line, in bytes.
    line: u64,
}

impl Window {
    fn new(banks: &'static [Span]) -> Self {
        const DMINLINE_SHIFT: u32 = 16;
        const DMINLINE_MASK: u64 = 0xF;
        let cache_type: u64;
        // SAFETY: reading this register has no effect.
        unsafe { asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack)) };
        let line = 4 << (cache_type >> DMINLINE_SHIFT & DMINLINE_MASK);
        Self { banks, line }
    }
}

impl Memory for Window {
    fn read(&self, span: Span) -> Option<&[AtomicU64]> {
        let whole_words = span.size > 0 && (span.start | span.size).is_multiple_of(8);
        if !whole_words || !self.banks.iter().any(|bank| bank.contains(span)) {
            return None;
        }
        let span = Span::new(WATCH_WINDOW + span.start, span.size);

        // A write through an uncached alias, or by a device, passes under whatever is cached.
        let mut line = span.start & !(self.line - 1);
        while line < span.end() {
            // SAFETY: the line is mapped, and cleaning it first means that no write is lost.
            unsafe { asm!("dc civac, {}", in(reg) line, options(nostack, preserves_flags)) };
            line = line.wrapping_add(self.line);
        }
        // SAFETY: a barrier only orders accesses.
        unsafe { asm!("dsb sy", options(nostack, preserves_flags)) };

        // SAFETY: the span is aligned and inside a bank, which the runtime maps for good. Atomics
        // allow for other writers, and relaxed 64-bit loads are defined on read-only memory.
        Some(unsafe { slice::from_raw_parts(span.start as _, span.size as usize / 8) })
    }
}
