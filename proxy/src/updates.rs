//! Payloads that the proxy offers to monitors. The device verifies them; the proxy reads only the
//! name and version that a file claims.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use bartizan_abi::image::unpadded;
use bartizan_abi::payload::{MAX_FILE, Name, Outcome};
use bartizan_abi::wire::{Introduction, Piece};
use bartizan_loader::Claims;

use crate::service::log;

struct Update {
    claims: Claims,
    file: Vec<u8>,
}

/// A path, which is read again whenever what it leads to has changed.
pub struct Offer {
    path: PathBuf,
    /// The inode, length and time of change when it was read.
    stamp: Option<(u64, u64, i64, i64)>,
    update: Option<Arc<Update>>,
}

impl Offer {
    /// The file need not exist yet.
    pub fn new(path: PathBuf) -> Self {
        let mut offer = Self {
            path,
            stamp: None,
            update: None,
        };
        if offer.current().is_none() && offer.stamp.is_none() {
            log(format_args!(
                "no payload is at {} yet",
                offer.path.display()
            ));
        }
        offer
    }

    fn current(&mut self) -> Option<Arc<Update>> {
        // Opening a pipe could wait for ever.
        let metadata = fs::metadata(&self.path).ok().filter(fs::Metadata::is_file);
        let stamp = metadata.map(|m| (m.ino(), m.len(), m.ctime(), m.ctime_nsec()));
        if stamp != self.stamp {
            self.stamp = stamp;
            self.update = stamp.and_then(|_| {
                let path = self.path.display();
                let update = self.read();
                match &update {
                    Ok(Update { claims, .. }) => log(format_args!("offering {}", title(claims))),
                    Err(why) => log(format_args!("cannot offer {path}: {why}")),
                }
                update.ok().map(Arc::new)
            });
        }
        self.update.clone()
    }

    fn read(&self) -> io::Result<Update> {
        let mut file = Vec::new();
        File::open(&self.path)?
            .take(MAX_FILE as u64 + 1)
            .read_to_end(&mut file)?;
        let claims = match file.len() {
            ..=MAX_FILE => Claims::of(&file),
            _ => Err(Outcome::TOO_LARGE),
        };
        Ok(Update {
            claims: claims.map_err(io::Error::other)?,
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
    pub fn consider(&mut self, offers: &mut [Offer], running: u64) {
        let updates = offers.iter_mut().filter_map(Offer::current);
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

    /// `None` if no piece awaited an answer.
    pub fn answered(&mut self, outcome: Outcome) -> Option<()> {
        let update = self
            .update
            .as_ref()
            .filter(|_| self.stage == Stage::Awaiting)?;
        let (monitor, payload) = (printable(&self.monitor.monitor), title(&update.claims));
        self.stage = Stage::Over;
        match outcome {
            Outcome::MORE if self.sent < update.file.len() => self.stage = Stage::Ready,
            Outcome::LOADED => log(format_args!("monitor {monitor} runs {payload}")),
            why => log(format_args!("monitor {monitor} refused {payload}: {why}")),
        }
        Some(())
    }
}

/// A relay can withhold an update by reconnecting, and that should not pass in silence.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(update) = self.update.as_ref().filter(|_| self.stage != Stage::Over) {
            let (monitor, payload) = (printable(&self.monitor.monitor), title(&update.claims));
            log(format_args!(
                "monitor {monitor} was cut off while it got {payload}"
            ));
        }
    }
}

fn title(claims: &Claims) -> String {
    format!("{} version {}", printable(&claims.name), claims.version)
}

fn printable(name: &Name) -> impl std::fmt::Display {
    unpadded(name).escape_default()
}
