//! An emulated PL011. Its line settings are remembered and have no effect.

use heapless::Deque;

use crate::access::{Permit, may};
use crate::ids::DomainId;
use crate::platform::pl011::*;

const IDENTITY: [u32; 8] = [0x11, 0x10, 0x14, 0x00, 0x0D, 0xF0, 0x05, 0xB1];

/// The registers that only hold a value: each one's offset, its implemented bits and their reset.
const SETTINGS: [(usize, u32, u32); 7] = [
    (ILPR, 0xFF, 0),
    (IBRD, 0xFFFF, 0),
    (FBRD, 0x3F, 0),
    (LCR_H, 0xFF, 0),
    (CR, 0xFF87, CR_TXE | CR_RXE),
    (IFLS, 0x3F, 0x12),
    (DMACR, 0x7, 0),
];

/// One domain's UART. It is [reset](Self::reset) before each boot, the first included.
#[derive(Default)]
pub struct Uart {
    settings: [u32; SETTINGS.len()],
    unmasked: u32,
    /// The raw transmit interrupt.
    sent: bool,
    /// The transmit FIFO shows as full.
    blocked: bool,
    input: Deque<u8, 256>,
    /// The latest output.
    history: Deque<u8, 2048>,
    /// How much of that the base has not read through its port.
    unread: usize,
    /// How many bytes have ever gone into that history.
    pub written: u64,
    /// The domain that has that port open, and the port's number, if it has yet to be told of news.
    pub reader: Option<(DomainId, usize)>,
}

fn setting(offset: usize) -> Option<usize> {
    SETTINGS.iter().position(|setting| setting.0 == offset)
}

fn bits_if(condition: bool, bits: u32) -> u32 {
    if condition { bits } else { 0 }
}

impl Uart {
    /// Returns to its state at power-on, as far as the guest can tell.
    pub fn reset(&mut self) {
        self.settings = SETTINGS.map(|(_, _, reset)| reset);
        self.unmasked = 0;
        self.sent = false;
        self.blocked = false;
        self.input.clear();
    }

    /// Reads a register.
    pub fn read(&mut self, offset: usize) -> u32 {
        match offset {
            DR => self.input.pop_front().unwrap_or(0).into(),
            FR => {
                let transmit = if self.blocked {
                    FR_TXFF | FR_BUSY
                } else {
                    FR_TXFE
                };
                transmit | bits_if(self.input.is_empty(), FR_RXFE)
            }
            IMSC => self.unmasked,
            RIS => self.raw_interrupts(),
            MIS => self.raw_interrupts() & self.unmasked,
            PERIPH_ID..0x1000 => IDENTITY[(offset - PERIPH_ID) / 4],
            _ => setting(offset).map_or(0, |index| self.settings[index]),
        }
    }

    /// Takes a write to the data register.
    pub fn transmit(&mut self, byte: u8) {
        self.sent = !self.blocked;
        if self.history.is_full() {
            self.history.pop_front();
        }
        self.history.extend([byte]);
        self.unread = self.history.len().min(self.unread + 1);
        self.written += 1;
    }

    /// Writes any other register.
    pub fn write(&mut self, offset: usize, value: u32) {
        match (offset, setting(offset)) {
            (IMSC, _) => self.unmasked = value & INT_ALL,
            (ICR, _) => self.sent &= value & INT_TX == 0,
            (_, Some(index)) => self.settings[index] = value & SETTINGS[index].1,
            _ => {}
        }
    }

    /// Says whether the driver may go on transmitting.
    pub fn set_room(&mut self, room: bool) {
        self.sent = room && (self.sent || self.blocked);
        self.blocked = !room;
    }

    /// Whether the driver has been told to wait.
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    /// Receives bytes from the real console for as long as there is room. False if it ran out of room first.
    pub fn receive(&mut self, mut next: impl FnMut() -> Option<u8>) -> bool {
        while !self.input.is_full() {
            let Some(byte) = next() else { return true };
            self.input.extend([byte]);
        }
        false
    }

    /// How many more bytes it can receive.
    pub fn input_room(&self) -> usize {
        self.input.capacity() - self.input.len()
    }

    /// Receives as much as there is room for of what another domain types.
    pub fn type_in(&mut self, _: &Permit<may::UseConsole>, bytes: &[u8]) {
        let mut bytes = bytes.iter().copied();
        self.receive(|| bytes.next());
    }

    /// Copies some of the history that has not been taken before, and returns how many bytes that was.
    pub fn take_history(&mut self, _: &Permit<may::UseConsole>, into: &mut [u8]) -> usize {
        let taken = self.copy_history(self.unread, into);
        self.unread -= taken;
        taken
    }

    /// Copies the end of its history, and returns how many bytes that was.
    pub fn recent(&self, _: &Permit<may::UseConsole>, into: &mut [u8]) -> usize {
        self.last_words(into)
    }

    /// Likewise, for the record of the domain's own failure.
    pub fn last_words(&self, into: &mut [u8]) -> usize {
        self.copy_history(into.len(), into)
    }

    /// Copies from so many bytes before its end.
    fn copy_history(&self, back: usize, into: &mut [u8]) -> usize {
        let (older, newer) = self.history.as_slices();
        let end = older
            .iter()
            .chain(newer)
            .skip(self.history.len().saturating_sub(back));
        into.iter_mut()
            .zip(end)
            .map(|(to, byte)| *to = *byte)
            .count()
    }

    /// The level of the interrupt line.
    pub fn interrupt(&self) -> bool {
        self.raw_interrupts() & self.unmasked != 0
    }

    fn raw_interrupts(&self) -> u32 {
        bits_if(self.sent, INT_TX) | bits_if(!self.input.is_empty(), INT_RX | INT_RT)
    }
}
