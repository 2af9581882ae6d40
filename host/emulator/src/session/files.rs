//! The files in a session's private folder: what QEMU loads, the keys, and the reference values.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_card::{contents, disk};
use bartizan_keys::device_files::{self, DeviceFiles};
use bartizan_pack::{Image, System};

use super::disks::Drive;
use super::options::Options;
use crate::raspi_firmware;

/// In a session's folder, the image's reference values.
pub const REFERENCE: &str = "image.reference";
/// Likewise the proxy's token, if it has [administration](Options::admin).
pub const TOKEN: &str = "token";
/// Likewise the socket of QEMU's gdb stub.
pub(super) const DEBUG_SOCKET: &str = "gdb";

/// The device's keys: those that were given, or throw-away ones if a monitor needs any.
pub(super) fn keys(
    system: &System,
    folder: &Path,
    options: &Options,
) -> Result<Option<DeviceFiles>> {
    if options.device.is_some() || system.monitors().next().is_none() {
        return Ok(options.device.clone());
    }
    device_files::generate(folder, system.trust().fleet_key()?).map(Some)
}

/// What QEMU is given to boot from, and to keep data on.
pub(super) struct Media {
    /// The arguments with which it loads what the board's boot loader would.
    pub load: Vec<OsString>,
    pub drive: Option<Drive>,
}

/// Writes the files for those.
pub(super) fn media(
    system: &System,
    image: &Image,
    identity: Option<&Path>,
    folder: &Path,
    options: &Options,
) -> Result<Media> {
    let disk = options.disk.as_deref();
    if system.board().card.is_some() {
        let card = card(system, image, identity, options)?;
        let load = raspi_firmware::load(&card, folder)?;
        let drive = match &options.card {
            _ if system.qemu_disk_device().is_none() => None,
            Some(path) => {
                ensure!(disk.is_none(), "a card that is given has its own disk");
                Some(Drive::card([&**path], folder)?)
            }
            None => Some(Drive::new_card(card, disk, folder)?),
        };
        return Ok(Media { load, drive });
    }
    let path = folder.join("image");
    image.write(&path)?;
    let mut load = vec!["-kernel".into(), path.into()];
    if let Some(identity) = identity {
        load.extend(["-initrd".into(), identity.into()]);
    }
    let drive = disk.map(Drive::raw).transpose()?;
    Ok(Media { load, drive })
}

fn card(
    system: &System,
    image: &Image,
    identity: Option<&Path>,
    options: &Options,
) -> Result<Vec<u8>> {
    if let Some(path) = &options.card {
        return bartizan_parts::read(path);
    }
    let boot_loader = options.sources.boot_loader_files(system)?;
    let identity = identity.map(contents::read_identity).transpose()?;
    disk::write(&contents::files(system, image, boot_loader, identity)?)
}

/// Writes the reference values and returns their path, if the proxy is to attest the device.
pub(super) fn reference(
    image: &Image,
    folder: &Path,
    options: &Options,
) -> Result<Option<PathBuf>> {
    let Some(reference) = image.reference().filter(|_| !options.unattested) else {
        return Ok(None);
    };
    let path = folder.join(REFERENCE);
    fs::write(&path, reference.encode())
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(Some(path))
}
