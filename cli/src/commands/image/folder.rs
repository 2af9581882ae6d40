//! The folder that `image` writes: `card.img`, `card.reference` and `boot/`.
//!
//! Wherever the writing stops, those of `card.img`, `card.reference` and `boot/bartizan.img` that exist
//! are of one release, and `boot/` is whole if it has `bartizan.img`. A signed release has `boot.img` in
//! that file's place.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bartizan_abi::identity::Identity;
use bartizan_card::data::{self, Data, OldCard};
use bartizan_card::sums::Sums;
use bartizan_card::{CONFIG, Files, SUMS, disk, enrol, signed};
use bartizan_files::{PRIVATE, create_folder, read_start};
use bartizan_pack::card::{BOOT_IMAGE, CONFIG_HEADING, IDENTITY};
use bartizan_pack::{Image, System};
use bartizan_parts::Sources;
use bartizan_process::progress;

use crate::output::{Kind, Outputs, Target};

const REMEDY: &str = "choose another folder with --output";
const BOOT: &str = "boot";
const REFERENCE: &str = "card.reference";

/// A folder in which nothing would be lost by writing a card.
pub struct Folder {
    path: PathBuf,
    outputs: Outputs,
    card: Target,
    data: Option<Data>,
    reference: Option<Target>,
    /// The files of `boot/`, by name.
    boot: BTreeMap<String, Target>,
}

impl Folder {
    /// Refuses `path` unless it can take a card of `system`, with `disk` as its third partition.
    pub fn claim(
        path: &Path,
        outputs: Outputs,
        system: &System,
        sources: &Sources,
        disk: Option<File>,
    ) -> Result<Self> {
        let card_path = path.join("card.img");
        let old = OldCard::at(&card_path)?;
        let is_ours = old.is_some();
        let card = outputs.claim(&card_path, Kind::Judged { is_ours }, REMEDY)?;
        let reference = outputs.claim_reference(system, &path.join(REFERENCE), REMEDY)?;

        let mut names = vec![CONFIG, BOOT_IMAGE, SUMS];
        names.extend(system.tree_name());
        names.extend(system.monitors().next().map(|_| IDENTITY));
        names.extend(sources.boot_loader_names(system));
        if system.release().is_some() {
            names = [&signed::NAMES[..], &[SUMS]].concat();
        }
        let boot = claim_boot(&path.join(BOOT), &names, &outputs)?;

        let context = || format!("cannot replace {}", card_path.display());
        if let Some(old) = old.as_ref().filter(|_| !outputs.may_overwrite()) {
            old.check_edits().with_context(context)?;
        }
        let data = data::choose(old, disk, outputs.may_overwrite()).with_context(context)?;
        Ok(Self {
            path: path.to_owned(),
            outputs,
            card,
            data,
            reference,
            boot,
        })
    }

    /// Writes the card whose first slot holds `files`, among which is `image`, and that has the
    /// identity `enrolled` beside its slots.
    pub fn write(
        mut self,
        system: &System,
        image: &Image,
        files: &Files,
        enrolled: Option<&Identity>,
    ) -> Result<()> {
        let root = system.release().and_then(|release| release.root.as_ref());
        let main = system.release().map_or(BOOT_IMAGE, |_| signed::IMAGE);
        let mut card = disk::write(files)?;
        disk::add_partitions(&mut card, root, self.data.as_ref().map(Data::length))?;
        if let Some(identity) = enrolled {
            enrol::add(&mut card, identity);
        }
        let boot = self.path.join(BOOT);
        create_folder(&boot, 0o777).with_context(|| format!("cannot create {}", boot.display()))?;

        let outputs = &mut self.outputs;
        outputs.withdraw_outdated_reference(&self.path.join(REFERENCE), image);
        outputs.withdraw(&boot.join(SUMS));
        outputs.withdraw(&boot.join(main));
        // They are all private, since `boot/` and the card hold the device's keys.
        let add = |outputs: &mut Outputs, name: &str| {
            outputs.add(&self.boot[name], PRIVATE, &files[name])
        };
        // While there are no checksums, this is what marks `boot/` as ours.
        add(outputs, CONFIG)?;
        let is_placed_apart = |name: &str| [CONFIG, main, SUMS].contains(&name);
        for name in files.keys().filter(|name| !is_placed_apart(name)) {
            add(outputs, name)?;
        }
        let fill = |file: &File| data::write_card(file, &card, root, self.data.as_ref());
        outputs.add_with(&self.card, PRIVATE, fill)?;
        add(outputs, main)?;
        add(outputs, SUMS)?;
        outputs.add_reference(self.reference.as_ref(), image)?;
        self.outputs.commit()?;

        if self.data.is_some_and(|data| data.is_kept()) {
            progress("Kept", "the third partition that the card had");
        }
        progress("Wrote", boot.display());
        for target in [self.card].iter().chain(&self.reference) {
            progress("Wrote", target.path.display());
        }
        Ok(())
    }
}

/// Claims each of `names` in `folder`. A file is ours if the checksums there have it as it is.
fn claim_boot(
    folder: &Path,
    names: &[&str],
    outputs: &Outputs,
) -> Result<BTreeMap<String, Target>> {
    let sums = Sums::load(&folder.join(SUMS));
    let heading = read_start(folder.join(CONFIG), CONFIG_HEADING.len() as u64);
    let has_our_config = heading.is_ok_and(|start| start == CONFIG_HEADING.as_bytes());
    let claim = |&name: &&str| {
        let path = folder.join(name);
        let is_ours = match &sums {
            _ if name == SUMS => sums.is_ok(),
            Ok(Some(sums)) => sums.lists_file(name, &path),
            // The first releases wrote no checksums, and an `image` that was cut short leaves none.
            Ok(None) | Err(_) => has_our_config,
        };
        let target = outputs.claim(&path, Kind::Judged { is_ours }, REMEDY)?;
        Ok((name.to_owned(), target))
    };
    names.iter().map(claim).collect()
}
