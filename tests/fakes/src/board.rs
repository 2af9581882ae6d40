//! A card, its board's fuses and its boot loader, in memory. The updater that runs on them is the real one.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use bartizan_abi::bundle::CHUNK;
use bartizan_abi::card::{BOOTING, DATA, ROOTS, SECTOR, SPARE, Sector, Table, kind};
use bartizan_abi::monitor::Release;
use bartizan_abi::signed::PublicKey;
use bartizan_abi::update::{Outcome, Standing, Step};
use bartizan_update::backlog::MAX_BATCH;
use bartizan_update::{Board, Row, Updater};

const MIB: u64 = 1 << 20;

/// All that outlasts a reset. Each slot has 2 MiB.
#[derive(Clone, Default)]
pub struct Hardware {
    sectors: BTreeMap<u64, Sector>,
    /// The board's key, and its counter.
    pub fuses: [[u8; 32]; 2],
    /// How many more sectors or words of fuses are written before the power fails, if it is to.
    pub power: Option<usize>,
    /// Whether Linux is using the card.
    pub is_busy: bool,
    /// An offset at which the card takes writes and keeps nothing.
    pub worn: Option<u64>,
    /// How many writes the card has taken.
    pub writes: usize,
    is_key_locked: bool,
    tries_spare: bool,
}

impl Hardware {
    /// A new board, with a card whose slots are blank.
    pub fn new(has_roots: bool) -> Self {
        let mut table = Table::empty();
        table.set(BOOTING, kind::FAT32_LBA, 4 * MIB..6 * MIB);
        table.set(SPARE, kind::RAW_DATA, 6 * MIB..8 * MIB);
        if has_roots {
            table.set(ROOTS, kind::RAW_DATA, 8 * MIB..12 * MIB);
        }
        table.set(DATA, kind::LINUX, 12 * MIB..13 * MIB);
        let mut hardware = Self::default();
        hardware.put(0, &table.0);
        hardware
    }

    /// Writes to the card as a card reader would.
    pub fn put(&mut self, offset: u64, bytes: &[u8]) {
        for (offset, part) in (offset..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
            self.sectors.entry(offset).or_insert([0; _])[..part.len()].copy_from_slice(part);
        }
    }

    /// Reads it likewise.
    pub fn get(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        for (offset, part) in (offset..).step_by(SECTOR).zip(bytes.chunks_mut(SECTOR)) {
            if let Some(sector) = self.sectors.get(&offset) {
                part.copy_from_slice(&sector[..part.len()]);
            }
        }
        bytes
    }

    /// The card's partition table.
    pub fn table(&self) -> Table {
        Table(self.sectors[&0])
    }

    /// Resets the board, and returns the slot that its loader chooses.
    pub fn reset(&mut self) -> bartizan_update::Booted {
        self.is_key_locked = false;
        let is_trial = std::mem::take(&mut self.tries_spare) && self.table().has_files(SPARE);
        let slot = if is_trial { SPARE } else { BOOTING };
        bartizan_update::Booted { slot, is_trial }
    }

    /// Takes the power away and gives it back, which clears the loader's flag.
    pub fn power_cycle(&mut self) {
        self.power = None;
        self.tries_spare = false;
    }

    fn use_power(&mut self) -> bool {
        let has_power = self.power != Some(0);
        self.power = self.power.map(|left| left.saturating_sub(1));
        has_power
    }
}

impl Board for Hardware {
    fn claim_card(&mut self) -> Result<(), Outcome> {
        (!self.is_busy).then_some(()).ok_or(Outcome::BUSY)
    }

    fn release_card(&mut self) {}

    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Outcome> {
        into.copy_from_slice(&self.get(offset, into.len()));
        Ok(())
    }

    /// A write that the power cuts is torn, unless it is the table's.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Outcome> {
        let had_power = self.power != Some(0);
        if !self.use_power() {
            return Err(Outcome::CARD_FAILED);
        }
        if had_power && self.power == Some(0) && offset != 0 {
            self.put(offset, &bytes[..bytes.len() / 2 - 100]);
            return Err(Outcome::CARD_FAILED);
        }
        self.writes += 1;
        if self.worn != Some(offset) {
            self.put(offset, bytes);
        }
        Ok(())
    }

    fn fuses(&mut self, row: Row) -> Result<[u8; 32], Outcome> {
        let is_refused = row == Row::Key && self.is_key_locked;
        (!is_refused)
            .then_some(self.fuses[row as usize])
            .ok_or(Outcome::FUSES_FAILED)
    }

    fn burn(&mut self, row: Row, bits: &[u8; 32]) -> Result<(), Outcome> {
        for word in (0..bits.len()).step_by(4) {
            self.use_power()
                .then_some(())
                .ok_or(Outcome::FUSES_FAILED)?;
            (word..word + 4).for_each(|at| self.fuses[row as usize][at] |= bits[at]);
        }
        Ok(())
    }

    fn lock_key(&mut self) -> Result<(), Outcome> {
        self.is_key_locked = true;
        Ok(())
    }

    fn try_spare(&mut self) -> Result<(), Outcome> {
        self.tries_spare = self.use_power();
        self.tries_spare.then_some(()).ok_or(Outcome::FUSES_FAILED)
    }
}

/// One boot of a release on such a board.
pub struct Booted {
    /// The release's version.
    pub version: u64,
    /// The board and its card.
    pub hardware: Hardware,
    /// What the release's monitor runs.
    pub updater: Updater,
}

impl Booted {
    /// Resets `hardware`, and starts the release that `in_slot` finds in the first bytes of the slot
    /// that boots. That release trusts `signer`.
    pub fn start(
        hardware: &mut Hardware,
        signer: PublicKey,
        in_slot: impl FnOnce(&[u8]) -> Release,
    ) -> Result<Self> {
        let booted = hardware.reset();
        let release = in_slot(&hardware.get(hardware.table().span(booted.slot).start, SECTOR));
        let mut signers = [[0; _]; _];
        signers[0] = signer;
        let buffer = vec![0; CHUNK].leak().try_into()?;
        let updater = Updater::start(&release, signers, booted, buffer, hardware);
        Ok(Self {
            version: release.version,
            updater: updater.map_err(|error| anyhow!("{error}"))?,
            hardware: hardware.clone(),
        })
    }

    /// Gives the card the next batch of `list`, which is the whole measurement list. Returns whether
    /// there is more.
    pub fn store_batch(&mut self, list: &[u8], is_late: bool) -> Result<bool, Outcome> {
        let mut backlog = self.updater.backlog();
        let rest = backlog.wanted().map_or(&[][..], |at| &list[at as usize..]);
        let batch = &rest[..rest.len().min(MAX_BATCH)];
        backlog.store(Some(batch), is_late, &mut self.hardware)
    }

    /// Gives it all that it lacks, as a monitor does each second.
    pub fn store(&mut self, list: &[u8]) -> Result<(), Outcome> {
        while self.store_batch(list, false)? {}
        Ok(())
    }

    /// Carries out a step of the proxy's.
    pub fn respond(&mut self, step: Step<'_>) -> Standing {
        self.updater.respond(step, &mut self.hardware)
    }
}
