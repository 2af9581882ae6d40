//! What the hypervisor keeps of the boot firmware's device tree. It is copied out, since the tree's
//! memory may become a domain's. The firmware is trusted, and what it leaves out is left empty here.

use bartizan_abi::image::{MAX_IDENTITY, Span};
pub use dtoolkit::fdt::Fdt;
use dtoolkit::fdt::FdtNode;
use dtoolkit::standard::NodeStandard;
use dtoolkit::{Node, Property};
use heapless::Vec;

/// Facts that are known only on the device.
#[derive(Default)]
pub struct Firmware {
    /// The RAM that the board has.
    pub memory: Vec<Span, 8>,
    /// Random bytes, which no domain ever sees.
    pub entropy: Vec<u8, 64>,
    /// The device's identity file.
    pub identity: Vec<u8, MAX_IDENTITY>,
    /// The board's Ethernet address.
    pub mac_address: Option<[u8; 6]>,
    /// What the board has to say for the self-test's report.
    pub survey: heapless::String<MAX_IDENTITY>,
    /// The board has an SMMUv3.
    pub has_smmu: bool,
    /// The board has a watchdog that works.
    pub has_watchdog: bool,
    /// This is an emulator, which may lack some of the board's devices.
    pub is_emulated: bool,
    /// The boot loader took the card's second entry.
    pub has_booted_spare: bool,
    /// It was told to try that once.
    pub is_trial: bool,
}

fn bytes<'a>(node: &FdtNode<'a>, name: &str) -> Option<&'a [u8]> {
    node.property(name)?.value_as().ok()
}

fn number(node: &FdtNode, name: &str) -> Option<u64> {
    let cells = bytes(node, name).filter(|cells| matches!(cells.len(), 4 | 8))?;
    Some(
        cells
            .iter()
            .fold(0, |number, &byte| number << 8 | u64::from(byte)),
    )
}

/// Where the boot loader put the initial RAM disk, which is the identity file.
pub fn identity_file(tree: Fdt) -> Option<Span> {
    let chosen = tree.find_node("/chosen")?;
    let start = number(&chosen, "linux,initrd-start")?;
    let size = number(&chosen, "linux,initrd-end")?.checked_sub(start)?;
    Some(Span::new(start, size))
}

fn mac_address(tree: Fdt) -> Option<[u8; 6]> {
    let path = tree.find_node("/aliases")?.property("ethernet0")?;
    let ethernet = tree.find_node(path.value_as().ok()?)?;
    bytes(&ethernet, "local-mac-address")?.try_into().ok()
}

impl Firmware {
    /// Reads all but the identity file.
    pub fn read(tree: Fdt) -> Self {
        let loader = |name| number(&tree.find_node("/chosen/bootloader")?, name);
        let has_booted_spare = loader("partition") == Some(2);
        let mut firmware = Self {
            mac_address: mac_address(tree),
            has_booted_spare,
            is_trial: has_booted_spare && loader("tryboot") == Some(1),
            ..Self::default()
        };
        for node in tree.root().children() {
            firmware.has_smmu |= node.is_compatible("arm,smmu-v3");
            if node.name_without_address() == "memory" {
                let banks = node.reg().ok().flatten().into_iter().flatten();
                let banks =
                    banks.filter_map(|r| Some(Span::new(r.address().ok()?, r.size().ok()?)));
                banks.for_each(|bank| firmware.add_memory(bank));
            }
        }
        let seed = tree
            .find_node("/chosen")
            .and_then(|chosen| bytes(&chosen, "rng-seed"));
        let room = firmware.entropy.capacity();
        firmware
            .entropy
            .extend(seed.unwrap_or_default().iter().copied().take(room));
        firmware
    }

    fn add_memory(&mut self, bank: Span) {
        match self
            .memory
            .iter_mut()
            .find(|known| known.end() == bank.start)
        {
            Some(known) => known.size = known.size.saturating_add(bank.size),
            // A system that needs a bank beyond these is refused for lack of it.
            None => drop(self.memory.push(bank)),
        }
    }
}
