//! Lines for the domain's PL011. It is emulated, so it needs no set-up and is never busy.

use core::fmt::{self, Write};

use bartizan_abi::machine::UART;

use crate::mmio::Register;

const DATA: Register = Register::at(UART);

pub fn line(text: fmt::Arguments) {
    _ = writeln!(Uart, "{text}");
}

struct Uart;

impl Write for Uart {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| DATA.write(byte.into()));
        Ok(())
    }
}
