//! What an update needs of a board.

use bartizan_abi::card::Sector;
use bartizan_abi::update::Outcome;

/// An error is worded as the proxy shows it.
pub type Result<T> = core::result::Result<T, Outcome>;

/// How the boot loader chose what is running.
#[derive(Clone, Copy)]
pub struct Booted {
    /// The entry of the partition table.
    pub slot: usize,
    /// It was told to try that once.
    pub is_trial: bool,
}

/// 256 fuses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Row {
    /// The board's own key.
    Key,
    /// The one-way counter.
    Counter,
}

/// A card, fuses, and a boot loader. The card is used only between a claim and its release.
pub trait Board {
    /// Takes the card from Linux, or fails with [`Outcome::BUSY`].
    fn claim_card(&mut self) -> Result<()>;
    /// Gives it back.
    fn release_card(&mut self);
    /// Reads whole sectors, from the byte at `offset` on.
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<()>;
    /// Writes whole sectors, which outlast the power once this has returned.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Reads fuses.
    fn fuses(&mut self, row: Row) -> Result<[u8; 32]>;
    /// Sets those of the fuses that are set in `bits`, for good.
    fn burn(&mut self, row: Row, bits: &[u8; 32]) -> Result<()>;
    /// Has the board's firmware refuse to read the key, until the next reset.
    fn lock_key(&mut self) -> Result<()>;
    /// Has the boot loader take the spare slot at the next reset, and only then.
    fn try_spare(&mut self) -> Result<()>;
}

/// Does `work` with the card claimed.
pub fn with_card<T>(
    board: &mut dyn Board,
    work: impl FnOnce(&mut dyn Board) -> Result<T>,
) -> Result<T> {
    board.claim_card()?;
    let result = work(board);
    board.release_card();
    result
}

pub fn read_sector(board: &mut dyn Board, offset: u64) -> Result<Sector> {
    let mut sector = [0; _];
    board.read(offset, &mut sector).map(|()| sector)
}

/// Writes a sector, and reads it back.
pub fn write_sector(board: &mut dyn Board, offset: u64, sector: &Sector) -> Result<()> {
    board.write(offset, sector)?;
    let is_there = read_sector(board, offset)? == *sector;
    is_there.then_some(()).ok_or(Outcome::READ_BACK)
}
