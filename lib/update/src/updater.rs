//! The stages of an attempt at an update.
//!
//! | Stage | The spare slot | What the next reset boots |
//! |---|---|---|
//! | Receiving, staged | Hidden from the boot loader | The old release |
//! | Restarting | Shown, at the last moment | The new release, once |
//! | Trial | Running | The old release |
//! | Committed | The old release | The new release |
//! | Fell back | Hidden again | The old release |
//!
//! The running release is never written, and a commit is one write of the partition table. The record
//! only explains what happened: no boot depends on it.

use core::fmt;

use bartizan_abi::bundle::MAX_SECURITY;
use bartizan_abi::card::{BOOTING, SPARE, Table, kind};
use bartizan_abi::detail::Detail;
use bartizan_abi::identity::Identity;
use bartizan_abi::monitor::{MAX_SIGNERS, Release};
use bartizan_abi::signed::PublicKey;
use bartizan_abi::update::{Outcome, Stage, Standing, Step};
use bartizan_abi::wire::Finding;

use crate::backlog::{Backlog, OnCard};
use crate::board::{Board, Booted, Result, Row, read_sector, with_card, write_sector};
use crate::identity;
use crate::manifest::Signed;
use crate::record::Record;
use crate::transfer::{Buffer, Transfer};

/// Why a release does not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartError {
    /// The board's counter is above the release's security level.
    Superseded {
        /// The release's level.
        security: u32,
        /// The board's counter.
        counter: u32,
    },
    /// The card's layout is not Bartizan's.
    ForeignCard,
    /// The card or the fuses have failed.
    Board(Outcome),
}

impl From<Outcome> for StartError {
    fn from(outcome: Outcome) -> Self {
        Self::Board(outcome)
    }
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Superseded { security, counter } => write!(
                f,
                "this release has security level {security}, and the board takes none below {counter}"
            ),
            Self::ForeignCard => f.write_str("`bartizan image` did not write the card"),
            Self::Board(outcome) => outcome.fmt(f),
        }
    }
}

/// One boot's view of the card.
pub struct Updater {
    release: Release,
    signers: [PublicKey; MAX_SIGNERS],
    /// The entry of `table` that is running.
    slot: usize,
    is_trial: bool,
    table: Table,
    record: Record,
    backlog: Backlog,
    counter: u32,
    /// An attempt that has yet to come as far as a reset.
    attempt: Option<Attempt>,
    buffer: &'static mut Buffer,
}

struct Attempt {
    number: u64,
    transfer: Transfer,
    is_restarting: bool,
    /// Why the reset that it was last told to make did not happen.
    failure: Option<Outcome>,
}

fn read_counter(board: &mut dyn Board) -> Result<u32> {
    Ok(board
        .fuses(Row::Counter)?
        .iter()
        .map(|byte| byte.count_ones())
        .sum())
}

impl Updater {
    /// Reads the card and the counter, and settles the attempt that the last reset was part of.
    pub fn start(
        release: &Release,
        signers: [PublicKey; MAX_SIGNERS],
        booted: Booted,
        buffer: &'static mut Buffer,
        board: &mut dyn Board,
    ) -> core::result::Result<Self, StartError> {
        let security = release.security;
        let counter = read_counter(board)?;
        if security < counter {
            return Err(StartError::Superseded { security, counter });
        }
        let (table, record) = with_card(board, |board| {
            Ok((Table(read_sector(board, 0)?), Record::load(board)?))
        })?;
        if !table.is_ours() {
            return Err(StartError::ForeignCard);
        }
        let mut updater = Self {
            release: *release,
            signers,
            slot: booted.slot,
            is_trial: booted.is_trial,
            table,
            backlog: Backlog::new(&record),
            record,
            counter,
            attempt: None,
            buffer,
        };
        with_card(board, |board| {
            updater.settle(board)?;
            // From here on, a card with no record has been wiped or replaced.
            if updater.record.is_blank() {
                updater.record.change(board, |_| {})?;
            }
            Ok(())
        })?;
        Ok(updater)
    }

