//! Generates the device tree that a domain finds in `x0`.

use bartizan_abi::image::{Channel, Emulated, Fill, PAGE, Span, fill};
use bartizan_abi::machine::{PHYSICAL_TIMER_INTID, VIRTUAL_TIMER_INTID};
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::{Node as _, Property as _, ToPropertyValue};

use crate::board::{Device, Value};
use crate::error::Result;
use crate::system::{Domain, Guest, Role, System};
use crate::{cmdline, devices, vendor};

const GIC_PHANDLE: u32 = 1;
const CLOCK_PHANDLE: u32 = 2;
const CLOCK_HZ: u32 = 24_000_000;

/// The kinds and triggers of interrupts, in the GIC's binding.
const SPI: u32 = 0;
const PPI: u32 = 1;
const EDGE_RISING: u32 = 1;
const LEVEL_HIGH: u32 = 4;

/// The binding lists these two timers too, though a domain has neither.
const SECURE_TIMER_INTID: u32 = 29;
const HYPERVISOR_TIMER_INTID: u32 = 26;

/// The properties of `/chosen` that the hypervisor fills with entropy, and their sizes.
const SEEDS: [(&str, usize); 2] = [("rng-seed", 32), ("kaslr-seed", 8)];

/// A flattened tree.
pub(crate) struct Tree {
    pub bytes: Vec<u8>,
    blanks: Vec<Blank>,
}

/// A property whose value is known only on the device.
pub(crate) struct Blank {
    /// One of [`fill`].
    kind: u64,
    path: String,
    property: &'static str,
}

impl Blank {
    pub fn new(kind: u64, path: &str, property: &'static str) -> Self {
        let path = path.to_owned();
        Self {
            kind,
            path,
            property,
        }
    }
}

impl Tree {
    /// The values that are filled in at boot, once the tree is loaded at `address`.
    pub fn fills_at(&self, address: u64) -> Vec<Fill> {
        let tree = Fdt::new(&self.bytes).expect("the tree was just written");
        let fill = |blank: &Blank| {
            let property = tree.find_node(&blank.path)?.property(blank.property)?;
            let offset = property.value().as_ptr().addr() - self.bytes.as_ptr().addr();
            Some(Fill {
                kind: blank.kind,
                guest: Span::new(address + offset as u64, property.value().len() as u64),
            })
        };
        self.blanks.iter().filter_map(fill).collect()
    }
}

/// The tree of the domain at `index`. The base's Linux gets one derived from `board_tree`.
pub(crate) fn build(
    system: &System,
    index: usize,
    guest: &Guest,
    initramfs: Option<Span>,
    board_tree: Option<&DeviceTree>,
) -> Result<Tree> {
    let domain = &system.domains[index];
    let root = generate(system, index, guest, initramfs);
    let (tree, more) = match board_tree.filter(|_| domain.role == Role::Base && domain.is_linux()) {
        Some(board) => vendor::derive(system, index, board, root.0)?,
        None => {
            let real = domain.devices.iter().filter_map(|device| real(device));
            let mut tree = DeviceTree::new();
            tree.root = real.fold(root, Node::child).0;
            (tree, Vec::new())
        }
    };
    let seeds = SEEDS.map(|(name, _)| Blank::new(fill::SEED, "/chosen", name));
    Ok(Tree {
        bytes: tree.to_dtb(),
        blanks: seeds.into_iter().chain(more).collect(),
    })
}

/// The root of a tree that holds everything but the real devices.
fn generate(system: &System, index: usize, guest: &Guest, initramfs: Option<Span>) -> Node {
    let domain = &system.domains[index];
    let emulated = devices::emulated(&system.hardware, &system.domains, index);
    let console = format!("/serial@{:x}", emulated.uart);
    let bootargs = cmdline::bootargs(system, index, guest, emulated.uart);
    let model = match domain.role {
        Role::Base => format!("Bartizan on {}", system.board().name),
        _ => "Bartizan domain".to_owned(),
    };

    let mut root = Node::new("")
        .with("compatible", "linux,dummy-virt")
        .with("model", model)
        .with("#address-cells", 2u32)
        .with("#size-cells", 2u32)
        .with("interrupt-parent", GIC_PHANDLE)
        .child(chosen(&bootargs, &console, initramfs))
        .child(aliases(domain, &console))
        .child(cpus(domain))
        .child(psci())
        .child(gic(system.gic(), &emulated, domain))
        .child(timer())
        .child(clock())
        .child(uart(&emulated));
    for range in system.layout.domains[index].guest_ranges() {
        root = root.child(Node::at("memory", &[range]).with("device_type", "memory"));
    }
    if emulated.mailbox != 0 {
        root = root.child(mailbox(&emulated));
    }
    for (number, shared) in system.describe_channels().enumerate() {
        root = channel(&shared, number, index)
            .into_iter()
            .fold(root, Node::child);
    }
    root
}

fn chosen(bootargs: &str, console: &str, initramfs: Option<Span>) -> Node {
    let mut node = Node::new("chosen")
        .with("bootargs", bootargs)
        .with("stdout-path", console);
    if let Some(initramfs) = initramfs {
        node = node
            .with("linux,initrd-start", initramfs.start)
            .with("linux,initrd-end", initramfs.end());
    }
    let seed = |node: Node, (name, size)| node.with(name, vec![0u8; size]);
    SEEDS.into_iter().fold(node, seed)
}

fn aliases(domain: &Domain, console: &str) -> Node {
    let mut aliases = Node::new("aliases").with("serial0", console);
    for device in &domain.devices {
        if let (Some(alias), Some(node)) = (&device.alias, &device.node) {
            aliases = aliases.with(alias, format!("/{node}"));
        }
    }
    aliases
}

