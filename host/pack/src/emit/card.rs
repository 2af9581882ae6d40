//! The `config.txt` by which a Raspberry Pi's firmware boots a system.

use crate::board::Card;
use crate::error::{Result, error};
use crate::system::System;

/// The boot image's name on a card.
pub const BOOT_IMAGE: &str = "bartizan.img";
/// The identity file's name on a card.
pub const IDENTITY: &str = "device.id";
/// The first line of `config.txt`.
pub const CONFIG_HEADING: &str = "# Written by Bartizan, from the system file.";

/// The firmware drops the rest of a longer line.
const MAX_LINE: usize = 98;
/// Settings that choose what is loaded, and where, or that change how much RAM there is.
const LOADING: &[&str] = &[
    "armstub",
    "auto_initramfs",
    "device_tree",
    "gpu_mem_1024",
    "initramfs",
    "kernel",
    "kernel_address",
    "kernel_old",
    "os_prefix",
    "ramfsaddr",
    "ramfsfile",
];

impl System {
    /// The name of the board's device tree on a card.
    pub fn tree_name(&self) -> Option<&'static str> {
        self.board().tree.as_ref()?.file.rsplit('/').next()
    }

    /// The text of `config.txt`, if the board boots from a card.
    pub fn config_txt(&self) -> Option<String> {
        let (board, tree) = (self.board(), self.tree_name()?);
        let mut lines = vec![CONFIG_HEADING.to_owned()];
        lines.extend(board.card.as_ref()?.config.iter().cloned());
        lines.push(format!("kernel={BOOT_IMAGE}"));
        lines.push(format!("kernel_address={:#x}", board.firmware.address));
        lines.push(format!("device_tree={tree}"));
        if self.monitors().next().is_some() {
            lines.push(format!("initramfs {IDENTITY} followkernel"));
        }
        let devices = self.domains.iter().flat_map(|domain| &domain.devices);
        lines.extend(devices.flat_map(|device| &device.config).cloned());
        // Last, so that a conditional section among them governs nothing else.
        lines.extend(self.boot_loader.config.iter().cloned());
        Some(lines.join("\n") + "\n")
    }
}

/// Checks one of the user's own lines.
pub(crate) fn line(card: &Card, text: &str) -> Result<String> {
    let text = text.trim();
    let name = setting(text);
    if text.len() > MAX_LINE || text.contains(|c: char| !c.is_ascii() || c.is_control()) {
        return Err(error!(
            "a line of config.txt has at most {MAX_LINE} printable ASCII characters"
        ));
    }
    if LOADING.contains(&name.as_str()) || card.config.iter().any(|own| setting(own) == name) {
        return Err(error!(
            "the hypervisor depends on `{name}`, so it cannot be changed"
        ));
    }
    if ["dtoverlay", "dtparam"].contains(&name.as_str()) {
        return Err(error!("`{name}` would change a tree that Linux never sees")
            .help("list compiled overlays in `overlays`"));
    }
    Ok(text.to_owned())
}

fn setting(line: &str) -> String {
    let name = line.split(['=', ' ']).next().unwrap_or_default();
    name.to_ascii_lowercase()
}
