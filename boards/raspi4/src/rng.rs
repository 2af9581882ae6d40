//! The RNG200 random number generator.

use bartizan_hypervisor::arch::Cpu;
use bartizan_hypervisor::platform::Processor;
use tock_registers::register_bitfields;

use crate::{RNG, wait};

const CONTROL: usize = 0x00;
const BITS_MADE: usize = 0x0C;
const WARM_UP_BITS: usize = 0x10;
const STATUS: usize = 0x18;
const FIFO: usize = 0x20;
const FIFO_COUNT: usize = 0x24;

register_bitfields![u32,
    Control [
        GENERATORS OFFSET(0) NUMBITS(13) [],
        SAMPLE_RATE OFFSET(13) NUMBITS(8) [OneMegahertz = 3],
    ],
    Status [
        FAILED_TEST OFFSET(5) NUMBITS(1) [],
        LOCKED_OUT OFFSET(31) NUMBITS(1) [],
    ],
    Count [WORDS OFFSET(0) NUMBITS(8) []]
];

/// The first bits are poor, so the generator throws this many away.
const DISCARDED: u32 = 0x4_0000;
/// Milliseconds for each word, the warm-up included.
const TIMEOUT: u64 = 2000;

/// Random bytes, or what is wrong with the generator.
pub fn read() -> Result<[u8; 64], &'static str> {
    // The firmware usually has it running.
    if Control::GENERATORS.read(RNG.read(CONTROL)) == 0 {
        RNG.write(WARM_UP_BITS, DISCARDED);
        let control = Control::GENERATORS::SET + Control::SAMPLE_RATE::OneMegahertz;
        RNG.write(CONTROL, control.value);
    }
    let has_word = || RNG.read(BITS_MADE) > 16 && Count::WORDS.read(RNG.read(FIFO_COUNT)) != 0;
    let mut bytes = [0; 64];
    for word in bytes.as_chunks_mut().0 {
        if !wait(TIMEOUT, Cpu::relax, has_word) {
            return Err("it gives no words");
        }
        *word = RNG.read(FIFO).to_le_bytes();
    }
    let failures = Status::FAILED_TEST::SET + Status::LOCKED_OUT::SET;
    if RNG.read(STATUS) & failures.value != 0 {
        return Err("it fails its own health test");
    }
    looks_random(&bytes)
        .then_some(bytes)
        .ok_or("its words repeat, or its bits are biased")
}

/// Catches a generator that is stuck. A sound one fails about once in thirty million boots.
fn looks_random(bytes: &[u8; 64]) -> bool {
    /// Six standard deviations.
    const MOST_BIAS: u32 = 68;
    let words = bytes.as_chunks::<4>().0;
    let repeats = (1..words.len()).any(|index| words[..index].contains(&words[index]));
    let ones: u32 = bytes.iter().map(|byte| byte.count_ones()).sum();
    !repeats && ones.abs_diff(256) <= MOST_BIAS
}
