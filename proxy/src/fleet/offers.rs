//! Payloads that the proxy offers to monitors. The device verifies them; the proxy reads only the
//! name and version that a file claims.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use bartizan_abi::payload::{MAX_FILE, Outcome};
use bartizan_abi::wire::{Introduction, Piece};
use bartizan_loader::Claims;

use crate::config::{Stamp, stamp};
use crate::device::padded;
use crate::journal::Journal;

struct Update {
    claims: Claims,
    file: Vec<u8>,
}

/// A path, which is read again whenever what it leads to has changed.
pub struct Offer {
    path: PathBuf,
    /// Of the file that was read.
    stamp: Option<Stamp>,
    update: Option<Arc<Update>>,
}

impl Offer {
    /// The file need not exist yet.
    pub fn new(path: PathBuf, journal: &Journal) -> Self {
        let mut offer = Self {
            path,
            stamp: None,
            update: None,
        };
        if offer.current(journal).is_none() && offer.stamp.is_none() {
            journal.record(format_args!(
                "no payload is at {} yet",
                offer.path.display()
            ));
        }
        offer
    }

    fn current(&mut self, journal: &Journal) -> Option<Arc<Update>> {
        // It has none for a pipe, whose opening could wait for ever.
        let stamp = stamp(&self.path);
        if stamp != self.stamp {
            self.stamp = stamp;
            self.update = stamp.and_then(|_| {
                let path = self.path.display();
                let update = self.read();
                match &update {
                    Ok(Update { claims, .. }) => {
                        journal.record(format_args!("offering {}", title(claims)))
                    }
                    Err(why) => journal.record(format_args!("cannot offer {path}: {why}")),
                }
                update.ok().map(Arc::new)
            });
        }
        self.update.clone()
    }

    fn read(&self) -> io::Result<Update> {
        let file =
            bartizan_files::read(&self.path, MAX_FILE as u64).map_err(|error| {
                match error.kind() {
                    ErrorKind::FileTooLarge => io::Error::other(Outcome::TOO_LARGE),
                    _ => error,
                }
            })?;
        Ok(Update {
            claims: Claims::of(&file).map_err(io::Error::other)?,
            file,
        })
    }
}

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
            (self.update, self.sent, self.stage) = (Some(newest), 0, Stage::Ready);
        }
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Ready
    }

    /// The piece to send, when it [is ready](Self::is_ready).
    pub fn next_piece(&mut self) -> Piece<'_> {
        let file = &self.update.as_ref().expect("it is ready").file;
        let start = self.sent;
        (self.sent, self.stage) = (file.len().min(start + Piece::MAX), Stage::Awaiting);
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
        let (monitor, payload) = (padded(&self.monitor.monitor), title(&update.claims));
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
        let (monitor, payload) = (padded(&self.monitor.monitor), title(&update.claims));
        Some(format!(
            "monitor {monitor} was cut off while it got {payload}"
        ))
    }
}

fn title(claims: &Claims) -> String {
    format!("{} version {}", padded(&claims.name), claims.version)
}
