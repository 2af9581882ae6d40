//! What a core was doing when the hypervisor failed.
//!
//! Frame pointers would cost every exit instructions, so calls are found by searching the stack.

use core::arch::asm;
use core::ptr;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering};

use aarch64_cpu::registers::{ELR_EL2, ESR_EL2, FAR_EL2, Readable, SCTLR_EL2, SPSR_EL2, VTTBR_EL2};
use bartizan_abi::image::{MAX_CORES, PAGE};

use super::{Cpu, boot};
use crate::platform::Processor;

/// How much of the top of the stack an exception leaves as it was: all but the guard page and one more.
pub(super) const SPARED: u64 = (1 << boot::STACK_SHIFT) - 2 * PAGE;

/// `x0` to `x30`, and then `sp`.
#[derive(Clone, Default)]
#[repr(C)]
pub struct Snapshot(pub [u64; 32]);

/// Each core's registers at an exception, which stay on its stack for good.
static TRAPPED: [AtomicPtr<Snapshot>; MAX_CORES] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
static FAILURES: [AtomicU8; MAX_CORES] = [const { AtomicU8::new(0) }; _];
static HAS_HAPPENED: AtomicBool = AtomicBool::new(false);

/// How a core's failure stands to those before it.
pub enum Failure {
    /// There was none.
    First,
    /// Another core's came first.
    Later,
    /// This core has failed in dealing with its last.
    Second,
    /// And in dealing with that.
    Third,
}

fn own<T>(each: &[T; MAX_CORES]) -> &T {
    &each[Cpu::id().unwrap_or_default().index()]
}

/// Notes that this core has failed.
pub fn note_failure() -> Failure {
    let earlier = own(&FAILURES).load(Ordering::Relaxed);
    own(&FAILURES).store(earlier.saturating_add(1), Ordering::Relaxed);
    // Exclusive accesses need the MMU. Until that is on, only one core runs.
    let is_later = SCTLR_EL2.is_set(SCTLR_EL2::M) && HAS_HAPPENED.swap(true, Ordering::Relaxed);
    match earlier {
        0 if is_later => Failure::Later,
        0 => Failure::First,
        1 => Failure::Second,
        _ => Failure::Third,
    }
}

/// Whether any core has failed. The console and the watchdog are then that core's.
pub fn has_happened() -> bool {
    HAS_HAPPENED.load(Ordering::Relaxed)
}

unsafe extern "C" {
    safe fn take_snapshot(into: &mut Snapshot);
}

pub(super) extern "C" fn el2_exception(snapshot: &'static mut Snapshot) -> ! {
    own(&TRAPPED).store(snapshot, Ordering::Relaxed);
    let syndrome = ESR_EL2.get();
    let address = FAR_EL2.get();
    let pc = ELR_EL2.get();
    panic!("exception at EL2: syndrome {syndrome:#x}, address {address:#x}, pc {pc:#x}");
}

/// This core's registers at its exception with the instruction that caused it, or else as they are.
#[inline(always)]
pub fn snapshot() -> (Snapshot, Option<u64>) {
    let trapped = own(&TRAPPED).load(Ordering::Relaxed);
    if !trapped.is_null() {
        // SAFETY: this core wrote it, in a frame that never ends.
        return (unsafe { &*trapped }.clone(), Some(ELR_EL2.get()));
    }
    let mut snapshot = Snapshot::default();
    take_snapshot(&mut snapshot);
    (snapshot, None)
}

/// The registers that describe the last exception, whether a guest's or EL2's own.
pub fn last_exception() -> [(&'static str, u64); 5] {
    [
        ("esr", ESR_EL2.get()),
        ("far", FAR_EL2.get()),
        ("elr", ELR_EL2.get()),
        ("spsr", SPSR_EL2.get()),
        ("vttbr", VTTBR_EL2.get()),
    ]
}

impl Snapshot {
    /// The calls whose return addresses are in `x30` and on the stack, innermost first. One that has
    /// returned is among them if nothing has overwritten its address.
    pub fn calls(&self) -> impl Iterator<Item = u64> {
        let [.., link, sp] = self.0;
        let stack = boot::stack();
        let used = sp.clamp(stack.end - SPARED, stack.end).next_multiple_of(8)..stack.end;
        let read = |at: u64| {
            let word;
            // SAFETY: it is an aligned word of this core's own stack. It may never have been written,
            // so Rust may not read it.
            unsafe { asm!("ldr {}, [{}]", out(reg) word, in(reg) at, options(nostack, readonly)) };
            word
        };
        let words = [link].into_iter().chain(used.step_by(8).map(read));
        words
            .map(|word| word.wrapping_sub(4))
            .filter(|&at| is_call(at))
    }
}

fn is_call(at: u64) -> bool {
    const BL: (u32, u32) = (0xFC00_0000, 0x9400_0000);
    const BLR: (u32, u32) = (0xFFFF_FC1F, 0xD63F_0000);
    if !at.is_multiple_of(4) || !boot::code().contains(&at) {
        return false;
    }
    // SAFETY: it is an aligned word of the hypervisor's code, which is readable and never changes.
    let instruction = unsafe { (at as *const u32).read() };
    [BL, BLR]
        .iter()
        .any(|&(mask, bits)| instruction & mask == bits)
}
