//! What the monitor remembers across a reset: its last attempt at an update, its verdict, and how much
//! of the [backlog](crate::backlog) is in use.
//!
//! There are two copies, of one sector each, and a change is written over the older. So a write that
//! is torn leaves the record as it was before. A card with no whole copy is a new one.

use bartizan_abi::card::{RECORDS, SECTOR, Sector};
use bartizan_abi::detail::Detail;
use bartizan_abi::update::{Stage, Text};
use bartizan_abi::wire::{Finding, Source};
use sha2::{Digest, Sha256};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::board::{Board, Result, read_sector, write_sector};

/// Its first bytes, which have its version.
const MAGIC: [u8; 16] = *b"BARTIZAN STATE 1";
const CHECKSUM: usize = 32;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    magic: [u8; 16],
    /// Rises by one at each change. Its lowest bit says which copy this is.
    sequence: U64,
    /// The last attempt that came as far as a reset, and the version that it was for.
    pub attempt: U64,
    pub version: U64,
    /// Any but `RECEIVING` and `STAGED`.
    pub stage: Stage,
    /// Why that attempt fell back.
    pub cause: Text,
    has_finding: u8,
    source: U16,
    address: U64,
    detail: Text,
    /// How many sectors the backlog has.
    pub backlog: U16,
    /// 1 if an entry is missing from it.
    pub has_gap: u8,
    /// A release that does not know a field keeps it as it is.
    reserved: [u8; SECTOR - 377 - CHECKSUM],
    /// The SHA-256 of all that comes before.
    checksum: [u8; CHECKSUM],
}

impl Record {
    pub fn load(board: &mut dyn Board) -> Result<Self> {
        let mut newest = Self::new_zeroed();
        for offset in RECORDS {
            let sector = read_sector(board, offset)?;
            let copy: Self = transmute!(sector);
            let is_whole = copy.magic == MAGIC && copy.checksum == copy.sum();
            if is_whole && copy.sequence.get() > newest.sequence.get() {
                newest = copy;
            }
        }
        Ok(newest)
    }

    /// Whether the card has no copy.
    pub fn is_blank(&self) -> bool {
        self.sequence == 0
    }

    /// Makes a change on the card, and only then here.
    pub fn change(&mut self, board: &mut dyn Board, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut next = *self;
        change(&mut next);
        next.magic = MAGIC;
        next.sequence += 1;
        next.checksum = next.sum();
        let sector: Sector = transmute!(next);
        write_sector(board, RECORDS[next.sequence.get() as usize % 2], &sector)?;
        *self = next;
        Ok(())
    }

    fn sum(&self) -> [u8; CHECKSUM] {
        Sha256::digest(&self.as_bytes()[..SECTOR - CHECKSUM]).into()
    }

    pub fn verdict(&self) -> Option<(Finding, Detail)> {
        let finding = Finding::new(Source(self.source.get()), self.address.get());
        (self.has_finding != 0).then(|| (finding, self.detail.get()))
    }

    pub fn set_verdict(&mut self, verdict: Option<(Finding, Detail)>) {
        let (finding, detail) = verdict.unwrap_or((Finding::new(Source(0), 0), Detail::NONE));
        self.has_finding = verdict.is_some().into();
        self.source = finding.source.0.into();
        self.address = finding.address.into();
        self.detail = detail.into();
    }
}
