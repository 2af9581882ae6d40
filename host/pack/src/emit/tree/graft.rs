//! Derives Linux's device tree from the one that a board's vendor, or the user, wrote.
//!
//! That tree knows how the board is wired. The generated one knows what the domain is: its cores,
//! memory and emulated devices. Linux gets the first with the second grafted on, and with every
//! device that it does not own turned off.

use bartizan_abi::image::{Span, fill};
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::standard::{NodeStandard, Status};
use dtoolkit::{Node as _, Property as _};

use super::blank::Blank;
use super::board_tree::BoardTree;
use super::properties::{cell, cells, set};
use super::{prune, survey};
use crate::error::{Result, error};
use crate::plan::DomainPlan;

/// The bus that holds the generated nodes, whose addresses and sizes take two cells each.
const EMULATED: &str = "emulated";

/// The tree of the base, and what the hypervisor fills into it besides seeds.
pub(super) fn derive(
    plan: &DomainPlan<'_>,
    board: &BoardTree,
    generated: DeviceTreeNode,
) -> Result<(DeviceTree, Vec<Blank>)> {
    let mut tree = board.tree.clone();
    let ram = plan.placement.guest_ranges();
    let blame = |error| board.blame(error);
    let mut blanks = prune::keep_owned(&mut tree, plan).map_err(blame)?;
    graft(&mut tree, generated, &ram).map_err(blame)?;

    let ethernet = tree
        .find_node("/aliases")
        .and_then(|a| a.property("ethernet0"));
    let ethernet = ethernet.and_then(|path| path.value_as::<String>().ok());
    if let Some(path) = ethernet
        && let Some(node) = tree.find_node_mut(&path)
        && node.status() == Ok(Status::Okay)
    {
        // Linux makes up an address if this is left as it is.
        set(node, "local-mac-address", [0u8; 6]);
        blanks.push(Blank::new(fill::MAC_ADDRESS, &path, "local-mac-address"));
    }
    Ok((tree, blanks))
}

/// Replaces what `tree` says about cores, memory, the GIC, the timer and the console.
fn graft(tree: &mut DeviceTree, mut generated: DeviceTreeNode, ram: &[Span]) -> Result<()> {
    tree.memory_reservations.clear();
    keep_reservations(tree, ram);
    let count = generated
        .remove_child("cpus")
        .map(|cpus| cpus.children().count());
    use_psci(tree, count.unwrap_or(1))?;

    let gic = cell(&tree.root, "interrupt-parent");
    let gic = gic.ok_or_else(|| error!("the device tree has no `interrupt-parent`"))?;
    let clock = survey::free_phandle(tree)?;
    remove_handle(&mut tree.root, gic);
    remove_children(&mut tree.root, |node| {
        let replaced = ["chosen", "memory", "psci", "__overrides__", "__symbols__"];
        replaced.contains(&node.name_without_address()) || node.is_compatible("arm,armv8-timer")
    });
    tree.root.add_child(memory(&tree.root, ram)?);

    let mut bus = DeviceTreeNode::new_unchecked(EMULATED);
    set(&mut bus, "compatible", "simple-bus");
    set(&mut bus, "#address-cells", 2u32);
    set(&mut bus, "#size-cells", 2u32);
    set(&mut bus, "ranges", [0u8; 0]);
    let moved = |path: &DeviceTreeProperty| format!("/{EMULATED}{}", path.value_as().unwrap_or(""));
    for mut node in generated.children().cloned() {
        match node.name_without_address() {
            "memory" => {}
            "aliases" => {
                // Those of real devices already lead to the vendor's nodes.
                let console = node.property("serial0").map(moved);
                set(prune::aliases(tree), "serial0", console.unwrap_or_default());
            }
            "chosen" => {
                let console = node.property("stdout-path").map(moved);
                set(&mut node, "stdout-path", console.unwrap_or_default());
                tree.root.add_child(node);
            }
            "psci" | "timer" => tree.root.add_child(node),
            name => {
                // The generated phandles mean other things here.
                match name {
                    "interrupt-controller" => set(&mut node, "phandle", gic),
                    "apb-pclk" => set(&mut node, "phandle", clock),
                    "serial" => set(&mut node, "clocks", [clock; 2]),
                    _ => {}
                }
                bus.add_child(node);
            }
        }
    }
    tree.root.add_child(bus);
    Ok(())
}

/// Keeps the first `count` cores, and has them started by PSCI rather than from a spin table.
fn use_psci(tree: &mut DeviceTree, count: usize) -> Result<()> {
    let too_few = || error!("the device tree has fewer than {count} cores");
    let cpus = tree.root.child_mut("cpus").ok_or_else(too_few)?;
    cpus.remove_property("enable-method");
    cpus.remove_child("cpu-map");
    let is_core = |node: &DeviceTreeNode| node.name_without_address() == "cpu";
    let number = |node: &DeviceTreeNode| cells(node, "reg").last().map(|&n| n as usize);
    remove_children(cpus, |node| {
        is_core(node) && number(node).is_none_or(|number| number >= count)
    });
    let mut found = 0;
    for core in cpus.children_mut().filter(|node| is_core(node)) {
        core.remove_property("cpu-release-addr");
        set(core, "enable-method", "psci");
        found += 1;
    }
    (found == count).then_some(()).ok_or_else(too_few)
}

/// Drops the reservations that cannot be made in `ram`.
fn keep_reservations(tree: &mut DeviceTree, ram: &[Span]) {
    let Some(reserved) = tree.root.child_mut("reserved-memory") else {
        return;
    };
    let shape = survey::Shape::of(reserved);
    remove_children(reserved, |node| {
        let inside = |span: &Span| ram.iter().any(|bank| bank.contains(*span));
        let touches = |span: &Span| ram.iter().any(|bank| bank.overlaps(*span));
        let allowed = shape.spans(node, "alloc-ranges");
        !shape.spans(node, "reg").iter().all(inside)
            || !allowed.is_empty() && !allowed.iter().any(touches)
    });
}

fn memory(root: &DeviceTreeNode, ram: &[Span]) -> Result<DeviceTreeNode> {
    /// The most that fits when sizes take one cell.
    const PIECE: u64 = 1 << 31;
    let shape = survey::Shape::of(root);
    if shape.address != 2 || !(1..=2).contains(&shape.size) {
        return Err(error!(
            "the device tree's root cannot hold 64-bit addresses"
        ));
    }
    let mut reg = Vec::new();
    for bank in ram {
        for start in (bank.start..bank.end()).step_by(PIECE as usize) {
            reg.extend(start.to_be_bytes());
            reg.extend(&PIECE.min(bank.end() - start).to_be_bytes()[8 - 4 * shape.size..]);
        }
    }
    let mut node = DeviceTreeNode::new_unchecked(format!("memory@{:x}", ram[0].start));
    set(&mut node, "device_type", "memory");
    set(&mut node, "reg", reg);
    Ok(node)
}

fn remove_children(parent: &mut DeviceTreeNode, unwanted: impl Fn(&DeviceTreeNode) -> bool) {
    let names = parent.children().filter(|node| unwanted(node));
    let names: Vec<_> = names.map(|node| node.name().to_owned()).collect();
    for name in names {
        parent.remove_child(&name);
    }
}

/// Removes the node that has `phandle`, however deep it lies.
fn remove_handle(parent: &mut DeviceTreeNode, phandle: u32) {
    remove_children(parent, |node| cell(node, "phandle") == Some(phandle));
    for child in parent.children_mut() {
        remove_handle(child, phandle);
    }
}
