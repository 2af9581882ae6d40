//! What the device tree says about the machine.
//!
//! Only the root's own children are searched for devices, as on QEMU's `virt`.

use core::ops::Range;

use dtoolkit::fdt::{Fdt, FdtNode};
use dtoolkit::standard::NodeStandard;
use dtoolkit::{Node, Property};
use heapless::Vec;
use spin::Once;

use crate::gic::{FIRST_SPI, Gic};
use crate::mmio::Registers;
use crate::psci::Conduit;
use crate::{cores, image};

static MACHINE: Once<GuestMachine> = Once::new();

/// The machine that the guest runs on.
pub struct GuestMachine {
    /// The command line.
    pub arguments: &'static str,
    /// The banks of RAM.
    pub ram: Vec<Range<usize>, 8>,
    /// Each core's affinity, as in `MPIDR_EL1`. The guest starts on the first.
    pub cores: Vec<u64, { cores::MAX }>,
    /// The interrupt controller.
    pub gic: Gic,
    /// The PL011. If the tree has none, `earlycon=pl011,0xADDRESS` can name one.
    pub uart: Option<Registers>,
    /// The PL011's interrupt.
    pub uart_intid: Option<u32>,
    /// How PSCI is called.
    pub conduit: Conduit,
    /// Random bytes from the boot loader, if any.
    pub seed: &'static [u8],
    /// The tree itself.
    pub tree: Fdt<'static>,
}

/// The machine that the guest runs on.
pub fn machine() -> &'static GuestMachine {
    MACHINE.get().expect("the device tree is not read yet")
}

/// The machine, unless reading the tree has failed.
pub(crate) fn known() -> Option<&'static GuestMachine> {
    MACHINE.get()
}

pub(crate) fn discover(tree: Fdt<'static>) -> &'static GuestMachine {
    let root = tree.root();
    let device = |kind| root.children().find(|node| node.is_compatible(kind));
    let property = |path, name| tree.find_node(path)?.property(name);
    let text = |path, name| property(path, name)?.value_as::<&str>().ok();
    let seed = property("/chosen", "rng-seed").and_then(|seed| seed.value_as().ok());

    let arguments = text("/chosen", "bootargs").unwrap_or("");
    let gic = match device("arm,gic-v3") {
        Some(node) => Gic::v3(registers(node, 0), registers(node, 1)),
        None => {
            let node = device("arm,cortex-a15-gic").or_else(|| device("arm,gic-400"));
            let node = node.expect("the device tree has no GIC");
            Gic::v2(registers(node, 0), registers(node, 1))
        }
    };
    let uart = device("arm,pl011");
    let cpus = tree.find_node("/cpus").expect("the tree has no cores");
    let cores = named(cpus, "cpu").flat_map(ranges).take(cores::MAX);

    MACHINE.call_once(|| GuestMachine {
        arguments,
        ram: named(root, "memory").flat_map(ranges).collect(),
        cores: cores.map(|reg| reg.start as u64).collect(),
        gic,
        uart: uart
            .map(|node| registers(node, 0))
            .or_else(|| early_console(arguments)),
        uart_intid: uart.and_then(shared_interrupt),
        conduit: match text("/psci", "method") {
            Some("smc") => Conduit::Smc,
            _ => Conduit::Hvc,
        },
        seed: seed.unwrap_or_default(),
        tree,
    })
}

impl GuestMachine {
    /// The registers and SPI of the first device that is compatible with `kind`.
    pub fn device(&self, kind: &str) -> Option<(Registers, u32)> {
        let node = self.node(kind)?;
        Some((registers(node, 0), shared_interrupt(node)?))
    }

    /// The first node that is compatible with `kind`.
    pub fn node(&self, kind: &str) -> Option<FdtNode<'static>> {
        self.tree
            .root()
            .children()
            .find(|node| node.is_compatible(kind))
    }

    /// The RAM that holds neither the guest nor its device tree, in runs of whole pages.
    pub fn spare_ram(&self) -> impl Iterator<Item = Range<usize>> {
        const PAGE: usize = 4096;
        let tree = self.tree.data().as_ptr_range();
        let tree = tree.start as usize / PAGE * PAGE..(tree.end as usize).next_multiple_of(PAGE);
        let banks = self.ram.iter().cloned();
        banks
            .flat_map(|bank| without(bank, image()))
            .flat_map(move |run| without(run, tree.clone()))
    }
}

fn without(run: Range<usize>, hole: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let below = run.start..run.end.min(hole.start);
    let above = run.start.max(hole.end)..run.end;
    [below, above].into_iter().filter(|part| !part.is_empty())
}

fn named<'a>(parent: FdtNode<'a>, name: &'a str) -> impl Iterator<Item = FdtNode<'a>> {
    let children = parent.children();
    children.filter(move |node| node.name_without_address() == name)
}

pub(crate) fn ranges(node: FdtNode<'_>) -> impl Iterator<Item = Range<usize>> {
    let entries = node.reg().ok().flatten().into_iter().flatten();
    entries.filter_map(|entry| {
        let start = entry.address::<u64>().ok()? as usize;
        Some(start..start + entry.size::<u64>().ok()? as usize)
    })
}

/// The block of a device's registers that has this `index` in its node.
pub fn registers(node: FdtNode<'_>, index: usize) -> Registers {
    let range = ranges(node).nth(index);
    device_at(range.expect("a device lacks its registers").start)
}

pub(crate) fn shared_interrupt(node: FdtNode<'_>) -> Option<u32> {
    let [_kind, number, _flags]: [u32; 3] = node.property("interrupts")?.value_as().ok()?;
    Some(FIRST_SPI + number)
}

fn early_console(arguments: &str) -> Option<Registers> {
    let mut words = arguments.split_whitespace();
    let address = words.find_map(|word| word.strip_prefix("earlycon=pl011,0x"))?;
    usize::from_str_radix(address, 16).ok().map(device_at)
}

#[allow(unsafe_code)]
fn device_at(address: usize) -> Registers {
    // SAFETY: the boot loader, which is trusted, says that a device is there.
    unsafe { Registers::new(address) }
}
