//! Does for QEMU what a Raspberry Pi's firmware does for the board, since QEMU runs no firmware:
//! takes the files that `config.txt` names out of a card, and completes the device tree.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_card::{CONFIG, disk};
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::standard::NodeStandard;
use dtoolkit::{Node, Property};

use crate::network::MAC;

/// QEMU deletes the nodes of these devices, which it lacks, and warns about each.
const LACKING: [&str; 4] = [
    "brcm,bcm2711-genet-v5",
    "brcm,bcm2711-pcie",
    "brcm,bcm2711-rng200",
    "brcm,bcm2711-thermal",
];

/// Puts the files that `card` boots in `folder`, and returns the arguments that load them.
pub fn load(card: &[u8], folder: &Path) -> Result<Vec<OsString>> {
    let files = disk::read(card, 0)?;
    let file = |name: &str| (files.get(name)).with_context(|| format!("the card has no {name}"));
    let config = str::from_utf8(file(CONFIG)?)?;

    let mut arguments = Vec::new();
    for (setting, flag) in [
        ("kernel=", "-kernel"),
        ("device_tree=", "-dtb"),
        ("initramfs ", "-initrd"),
    ] {
        let value = config.lines().find_map(|line| line.strip_prefix(setting));
        let Some(name) = value.and_then(|value| value.split(' ').next()) else {
            continue;
        };
        let path = folder.join(&flag[1..]);
        match flag {
            "-dtb" => fs::write(&path, complete(file(name)?)?),
            _ => fs::write(&path, file(name)?),
        }
        .with_context(|| format!("cannot write {}", path.display()))?;
        arguments.extend([flag.into(), path.into()]);
    }
    Ok(arguments)
}

/// Adds a fresh seed and the Ethernet address. QEMU adds the memory and the identity's place.
fn complete(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut tree = DeviceTree::from_fdt(&Fdt::new(bytes)?);
    disown_lacking(&mut tree.root);

    let seed: [u8; 64] = bartizan_keys::random()?;
    let chosen = tree.root.remove_child("chosen");
    let mut chosen = chosen.unwrap_or_else(|| DeviceTreeNode::new_unchecked("chosen"));
    chosen.add_property(DeviceTreeProperty::new_unchecked("rng-seed", seed));
    tree.root.add_child(chosen);

    let alias = tree
        .find_node("/aliases")
        .and_then(|a| a.property("ethernet0"));
    let path = alias.and_then(|alias| alias.value_as::<String>().ok());
    if let Some(ethernet) = path.and_then(|path| tree.find_node_mut(&path)) {
        ethernet.add_property(DeviceTreeProperty::new_unchecked("local-mac-address", MAC));
    }
    Ok(tree.to_dtb())
}

/// A node that names no device is one that QEMU keeps, with the Ethernet address in it.
fn disown_lacking(node: &mut DeviceTreeNode) {
    if LACKING.iter().any(|device| node.is_compatible(device)) {
        node.remove_property("compatible");
    }
    node.children_mut().for_each(disown_lacking);
}
