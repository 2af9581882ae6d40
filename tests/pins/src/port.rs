//! A PL011 whose output is wired to its input, and I2C and SPI controllers whose transfers end at once.

#![expect(missing_docs, reason = "the registers have the data sheet's names")]

pub const UART_DR: usize = 0x00;
pub const UART_FR: usize = 0x18;
pub const UART_CR: usize = 0x30;
pub const UART_IMSC: usize = 0x38;
pub const UART_RIS: usize = 0x3C;
pub const UART_MIS: usize = 0x40;
pub const UART_ICR: usize = 0x44;
pub const I2C_C: usize = 0x00;
pub const I2C_S: usize = 0x04;
pub const SPI_CS: usize = 0x00;

const FIFO: usize = 32;
const UART_RT: u32 = 1 << 6;
const UART_TX: u32 = 1 << 5;
const I2C_DONE: u32 = 1 << 1;
const I2C_TXW: u32 = 1 << 2;
const I2C_RXR: u32 = 1 << 3;
const SPI_TA: u32 = 1 << 7;
const SPI_DONE: u32 = 1 << 16;
const SPI_RXR: u32 = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Uart,
    I2c,
    Spi,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// What was last stored in each.
    pub words: [u32; 19],
    /// The causes of interrupts, as its status register has them.
    pub status: u32,
    received: [u8; FIFO],
    waiting: usize,
}

impl Port {
    pub const NEW: Self = Self {
        words: [0; _],
        status: 0,
        received: [0; _],
        waiting: 0,
    };

    pub fn interrupts(&self, kind: Kind) -> bool {
        let both =
            |enable: u32, cause| self.words[0] >> enable & 1 != 0 && self.status & cause != 0;
        match kind {
            Kind::Uart => self.words[UART_IMSC / 4] & self.status != 0,
            Kind::I2c => both(8, I2C_DONE) || both(9, I2C_TXW) || both(10, I2C_RXR),
            Kind::Spi => both(9, SPI_DONE) || both(10, SPI_RXR),
        }
    }

    /// Carries out a store, or else a load. `None` if there is no such register.
    pub fn access(&mut self, kind: Kind, offset: usize, stored: Option<u32>) -> Option<u32> {
        let last = match kind {
            Kind::Uart if (0x08..0x18).contains(&offset) || offset == 0x1C => return None,
            Kind::Uart => 0x48,
            Kind::I2c => 0x1C,
            Kind::Spi => 0x14,
        };
        let word = self.words[..=last / 4].get_mut(offset / 4)?;
        *word = stored.unwrap_or(*word);
        let word = *word;
        match (kind, offset, stored) {
            (Kind::Uart, UART_DR, Some(byte)) => self.send(byte as u8),
            (Kind::Uart, UART_DR, None) => return Some(self.receive().into()),
            (Kind::Uart, UART_FR, None) => return Some(self.flags()),
            (Kind::Uart, UART_RIS, None) | (Kind::I2c, I2C_S, None) => return Some(self.status),
            (Kind::Uart, UART_MIS, None) => return Some(self.status & self.words[UART_IMSC / 4]),
            (Kind::Uart, UART_ICR, Some(causes)) | (Kind::I2c, I2C_S, Some(causes)) => {
                self.status &= !causes
            }
            (Kind::I2c, I2C_C, Some(control)) if control & 1 << 7 != 0 => self.status |= I2C_DONE,
            (Kind::Spi, SPI_CS, Some(control)) => {
                self.words[0] &= !(SPI_DONE | SPI_RXR);
                self.status = if control & SPI_TA != 0 { SPI_DONE } else { 0 };
            }
            (Kind::Spi, SPI_CS, None) => return Some(word | self.status),
            _ => {}
        }
        Some(word)
    }

    /// TXFE, unless TXFF because the far end has no room; and RXFE.
    fn flags(&self) -> u32 {
        let transmit = if self.waiting == FIFO { 1 << 5 } else { 1 << 7 };
        transmit | u32::from(self.waiting == 0) << 4
    }

    fn send(&mut self, byte: u8) {
        if let Some(slot) = self.received.get_mut(self.waiting) {
            *slot = byte;
            self.waiting += 1;
        }
        self.status = self.status & !UART_TX | UART_RT;
    }

    fn receive(&mut self) -> u8 {
        let byte = self.received[0];
        if self.waiting != 0 {
            self.received.rotate_left(1);
            self.waiting -= 1;
        }
        if self.waiting == 0 {
            self.status = self.status & !UART_RT | UART_TX;
        }
        byte
    }
}
