//! Payloads that the proxy offers to monitors. The device verifies them; the proxy reads only the
//! name and version that a file claims.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use bartizan_abi::payload::{MAX_FILE, Outcome};
use bartizan_loader::Claims;

use crate::config::{Stamp, stamp};
use crate::device::padded;
use crate::journal::Journal;

/// A signed payload, as it was read.
pub struct Update {
    pub claims: Claims,
    pub file: Vec<u8>,
}

impl Update {
    /// Its name and version, for the log.
    pub fn title(&self) -> String {
        format!(
            "{} version {}",
            padded(&self.claims.name),
            self.claims.version
        )
    }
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

    /// What is at its path, if that is a payload.
    pub fn current(&mut self, journal: &Journal) -> Option<Arc<Update>> {
        // It has none for a pipe, whose opening could wait for ever.
        let stamp = stamp(&self.path);
        if stamp != self.stamp {
            self.stamp = stamp;
            self.update = stamp.and_then(|_| {
                let path = self.path.display();
                let update = self.read();
                match &update {
                    Ok(update) => journal.record(format_args!("offering {}", update.title())),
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
