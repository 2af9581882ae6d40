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

/// Random bytes, unless the generator is silent or fails its own health test.
pub fn read() -> Option<[u8; 64]> {
    // The firmware usually has it running.
    if Control::GENERATORS.read(RNG.read(CONTROL)) == 0 {
        RNG.write(WARM_UP_BITS, DISCARDED);
        let control = Control::GENERATORS::SET + Control::SAMPLE_RATE::OneMegahertz;
        RNG.write(CONTROL, control.value);
    }
    let has_word = || RNG.read(BITS_MADE) > 16 && Count::WORDS.read(RNG.read(FIFO_COUNT)) != 0;
    let mut bytes = [0; 64];
    for word in bytes.as_chunks_mut().0 {
        *word = wait(TIMEOUT, Cpu::relax, has_word).then(|| RNG.read(FIFO).to_le_bytes())?;
    }
    let failures = Status::FAILED_TEST::SET + Status::LOCKED_OUT::SET;
    (RNG.read(STATUS) & failures.value == 0).then_some(bytes)
}
