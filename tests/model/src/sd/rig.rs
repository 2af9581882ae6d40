//! The filter between a guest and the model, with one of its measures undone if a test asks.

use bartizan_devices::sd::{Borrower, Failure};
use bartizan_filters::sd::{self, Sd, Shared};
use bartizan_filters::{Filter, Memory, Refusal, Registers};

use super::card::{Card, Sector};
use super::controller::{BANKS, CODE, Chip, Controller};

/// The disk's first sector and its size, on a card as `bartizan image` lays it out.
pub const START: u32 = 260 << 11;
pub const SECTORS: u32 = 64 << 11;

/// A measure of the filter's, undone from outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the tests undo these"))]
pub enum Lapse {
    /// What it refuses for this reason reaches the controller all the same.
    Rule(Refusal),
    /// The disk's start is taken off each sector's address again.
    Offset,
    /// It is told the other chip's bus address.
    Chip,
    /// Its waits for a write to take effect take no time.
    ShortWaits,
    /// Nor do its waits for a command to end.
    LongWaits,
    /// It is told that no transfer is under way.
    Idle,
    /// It is told that SDMA has paused.
    Paused,
    /// It is told that the controller has a block.
    Ready,
}

/// A partition table with these starts and sizes.
pub fn table(partitions: [(u32, u32); 4]) -> Sector {
    let mut table = [0; _];
    table[440..444].copy_from_slice(b"BRTZ");
    table[510..].copy_from_slice(&[0x55, 0xAA]);
    for (entry, (start, size)) in table[446..].chunks_mut(16).zip(partitions) {
        entry[8..12].copy_from_slice(&start.to_le_bytes());
        entry[12..].copy_from_slice(&size.to_le_bytes());
    }
    table
}

pub const SLOTS: [(u32, u32); 2] = [(4 << 11, 128 << 11), (132 << 11, 128 << 11)];

pub fn usual_card(counts_sectors: bool) -> Card {
    Card::new(
        counts_sectors,
        table([SLOTS[0], SLOTS[1], (START, SECTORS), (0, 0)]),
    )
}

pub struct Rig {
    pub controller: Controller,
    pub refusals: Vec<Refusal>,
    filter: Shared,
    borrower: Borrower,
    chip: Chip,
    lapse: Option<Lapse>,
}

impl Rig {
    /// As the hypervisor leaves things for a guest.
    pub fn new(chip: Chip, card: Card, has_dma: bool, lapse: Option<Lapse>) -> Self {
        let mut controller = Controller::new(chip, card);
        let disk = sd::find_disk(&mut controller, 0).ok();
        assert_eq!(controller.harm(), None);
        controller.card.hidden = disk.map_or(u64::MAX, |_| START.into());
        controller.is_buffer_stale = true;
        let wrong = if lapse == Some(Lapse::Chip) {
            0xC000_0000
        } else {
            0
        };
        let offset = has_dma.then_some(chip.bus_offset() ^ wrong);
        let mut filter = Shared::UNOWNED;
        filter.end_reset(Sd::new(
            &mut controller,
            disk,
            Memory::new(BANKS, CODE),
            offset,
        ));
        Self {
            filter,
            borrower: Borrower::default(),
            controller,
            refusals: Vec::new(),
            chip,
            lapse,
        }
    }

    pub fn read(&mut self, offset: usize) -> u32 {
        let mut device = Lapsed(&mut self.controller, self.lapse);
        self.filter
            .read(&mut device, offset)
            .unwrap_or_else(|refusal| {
                self.refusals.push(refusal);
                0
            })
    }

    pub fn write(&mut self, offset: usize, value: u32) {
        let mut device = Lapsed(&mut self.controller, self.lapse);
        let Err(refusal) = self.filter.write(&mut device, offset, value) else {
            return;
        };
        self.refusals.push(refusal);
        if self.lapse == Some(Lapse::Rule(refusal)) {
            self.pass(offset, value);
        }
    }

    /// Asks for the controller as the monitor does. If it gets that, the guest takes its steps
    /// `meanwhile`, and then `bytes` are written to a hidden `sector` and read back.
    pub fn borrow(
        &mut self,
        by_force: bool,
        sector: u32,
        bytes: &[u8],
        meanwhile: impl FnOnce(&mut Self),
    ) -> Result<Vec<u8>, Failure> {
        let rca = self
            .filter
            .lend(&mut self.controller, by_force)
            .ok_or(Failure::Busy)?;
        meanwhile(self);
        let device = &mut self.controller;
        let hidden = std::mem::take(&mut device.card.hidden);
        let offset = u64::from(sector) * 512;
        let mut read = vec![0; bytes.len()];
        let done = (self.borrower.begin(device, rca, by_force))
            .and_then(|()| self.borrower.write(device, offset, bytes))
            .and_then(|()| self.borrower.read(device, offset, &mut read));
        self.borrower.end(device);
        device.card.hidden = hidden;
        device.is_buffer_stale = true;
        self.filter.take_back(device);
        done.map(|()| read)
    }

    /// Makes a refused write as a filter without that rule would have.
    fn pass(&mut self, offset: usize, value: u32) {
        let address = self.read(0x00).wrapping_add(self.chip.bus_offset());
        if offset != 0x0C {
            let value = if offset == 0 { address } else { value };
            return self.controller.write(offset, value);
        }
        // The filter has issued a command in its place.
        self.wait(256);
        if self.controller.read(0x24) & 3 != 0 {
            return;
        }
        let mut argument = self.read(0x08);
        if has_sector(value) {
            argument = argument.wrapping_add(START) << shift(&self.controller);
        }
        let block = self.read(0x04);
        for (offset, value) in [
            (0x00, address),
            (0x04, block),
            (0x08, argument),
            (0x0C, value),
        ] {
            self.controller.write(offset, value);
        }
        self.wait(4);
    }

    /// Lets cycles of the card's clock pass.
    pub fn wait(&mut self, cycles: u32) {
        self.controller
            .wait(cycles * self.controller.cycle() as u32);
    }
}

fn has_sector(command: u32) -> bool {
    matches!(command >> 24 & 0x3F, 17 | 18 | 24 | 25 | 32 | 33)
}

fn shift(controller: &Controller) -> u32 {
    if controller.card.counts_sectors { 0 } else { 9 }
}

/// The controller, as the filter finds it.
struct Lapsed<'a>(&'a mut Controller, Option<Lapse>);

impl Registers for Lapsed<'_> {
    fn read(&mut self, offset: usize) -> u32 {
        let value = self.0.read(offset);
        match (self.1, offset) {
            (Some(Lapse::Idle), 0x24) => value & !2,
            (Some(Lapse::Ready), 0x24) => value | 1 << 11,
            (Some(Lapse::Paused), 0x30) => value | 1 << 3,
            _ => value,
        }
    }

    fn write(&mut self, offset: usize, value: u32) {
        if self.1 == Some(Lapse::Offset) && offset == 0x0C && has_sector(value) {
            let argument = self.0.read(0x08) - (START << shift(self.0));
            self.0.write(0x08, argument);
        }
        self.0.write(offset, value);
    }

    fn wait(&mut self, nanoseconds: u32) {
        let is_long = u64::from(nanoseconds) > 16 * self.0.cycle();
        let lapse = if is_long {
            Lapse::LongWaits
        } else {
            Lapse::ShortWaits
        };
        if self.1 != Some(lapse) {
            self.0.wait(nanoseconds);
        }
    }
}
