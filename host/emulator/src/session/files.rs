//! The files in a session's private folder: what QEMU loads, the keys, and the reference values.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::card::BOOTING;
use bartizan_abi::identity::Identity;
use bartizan_card::{contents, disk, enrol};
use bartizan_keys::device_files::{self, DeviceFiles};
use bartizan_pack::{Image, System};

use super::disks::{self, Drive};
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
    /// A release's card, as far as the end of its slots at least. Its board loads it at each boot.
    pub release: Option<PathBuf>,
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
    if system.config_txt().is_some() {
        return card_media(system, image, identity, folder, options);
    }
    ensure!(
        options.card.is_none(),
        "{} boots a card only if the system has a [release]",
        system.board().name
    );
    let path = folder.join("image");
    image.write(&path)?;
    let mut load = vec!["-kernel".into(), path.into()];
    if let Some(identity) = identity {
        load.extend(["-initrd".into(), identity.into()]);
    }
    let drive = disk.map(Drive::raw).transpose()?;
    Ok(Media {
        load,
        drive,
        release: None,
    })
}

fn card_media(
    system: &System,
    image: &Image,
    identity: Option<&Path>,
    folder: &Path,
    options: &Options,
) -> Result<Media> {
    let disk = options.disk.as_deref();
    let release = system.release();
    let card = match &options.card {
        Some(path) => {
            ensure!(disk.is_none(), "a card that is given has its own disk");
            disk::table_of(path).with_context(|| format!("cannot use {}", path.display()))?;
            path.clone()
        }
        None => {
            let identity = identity.map(contents::read_identity).transpose()?;
            let mut card = disk::write(&contents::files(
                system,
                image,
                &options.sources,
                identity.clone(),
            )?)?;
            if let Some(file) = identity.filter(|_| release.is_some()) {
                enrol::add(&mut card, &Identity::decode(&file)?);
            }
            disks::new_card(card, release.and_then(|it| it.root.as_ref()), disk, folder)?
        }
    };
    let is_read = system.board().card.is_some() && system.qemu_disk_device().is_some();
    let drive = is_read.then(|| Drive::card([&*card].into_iter().chain(disk), folder));
    let load = match release {
        Some(_) => Vec::new(),
        None => raspi_firmware::load_files(&disk::read_file(&card, BOOTING)?, None, None, folder)?,
    };
    Ok(Media {
        load,
        drive: drive.transpose()?,
        release: release.map(|_| card),
    })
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
