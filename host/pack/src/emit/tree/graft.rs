//! Derives Linux's device tree from the one that a board's vendor, or the user, wrote.
//!
//! That tree knows how the board is wired. The generated one knows what the domain is: its cores,
//! memory and emulated devices. Linux gets the first with the second grafted on, and with every
//! device that it does not own turned off.

mod prune;
mod survey;

use bartizan_abi::image::{Span, fill};
use dtoolkit::fdt::Fdt;
use dtoolkit::model::overlay::OverlayApplier;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::standard::{NodeStandard, Status};
use dtoolkit::{Node as _, Property as _, ToPropertyValue};

use self::survey::{cell, cells};
use crate::board::VendorTree;
use crate::error::{Error, Result, error};
use crate::image::{Parts, missing};
use crate::system::{Domain, Kernel, Located, System};
use crate::tree::Blank;

/// The bus that holds the generated nodes, whose addresses and sizes take two cells each.
const EMULATED: &str = "emulated";
/// The series whose tree serves a system that names no Debian kernel.
const DEFAULT_SERIES: &str = "6.12";

/// What a system file says about the board's tree.
pub(crate) struct Choice {
    pub own: Option<Located<DeviceTree>>,
    pub overlays: Vec<Located<DeviceTree>>,
}

/// Reads a flattened tree or overlay.
pub(crate) fn parse(bytes: &[u8]) -> Result<DeviceTree> {
    let tree = Fdt::new(bytes).map_err(|cause| {
        error!("it is not a compiled device tree: {cause}")
            .help("`dtc -@ -o FILE.dtb FILE.dts` compiles one")
    })?;
    Ok(DeviceTree::from_fdt(&tree))
}

impl Choice {
    /// `tree`, if it is for this board, with the overlays applied.
    pub fn complete(&self, board: &VendorTree, mut tree: DeviceTree) -> Result<DeviceTree> {
        if !tree.root.is_compatible(&board.compatible) {
            let error = error!("this device tree is not for a `{}`", board.compatible);
            return Err(self.blame(error));
        }
        let has_labels = tree.find_node("/__symbols__").is_some();
        for overlay in &self.overlays {
            let applied = match overlay
                .root
                .children()
                .any(|f| f.child("__overlay__").is_some())
            {
                true => OverlayApplier::new(&mut tree).apply_overlay_tree(overlay.value.clone()),
                false => return Err(error!("this is not an overlay").at(&overlay.place)),
            };
            applied.map_err(|cause| {
                let error = error!("this overlay does not apply: {cause}").at(&overlay.place);
                match has_labels {
                    true => error,
                    false => error.help(
                        "the board's tree has no labels: use `target-path`, or debian:6.12, \
                         or a `device_tree` compiled with `dtc -@`",
                    ),
                }
            })?;
        }
        Ok(tree)
    }

    /// Points at the user's own tree, if there is one.
    fn blame(&self, error: Error) -> Error {
        match &self.own {
            Some(own) => error.at(&own.place),
            None => error,
        }
    }
}

impl System {
    /// The series of Debian kernels whose package supplies the board's tree, if one does.
    pub(crate) fn tree_series(&self) -> Option<&str> {
        if self.board().tree.is_none() || self.boot_loader.trees.own.is_some() {
            return None;
        }
        match self.base().and_then(Domain::guest).map(|g| &*g.kernel) {
            Some(Kernel::Debian(series)) => Some(series),
            _ => Some(DEFAULT_SERIES),
        }
    }

    /// The tree of the whole board, if it has one.
    pub(crate) fn board_tree(&self, parts: &mut dyn Parts) -> Result<Option<DeviceTree>> {
        let Some(board) = &self.board().tree else {
            return Ok(None);
        };
        let Some(series) = self.tree_series() else {
            return self.own_tree();
        };
        let bytes = parts.debian_tree(series, &board.file);
        let bytes = bytes.map_err(missing("the board's device tree"))?;
        let tree = parse(&bytes).map_err(|error| error.context(&board.file))?;
        self.boot_loader.trees.complete(board, tree).map(Some)
    }

    /// The same, if the system file names it, so that nothing need be fetched.
    pub(crate) fn own_tree(&self) -> Result<Option<DeviceTree>> {
        let own = self
            .board()
            .tree
            .as_ref()
            .zip(self.boot_loader.trees.own.as_ref());
        own.map(|(board, own)| self.boot_loader.trees.complete(board, own.value.clone()))
            .transpose()
    }
}

/// The board's tree as its boot loader gets it. A seed in it would be the same at every boot.
pub(crate) fn for_boot_loader(mut tree: DeviceTree) -> Vec<u8> {
    if let Some(chosen) = tree.root.child_mut("chosen") {
        let stale = [
            "rng-seed",
            "kaslr-seed",
            "linux,initrd-start",
            "linux,initrd-end",
        ];
        for name in stale {
            chosen.remove_property(name);
        }
    }
    tree.to_dtb()
}

/// The tree of the base at `index`, and what the hypervisor fills into it besides seeds.
pub(crate) fn derive(
    system: &System,
    index: usize,
    board: &DeviceTree,
    generated: DeviceTreeNode,
) -> Result<(DeviceTree, Vec<Blank>)> {
    let (domain, mut tree) = (&system.domains[index], board.clone());
    let ram = system.layout.domains[index].guest_ranges();
    let derived = prune::keep_owned(&mut tree, domain).and_then(|blanks| {
        graft(&mut tree, generated, &ram)?;
        Ok(blanks)
    });
    let mut blanks = derived.map_err(|error| system.boot_loader.trees.blame(error))?;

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
                if tree.root.child("aliases").is_none() {
                    tree.root
                        .add_child(DeviceTreeNode::new_unchecked("aliases"));
                }
                let aliases = tree.root.child_mut("aliases").expect("it was just added");
                for alias in node.properties() {
                    set(aliases, alias.name(), moved(alias));
                }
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

fn set(node: &mut DeviceTreeNode, name: &str, value: impl ToPropertyValue) {
    node.add_property(DeviceTreeProperty::new_unchecked(name, value));
}
