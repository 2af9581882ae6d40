//! Abusing the console.

use bartizan_guest::console::pl011;

use crate::gic::uart;

fn send(byte: u8) {
    let (uart, _) = uart();
    while uart.read(pl011::FR) & pl011::FR_TXFF != 0 {}
    uart.write(pl011::DR, byte.into());
}

/// Prints exactly the bytes that `hex` spells.
pub fn print_bytes(hex: &str) {
    for at in (0..hex.len()).step_by(2) {
        send(u8::from_str_radix(&hex[at..at + 2], 16).expect("two hex digits"));
    }
}

/// Prints for ever, without asking whether there is room.
pub fn flood() -> ! {
    loop {
        for byte in *b"flood flood flood flood flood flood flood flood flood\n" {
            uart().0.write(pl011::DR, byte.into());
        }
    }
}
