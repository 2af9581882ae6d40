//! The `config.txt` by which a Raspberry Pi's firmware boots a system.

use crate::board::Board;
use crate::model::Model;
use crate::plan::pins;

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

/// The text of `config.txt`, if the system boots from a card. A release does on any board.
pub(crate) fn config_txt(model: &Model) -> Option<String> {
    let board = model.hardware.board;
    let release = board.release.as_ref().filter(|_| model.release.is_some());
    let card = board.card.as_ref();
    if card.is_none() && release.is_none() {
        return None;
    }
    let mut lines = vec![CONFIG_HEADING.to_owned()];
    lines.extend(
        card.iter()
            .flat_map(|it| it.config.iter().chain(&it.defaults))
            .cloned(),
    );
    lines.extend(release.iter().flat_map(|it| &it.config).cloned());
    lines.push(format!("kernel={BOOT_IMAGE}"));
    lines.push(format!("kernel_address={:#x}", board.firmware.address));
    lines.extend(tree_name(board).map(|tree| format!("device_tree={tree}")));
    // A release's identity lies beside the slots.
    if model.has_monitor() && release.is_none() {
        lines.push(format!("initramfs {IDENTITY} followkernel"));
    }
    let devices = model.domains.iter().flat_map(|domain| &domain.devices);
    lines.extend(devices.flat_map(|device| &device.config).cloned());
    if card.is_some() {
        lines.extend(model.domains.iter().flat_map(pins::config_lines));
    }
    // Last, so that a conditional section among them governs nothing else.
    lines.extend(model.boot_loader.config.iter().cloned());
    Some(lines.join("\n") + "\n")
}
