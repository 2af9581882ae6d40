//! An SD host controller with PIO, SDMA and ADMA, and the RAM behind it.
//!
//! Time passes only in [`Registers::wait`], which stands for all that happens between two accesses.

use std::collections::HashMap;

use bartizan_filters::{Registers, Span};

use super::Harm;
use super::card::{Card, Sector};

/// The guest's RAM. The second bank runs on beyond the reach of a B0 chip.
pub const BANKS: [Span; 2] = [
    Span::new(0x400_0000, 0x100_1000),
    Span::new(0x3F00_0000, 0x200_0000),
];
/// Its protected code.
pub const CODE: Span = Span::new(0x440_1000, 0x10_0000);

/// The cycles after a write at which a command starts, and ends, and a reset ends.
const LATCH: u64 = 2;
const COMMAND: u64 = 120;
const RESET: u64 = 8;
/// The cycles for a block. A real one takes longer, which would only slow the search.
const BLOCK: u64 = 16;

/// The BCM2711's steppings differ in the bus address at which this controller finds RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    B0,
    C0,
}

impl Chip {
    pub fn bus_offset(self) -> u32 {
        match self {
            Self::B0 => 0xC000_0000,
            Self::C0 => 0,
        }
    }
}

/// A transfer on the data lines. It heeds the registers as they are at each block.
#[derive(Default)]
struct Transfer {
    next_block: u64,
    is_paused: bool,
    /// The bytes of the current block that have passed through the data port, or by DMA.
    done: usize,
    has_block: bool,
}

pub struct Controller {
    pub card: Card,
    /// RAM, by byte address over 512.
    pub ram: HashMap<u64, Sector>,
    chip: Chip,
    harm: Option<Harm>,
    registers: [u32; 64],
    now: u64,
    /// Whether writes to the status can be lost too.
    pub loses_acknowledgements: bool,
    last_written: [u64; 16],
    command_starts: Option<u64>,
    command_ends: Option<u64>,
    is_unanswered: bool,
    /// Until then, the controller sends a command of its own.
    auto_command_ends: u64,
    /// For so many cycles, the card waits for the rest of a command that was cut short.
    unfinished: u64,
    reset_ends: Option<u64>,
    transfer: Option<Transfer>,
    buffer: Sector,
    pub is_buffer_stale: bool,
}

impl Controller {
    pub fn new(chip: Chip, card: Card) -> Self {
        Self {
            card,
            ram: HashMap::new(),
            chip,
            harm: None,
            registers: [0; _],
            now: 1 << 20,
            loses_acknowledgements: false,
            last_written: [0; _],
            command_starts: None,
            command_ends: None,
            is_unanswered: false,
            auto_command_ends: 0,
            unfinished: 0,
            reset_ends: None,
            transfer: None,
            buffer: [0; _],
            is_buffer_stale: false,
        }
    }

    pub fn harm(&self) -> Option<Harm> {
        self.harm.or(self.card.harm)
    }

    fn suffer(&mut self, harm: Harm) {
        self.harm.get_or_insert(harm);
    }

    fn bits(&self, offset: usize, low: u32, width: u32) -> u32 {
        self.registers[offset / 4] >> low & ((1 << width) - 1)
    }

    fn mode(&self, bit: u32) -> bool {
        self.bits(0x0C, bit, 1) == 1
    }

    /// The nanoseconds in a cycle of the card's clock.
    pub fn cycle(&self) -> u64 {
        let divider = self.bits(0x2C, 8, 8) | self.bits(0x2C, 6, 2) << 8;
        (20 * u64::from(divider)).max(10)
    }

    fn is_clocked(&self) -> bool {
        self.bits(0x2C, 0, 3) == 0b111
    }

    fn after(&self, cycles: u64) -> u64 {
        self.now + cycles * self.cycle()
    }

    fn raise(&mut self, bit: u32) {
        self.registers[0x30 / 4] |= 1 << bit & self.registers[0x34 / 4];
    }

    fn start_command(&mut self) {
        self.command_starts = None;
        self.command_ends = Some(self.after(COMMAND));
        if self.unfinished > 0 || self.cycle() < 20 {
            self.suffer(Harm::GarbledCommand);
        }
        let response = self
            .card
            .command(self.bits(0x0C, 24, 6), self.registers[0x08 / 4]);
        let kind = self.bits(0x0C, 16, 2);
        self.is_unanswered = kind != 0 && response.is_none();
        match (kind, response) {
            (0, _) => {}
            (_, None) => return,
            (1, Some(long)) => {
                let words = [8, 40, 72, 104].map(|bit| (long >> bit) as u32);
                self.registers[0x10 / 4..][..4].copy_from_slice(&words);
            }
            (_, Some(short)) => self.registers[0x10 / 4] = short as u32,
        }
        if self.mode(21) {
            self.transfer = Some(Transfer {
                next_block: self.after(COMMAND),
                ..Transfer::default()
            });
        }
    }

