//! Reads the top-level keys that are for the board's boot loader.

use dtoolkit::fdt::Fdt;
use dtoolkit::model::DeviceTree;

use super::document::{Document, Entry};
use super::files::file;
use crate::board::{Board, Card};
use crate::error::{Result, error};
use crate::model::BootLoader;

/// The firmware drops the rest of a longer line.
const MAX_LINE: usize = 98;
/// Settings that choose what is loaded, and where, or that change how much RAM there is.
const LOADING: &[&str] = &[
    "arm_control",
    "armstub",
    "auto_initramfs",
    "boot_ramdisk",
    "device_tree",
    "device_tree_address",
    "device_tree_end",
    "fixup_file",
    "gpu_mem_1024",
    "initramfs",
    "kernel",
    "kernel_address",
    "kernel_old",
    "os_prefix",
    "ramfsaddr",
    "ramfsfile",
    "start_cd",
    "start_db",
    "start_debug",
    "start_file",
    "start_x",
    "total_mem",
    "upstream_kernel",
];
/// Settings that have the firmware change its device tree, by their short and long names.
const TREE_CHANGES: &[&str] = &[
    "dtoverlay",
    "dtparam",
    "device_tree_overlay",
    "device_tree_param",
    "device_tree_params",
];

/// Reads `device_tree`, `overlays` and `config_txt`, which only some boards take.
pub(crate) fn boot_loader(document: &Document<'_>, board: &Board) -> Result<BootLoader> {
    let top = document.top();
    let tree = |entry: &Entry<'_>| {
        let name = entry.text()?;
        let read = || match board.tree {
            Some(_) => device_tree(&file(document.source, entry)?)
                .map_err(|error| error.context(format!("cannot use {name}"))),
            None => Err(error!("{}'s device trees are generated", board.name)),
        };
        Ok(entry.locate(read().map_err(|error| error.at(&entry.place))?))
    };
    let line = |item: &Entry<'_>| {
        let card = board.card.as_ref();
        let card = card.ok_or_else(|| error!("{} has no config.txt", board.name))?;
        config_line(card, item.text()?).map_err(|error| error.at(&item.place))
    };
    let own = top.optional("device_tree", tree)?;
    let overlays = top.optional("overlays", |list| list.items().iter().map(tree).collect())?;
    let config = top.optional("config_txt", |list| list.items().iter().map(line).collect())?;
    Ok(BootLoader {
        device_tree: own,
        overlays: overlays.unwrap_or_default(),
        config: config.unwrap_or_default(),
    })
}

/// Reads a flattened tree or overlay.
pub(crate) fn device_tree(bytes: &[u8]) -> Result<DeviceTree> {
    let tree = Fdt::new(bytes).map_err(|cause| {
        error!("it is not a compiled device tree: {cause}")
            .help("`dtc -@ -o FILE.dtb FILE.dts` compiles one")
    })?;
    Ok(DeviceTree::from_fdt(&tree))
}

/// Checks one of the user's own lines for `config.txt`.
fn config_line(card: &Card, text: &str) -> Result<String> {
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
    if name == "include" {
        return Err(
            error!("`include` would bring in settings that nothing checks")
                .help("list that file's lines in `config_txt`"),
        );
    }
    if TREE_CHANGES.contains(&name.as_str()) {
        return Err(error!("`{name}` would change a tree that Linux never sees")
            .help("list compiled overlays in `overlays`"));
    }
    Ok(text.to_owned())
}

/// The name of the setting on a `line` of `config.txt`.
fn setting(line: &str) -> String {
    let name = line.split(['=', ' ', ':']).next().unwrap_or_default();
    name.to_ascii_lowercase()
}
