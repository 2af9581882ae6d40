//! The payload's side of the runtime's calls, and its window on the watched domain.
//!
//! All of a payload's `unsafe` code is here. It assumes that the runtime has mapped what the
//! `Environment` names.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::fmt::Arguments;
use core::panic::PanicInfo;
use core::slice;
use core::sync::atomic::AtomicU64;
use core::time::Duration;

use bartizan_abi::detail::Detail;
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_abi::monitor::{Environment, PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, call, job};
use bartizan_abi::payload::Name;

use crate::{ControlRegisters, Finding, Memory, Order, Payload, Span, Watched};

global_asm!(
    include_str!("header.S"),
    start = const PAYLOAD.start,
    magic = const u64::from_le_bytes(PAYLOAD_MAGIC),
    version = const PAYLOAD_VERSION,
);

/// The end of a payload's header.
#[repr(C)]
pub struct Label(Name, u64);

impl Label {
    /// A name that does not suit is an error at compile time.
    pub const fn of<P: Payload<'static>>() -> Self {
        let mut name: Name = [0; _];
        let given = P::NAME.as_bytes();
        assert!(
            !given.is_empty() && given.len() <= name.len(),
            "a name has 1 to 24 characters"
        );
        let mut index = 0;
        while index < given.len() {
            name[index] = given[index];
            let allowed = name[index].is_ascii_alphanumeric() || matches!(name[index], b'-' | b'_');
            assert!(allowed, "a name has only letters, digits, `-` and `_`");
            index += 1;
        }
        Self(name, P::REFERENCE_FORMAT)
    }
}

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
            cores,
        } = self.0;
        // SAFETY: the runtime maps the settings for good, and nothing writes them.
        let settings = unsafe { slice::from_raw_parts(settings.start as _, settings.size as _) };
        let words = workspace.size as usize / size_of::<u64>();
        // SAFETY: the workspace is whole writable pages that hold nothing else, and this consumes
        // the only `Start`, so no other reference to them is ever made.
        let workspace = unsafe { slice::from_raw_parts_mut(workspace.start as _, words) };

        let mut payload = P::new(settings, workspace).expect("usable settings");
        loop {
            let (job, shuffle) = runtime(call::NEXT_JOB, 0, 0);
            let window = Window {
                banks: watched,
                line: cache_line(),
                cores: *cores as usize,
                shuffle,
            };
            let outcome = match job {
                job::TAKE_BASELINE => payload.take_reference(&window),
                job::CHECK => payload.check(&window),
                _ => panic!("unknown job"),
            };
            if let Err(finding) = outcome {
                runtime(call::REPORT, finding.address, finding.source.0.into());
            }
        }
    }
}

fn runtime(function: u64, x1: u64, x2: u64) -> (u64, u64) {
    let (first, second);
    // SAFETY: the runtime changes no register but these two, and none of the payload's memory.
    unsafe {
        asm!("svc #0", inout("x0") function => first, inout("x1") x1 => second, in("x2") x2, options(nostack));
    }
    (first, second)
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
    line: u64,
    cores: usize,
    shuffle: u64,
}

/// The smallest data-cache line, in bytes.
fn cache_line() -> u64 {
    const DMINLINE_SHIFT: u32 = 16;
    const DMINLINE_MASK: u64 = 0xF;
    let cache_type: u64;
    // SAFETY: reading this register has no effect.
    unsafe { asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack)) };
    4 << (cache_type >> DMINLINE_SHIFT & DMINLINE_MASK)
}

impl Watched for Window {
    fn cores(&self) -> usize {
        self.cores
    }

    fn registers(&self, core: usize) -> Option<ControlRegisters> {
        let mut words = [0u64; 6];
        for (word, index) in words.iter_mut().zip(0..) {
            let (is_on, value) = runtime(call::REGISTER, core as u64, index);
            *word = (is_on != 0).then_some(value)?;
        }
        Some(zerocopy::transmute!(words))
    }

    fn order(&self, count: usize) -> Order {
        Order::new(count, self.shuffle)
    }

    fn now(&self) -> Duration {
        Duration::from_micros(runtime(call::TIME, 0, 0).0)
    }

    fn report(&self, finding: Finding, detail: Arguments) {
        send_detail(detail);
        runtime(call::FINDING, finding.address, finding.source.0.into());
    }

    fn notice(&self, text: Arguments) {
        send_detail(text);
        runtime(call::NOTICE, 0, 0);
    }
}

/// Passes `text` in registers, so that the runtime follows no pointer of the payload's.
fn send_detail(text: Arguments) {
    for piece in Detail::new(text).as_str().as_bytes().chunks(16) {
        let mut bytes = [0; 16];
        bytes[..piece.len()].copy_from_slice(piece);
        let [low, high]: [u64; 2] = zerocopy::transmute!(bytes);
        runtime(call::DETAIL, low, high);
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
        // The lines have to be gone before the caller's first load, or it could still hit one.
        // SAFETY: a barrier only orders accesses.
        unsafe { asm!("dsb sy", options(nostack, preserves_flags)) };

        // SAFETY: the span is aligned and inside a bank, which the runtime maps for good. Atomics
        // allow for other writers, and relaxed 64-bit loads are defined on read-only memory.
        Some(unsafe { slice::from_raw_parts(span.start as _, span.size as usize / 8) })
    }
}