    fn settle(&mut self, board: &mut dyn Board) -> Result<()> {
        let is_new = self.record.version == self.release.version;
        let cause = match self.record.stage {
            _ if self.is_trial => return self.record.change(board, |it| it.stage = Stage::TRIAL),
            Stage::RESTARTING | Stage::TRIAL if is_new => {
                return self.record.change(board, |it| it.stage = Stage::COMMITTED);
            }
            Stage::RESTARTING => Detail::new("the new release did not start"),
            Stage::TRIAL if self.record.cause.get() != Detail::NONE => self.record.cause.get(),
            Stage::TRIAL => Detail::new("it hung, stopped or lost power before it was admitted"),
            _ => return Ok(()),
        };
        self.hide_spare(board)?;
        self.record.change(board, |record| {
            record.stage = Stage::FELL_BACK;
            record.cause = cause.into();
        })
    }

    /// Unseals the identity, and then has the board's key locked. `seed` is secret, and new at each boot.
    pub fn identity(
        &mut self,
        seed: &[u8; 32],
        board: &mut dyn Board,
    ) -> core::result::Result<Identity, identity::Error> {
        let opened = with_card(board, |board| Ok(identity::open(board, seed)));
        board.lock_key()?;
        opened?
    }

    /// Whether the next reset would bring the old release back.
    pub fn is_trial(&self) -> bool {
        self.is_trial
    }

    /// Whether it waits for Linux to shut down, and then for [`Self::prepare_trial`].
    pub fn is_restarting(&self) -> bool {
        self.attempt.as_ref().is_some_and(|it| it.is_restarting)
    }

    /// Carries out a step of the proxy's.
    pub fn respond(&mut self, step: Step<'_>, board: &mut dyn Board) -> Standing {
        let outcome = self.take(step, board).err().unwrap_or(Outcome::DONE);
        let mut standing = Standing {
            outcome,
            stage: self.record.stage,
            running: self.release.version.into(),
            security: self.release.security.into(),
            counter: self.counter.into(),
            attempt: self.record.attempt,
            version: self.record.version,
            written: 0.into(),
            received: 0.into(),
            cause: self.record.cause,
        };
        if let Some(attempt) = &self.attempt {
            let transfer = &attempt.transfer;
            standing.stage = match (attempt.is_restarting, transfer.is_whole()) {
                (true, _) => Stage::RESTARTING,
                (false, true) => Stage::STAGED,
                (false, false) => Stage::RECEIVING,
            };
            standing.attempt = attempt.number.into();
            standing.version = transfer.signed.version.into();
            standing.written = transfer.written.into();
            standing.received = (transfer.received as u32).into();
            standing.cause = Detail::NONE.into();
        }
        standing
    }

    fn take(&mut self, step: Step<'_>, board: &mut dyn Board) -> Result<()> {
        match (step, &mut self.attempt) {
            (Step::Query, _) => Ok(()),
            (Step::Commit, _) => self.commit(board),
            (_, Some(attempt)) if attempt.is_restarting => Err(Outcome::OUT_OF_ORDER),
            _ if self.is_trial => Err(Outcome::OUT_OF_ORDER),
            (Step::Begin { attempt, head }, _) => self.begin(attempt, Signed::verify(head)?, board),
            (Step::Try, Some(attempt)) if attempt.transfer.is_whole() => {
                attempt.failure.take().map_or(Ok(()), Err)?;
                attempt.is_restarting = true;
                Ok(())
            }
            (Step::Data(offset, bytes), Some(attempt)) if !attempt.transfer.is_whole() => {
                attempt.transfer.receive(offset, bytes, self.buffer)
            }
            (Step::Chunk { digest, next }, Some(attempt)) if !attempt.transfer.is_whole() => {
                (attempt.transfer).store([digest, next], &self.table, self.buffer, board)
            }
            _ => Err(Outcome::OUT_OF_ORDER),
        }
    }

