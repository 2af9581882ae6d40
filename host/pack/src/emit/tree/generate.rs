//! Generates the nodes that describe a domain's cores, memory, channels and devices.

use bartizan_abi::image::{Emulated, PAGE, Span};
use bartizan_abi::machine::{PHYSICAL_TIMER_INTID, VIRTUAL_TIMER_INTID};
use dtoolkit::ToPropertyValue;
use dtoolkit::model::DeviceTreeNode;

use super::pins;
use super::properties::{CLOCK_PHANDLE, GIC_PHANDLE, encode, fixed_clock, set};
use crate::board::{BoardDevice, PropertyValue};
use crate::model::{Domain, Role};
use crate::plan::DomainPlan;
use crate::plan::channels::MappedChannel;
use crate::plan::emulated::gic_registers;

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
pub(super) const SEEDS: [(&str, usize); 2] = [("rng-seed", 32), ("kaslr-seed", 8)];

/// The root of a tree that holds everything but the real devices.
pub(super) fn virtual_hardware(plan: &DomainPlan<'_>, initramfs: Option<Span>) -> DeviceTreeNode {
    let DomainPlan {
        domain, emulated, ..
    } = *plan;
    let console = format!("/serial@{:x}", emulated.uart);
    let model = match domain.role {
        Role::Base => format!("Bartizan on {}", plan.hardware.board.name),
        _ => "Bartizan domain".to_owned(),
    };

    let mut root = Node::new("")
        .with("compatible", "linux,dummy-virt")
        .with("model", model)
        .with("#address-cells", 2u32)
        .with("#size-cells", 2u32)
        .with("interrupt-parent", GIC_PHANDLE)
        .child(chosen(&plan.bootargs, &console, initramfs))
        .child(aliases(domain, &console))
        .child(cpus(domain))
        .child(psci())
        .child(gic(plan.hardware.gic, &emulated, domain))
        .child(timer())
        .child(clock())
        .child(uart(&emulated, domain));
    for range in plan.placement.guest_ranges() {
        root = root.child(Node::at("memory", &[range]).with("device_type", "memory"));
    }
    if emulated.mailbox != 0 {
        root = root.child(mailbox(&emulated));
    }
    if emulated.watchdog != 0 {
        root = root.child(watchdog(&emulated, domain));
    }
    plan.channels.iter().map(channel).fold(root, Node::child).0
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
    let registers = gic_registers(version, emulated, domain);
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

fn uart(emulated: &Emulated, domain: &Domain) -> Node {
    /// What the end of its page reads as.
    const PERIPHERAL_ID: u32 = 0x0014_1011;
    let page = Span::new(emulated.uart, PAGE);
    let mut real = domain.devices.iter().flat_map(|device| &device.registers);
    // Linux refuses a device that overlaps another.
    let node = if real.any(|registers| registers.overlaps(page)) {
        Node::at("serial", &[Span::new(emulated.uart, 0x200)])
            .with("arm,primecell-periphid", PERIPHERAL_ID)
    } else {
        Node::at("serial", &[page])
    };
    node.with("compatible", vec!["arm,pl011", "arm,primecell"])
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

fn watchdog(emulated: &Emulated, domain: &Domain) -> Node {
    let refresh = Span::new(emulated.watchdog, PAGE);
    let control = Span::new(refresh.end(), PAGE);
    let node = Node::at("watchdog", &[control, refresh]).with("compatible", "arm,sbsa-gwdt");
    // Drivers take their own time from this, and so feed it often enough.
    match domain.care.supervision.watchdog_ms / 1000 {
        0 => node,
        seconds => node.with("timeout-sec", seconds),
    }
}

fn channel(channel: &MappedChannel) -> Node {
    let peer = Span::new(channel.own.end(), channel.own.size);
    Node::at("channel", &[channel.own, peer])
        .with("compatible", "bartizan,channel")
        .with("reg-names", vec!["own", "peer"])
        .with("interrupts", [SPI, channel.doorbell - 32, EDGE_RISING])
        .with("label", channel.name.as_str())
        .with("bartizan,index", channel.number as u32)
}

/// Adds the nodes of the domain's real devices, and of their clocks.
pub(super) fn add_real_devices(plan: &DomainPlan<'_>, root: &mut DeviceTreeNode) {
    for (device, phandle) in plan.domain.devices.iter().zip(CLOCK_PHANDLE + 1..) {
        let Some(mut node) = real_device(device) else {
            continue;
        };
        pins::reserve(&mut node, plan.hardware.board, plan.domain, device);
        if let Some(hertz) = device.clock {
            root.add_child(fixed_clock(&mut node, hertz, phandle));
        }
        root.add_child(node);
    }
}

/// The node that the board gives for one of its devices.
fn real_device(device: &BoardDevice) -> Option<DeviceTreeNode> {
    let mut node = Node::new(device.node.as_ref()?).reg(device.registers.get(..1)?);
    if !device.interrupts.is_empty() && !device.properties.contains_key("interrupt-map") {
        node = node.interrupts(&device.interrupts);
    }
    let property = |node: Node, (name, value): (&String, &PropertyValue)| match value {
        PropertyValue::Present(false) => node,
        value => node.with(name, encode(value)),
    };
    Some(device.properties.iter().fold(node, property).0)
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
        set(&mut self.0, name, value);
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
