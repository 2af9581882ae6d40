//! Sends a payload to one monitor, a piece at a time. Each file is tried once in a session.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use bartizan_abi::payload::Outcome;
use bartizan_abi::wire::{Introduction, Piece};

use crate::device::padded;
use crate::fleet::{Offer, Update};
use crate::journal::Journal;

/// One session's progress through the last file that it was offered.
pub struct Upload {
    monitor: Introduction,
    update: Option<Arc<Update>>,
    sent: usize,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Over,
    Ready,
    Awaiting,
}

impl Upload {
    pub fn new(monitor: Introduction) -> Self {
        Self {
            monitor,
            update: None,
            sent: 0,
            stage: Stage::Over,
        }
    }

    /// Takes up the newest offer for this monitor, unless it is `running` or has been tried.
    pub fn consider(
        &mut self,
        paths: &[PathBuf],
        offers: &mut HashMap<PathBuf, Offer>,
        journal: &Journal,
        running: u64,
    ) {
        let updates = paths
            .iter()
            .filter_map(|path| offers.get_mut(path)?.current(journal));
        let updates = updates.filter(|update| update.claims.name == self.monitor.payload);
        let Some(newest) = updates.max_by_key(|update| update.claims.version) else {
            return;
        };
        let is_tried = self
            .update
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(last, &newest));
        if self.stage == Stage::Over && !is_tried && newest.claims.version != running {
            self.update = Some(newest);
            self.sent = 0;
            self.stage = Stage::Ready;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Ready
    }

    /// The piece to send, when it [is ready](Self::is_ready).
    pub fn next_piece(&mut self) -> Piece<'_> {
        let file = &self.update.as_ref().expect("it is ready").file;
        let start = self.sent;
        self.sent = file.len().min(start + Piece::MAX);
        self.stage = Stage::Awaiting;
        Piece {
            offset: start as u32,
            total: file.len() as u32,
            bytes: &file[start..self.sent],
        }
    }

    /// Returns a line for the log, if the upload is over. `None` if no piece awaited an answer.
    pub fn answered(&mut self, outcome: Outcome) -> Option<Option<String>> {
        let update = self
            .update
            .as_ref()
            .filter(|_| self.stage == Stage::Awaiting)?;
        let monitor = padded(&self.monitor.monitor);
        let payload = update.title();
        let line = match outcome {
            Outcome::MORE if self.sent < update.file.len() => None,
            Outcome::LOADED => Some(format!("monitor {monitor} runs {payload}")),
            why => Some(format!("monitor {monitor} refused {payload}: {why}")),
        };
        self.stage = if line.is_some() {
            Stage::Over
        } else {
            Stage::Ready
        };
        Some(line)
    }

    /// A relay can withhold an update by reconnecting, and that should not pass in silence.
    pub fn unfinished(&self) -> Option<String> {
        let update = self.update.as_ref().filter(|_| self.stage != Stage::Over)?;
        let monitor = padded(&self.monitor.monitor);
        let payload = update.title();
        Some(format!(
            "monitor {monitor} was cut off while it got {payload}"
        ))
    }
}
