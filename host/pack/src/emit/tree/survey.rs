//! Works out where each node of a tree lies in physical memory, and which others it needs.

use std::collections::BTreeMap;

use bartizan_abi::image::Span;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node as _, Property as _};

use super::properties::{cell, cells};
use crate::error::{Result, error};

/// One node.
pub(super) struct Entry {
    pub path: String,
    /// The index of its parent, which comes before it.
    pub parent: Option<usize>,
    /// Its registers, if the cores can address them.
    pub registers: Vec<Span>,
    pub enabled: bool,
    /// Each property that names another node, with that node's index.
    pub needs: Vec<(String, usize)>,
}

/// How many cells a bus gives to an address and to a size.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub address: usize,
    pub size: usize,
}

impl Shape {
    pub fn of(bus: &DeviceTreeNode) -> Self {
        let count = |name, default| cell(bus, name).unwrap_or(default).min(4) as usize;
        Self {
            address: count("#address-cells", 2),
            size: count("#size-cells", 1),
        }
    }

    /// A child's list of addresses and sizes.
    pub fn spans(self, node: &DeviceTreeNode, name: &str) -> Vec<Span> {
        let span = |pair: &[u32]| {
            let (start, size) = pair.split_at(self.address);
            Span::new(number(start), number(size))
        };
        let width = (self.address + self.size).max(1);
        cells(node, name).chunks_exact(width).map(span).collect()
    }
}

/// Every node but the root, parents first.
pub(super) fn survey(tree: &DeviceTree) -> Vec<Entry> {
    let mut found = Vec::new();
    visit(&tree.root, "", None, &|span| Some(span), &mut found);
    let handles = found
        .iter()
        .enumerate()
        .filter_map(|(index, &(node, _))| Some((cell(node, "phandle")?, (index, node))));
    let handles = handles.collect();
    let complete = |(node, entry)| Entry {
        needs: needs(node, &handles),
        ..entry
    };
    found.into_iter().map(complete).collect()
}

fn visit<'a>(
    bus: &'a DeviceTreeNode,
    path: &str,
    parent: Option<usize>,
    to_physical: &dyn Fn(Span) -> Option<Span>,
    found: &mut Vec<(&'a DeviceTreeNode, Entry)>,
) {
    let shape = Shape::of(bus);
    for node in bus.children() {
        let path = format!("{path}/{}", node.name());
        let registers = if shape.size == 0 || path.starts_with("/reserved-memory/") {
            Vec::new()
        } else {
            shape.spans(node, "reg")
        };
        let status = node.property("status").and_then(|s| s.value_as().ok());
        let entry = Entry {
            path: path.clone(),
            parent,
            registers: registers.into_iter().filter_map(to_physical).collect(),
            enabled: matches!(status, None | Some("okay" | "ok")),
            needs: Vec::new(),
        };
        found.push((node, entry));
        let translate = |span| to_physical(through(node, shape, span)?);
        visit(node, &path, Some(found.len() - 1), &translate, found);
    }
}

/// An address on `bus`, as the bus above sees it.
fn through(bus: &DeviceTreeNode, above: Shape, span: Span) -> Option<Span> {
    let own = Shape::of(bus);
    // PCI's three cells name a function, not a place.
    bus.property("ranges").filter(|_| own.address <= 2)?;
    let ranges = cells(bus, "ranges");
    if ranges.is_empty() {
        return Some(span);
    }
    let width = own.address + above.address + own.size;
    ranges.chunks_exact(width.max(1)).find_map(|range| {
        let (child, rest) = range.split_at(own.address);
        let (parent, size) = rest.split_at(above.address);
        let offset = span.start.checked_sub(number(child))?;
        let start = number(parent).checked_add(offset)?;
        (offset < number(size)).then_some(Span::new(start, span.size))
    })
}

/// If a property lists phandles: the provider's property that counts the cells after each.
fn argument_count(property: &str) -> Option<&'static str> {
    const NONE: &str = "";
    Some(match property {
        "clocks" | "assigned-clocks" => "#clock-cells",
        "dmas" => "#dma-cells",
        "gpio" | "gpios" => "#gpio-cells",
        "interrupts-extended" => "#interrupt-cells",
        "mboxes" => "#mbox-cells",
        "phys" => "#phy-cells",
        "power-domains" => "#power-domain-cells",
        "pwms" => "#pwm-cells",
        "resets" => "#reset-cells",
        "thermal-sensors" => "#thermal-sensor-cells",
        "firmware" | "i2c-parent" | "interrupt-parent" | "mmc-pwrseq" => NONE,
        "pinctrl-names" => return None,
        name if name.ends_with("-gpios") => "#gpio-cells",
        name if name.ends_with("-supply") || name.starts_with("pinctrl-") => NONE,
        _ => return None,
    })
}

fn needs(
    node: &DeviceTreeNode,
    handles: &BTreeMap<u32, (usize, &DeviceTreeNode)>,
) -> Vec<(String, usize)> {
    let mut needs = Vec::new();
    for property in node.properties() {
        let name = property.name();
        let Some(count) = argument_count(name) else {
            continue;
        };
        let list = cells(node, name);
        let mut at = 0;
        while let Some(handle) = list.get(at) {
            at += 1;
            // Zero leaves a gap in a list.
            if let Some(&(index, provider)) = handles.get(handle) {
                needs.push((name.to_owned(), index));
                at += cell(provider, count).unwrap_or(0) as usize;
            }
        }
    }
    needs
}

/// A phandle above every one in use.
pub(super) fn free_phandle(tree: &DeviceTree) -> Result<u32> {
    fn highest(node: &DeviceTreeNode) -> u32 {
        let own = cell(node, "phandle").unwrap_or(0);
        node.children().map(highest).fold(own, u32::max)
    }
    let next = highest(&tree.root).saturating_add(1);
    (next != u32::MAX)
        .then_some(next)
        .ok_or_else(|| error!("the device tree has no phandle to spare"))
}

fn number(cells: &[u32]) -> u64 {
    cells
        .iter()
        .fold(0, |high, &low| high << 32 | u64::from(low))
}
