//! Stops the bus masters. With no SMMU, nothing else keeps a transfer that the last Linux started
//! out of the next one's RAM.

use bartizan_filters::genet;
use tock_registers::register_bitfields;

use crate::filters::{Mmio, SD_FILTER};
use crate::{DWC2, EMMC2, GENET, MAILBOX, PCIE, survey, wait};

// The `dma.master` numbers in board.toml.
const ETHERNET: u32 = 1 << 0;
const SD: u32 = 1 << 1;
const PCI: u32 = 1 << 2;
const FIRMWARE: u32 = 1 << 3;

/// Milliseconds that a device gets to fall quiet. The watchdog is fed meanwhile.
const TIMEOUT: u64 = 10_000;

/// Stops those whose bits are set. If one will not stop, only a reset of the board is safe.
pub fn stop(masters: u32, mut pause: impl FnMut()) {
    let owns = |master| masters & master != 0;
    let real = !survey::is_qemu();
    if owns(ETHERNET) && real {
        let has_stopped = genet::stop(&mut Mmio(GENET), || delay(1, &mut pause));
        assert!(has_stopped, "Ethernet will not stop");
    } else if owns(ETHERNET) {
        stop_qemu_usb(&mut pause);
    }
    if owns(SD) {
        assert!(stop_sd(&mut pause), "the SD controller will not stop");
    }
    if owns(PCI) && real {
        stop_pcie(&mut pause);
    }
    if owns(FIRMWARE) {
        assert!(drain_mailbox(&mut pause), "the firmware does not answer");
    }
}

fn delay(milliseconds: u64, pause: &mut dyn FnMut()) {
    wait(milliseconds, pause, || false);
}

/// Stops the DWC2 that stands in for Ethernet. QEMU's model ignores a soft reset, and retries a
/// bulk transfer even on a halted channel. An empty interrupt transfer is tried just once.
fn stop_qemu_usb(pause: &mut dyn FnMut()) {
    const BUS_CONFIGURATION: usize = 0x008;
    const CHARACTER: usize = 0x00;
    const SIZE: usize = 0x10;
    register_bitfields![u32,
        Character [
            KIND OFFSET(18) NUMBITS(2) [Interrupt = 3],
            ENABLED OFFSET(31) NUMBITS(1) [],
        ]
    ];

    DWC2.write(BUS_CONFIGURATION, 0);
    let channels = || (0..8).map(|channel| DWC2.from(0x500 + 0x20 * channel));
    for channel in channels() {
        channel.write(SIZE, 0);
        let once = Character::KIND::Interrupt + Character::ENABLED::CLEAR;
        channel.write(CHARACTER, once.modify(channel.read(CHARACTER)));
    }
    let idle = || channels().all(|channel| !Character::ENABLED.is_set(channel.read(CHARACTER)));
    // A channel whose device has gone stays enabled, and moves nothing.
    wait(TIMEOUT, pause, idle);
}

/// The SD Host Controller standard's "software reset for all", once no monitor has borrowed it.
fn stop_sd(pause: &mut dyn FnMut()) -> bool {
    const CONTROL: usize = 0x2C;
    register_bitfields![u32, Control [RESET_ALL 24]];

    if !wait(TIMEOUT, &mut *pause, || SD_FILTER.lock().begin_reset()) {
        return false;
    }
    EMMC2.write(CONTROL, Control::RESET_ALL::SET.value);
    wait(TIMEOUT, pause, || {
        !Control::RESET_ALL.is_set(EMMC2.read(CONTROL))
    })
}

/// Holds the bridge and the device behind it in reset, as Linux's driver does first of all.
fn stop_pcie(pause: &mut dyn FnMut()) {
    const RESETS: usize = 0x9210;
    register_bitfields![u32, Resets [DEVICE 0, BRIDGE 1]];

    let both = Resets::DEVICE::SET + Resets::BRIDGE::SET;
    PCIE.write(RESETS, both.modify(PCIE.read(RESETS)));
    delay(1, pause);
}

/// The VideoCore cannot be stopped. This lets it answer what it was asked, and drops the answers.
fn drain_mailbox(pause: &mut dyn FnMut()) -> bool {
    const ANSWER: usize = 0x00;
    const ANSWERS: usize = 0x18;
    const INTERRUPTS: usize = 0x1C;
    const REQUESTS: usize = 0x38;
    /// Milliseconds. Linux gives a request as long.
    const SLOWEST_ANSWER: u64 = 1000;
    register_bitfields![u32, Queue [EMPTY 30]];

    let is_empty = |queue| Queue::EMPTY.is_set(MAILBOX.read(queue));
    let mut drop_answers = || {
        if !is_empty(ANSWERS) {
            MAILBOX.read(ANSWER);
        }
        pause();
    };
    MAILBOX.write(INTERRUPTS, 0);
    let taken = wait(TIMEOUT, &mut drop_answers, || is_empty(REQUESTS));
    delay(SLOWEST_ANSWER, &mut drop_answers);
    taken
}