    fn begin(&mut self, number: u64, signed: Signed, board: &mut dyn Board) -> Result<()> {
        let trusted = self
            .signers
            .iter()
            .take_while(|key| **key != [0; _])
            .count();
        signed.may_replace(&self.release, &self.signers[..trusted], self.counter)?;
        if let Some(attempt) = self
            .attempt
            .as_mut()
            .filter(|it| it.transfer.signed == signed)
        {
            attempt.number = number;
            return Ok(());
        }
        // The buffer is about to change under any earlier transfer.
        self.attempt = None;
        let transfer = Transfer::new(signed, &self.table, self.buffer)?;
        with_card(board, |board| self.hide_spare(board))?;
        self.attempt = Some(Attempt {
            number,
            transfer,
            is_restarting: false,
            failure: None,
        });
        Ok(())
    }

    /// The table in which the running release is the one that boots.
    fn running_first(&self) -> Table {
        match self.slot {
            SPARE => self.table.swapped(),
            _ => self.table,
        }
    }

    fn hide_spare(&mut self, board: &mut dyn Board) -> Result<()> {
        self.set_table(self.running_first().with_spare(kind::RAW_DATA), board)
    }

    /// Writes a `table` whose first entry is the running release's.
    fn set_table(&mut self, table: Table, board: &mut dyn Board) -> Result<()> {
        if table != self.table {
            write_sector(board, 0, &table.0)?;
        }
        self.table = table;
        self.slot = BOOTING;
        Ok(())
    }

    /// Readies the boot loader for the reset that has to follow. After any error but
    /// [`Outcome::BUSY`], the attempt is only staged again, and the proxy's next try gets that error.
    pub fn prepare_trial(&mut self, board: &mut dyn Board) -> Result<()> {
        let attempt = self.attempt.as_ref().ok_or(Outcome::OUT_OF_ORDER)?;
        let number = attempt.number;
        let version = attempt.transfer.signed.version;
        let prepared = with_card(board, |board| {
            self.record.change(board, |record| {
                record.attempt = number.into();
                record.version = version.into();
                record.stage = Stage::RESTARTING;
                record.cause = Detail::NONE.into();
            })?;
            self.set_table(self.table.with_spare(kind::FAT32_LBA), board)?;
            board.try_spare()
        });
        if let (Err(failure), Some(attempt)) = (prepared, &mut self.attempt)
            && failure != Outcome::BUSY
        {
            attempt.is_restarting = false;
            attempt.failure = Some(failure);
        }
        prepared
    }

    /// Notes why this trial is about to end, for the old release to report.
    pub fn give_up(&mut self, cause: Detail, board: &mut dyn Board) -> Result<()> {
        with_card(board, |board| {
            self.record.change(board, |it| it.cause = cause.into())
        })
    }

    /// The counter is raised last, since the old release could not run after that.
    fn commit(&mut self, board: &mut dyn Board) -> Result<()> {
        // A boot loader that has passed over the first slot would otherwise keep trying it.
        with_card(board, |board| {
            self.set_table(self.running_first(), board)?;
            self.is_trial = false;
            if self.record.stage == Stage::TRIAL {
                self.record
                    .change(board, |it| it.stage = Stage::COMMITTED)?;
            }
            Ok(())
        })?;
        let level = self.release.security.min(MAX_SECURITY);
        if self.counter < level {
            let mut bits = board.fuses(Row::Counter)?;
            for bit in 0..MAX_SECURITY as usize {
                if bits.iter().map(|byte| byte.count_ones()).sum::<u32>() < level {
                    bits[bit / 8] |= 1 << (bit % 8);
                }
            }
            board.burn(Row::Counter, &bits)?;
            self.counter = read_counter(board)?;
        }
        (self.counter >= level)
            .then_some(())
            .ok_or(Outcome::FUSES_FAILED)
    }

    /// The measurements that the card holds.
    pub fn backlog(&mut self) -> OnCard<'_> {
        OnCard(&mut self.backlog, &mut self.record)
    }

    /// The verdict that the card holds.
    pub fn verdict(&self) -> Option<(Finding, Detail)> {
        self.record.verdict()
    }

    /// Puts `verdict` in its place.
    pub fn store_verdict(
        &mut self,
        verdict: Option<(Finding, Detail)>,
        board: &mut dyn Board,
    ) -> Result<()> {
        with_card(board, |board| {
            self.record.change(board, |it| it.set_verdict(verdict))
        })
    }
}
