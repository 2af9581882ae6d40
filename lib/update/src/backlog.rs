//! The backlog: the programs in the measurement list that no proxy has judged yet.
//!
//! The list goes with the power. Linux could run anything, keep the proxy from hearing of it, and wait
//! for a power cut. So the card keeps such entries until a proxy says that it has judged them.
//!
//! [`BACKLOG`] holds batches, each of which starts at a sector: a length in two bytes, and that many
//! bytes of whole [entries](Entry). The record says how many sectors count, and changes only after
//! they are written. So a torn write loses just its own batch.
//!
//! Linux can make entries faster than the card takes them, or more than it holds. The record then says
//! that there is a gap, until the card has caught up or a proxy has judged what it lacks.

use bartizan_abi::card::{BACKLOG, SECTOR};
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::measure::Entry;
use bartizan_abi::update::Outcome;
use bartizan_abi::wire::Introduction;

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
    /// The sectors that earlier boots have left, until they are judged or forgiven. `None` if those
    /// have a gap.
    earlier: Option<usize>,
    /// The card lacks an entry that it will never get.
    has_lost: bool,
    /// How many bytes of this boot's list the card has, and how many a proxy has judged.
    stored: u64,
    judged: Option<u64>,
}

impl Backlog {
    pub fn new(record: &Record) -> Self {
        let has_gap = record.has_gap != 0;
        Self {
            was_whole: !record.is_blank() && !has_gap,
            earlier: (!has_gap).then_some(record.backlog.get().into()),
            has_lost: has_gap,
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
    /// What the monitor's [`Introduction`] says of the card.
    pub fn flags(&self) -> u8 {
        Introduction::KEEPS_BACKLOG | (u8::from(self.0.was_whole) * Introduction::IS_ACCOUNTED)
    }

    /// Takes note of `request`, and returns the response if it is about the backlog alone.
    pub fn respond<'a>(
        &mut self,
        request: ManagementRequest,
        entries: &'a mut [u8; MAX_BATCH],
        board: &mut dyn Board,
    ) -> Option<ManagementResponse<'a>> {
        match request {
            ManagementRequest::Backlog(from) => Some(match self.read(from, entries, board) {
                Ok((length, next)) => ManagementResponse::Backlog(next, &entries[..length]),
                Err(Outcome::BUSY) => ManagementResponse::Backlog(Some(from), &[]),
                Err(_) => ManagementResponse::Denied(request.kind()),
            }),
            ManagementRequest::Judged(length) => {
                self.0.earlier = Some(0);
                self.0.judged = Some(length);
                Some(ManagementResponse::Judged)
            }
            // The operator forgives whatever earlier boots ran.
            ManagementRequest::Release { .. } => {
                self.0.earlier = Some(0);
                None
            }
            _ => None,
        }
    }

    /// Copies some of the earlier boots' entries, from the sector `from` on. Returns their length, and
    /// where to go on unless they are the last. Entries with a gap prove nothing, so they fail.
    fn read(
        &self,
        from: u32,
        into: &mut [u8; MAX_BATCH],
        board: &mut dyn Board,
    ) -> Result<(usize, Option<u32>)> {
        let end = self.0.earlier.ok_or(Outcome::READ_BACK)?.min(SECTORS);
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

    /// The byte of the list from which the card is to have it. `None` if the proxy judges nothing.
    pub fn wanted(&self) -> Option<u64> {
        let wanted = self.0.stored.max(self.0.judged.unwrap_or(0));
        (wanted != u64::MAX).then_some(wanted)
    }

    /// Drops what has been judged, adds one batch, and returns whether the list has more. All that takes
    /// one claim of the card, since Linux can delay each, or none if nothing changes.
    ///
    /// `list` is the next [`MAX_BATCH`] bytes that are [wanted](Self::wanted), or as many as there are.
    /// It is `None` if the list has overflowed or cannot be read. If this `is_late`, entries that are
    /// left for the next batch count as a gap meanwhile.
    pub fn store(
        &mut self,
        list: Option<&[u8]>,
        is_late: bool,
        board: &mut dyn Board,
    ) -> Result<bool> {
        let wanted = self.wanted();
        let Self(backlog, record) = self;
        let batch = &mut [0; BATCH_SECTORS * SECTOR];
        let (taken, sectors) = fill(batch, list.unwrap_or_default());
        let has_more = list.is_some_and(|it| it.len() == MAX_BATCH);

        let is_judged = backlog.judged.is_some_and(|it| it >= backlog.stored);
        let used = usize::from(record.backlog.get());
        let start = if is_judged { 0 } else { used };
        let fits = start + sectors <= SECTORS;
        let end = if fits { start + sectors } else { start };
        let has_lost = (backlog.has_lost && !is_judged) || list.is_none() || !fits;
        let has_gap = u8::from(has_lost || (has_more && is_late));

        if start != used || end != used || has_gap != record.has_gap {
            with_card(board, |board| {
                // No sector counts while it is overwritten.
                if start < used && start < end {
                    record.change(board, |it| it.backlog = 0.into())?;
                }
                for (sector, bytes) in (start..end).zip(batch.as_chunks().0) {
                    write_sector(board, offset(sector), bytes)?;
                }
                record.change(board, |it| {
                    it.backlog = (end as u16).into();
                    it.has_gap = has_gap;
                })
            })?;
        }
        backlog.has_lost = has_lost;
        backlog.stored = wanted.map_or(backlog.stored, |it| it + taken as u64);
        Ok(has_more)
    }
}

/// Makes a batch of the programs among the whole entries at the start of `list`. Returns how many
/// bytes of the list that covers, and how many sectors it has, which is none if there is no program.
fn fill(batch: &mut [u8; BATCH_SECTORS * SECTOR], list: &[u8]) -> (usize, usize) {
    let mut length = 0;
    let mut rest = list;
    while let Some(entry) = Entry::take(&mut rest) {
        if entry.is_program() {
            entry.record(|bytes| {
                batch[LENGTH + length..][..bytes.len()].copy_from_slice(bytes);
                length += bytes.len();
            });
        }
    }
    batch[..LENGTH].copy_from_slice(&(length as u16).to_le_bytes());
    let sectors = match length {
        0 => 0,
        _ => (LENGTH + length).div_ceil(SECTOR),
    };
    (list.len() - rest.len(), sectors)
}
