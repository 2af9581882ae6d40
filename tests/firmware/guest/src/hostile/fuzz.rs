//! Seeded random calls and device accesses. Each run prints `fuzzed` if the guest lives through it.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bartizan_abi::call::{FAIL, GET_UID, MAILBOX_RECEIVE, RELEASE};
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_abi::measure::READ_STATE;
use bartizan_guest::exception::catch;
use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::mmio::Registers;
use bartizan_guest::psci::Conduit;
use bartizan_guest::psci::function::*;
use bartizan_guest::{cores, image, machine, println, psci};

use crate::gic::{self, SPI, TIMERS, gic};
use crate::helper::Helper;
use crate::random::Random;

const CALLS: usize = 10_000;
const ACCESSES: usize = 4000;

/// A value that is likelier than most to find an edge. It never points into the guest's image.
fn awkward(random: &mut Random) -> u64 {
    let ram = &machine().ram[0];
    let near = random.below(16) as u64;
    let value = match random.below(9) {
        0 | 1 => near,
        2 => !near,
        3 => 1 << random.below(64),
        4 => u64::MAX >> random.below(64),
        5 => ram.end as u64 - 8 + near,
        6 => WATCH_WINDOW + ram.start as u64,
        7 => 0x4000_0000 + random.below(1 << 30) as u64,
        _ => random.next(),
    };
    let reach = image().start.saturating_sub(1 << 16)..image().end;
    if reach.contains(&(value as usize)) {
        0
    } else {
        value
    }
}

/// Makes calls of every kind but those that rightly end the caller.
pub fn calls(seed: usize) {
    let mut random = Random::new(seed);
    gic::start_afresh();
    // With every core on, CPU_ON starts none; with an interrupt pending, CPU_SUSPEND returns.
    let _helpers: heapless::Vec<_, 8> = (1..cores::count()).map(Helper::start).collect();
    gic::raise(SPI, DEFAULT_PRIORITY);

    for _ in 0..CALLS {
        let families = [
            SMCCC_VERSION,
            VERSION,
            MAILBOX_RECEIVE - 1,
            READ_STATE,
            GET_UID - 1,
        ];
        let function = match random.below(8) {
            0 => random.next() as u32,
            _ => (random.pick(&families) + random.below(0x18) as u32) ^ random.pick(&[0, WIDE]),
        };
        let mut arguments = [(); 3].map(|()| awkward(&mut random));
        let is = |other: u32| function | WIDE == other | WIDE;
        if is(CPU_OFF) || is(SYSTEM_OFF) || is(SYSTEM_RESET) || function == FAIL {
            continue;
        } else if is(SYSTEM_RESET2) {
            arguments[0] |= 1;
        } else if is(RELEASE) && arguments[0] == 1 {
            // That would restart the domain that it watches.
            arguments[0] = 0;
        } else if is(CPU_SUSPEND) {
            const POWER_DOWN: u64 = 1 << 16 | 1 << 30;
            arguments[0] &= !POWER_DOWN;
        }
        let conduit = random.pick(&[Conduit::Hvc, Conduit::Smc]);
        // SAFETY: no argument points into the image.
        unsafe { conduit.call(function, arguments) };
    }
    // The convention reserves other immediates, so these must not turn the machine off.
    let off = u64::from(SYSTEM_OFF);
    // SAFETY: the call takes no address.
    let _ = catch(|| unsafe { asm!("hvc #1", in("x0") off, clobber_abi("C")) });
    // SAFETY: likewise.
    let _ = catch(|| unsafe { asm!("smc #0xFFFF", in("x0") off, clobber_abi("C")) });
    println!("fuzzed");
}

/// Reads and writes `width` bytes at a time in `device`, on two cores that also take whatever
/// interrupts result. Only a reset cleans up after that, so it ends with one.
pub fn device(device: Range<usize>, width: usize, seed: usize) {
    gic::start_afresh();
    let started = AtomicBool::new(false);
    let there = || {
        started.store(true, SeqCst);
        access(&device, width, Random::new(!seed));
    };
    let mut helper = Helper::start(1);
    helper.beside(there, || {
        while !started.load(SeqCst) {
            core::hint::spin_loop();
        }
        access(&device, width, Random::new(seed));
    });
    println!("\nfuzzed");
    psci::reset();
}

fn access(device: &Range<usize>, width: usize, mut random: Random) {
    // SAFETY: the host names a device.
    let registers = unsafe { Registers::new(device.start) };
    let mut active = heapless::Vec::<_, 16>::new();
    for _ in 0..ACCESSES {
        // Most registers are near the start of the device, or of a block within it.
        let span = random
            .pick(&[0x100, 0x1000, device.len()])
            .min(device.len());
        let offset = random.below(span) & random.pick(&[!0, !0x70]) & !(width - 1);
        let value = awkward(&mut random);
        match (width, random.below(3) == 0) {
            (1, true) => drop(registers.read8(offset)),
            (2, true) => drop(registers.read16(offset)),
            (4, true) => drop(registers.read(offset)),
            (_, true) => drop(registers.read64(offset)),
            (1, false) => registers.write8(offset, value as u8),
            (2, false) => registers.write16(offset, value as u16),
            (4, false) => registers.write(offset, value as u32),
            (_, false) => registers.write64(offset, value),
        }
        match random.below(16) {
            0..4 if !active.is_full() => active.extend(gic().acknowledge()),
            4..6 => active.pop().into_iter().for_each(|it| gic().end(it)),
            6 => random.pick(&TIMERS).fire_at(random.pick(&[0, u64::MAX])),
            7 => gic().set_eoi_mode(random.below(4) == 0),
            8 => active.iter().take(1).for_each(|&it| gic().deactivate(it)),
            9 => gic::pend(random.below(16) as u32),
            _ => {}
        }
    }
}
