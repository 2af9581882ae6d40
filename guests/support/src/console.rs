//! Printing and reading on the PL011.

use core::fmt::{self, Write};

use spin::mutex::TicketMutex;

use crate::mmio::Registers;
use crate::{exception, machine};

/// The PL011's registers and their bits, under Arm's names.
#[allow(missing_docs)]
pub mod pl011 {
    pub const DR: usize = 0x00;
    pub const FR: usize = 0x18;
    pub const IBRD: usize = 0x24;
    pub const FBRD: usize = 0x28;
    pub const LCR_H: usize = 0x2C;
    pub const CR: usize = 0x30;
    pub const IFLS: usize = 0x34;
    pub const IMSC: usize = 0x38;
    pub const RIS: usize = 0x3C;
    pub const MIS: usize = 0x40;
    pub const ICR: usize = 0x44;
    pub const DMACR: usize = 0x48;

    pub const FR_RXFE: u32 = 1 << 4;
    pub const FR_TXFF: u32 = 1 << 5;
    pub const INT_RX: u32 = 1 << 4;
    pub const INT_TX: u32 = 1 << 5;
    pub const INT_RT: u32 = 1 << 6;
}

/// Prints a line, whole even if other cores print too.
#[macro_export]
macro_rules! println {
    ($($argument:tt)*) => {
        $crate::console::print(format_args!("{}\n", format_args!($($argument)*)))
    };
}

/// It is held only with interrupts masked, so a handler that prints cannot wait for its own core.
static PRINTING: TicketMutex<()> = TicketMutex::new(());

struct Uart(Registers);

impl Uart {
    fn find() -> Option<Self> {
        machine::known()?.uart.map(Self)
    }

    fn send(&self, byte: u8) {
        while self.0.read(pl011::FR) & pl011::FR_TXFF != 0 {}
        self.0.write(pl011::DR, byte.into());
    }
}

impl Write for Uart {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if byte == b'\n' {
                self.send(b'\r');
            }
            self.send(byte);
        }
        Ok(())
    }
}

/// Prints `text`, or nothing on a machine with no UART.
pub fn print(text: fmt::Arguments) {
    exception::masked(|| {
        let _printing = PRINTING.lock();
        Uart::find().map(|mut uart| uart.write_fmt(text));
    });
}

/// Prints a line without waiting for the lock, which this core may hold.
pub(crate) fn print_unlocked(text: fmt::Arguments) {
    Uart::find().map(|mut uart| writeln!(uart, "{text}"));
}

/// Takes a byte that was typed, if one waits.
pub fn read() -> Option<u8> {
    let Uart(uart) = Uart::find()?;
    (uart.read(pl011::FR) & pl011::FR_RXFE == 0).then(|| uart.read(pl011::DR) as u8)
}
