//! Leaves enabled only what a domain owns, and lets that work without the rest.

use std::collections::BTreeSet;

use bartizan_abi::image::{Span, fill};
use dtoolkit::Node as _;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::standard::NodeStandard;

use super::blank::Blank;
use super::pins;
use super::properties::{cell, encode, fixed_clock, set};
use super::survey::{self, Entry, Shape};
use crate::board::{BoardDevice, Owner};
use crate::error::{Result, error};
use crate::plan::DomainPlan;
use crate::plan::devices::extent;

/// Returns the statuses that differ between the board and its emulator.
pub(super) fn keep_owned(tree: &mut DeviceTree, plan: &DomainPlan<'_>) -> Result<Vec<Blank>> {
    let domain = plan.domain;
    let mut entries = survey::survey(tree);
    let mut blanks = Vec::new();
    let real = domain.devices.iter().map(|&device| (device, false));
    for (device, stands_in) in real.chain(domain.stand_ins().map(|device| (device, true))) {
        let Some(entry) = entries.iter_mut().find(|it| is_node_of(it, device)) else {
            if stands_in {
                continue;
            }
            let name = &device.name;
            let start = device.registers[0].start;
            return Err(error!("the device tree has no `{name}`, at {start:#x}"));
        };
        entry.enabled = true;
        let node = node(tree, entry);
        set(node, "status", "okay");
        for (name, value) in &device.properties {
            // The tree's own description stands.
            if stands_in || node.property(name).is_none() {
                set(node, name, encode(value));
            }
        }
        pins::reserve(node, plan.hardware.board, domain, device);
        if let Some(alias) = &device.alias {
            set(aliases(tree), alias, entry.path.as_str());
        }
        if stands_in {
            blanks.push(Blank::new(fill::FAIL_IF_REAL, &entry.path, "status"));
        } else if device.qemu.absent {
            blanks.push(Blank::new(fill::FAIL_IF_EMULATED, &entry.path, "status"));
        }
    }

    for device in &domain.devices {
        limit_bus(tree, &entries, device)?;
        if device.owner == Some(Owner::Pins)
            && let Some(controller) = entries.iter().position(|it| is_node_of(it, device))
        {
            pins::disable_foreign(tree, &mut entries, controller, domain);
        }
    }

    let owner = |entry: &Entry| {
        let holds = |device: &BoardDevice, span: &Span| {
            // A bus that is mapped comes with the others in its page.
            let page = device.shared.iter().flat_map(|_| extent(domain, device));
            let mut own = device.registers.iter().copied().chain(page);
            own.any(|own| own.contains(*span))
        };
        let all = |device: &&BoardDevice| entry.registers.iter().all(|span| holds(device, span));
        let mut devices = domain.all_devices();
        devices.find(all).filter(|_| !entry.registers.is_empty())
    };
    let owners: Vec<_> = entries.iter().map(owner).collect();
    let usable = usable(tree, &entries, &owners);
    for (index, entry) in entries.iter().enumerate() {
        if !usable[index] && entry.parent.is_none_or(|parent| usable[parent]) {
            set(node(tree, entry), "status", "disabled");
        }
        if let Some(device) = owners[index].filter(|_| usable[index]) {
            let lacking = entry.needs.iter().filter(|(_, it)| !usable[*it]);
            for property in BTreeSet::from_iter(lacking.map(|(property, _)| property)) {
                do_without(tree, entry, device, property)?;
            }
        }
    }
    Ok(blanks)
}

/// The node `/aliases`, which is added if there is none.
pub(super) fn aliases(tree: &mut DeviceTree) -> &mut DeviceTreeNode {
    if tree.root.child("aliases").is_none() {
        (tree.root).add_child(DeviceTreeNode::new_unchecked("aliases"));
    }
    tree.root.child_mut("aliases").expect("it was just added")
}

/// Tells Linux how far `device` reaches, if the board asks for that.
fn limit_bus(tree: &mut DeviceTree, entries: &[Entry], device: &BoardDevice) -> Result<()> {
    let dma = device.dma.as_ref().filter(|dma| dma.sets_ranges);
    let Some(limit) = dma.and_then(|dma| dma.limit) else {
        return Ok(());
    };
    let entry = entries.iter().find(|entry| is_node_of(entry, device));
    let bus = entry.and_then(|entry| entry.parent).ok_or_else(|| {
        let name = &device.name;
        error!("the device tree has `{name}` on no bus whose `dma-ranges` could be set")
    })?;
    let bus = &entries[bus];
    let outer = match bus.parent {
        Some(parent) => Shape::of(node(tree, &entries[parent])),
        None => Shape::of(&tree.root),
    };
    let bus = node(tree, bus);
    let own = Shape::of(bus);
    // Address zero on either side, and then the size.
    let mut ranges = vec![0; 4 * (own.address + outer.address)];
    ranges.extend(&u128::from(limit).to_be_bytes()[16 - 4 * own.size..]);
    set(bus, "dma-ranges", ranges);
    Ok(())
}

fn is_node_of(entry: &Entry, device: &BoardDevice) -> bool {
    (entry.registers.first()).is_some_and(|it| it.start == device.registers[0].start)
}

/// Which nodes Linux can drive: owned devices, and those without registers that lack nothing.
fn usable(tree: &mut DeviceTree, entries: &[Entry], owners: &[Option<&BoardDevice>]) -> Vec<bool> {
    let gic = cell(&tree.root, "interrupt-parent");
    let mut usable = Vec::new();
    for (entry, owner) in entries.iter().zip(owners) {
        let node = &*node(tree, entry);
        let is_replaced = gic.is_some() && cell(node, "phandle") == gic;
        let is_hidden = node.is_compatible("arm,cortex-a72-pmu");
        let is_reachable = entry.registers.is_empty() || owner.is_some() || is_replaced;
        usable.push(entry.enabled && is_reachable && !is_hidden);
    }
    loop {
        let falls = |&index: &usize| {
            let entry: &Entry = &entries[index];
            let needs = entry.needs.iter().map(|(_, provider)| *provider);
            let mut needs = needs
                .filter(|_| owners[index].is_none())
                .chain(entry.parent);
            usable[index] && needs.any(|other| !usable[other])
        };
        match (0..entries.len()).find(falls) {
            Some(index) => usable[index] = false,
            None => return usable,
        }
    }
}

/// Cuts an owned device's tie to something that the domain lacks. Its pins, power and clock are
/// then as the boot loader left them.
fn do_without(
    tree: &mut DeviceTree,
    entry: &Entry,
    device: &BoardDevice,
    property: &str,
) -> Result<()> {
    match (property, device.clock) {
        ("clocks", Some(hertz)) => {
            let phandle = survey::free_phandle(tree)?;
            let clock = fixed_clock(node(tree, entry), hertz, phandle);
            tree.root.add_child(clock);
        }
        _ => drop(node(tree, entry).remove_property(property)),
    }
    if property == "pinctrl-0" {
        node(tree, entry).remove_property("pinctrl-names");
    }
    Ok(())
}

fn node<'a>(tree: &'a mut DeviceTree, entry: &Entry) -> &'a mut DeviceTreeNode {
    let node = tree.find_node_mut(&entry.path);
    node.expect("no node is removed between the survey and here")
}
