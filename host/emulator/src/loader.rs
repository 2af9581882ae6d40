//! Does for a release what a Raspberry Pi's boot loader does, on either board: chooses a slot by
//! `autoboot.txt`, checks its signature as a board that insists on one would, and says in the device
//! tree what it chose.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bartizan_abi::card::{BOOTING, SPARE};
use bartizan_card::signed::{self, AUTOBOOT, IMAGE, SIGNATURE};
use bartizan_card::{Files, disk};
use bartizan_keys::boot_key::BootKey;

use crate::raspi_firmware::{self, Choice};

/// One board's loader, with the card that is in it.
pub struct Loader {
    /// A file that starts as the card does, up to the end of its boot slots at least.
    pub card: PathBuf,
    /// The key that the board is locked to.
    pub key: BootKey,
    /// The board's device tree, if its releases bring none.
    pub tree: Option<Vec<u8>>,
}

/// What the loader has done.
pub struct Loaded {
    /// The entry of the partition table that it took.
    pub slot: usize,
    /// The arguments with which QEMU boots that.
    pub arguments: Vec<OsString>,
}

impl Loader {
    /// Puts what is to boot in `folder`, and has `log` say what that is.
    pub fn load(
        &self,
        tryboot: bool,
        folder: &Path,
        log: &mut dyn FnMut(String),
    ) -> Result<Loaded> {
        let first = disk::read_file(&self.card, BOOTING);
        let autoboot = first.as_ref().ok().and_then(|files| files.get(AUTOBOOT));
        let autoboot = String::from_utf8_lossy(autoboot.map_or(&[], Vec::as_slice));
        let named = |is_trial| boot_partition(&autoboot, is_trial).saturating_sub(1);
        // A trial that cannot be loaded ends in a reset, and a recent loader then tries each partition.
        let trial = tryboot.then(|| (named(true), true));
        for (slot, is_trial) in trial
            .into_iter()
            .chain([(named(false), false), (SPARE, false)])
        {
            let partition = slot + 1;
            let files = match (slot, &first) {
                (BOOTING, Ok(files)) => self.open(files),
                _ => disk::read_file(&self.card, slot).and_then(|files| self.open(&files)),
            };
            match files {
                Ok(files) => {
                    let once = if is_trial { ", once" } else { "" };
                    log(format!("booting partition {partition}{once}"));
                    let choice = Some(Choice {
                        partition,
                        is_trial,
                    });
                    let arguments =
                        raspi_firmware::load_files(&files, self.tree.as_deref(), choice, folder)?;
                    return Ok(Loaded { slot, arguments });
                }
                Err(error) => log(format!("partition {partition} is refused: {error:#}")),
            }
        }
        Err(anyhow!("the card has nothing that the board would boot"))
    }

    fn open(&self, slot: &Files) -> Result<Files> {
        let file = |name| slot.get(name).with_context(|| format!("it has no {name}"));
        self.key.verify(file(IMAGE)?, file(SIGNATURE)?)?;
        signed::unwrap(slot)
    }
}

/// The last `boot_partition` in the sections that apply, or 0 for the first that boots.
fn boot_partition(autoboot: &str, is_trial: bool) -> usize {
    let mut applies = true;
    let mut partition = 0;
    for line in autoboot.lines().map(str::trim) {
        if line.starts_with('[') {
            applies = line == "[all]" || is_trial && line == "[tryboot]";
        } else if let Some(number) = line.strip_prefix("boot_partition=").filter(|_| applies) {
            partition = number.parse().unwrap_or(0);
        }
    }
    partition
}
