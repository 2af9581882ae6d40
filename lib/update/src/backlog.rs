//! The backlog: the programs in the measurement list that no proxy has judged yet.
//!
//! The list goes with the power. Linux could run anything, keep the proxy from hearing of it, and wait
//! for a power cut. So the card keeps such entries until a proxy says that it has judged them.
//!
//! [`BACKLOG`] holds batches, each of which starts at a sector: a length in two bytes, and that many
//! bytes of whole [entries](Entry). The record says how many sectors count, and changes only after
//! they are written. So a torn write loses just its own batch.

use bartizan_abi::card::{BACKLOG, SECTOR};
use bartizan_abi::management::ManagementResponse;
use bartizan_abi::measure::Entry;
use bartizan_abi::update::Outcome;

use crate::board::{Board, Result, with_card, write_sector};
use crate::record::Record;

/// The most bytes of entries in a batch, which therefore fits in one response.
pub const MAX_BATCH: usize = ManagementResponse::MAX_ENTRIES;
const LENGTH: usize = size_of::<u16>();
const BATCH_SECTORS: usize = (LENGTH + MAX_BATCH).div_ceil(SECTOR);
const SECTORS: usize = (BACKLOG.end - BACKLOG.start) as usize / SECTOR;

/// How far one boot has come with it.
pub(crate) struct Backlog {
    was_whole: bool,
    /// The sectors that earlier boots have left, until they are judged or forgiven.
    earlier: usize,
    /// How many bytes of this boot's list the card has, and how many a proxy has judged.
    stored: u64,
    judged: Option<u64>,
}

impl Backlog {
    pub fn new(record: &Record) -> Self {
        Self {
            was_whole: !record.is_blank() && record.has_gap == 0,
            earlier: record.backlog.get().into(),
            stored: 0,
            judged: None,
        }
    }
}

/// A backlog, with the record that it depends on.
pub struct OnCard<'a>(pub(crate) &'a mut Backlog, pub(crate) &'a mut Record);

fn offset(sector: usize) -> u64 {
    BACKLOG.start + (sector * SECTOR) as u64
}

impl OnCard<'_> {
    /// Whether this boot found a record, and a backlog that lacks nothing.
    pub fn was_whole(&self) -> bool {
        self.0.was_whole
    }

    /// Copies some of the earlier boots' entries, from the sector `from` on. Returns their length, and
    /// where to go on unless they are the last.
    pub fn read(
        &self,
        from: u32,
        into: &mut [u8; MAX_BATCH],
        board: &mut dyn Board,
    ) -> Result<(usize, Option<u32>)> {
        let end = self.0.earlier.min(SECTORS);
        if from as usize >= end {
            return Ok((0, None));
        }
        with_card(board, |board| {
            let mut sector = from as usize;
            let mut filled = 0;
            let batch = &mut [0; BATCH_SECTORS * SECTOR];
            while sector < end {
                board.read(offset(sector), &mut batch[..SECTOR])?;
                let length = usize::from(u16::from_le_bytes([batch[0], batch[1]]));
                if !(1..=MAX_BATCH).contains(&length) {
                    return Err(Outcome::READ_BACK);
                }
                let Some(room) = into.get_mut(filled..filled + length) else {
                    return Ok((filled, Some(sector as u32)));
                };
                let sectors = (LENGTH + length).div_ceil(SECTOR);
                if sectors > 1 {
                    board.read(offset(sector + 1), &mut batch[SECTOR..sectors * SECTOR])?;
                }
                room.copy_from_slice(&batch[LENGTH..][..length]);
                filled += length;
                sector += sectors;
            }
            Ok((filled, None))
        })
    }

    /// Notes that an operator has released the device from whatever earlier boots ran.
    pub fn forgive(&mut self) {
        self.0.earlier = 0;
    }

    /// Notes that a proxy has judged those, and this boot's list up to `length`.
    pub fn judged(&mut self, length: u64) {
        self.forgive();
        self.0.judged = Some(length);
    }

    /// The byte of the list from which the card is to have it. `None` if the proxy judges nothing.
    pub fn wanted(&self) -> Option<u64> {
        let wanted = self.0.stored.max(self.0.judged.unwrap_or(0));
        (wanted != u64::MAX).then_some(wanted)
    }

    /// Empties it, if all that it holds has been judged.
    pub fn trim(&mut self, board: &mut dyn Board) -> Result<()> {
        let Self(backlog, record) = self;
        let is_judged = backlog.judged.is_some_and(|it| it >= backlog.stored);
        if is_judged && (record.backlog != 0 || record.has_gap != 0) {
            with_card(board, |board| {
                record.change(board, |it| {
                    it.backlog = 0.into();
                    it.has_gap = 0;
                })
            })?;
        }
        Ok(())
    }

    /// Adds the programs among the whole entries at the start of `list`, which are the next that it
    /// has [wanted](Self::wanted) and no more than [`MAX_BATCH`] bytes.
    pub fn append(&mut self, list: &[u8], board: &mut dyn Board) -> Result<()> {
        let batch = &mut [0; BATCH_SECTORS * SECTOR];
        let mut filled = LENGTH;
        let mut rest = list;
        while let Some(entry) = Entry::take(&mut rest) {
            if entry.is_program() {
                entry.record(|bytes| {
                    batch[filled..][..bytes.len()].copy_from_slice(bytes);
                    filled += bytes.len();
                });
            }
        }
        batch[..LENGTH].copy_from_slice(&((filled - LENGTH) as u16).to_le_bytes());
        let start = usize::from(self.1.backlog.get());
        let end = start + filled.div_ceil(SECTOR);
        if filled > LENGTH && end > SECTORS {
            self.note_gap(board)?;
        } else if filled > LENGTH {
            with_card(board, |board| {
                for (sector, bytes) in (start..end).zip(batch.as_chunks().0) {
                    write_sector(board, offset(sector), bytes)?;
                }
                self.1.change(board, |it| it.backlog = (end as u16).into())
            })?;
        }
        self.0.stored = self.wanted().unwrap_or(0) + (list.len() - rest.len()) as u64;
        Ok(())
    }

    /// Notes that the list has entries which cannot be stored, and so cannot all be judged.
    pub fn lose(&mut self, board: &mut dyn Board) -> Result<()> {
        self.0.judged = None;
        self.note_gap(board)
    }

    fn note_gap(&mut self, board: &mut dyn Board) -> Result<()> {
        if self.1.has_gap != 0 {
            return Ok(());
        }
        with_card(board, |board| self.1.change(board, |it| it.has_gap = 1))
    }
}