    fn end_command(&mut self) {
        self.command_ends = None;
        if self.is_unanswered {
            return self.raise(16);
        }
        self.raise(0);
        if self.bits(0x0C, 16, 2) == 3 && self.transfer.is_none() {
            self.raise(1);
        }
    }

    fn block_size(&self) -> usize {
        // It is not defined what a size of zero moves.
        match self.bits(0x04, 0, 12) {
            size @ 1..=512 => size as usize,
            _ => 512,
        }
    }

    /// Moves the transfer on by one step. False if it waits for the guest.
    fn step_transfer(&mut self) -> bool {
        let next_block = self.after(BLOCK);
        let is_read = self.mode(4);
        let Some(transfer) = self.transfer.as_mut().filter(|it| !it.is_paused) else {
            return false;
        };
        transfer.next_block = next_block;
        if !transfer.has_block {
            transfer.has_block = true;
            if is_read {
                let Some(block) = self.card.send() else {
                    self.fail_transfer();
                    return false;
                };
                self.buffer = block;
                self.is_buffer_stale = false;
            }
            if !self.mode(0) {
                self.raise(if is_read { 5 } else { 4 });
            }
        }
        if self.mode(0) {
            self.move_by_dma();
        }
        self.mode(0)
    }

    /// After an error, the data lines are inhibited until they are reset.
    fn fail_transfer(&mut self) {
        self.raise(20);
        self.transfer = Some(Transfer {
            is_paused: true,
            ..Transfer::default()
        });
    }

    fn move_by_dma(&mut self) {
        if self.bits(0x28, 3, 2) != 0 {
            // The guest can put any address in ADMA's table.
            self.suffer(Harm::ForeignRam);
        }
        let done = self.transfer.as_ref().map_or(0, |transfer| transfer.done);
        let boundary = 4096 << self.bits(0x04, 12, 3);
        let bus = self.registers[0];
        let length =
            (self.block_size().saturating_sub(done)).min((boundary - bus % boundary) as usize);
        self.copy(bus, done, length);
        self.registers[0] = bus.wrapping_add(length as u32);
        self.advance(length);
        let is_at_boundary = self.registers[0].is_multiple_of(boundary);
        if let Some(transfer) = self.transfer.as_mut().filter(|_| is_at_boundary) {
            transfer.is_paused = true;
            self.raise(3);
        }
    }

    /// Copies between the buffer and RAM.
    fn copy(&mut self, bus: u32, from: usize, length: usize) {
        let start = u64::from(bus.wrapping_sub(self.chip.bus_offset()));
        let span = Span::new(start, length as u64);
        let is_read = self.mode(4);
        let is_in_window = self.chip == Chip::C0 || span.end() <= 1 << 30;
        let is_own = BANKS.iter().any(|bank| bank.contains(span));
        if !is_in_window || !is_own || is_read && CODE.overlaps(span) {
            return self.suffer(Harm::ForeignRam);
        }
        let head = length.min(512 - start as usize % 512);
        for (skip, length) in [(0, head), (head, length - head)] {
            let at = start + skip as u64;
            let ram =
                &mut self.ram.entry(at / 512).or_insert([0; _])[at as usize % 512..][..length];
            let buffer = &mut self.buffer[from + skip..][..length];
            if is_read {
                ram.copy_from_slice(buffer);
            } else {
                buffer.copy_from_slice(ram);
            }
        }
    }

    /// Counts `bytes` of the current block as moved.
    fn advance(&mut self, bytes: usize) {
        let size = self.block_size();
        let next_block = self.after(BLOCK);
        let Some(transfer) = &mut self.transfer else {
            return;
        };
        transfer.done += bytes;
        if transfer.done < size {
            return;
        }
        *transfer = Transfer {
            next_block,
            ..Transfer::default()
        };
        if !self.mode(4) && !self.card.receive(self.buffer) {
            return self.fail_transfer();
        }
        if self.mode(1) {
            self.registers[1] = self.registers[1].wrapping_sub(1 << 16);
        }
        if self.mode(5) && (!self.mode(1) || self.bits(0x04, 16, 16) != 0) {
            return;
        }
        self.transfer = None;
        self.raise(1);
        if self.mode(2) {
            self.card.command(12, 0);
            self.auto_command_ends = self.after(COMMAND);
        }
    }

    /// Where in the buffer the data port is, if a block is ready to be read or to be written.
    fn port(&self, is_read: bool) -> Option<usize> {
        let transfer = self.transfer.as_ref()?;
        let is_ready = transfer.has_block && !self.mode(0) && self.mode(4) == is_read;
        is_ready.then_some(transfer.done.min(508))
    }

    /// The command line loses its power, its clock or its state.
    fn disturb(&mut self) {
        if self.command_starts.is_some() || self.command_ends.is_some() {
            self.suffer(Harm::GarbledCommand);
        }
        if std::mem::take(&mut self.auto_command_ends) > self.now {
            self.unfinished = 48;
        }
    }

