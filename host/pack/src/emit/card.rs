//! The `config.txt` by which a Raspberry Pi's firmware boots a system.

use crate::board::Board;
use crate::model::Model;

/// The boot image's name on a card.
pub const BOOT_IMAGE: &str = "bartizan.img";
/// The identity file's name on a card.
pub const IDENTITY: &str = "device.id";
/// The first line of `config.txt`.
pub const CONFIG_HEADING: &str = "# Written by Bartizan, from the system file.";

/// The name of the board's device tree on a card.
pub(crate) fn tree_name(board: &Board) -> Option<&str> {
    board.tree.as_ref()?.file.rsplit('/').next()
}

/// The text of `config.txt`, if the board boots from a card.
pub(crate) fn config_txt(model: &Model) -> Option<String> {
    let board = model.hardware.board;
    let tree = tree_name(board)?;
    let mut lines = vec![CONFIG_HEADING.to_owned()];
    let card = board.card.as_ref()?;
    lines.extend(card.config.iter().chain(&card.defaults).cloned());
    lines.push(format!("kernel={BOOT_IMAGE}"));
    lines.push(format!("kernel_address={:#x}", board.firmware.address));
    lines.push(format!("device_tree={tree}"));
    if model.has_monitor() {
        lines.push(format!("initramfs {IDENTITY} followkernel"));
    }
    let devices = model.domains.iter().flat_map(|domain| &domain.devices);
    lines.extend(devices.flat_map(|device| &device.config).cloned());
    // Last, so that a conditional section among them governs nothing else.
    lines.extend(model.boot_loader.config.iter().cloned());
    Some(lines.join("\n") + "\n")
}
