//! Does for QEMU what a Raspberry Pi's firmware does for the board, since QEMU runs no firmware:
//! takes the files that `config.txt` names out of a card, and completes the device tree.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_card::{CONFIG, Files, disk};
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

/// What the boot loader says of how it chose a slot.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub partition: usize,
    pub is_trial: bool,
}

/// Puts the files that `card` boots in `folder`, and returns the arguments that load them.
pub fn load(card: &[u8], folder: &Path) -> Result<Vec<OsString>> {
    load_files(&disk::read(card, 0)?, None, None, folder)
}

/// Likewise for one slot's `files`, on a board that has a `tree` of its own unless they bring one.
pub(crate) fn load_files(
    files: &Files,
    tree: Option<&[u8]>,
    choice: Option<Choice>,
    folder: &Path,
) -> Result<Vec<OsString>> {
    let file = |name: &str| (files.get(name)).with_context(|| format!("the card has no {name}"));
    let config = str::from_utf8(file(CONFIG)?)?;

    let mut arguments = Vec::new();
    for (setting, flag) in [
        ("kernel=", "-kernel"),
        ("device_tree=", "-dtb"),
        ("initramfs ", "-initrd"),
    ] {
        let value = config.lines().find_map(|line| line.strip_prefix(setting));
        let named = value.and_then(|value| value.split(' ').next());
        let named = named.map(file).transpose()?.map(Vec::as_slice);
        let Some(bytes) = named.or(tree.filter(|_| flag == "-dtb")) else {
            continue;
        };
        let path = folder.join(&flag[1..]);
        match flag {
            "-dtb" => fs::write(&path, complete(bytes, choice)?),
            _ => fs::write(&path, bytes),
        }
        .with_context(|| format!("cannot write {}", path.display()))?;
        arguments.extend([flag.into(), path.into()]);
    }
    Ok(arguments)
}

/// Adds a fresh seed, the choice of slot and the Ethernet address. QEMU adds the memory and the identity's place.
fn complete(bytes: &[u8], choice: Option<Choice>) -> Result<Vec<u8>> {
    let mut tree = DeviceTree::from_fdt(&Fdt::new(bytes)?);
    disown_lacking(&mut tree.root);

    let seed: [u8; 64] = bartizan_keys::random()?;
    let chosen = tree.root.remove_child("chosen");
    let mut chosen = chosen.unwrap_or_else(|| DeviceTreeNode::new_unchecked("chosen"));
    chosen.add_property(DeviceTreeProperty::new_unchecked("rng-seed", seed));
    if let Some(Choice {
        partition,
        is_trial,
    }) = choice
    {
        let mut node = DeviceTreeNode::new_unchecked("bootloader");
        for (name, value) in [
            ("partition", partition as u32),
            ("tryboot", is_trial.into()),
        ] {
            node.add_property(DeviceTreeProperty::new_unchecked(name, value.to_be_bytes()));
        }
        chosen.add_child(node);
    }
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
