//! A domain's hardware as its device tree describes it: a list of named parts.

use anyhow::{Context, Result};
use bartizan_abi::image::Span;
use bartizan_pack::Preview;
use bartizan_pack::board::BoardDevice;
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node as _, Property as _};

/// The first cell of an interrupt in the GIC's binding, if that is not a PPI.
const SPI: u32 = 0;
/// The bits of the third that are set for an edge.
const EDGES: u32 = 0b11;

pub struct Machine {
    pub tree: DeviceTree,
    pub gic_version: u32,
    pub cores: usize,
    pub parts: Vec<Part>,
}

/// Something that has addresses.
pub struct Part {
    pub kind: Kind,
    /// The system file's word for it, or else the tree's.
    pub name: String,
    /// Empty for a real device that has no node.
    pub node: DeviceTreeNode,
    pub registers: Vec<Span>,
    pub interrupts: Vec<Interrupt>,
    pub clock_hz: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Ram,
    Gic,
    Console,
    /// Anything else that the hypervisor provides.
    Emulated,
    Real,
    Channel,
}

#[derive(Clone, Copy)]
pub struct Interrupt {
    pub intid: u32,
    pub is_edge: bool,
}

impl Machine {
    pub fn read(domain: &Preview) -> Result<Self> {
        let tree = Fdt::new(&domain.tree).context("the device tree is damaged")?;
        let tree = DeviceTree::from_fdt(&tree);
        let root = &tree.root;
        let nodes = root.children().filter(|it| it.property("reg").is_some());
        let mut parts = Vec::from_iter(nodes.map(|node| described(domain, root, node)));
        let is_described = |device: &&&BoardDevice| parts.iter().any(|it| it.name == device.name);
        let others = domain.devices.iter().filter(|it| !is_described(it));
        let others = Vec::from_iter(others.map(|device| undescribed(device)));
        parts.extend(others);
        parts.sort_by_key(|part| part.kind);

        let is_v3 = |part: &Part| part.is_compatible("arm,gic-v3");
        Ok(Self {
            gic_version: if parts.iter().any(is_v3) { 3 } else { 2 },
            cores: root.child("cpus").map_or(1, |it| it.children().count()),
            parts,
            tree,
        })
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(move |part| part.kind == kind)
    }
}

impl Part {
    pub fn is_compatible(&self, with: &str) -> bool {
        strings(&self.node, "compatible")
            .iter()
            .any(|it| it == with)
    }

    /// Its name as C and device trees' labels allow it, in lower case.
    pub fn identifier(&self) -> String {
        match self.kind {
            Kind::Channel => identifier(&format!("channel_{}", self.name)),
            _ => identifier(&self.name),
        }
    }
}

/// `name` in lower case, with `_` for all but letters and digits.
pub fn identifier(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    name.to_ascii_lowercase()
}

fn described(domain: &Preview, root: &DeviceTreeNode, node: &DeviceTreeNode) -> Part {
    let has_node = |device: &&&BoardDevice| device.node.as_deref() == Some(node.name());
    let device = domain.devices.iter().find(has_node);
    let console = root.child("chosen").map(|it| strings(it, "stdout-path"));
    let is_console = console.is_some_and(|path| path == [format!("/{}", node.name())]);
    let label = strings(node, "label").concat();
    let (kind, name) = match (device, node.name_without_address()) {
        (Some(device), _) => (Kind::Real, device.name.as_str()),
        _ if is_console => (Kind::Console, "console"),
        (_, "memory") => (Kind::Ram, "ram"),
        (_, "interrupt-controller") => (Kind::Gic, "gic"),
        (_, "channel") => (Kind::Channel, label.as_str()),
        (_, name) => (Kind::Emulated, name),
    };
    let number = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    let span = |&[a, b, c, d]: &[u32; 4]| Span::new(number(a, b), number(c, d));
    let interrupt = |&[class, number, flags]: &[u32; 3]| Interrupt {
        intid: number + if class == SPI { 32 } else { 16 },
        is_edge: flags & EDGES != 0,
    };
    let mut part = Part {
        kind,
        name: name.to_owned(),
        node: node.clone(),
        registers: cells(node, "reg").as_chunks().0.iter().map(span).collect(),
        interrupts: Vec::from_iter(
            cells(node, "interrupts")
                .as_chunks()
                .0
                .iter()
                .map(interrupt),
        ),
        clock_hz: clock_hz(root, node),
    };
    // The board knows what a binding has no place for, such as the windows and lines of a PCI host.
    if let Some(known) = device.map(|device| undescribed(device)) {
        let described = part.registers.len();
        part.registers
            .extend(known.registers.iter().skip(described));
        if node.property("interrupt-map").is_some() {
            part.interrupts = known.interrupts;
        }
        part.clock_hz = part.clock_hz.or(known.clock_hz);
    }
    part
}

fn undescribed(device: &BoardDevice) -> Part {
    let level = |&intid| Interrupt {
        intid,
        is_edge: false,
    };
    Part {
        kind: Kind::Real,
        name: device.name.clone(),
        node: DeviceTreeNode::default(),
        registers: device.registers.clone(),
        interrupts: device.interrupts.iter().map(level).collect(),
        clock_hz: device.clock,
    }
}

/// The rate of the first of the clocks of `node`, if that is a fixed one.
fn clock_hz(root: &DeviceTreeNode, node: &DeviceTreeNode) -> Option<u32> {
    let handle = *cells(node, "clocks").first()?;
    let clock = root
        .children()
        .find(|it| cells(it, "phandle") == [handle])?;
    cells(clock, "clock-frequency").first().copied()
}

/// The cells of a property. There are none if it is absent or is not whole cells.
pub fn cells(node: &DeviceTreeNode, name: &str) -> Vec<u32> {
    let cells = node.property(name).and_then(|it| it.value_as().ok());
    cells.unwrap_or_default()
}

/// The strings of a property. There are none if it is absent or is not text.
pub fn strings(node: &DeviceTreeNode, name: &str) -> Vec<String> {
    node.property(name)
        .and_then(|it| as_strings(it.value()))
        .unwrap_or_default()
}

/// A property's value, if it is a list of strings of which none is empty.
pub fn as_strings(value: &[u8]) -> Option<Vec<String>> {
    let list = Vec::from_iter(str::from_utf8(value).ok()?.strip_suffix('\0')?.split('\0'));
    let is_text = |it: &&str| !it.is_empty() && !it.contains(|c: char| c.is_control() && c != '\t');
    list.iter()
        .all(is_text)
        .then(|| list.into_iter().map(String::from).collect())
}