fn cpus(domain: &Domain) -> Node {
    let cpu = |number: u32| {
        Node::new(format!("cpu@{number:x}"))
            .with("device_type", "cpu")
            .with("compatible", "arm,armv8")
            .with("reg", number)
            .with("enable-method", "psci")
    };
    let cpus = Node::new("cpus")
        .with("#address-cells", 1u32)
        .with("#size-cells", 0u32);
    (0..domain.virtual_cores()).map(cpu).fold(cpus, Node::child)
}

fn psci() -> Node {
    Node::new("psci")
        .with("compatible", vec!["arm,psci-1.0", "arm,psci-0.2"])
        .with("method", "hvc")
}

fn gic(version: u32, emulated: &Emulated, domain: &Domain) -> Node {
    let compatible = match version {
        2 => "arm,cortex-a15-gic",
        _ => "arm,gic-v3",
    };
    let registers = devices::gic_registers(version, emulated, domain);
    Node::at("interrupt-controller", &registers)
        .with("compatible", compatible)
        .flag("interrupt-controller")
        .with("#interrupt-cells", 3u32)
        .with("#address-cells", 0u32)
        .with("phandle", GIC_PHANDLE)
}

fn timer() -> Node {
    let intids = [
        SECURE_TIMER_INTID,
        PHYSICAL_TIMER_INTID,
        VIRTUAL_TIMER_INTID,
        HYPERVISOR_TIMER_INTID,
    ];
    Node::new("timer")
        .with("compatible", "arm,armv8-timer")
        .interrupts(&intids)
        .flag("always-on")
}

fn clock() -> Node {
    Node::new("apb-pclk")
        .with("compatible", "fixed-clock")
        .with("#clock-cells", 0u32)
        .with("clock-frequency", CLOCK_HZ)
        .with("phandle", CLOCK_PHANDLE)
}

fn uart(emulated: &Emulated) -> Node {
    Node::at("serial", &[Span::new(emulated.uart, PAGE)])
        .with("compatible", vec!["arm,pl011", "arm,primecell"])
        .interrupts(&[emulated.uart_intid])
        .with("clocks", [CLOCK_PHANDLE; 2])
        .with("clock-names", vec!["uartclk", "apb_pclk"])
}

fn mailbox(emulated: &Emulated) -> Node {
    Node::at("virtio_mmio", &[Span::new(emulated.mailbox, 0x200)])
        .with("compatible", "virtio,mmio")
        .interrupts(&[emulated.mailbox_intid])
        .flag("dma-coherent")
}

/// The node of a channel that the domain at `index` maps.
fn channel(channel: &Channel, number: usize, index: usize) -> Option<Node> {
    let end = channel.ends[channel.end_of(index)?];
    if end.guest == 0 {
        return None;
    }
    let own = Span::new(end.guest, channel.half(0).size);
    let node = Node::at("channel", &[own, Span::new(own.end(), own.size)])
        .with("compatible", "bartizan,channel")
        .with("reg-names", vec!["own", "peer"])
        .with("interrupts", [SPI, end.intid - 32, EDGE_RISING])
        .with("label", channel.name())
        .with("bartizan,index", number as u32);
    Some(node)
}

/// The node that the board gives for one of its devices.
fn real(device: &Device) -> Option<Node> {
    let mut node = Node::new(device.node.as_ref()?).reg(device.registers.get(..1)?);
    if !device.interrupts.is_empty() && !device.properties.contains_key("interrupt-map") {
        node = node.interrupts(&device.interrupts);
    }
    let property = |node: Node, (name, value): (&String, &Value)| match value {
        Value::Present(false) => node,
        value => node.with(name, encode(value)),
    };
    Some(device.properties.iter().fold(node, property))
}

pub(crate) fn encode(value: &Value) -> Vec<u8> {
    match value {
        Value::Present(_) => Vec::new(),
        Value::Cell(cell) => cell.to_be_bytes().to_vec(),
        Value::Text(text) if text == "&gic" => encode(&Value::Cell(GIC_PHANDLE)),
        Value::Text(text) if text == "&clock" => encode(&Value::Cell(CLOCK_PHANDLE)),
        Value::Text(text) => text.bytes().chain([0]).collect(),
        Value::List(values) => values.iter().flat_map(encode).collect(),
    }
}

/// A node under construction, below a root with two cells for addresses and two for sizes.
struct Node(DeviceTreeNode);

impl Node {
    fn new(name: impl Into<String>) -> Self {
        Self(DeviceTreeNode::new_unchecked(name))
    }

    /// A node with registers, named for the first of them.
    fn at(name: &str, registers: &[Span]) -> Self {
        Self::new(format!("{name}@{:x}", registers[0].start)).reg(registers)
    }

    fn with(mut self, name: &str, value: impl ToPropertyValue) -> Self {
        let property = DeviceTreeProperty::new_unchecked(name, value);
        self.0.add_property(property);
        self
    }

    fn flag(self, name: &str) -> Self {
        self.with(name, Vec::<u8>::new())
    }

    fn reg(self, registers: &[Span]) -> Self {
        let numbers = registers.iter().flat_map(|span| [span.start, span.size]);
        self.with(
            "reg",
            numbers.flat_map(u64::to_be_bytes).collect::<Vec<_>>(),
        )
    }

    /// Level-triggered interrupts, in the GIC's binding.
    fn interrupts(self, intids: &[u32]) -> Self {
        let cells = intids.iter().flat_map(|&intid| match intid {
            32.. => [SPI, intid - 32, LEVEL_HIGH],
            _ => [PPI, intid - 16, LEVEL_HIGH],
        });
        self.with("interrupts", cells.collect::<Vec<_>>())
    }

    fn child(mut self, child: Self) -> Self {
        self.0.add_child(child.0);
        self
    }
}
