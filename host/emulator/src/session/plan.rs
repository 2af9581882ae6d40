//! Everything that a session does before it starts a process.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bartizan_initramfs::Initramfs;
use bartizan_keys::device_files::DeviceFiles;
use bartizan_pack::{Image, System};

use super::board::Board;
use super::options::Options;
use super::{arguments, files};
use crate::network::{Network, Nic};
use crate::qemu::Qemu;

/// How to start QEMU and the proxy, whose files are ready.
pub(super) struct Plan {
    pub qemu_arguments: Vec<OsString>,
    /// Only a release has one.
    pub board: Option<Board>,
    pub network: Option<Network>,
    pub keys: Option<DeviceFiles>,
    pub proxy_arguments: Vec<OsString>,
}

/// Packs `system`, with the drivers that `options` call for.
pub(super) fn pack(system: &mut System, options: &Options) -> Result<Image> {
    let mut sources = options.sources.clone();
    if options.disk.is_some() {
        // Linux finds a card in the background, so a command could come before it.
        let (owned, drivers, awaited) = match system.board().card {
            Some(_) => ("sd", &["ext4"][..], Some("/dev/mmcblk0")),
            None => ("pci", &["virtio_blk", "ext4"][..], None),
        };
        ensure!(
            system.qemu_disk_device().is_some(),
            "a disk needs a domain that has `{owned}` in its `devices`"
        );
        sources
            .edits
            .push(Arc::new(move |initramfs: &mut Initramfs| {
                initramfs
                    .load
                    .extend(drivers.iter().map(|&name| name.into()));
                initramfs.disk = awaited.map(String::from);
            }));
    }
    sources.pack(system)
}

impl Plan {
    /// Plans a boot of `image`, and writes its files in the empty `folder`.
    pub fn new(
        qemu: &Qemu,
        system: &System,
        image: &Image,
        folder: &Path,
        options: &Options,
    ) -> Result<Self> {
        let keys = files::keys(system, folder, options)?;
        let identity = keys.as_ref().map(|keys| keys.identity.as_path());
        let media = files::media(system, image, identity, folder, options)?;
        let reference = files::reference(image, folder, options)?;
        let network = network(system, folder, options)?;

        let board =
            (media.release.as_deref()).map(|card| Board::new(qemu, system, card, folder, options));
        Ok(Self {
            board: board.transpose()?,
            qemu_arguments: arguments::qemu(
                system,
                image,
                media,
                network.as_ref(),
                folder,
                options,
            )?,
            network,
            keys,
            proxy_arguments: arguments::proxy(system, reference.as_deref(), folder, options),
        })
    }
}

/// The network, if a domain has a network device. It is gated if there is a monitor to open the gate,
/// and that has no proxy elsewhere.
fn network(system: &System, folder: &Path, options: &Options) -> Result<Option<Network>> {
    let Some(card) = system.qemu_network_device() else {
        return Ok(None);
    };
    let mut uplink = options.network.clone();
    if card.starts_with("usb-") {
        uplink.nic = Nic::Usb;
    }
    uplink.gated = system.monitors().next().is_some() && !options.has_own_proxy()?;
    let proxy = if uplink.gated || !uplink.host_ports.is_empty() {
        options
            .sources
            .program("bartizan-proxy", "bartizan-proxy")?
    } else {
        PathBuf::new()
    };
    Network::new(folder, &proxy, uplink).map(Some)
}
