//! Whether the files of a slot are a whole release, and whether two slots have the same one.
//!
//! A slot holds the checksums of its own files. The first cards had none, so an update of such a card
//! records the checksums of the release that it makes the spare. Failing both, only the form of the
//! files can be checked.

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::image::{Header, MAGIC, TRAILER};
use bartizan_pack::card::{BOOT_IMAGE, IDENTITY};
use dtoolkit::fdt::Fdt;
use zerocopy::FromBytes;

use crate::sums::Sums;
use crate::{CONFIG, Files, signed};

/// The checksums of a slot's own files.
pub const SUMS: &str = "bartizan.sha256";
/// The checksums of the other slot's files, if that has none.
const PREVIOUS_SUMS: &str = "previous.sha256";
/// A user may change these on the card itself, so only their form counts.
const EDITABLE: [&str; 2] = [CONFIG, IDENTITY];

/// How far a slot is known to be whole.
#[derive(PartialEq, Eq)]
pub enum Checked {
    /// Every file matches its checksum.
    Checksums,
    /// The release has no checksums, and its files are well formed.
    FormOnly,
}

fn sums(files: &Files) -> Vec<u8> {
    Sums::of(files.iter().map(|(name, bytes)| (&**name, &**bytes))).encode()
}

/// Adds the checksums of `files` to them.
pub fn add_sums(files: &mut Files) {
    files.insert(SUMS.to_owned(), sums(files));
}

/// Adds the checksums of the `previous` release, if it has none of its own.
pub fn vouch_for(files: &mut Files, previous: &Files) {
    if !previous.contains_key(SUMS) {
        files.insert(PREVIOUS_SUMS.to_owned(), sums(previous));
    }
}

/// Whether a whole `slot` has the release in `files`, whatever else has been put beside it.
pub fn is_in(files: &Files, slot: &Files) -> bool {
    let is_there = |name: &String| files.get(name) == slot.get(name);
    let mut own = (files.keys()).filter(|name| ![SUMS, PREVIOUS_SUMS].contains(&name.as_str()));
    let has_same_sums = files
        .get(SUMS)
        .is_some_and(|sums| slot.get(SUMS) == Some(sums));
    has_same_sums || own.all(is_there)
}

/// Refuses `files` unless they are a whole release. `other` is the other slot, if it can be read.
pub fn verify(files: &Files, other: Option<&Files>) -> Result<Checked> {
    let is_signed = files.contains_key(signed::IMAGE);
    if is_signed {
        signed::unwrap(files)?;
    } else {
        check_form(files)?;
    }
    let Some(sums) = files.get(SUMS).or_else(|| other?.get(PREVIOUS_SUMS)) else {
        return Ok(Checked::FormOnly);
    };
    let sums = Sums::decode(sums).context("its checksums are unusable")?;
    ensure!(
        sums.names()
            .any(|name| name == if is_signed { signed::IMAGE } else { BOOT_IMAGE }),
        "its checksums are cut short"
    );
    for name in sums.names().filter(|name| !EDITABLE.contains(name)) {
        ensure!(
            sums.lists(name, file(files, name)?),
            "its {} is not what was written",
            name.escape_debug()
        );
    }
    Ok(Checked::Checksums)
}

/// The files that a user has edited in a whole `slot`, or added to it. Those with a leading dot are
/// a desktop's litter. Without checksums there is no telling.
pub fn edits(slot: &Files) -> Vec<&str> {
    let sums = slot.get(SUMS).filter(|_| verify(slot, None).is_ok());
    let Some(Ok(sums)) = sums.map(|sums| Sums::decode(sums)) else {
        return Vec::new();
    };
    let changed = slot.iter().filter(|(name, bytes)| !sums.lists(name, bytes));
    changed
        .map(|(name, _)| name.as_str())
        .filter(|name| ![SUMS, PREVIOUS_SUMS].contains(name) && !name.starts_with('.'))
        .collect()
}

/// Refuses to do without a file that [`edits`] has named.
pub fn refuse_edit(name: Option<&str>) -> Result<()> {
    let Some(name) = name else {
        return Ok(());
    };
    let advice = match name {
        CONFIG => "put the change in the system file's `config_txt`",
        _ => "copy it elsewhere",
    };
    bail!(
        "its {} was edited or added on the card, and would be lost; {advice}, and pass --overwrite",
        name.escape_debug()
    )
}

fn file<'a>(files: &'a Files, name: &str) -> Result<&'a [u8]> {
    let missing = || format!("it has no {}", name.escape_debug());
    Ok(files.get(name).with_context(missing)?)
}

/// Checks each file that `config.txt` has the boot loader load, and that there is a boot loader.
fn check_form(files: &Files) -> Result<()> {
    let config = String::from_utf8_lossy(file(files, CONFIG)?);
    let setting = |name: &str| config.lines().find_map(|line| line.strip_prefix(name));
    let tree = setting("device_tree=").filter(|_| setting("kernel=") == Some(BOOT_IMAGE));
    let tree = tree.with_context(|| format!("its {CONFIG} is damaged"))?;
    ensure!(
        is_boot_image(file(files, BOOT_IMAGE)?),
        "its {BOOT_IMAGE} is damaged"
    );
    ensure!(
        Fdt::new(file(files, tree)?).is_ok(),
        "its device tree is damaged"
    );
    if setting("initramfs ").is_some() {
        Identity::decode(file(files, IDENTITY)?).context("its identity is unusable")?;
    }
    let is_boot_loader =
        |(name, bytes): (&String, &Vec<u8>)| name.ends_with(".elf") && !bytes.is_empty();
    ensure!(files.iter().any(is_boot_loader), "it has no boot loader");
    Ok(())
}

/// Whether `image` has its header, its whole length, its system and its trailer.
fn is_boot_image(image: &[u8]) -> bool {
    let Ok((header, _)) = Header::read_from_prefix(image) else {
        return false;
    };
    let system = image.get(header.footprint as usize..);
    header.magic == MAGIC
        && header.size == image.len() as u64
        && system.is_some_and(|system| system.starts_with(&MAGIC))
        && image.ends_with(&TRAILER)
}
