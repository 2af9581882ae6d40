//! The machine that every domain but the base sees, on every board: a small QEMU `virt`.
//!
//! These addresses and interrupt numbers are fixed, so one build of a guest runs on every board.

/// The first byte of RAM.
pub const RAM: u64 = 0x4000_0000;
/// The interrupt distributor.
pub const GIC_DISTRIBUTOR: u64 = 0x0800_0000;
/// The GICv2 CPU interface, two pages long.
pub const GIC_CPU: u64 = 0x0801_0000;
/// The GICv3 redistributors, [`GIC_REDISTRIBUTOR_STRIDE`] apart.
pub const GIC_REDISTRIBUTORS: u64 = 0x080A_0000;
/// The size of one core's redistributor.
pub const GIC_REDISTRIBUTOR_STRIDE: u64 = 0x2_0000;
/// The PL011.
pub const UART: u64 = 0x0900_0000;
/// The PL011's level-triggered interrupt.
pub const UART_INTID: u32 = 33;
/// The watchdog's refresh frame, in a domain that has one. Its control frame is the next page.
pub const WATCHDOG: u64 = 0x0F00_0000;
/// The virtual timer's interrupt.
pub const VIRTUAL_TIMER_INTID: u32 = 27;
/// The EL1 physical timer's interrupt.
pub const PHYSICAL_TIMER_INTID: u32 = 30;

/// Where a monitor finds the watched domain's RAM, read-only: the byte at the watched domain's
/// address `a` is at `WATCH_WINDOW + a`.
pub const WATCH_WINDOW: u64 = 0x40_0000_0000;
/// Raised on a monitor, as an edge, when its mailbox has a message or new room, when an alarm
/// waits, and when the watched domain's generation changes.
pub const DOORBELL_INTID: u32 = 48;

/// What each sector starts with, on a disk that the self-test may write to.
pub const SELF_TEST_MARK: &[u8; 16] = b"self-test-space\n";