    fn set_clock(&mut self, value: u32) {
        let value = value & !2 | (value & 1) << 1;
        if (self.registers[0x2C / 4] ^ value) & 0x0300_FFFF != 0 {
            self.disturb();
        }
        // Only the controller ends a reset.
        self.registers[0x2C / 4] = value | self.registers[0x2C / 4] & 0x0700_0000;
        if value & 0x0700_0000 != 0 {
            self.reset_ends = Some(self.after(RESET));
        }
        if value & 0x0500_0000 != 0 {
            self.transfer = None;
        }
    }

    fn end_reset(&mut self) {
        self.reset_ends = None;
        if self.bits(0x2C, 24, 1) == 1 {
            self.disturb();
            self.registers = [0; _];
            self.transfer = None;
        }
        self.registers[0x2C / 4] &= 0x00FF_FFFF;
    }

    fn pass_time_to(&mut self, time: u64) {
        if self.is_clocked() {
            let cycles = time.saturating_sub(self.now) / self.cycle();
            self.unfinished = self.unfinished.saturating_sub(cycles);
        }
        self.now = self.now.max(time);
    }
}

impl Registers for Controller {
    fn read(&mut self, offset: usize) -> u32 {
        match offset {
            0x20 => {
                let Some(at) = self.port(true) else {
                    if self.is_buffer_stale {
                        self.suffer(Harm::StaleBuffer);
                    }
                    return 0;
                };
                let word = u32::from_le_bytes(self.buffer[at..][..4].try_into().unwrap());
                self.advance(4);
                word
            }
            0x24 => {
                // The flags for a command show only once it has started.
                u32::from(self.command_ends.is_some())
                    | u32::from(self.transfer.is_some()) << 1
                    | u32::from(self.port(false).is_some()) << 10
                    | u32::from(self.port(true).is_some()) << 11
            }
            // As a Pi 4 has them.
            0x28 => self.registers[offset / 4] | 0x80_0000,
            0x40 => 0x45EE_6432,
            0x44 => 0xA525,
            0xFC => 0x1002_0000,
            ..0x100 => self.registers[offset / 4],
            _ => {
                self.suffer(Harm::Undefined);
                0
            }
        }
    }

    fn write(&mut self, offset: usize, value: u32) {
        match offset {
            // The blocks' size and count are frozen under a transfer, though its address is not.
            0x04 if self.transfer.is_some() => {}
            0x00..=0x08 => {
                // The Arasan controller loses a write that comes too soon after another.
                let last = std::mem::replace(&mut self.last_written[offset / 4], self.now);
                if self.now < last + 2 * self.cycle() {
                    return;
                }
                self.registers[offset / 4] = value;
                if let Some(transfer) = self.transfer.as_mut().filter(|_| offset == 0) {
                    transfer.is_paused = false;
                }
            }
            0x0C => {
                self.registers[offset / 4] = value;
                if self.command_ends.is_none() {
                    self.command_starts = Some(self.after(LATCH));
                }
            }
            0x20 => match self.port(false) {
                Some(at) => {
                    self.buffer[at..][..4].copy_from_slice(&value.to_le_bytes());
                    self.advance(4);
                }
                None if self.transfer.is_some() && self.mode(0) => self.suffer(Harm::Undefined),
                None => {}
            },
            0x28 => {
                if value & 0x0073_0000 != 0 {
                    // A pause between blocks hides a transfer, and the rest are SPI and boot modes.
                    self.suffer(Harm::Undefined);
                }
                if (self.registers[offset / 4] ^ value) & 0xF04 != 0 {
                    self.disturb();
                }
                self.registers[offset / 4] = value;
            }
            0x2C => self.set_clock(value),
            0x30 => {
                let last = std::mem::replace(&mut self.last_written[offset / 4], self.now);
                if !self.loses_acknowledgements || self.now >= last + 2 * self.cycle() {
                    self.registers[offset / 4] &= !value;
                }
            }
            0x3C if value >> 31 == 1 => self.suffer(Harm::GarbledCommand),
            0x34..=0x3C | 0x58 | 0x5C => self.registers[offset / 4] = value,
            0x10..=0x24 | 0x40..=0x4C => {}
            _ => self.suffer(Harm::Undefined),
        }
    }

    fn wait(&mut self, nanoseconds: u32) {
        let end = self.now + u64::from(nanoseconds);
        let mut can_transfer = true;
        while self.harm.is_none() {
            let block = self.transfer.as_ref().filter(|_| can_transfer);
            let clocked = [
                self.command_starts,
                self.command_ends,
                block.map(|it| it.next_block),
            ];
            let clocked = clocked.map(|time| time.filter(|_| self.is_clocked()));
            let events = clocked.into_iter().chain([self.reset_ends]).enumerate();
            let due = events
                .filter_map(|(event, time)| Some((time?, event)))
                .min();
            let Some((time, event)) = due.filter(|&(time, _)| time <= end) else {
                break;
            };
            self.pass_time_to(time);
            match event {
                0 => self.start_command(),
                1 => self.end_command(),
                2 => can_transfer = self.step_transfer(),
                _ => self.end_reset(),
            }
        }
        self.pass_time_to(end);
    }
}
