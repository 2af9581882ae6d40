//! The payload's side of the runtime's calls, and its window on the watched domain.
//!
//! All of a payload's `unsafe` code is here. It assumes that the runtime has mapped what the
//! `Environment` names.

#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::fmt::Arguments;
use core::panic::PanicInfo;
use core::slice;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use bartizan_abi::detail::Detail;
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_abi::monitor::{Environment, PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, call, job};
use bartizan_abi::payload::Name;

use crate::{ControlRegisters, Finding, Memory, Order, Payload, RUN, Span, Watched};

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

impl Window {
    /// Where the payload finds `span`, if that is whole words of one bank.
    #[inline(always)]
    fn locate(&self, span: Span) -> Option<u64> {
        let whole_words = span.size > 0 && (span.start | span.size).is_multiple_of(8);
        let is_watched = || self.banks.iter().any(|bank| bank.contains(span));
        (whole_words && is_watched()).then(|| WATCH_WINDOW + span.start)
    }
}

/// A write through an uncached alias, or by a device, passes under whatever is cached.
///
/// # Safety
/// `address` must be mapped.
#[inline(always)]
unsafe fn drop_line(address: u64) {
    // SAFETY: cleaning the line first means that no write is lost.
    unsafe { asm!("dc civac, {}", in(reg) address, options(nostack, preserves_flags)) };
}

/// The words at `address`, once the lines that have been dropped are gone: a load could still hit one.
///
/// # Safety
/// They must be aligned, and inside a bank.
#[inline(always)]
unsafe fn words<'a>(address: u64, count: usize) -> &'a [AtomicU64] {
    // SAFETY: a barrier only orders accesses. The runtime maps the banks for good. Atomics allow for
    // other writers, and relaxed 64-bit loads are defined on read-only memory.
    unsafe {
        asm!("dsb sy", options(nostack, preserves_flags));
        slice::from_raw_parts(address as _, count)
    }
}

impl Memory for Window {
    fn read(&self, span: Span) -> Option<&[AtomicU64]> {
        const UNROLLED: u64 = 16;
        let start = self.locate(span)?;
        let end = start + span.size;
        let mut line = start & !(self.line - 1);
        let lines = (end - line).div_ceil(self.line);
        let mut drop_next = || {
            // SAFETY: it is one of the span's lines.
            unsafe { drop_line(line) };
            line = line.wrapping_add(self.line);
        };
        (0..lines / UNROLLED).for_each(|_| (0..UNROLLED).for_each(|_| drop_next()));
        (0..lines % UNROLLED).for_each(|_| drop_next());
        // SAFETY: `locate` has checked the span.
        Some(unsafe { words(start, span.size as usize / 8) })
    }

    #[inline(always)]
    fn word(&self, address: u64) -> Option<u64> {
        let address = self.locate(Span::new(address, 8))?;
        // SAFETY: `locate` has checked the word.
        unsafe {
            drop_line(address);
            Some(words(address, 1)[0].load(Relaxed))
        }
    }
}

/// [`crate::are_equal`]. The compiler never pairs atomic loads, and so takes twice the instructions.
#[inline(always)]
pub(crate) fn are_equal(live: &[AtomicU64; RUN], copy: &[u64; RUN]) -> bool {
    // SAFETY: it only reads the two arrays. Each register of a pair is loaded atomically.
    unsafe {
        asm!(
            "cmp xzr, xzr",
            ".set .Lpair, 0",
            ".rept {pairs}",
            "ldp x9, x10, [{live}, #16 * .Lpair]",
            "ldp x11, x12, [{copy}, #16 * .Lpair]",
            "ccmp x9, x11, #0, eq",
            "ccmp x10, x12, #0, eq",
            ".set .Lpair, .Lpair + 1",
            ".endr",
            "b.ne {differ}",
            pairs = const RUN / 2,
            live = in(reg) live,
            copy = in(reg) copy,
            differ = label { return false },
            out("x9") _, out("x10") _, out("x11") _, out("x12") _,
            options(nostack),
        );
    }
    true
}
