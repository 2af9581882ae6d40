//! Boards, as their `board.toml` files describe them. Every folder under `boards/` is built in.
//!
//! A description is trusted: the tests check each one against the boot image's limits, and no code
//! here or above checks it again.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bartizan_abi::image::{PAGE, Span};
use serde::{Deserialize, Deserializer};

use crate::error::{Result, error};
use crate::units;

/// The name, `board.toml` and `system.toml` of each board.
const FOLDERS: &[(&str, &str, &str)] = &include!(concat!(env!("OUT_DIR"), "/boards.rs"));

/// One board.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Board {
    /// The name of its folder.
    #[serde(skip)]
    pub name: &'static str,
    /// The text of its `system.toml`.
    #[serde(skip)]
    pub default_system: &'static str,
    /// What it is, in a few words.
    pub description: String,
    /// Its hypervisor.
    pub firmware: Firmware,
    /// How many cores it has.
    pub cores: Cores,
    /// Whether they have the AES and SHA-2 instructions.
    #[serde(default)]
    pub crypto_extension: bool,
    /// Whether they are sure not to have this erratum of the Cortex-A53, for which Linux lays modules
    /// out differently. The catalogue of modules is then half the size.
    #[serde(default)]
    pub free_of_erratum_843419: bool,
    /// Where its RAM is.
    pub memory: BoardMemory,
    /// Where the base finds its emulated devices, if not where other domains do. The base's RAM
    /// is one to one, so a board with RAM at those addresses must name others.
    pub base: Option<EmulatedAddresses>,
    /// Its pins, if domains can have any.
    pub pins: Option<BoardPins>,
    /// The vendor's device tree, if the base's Linux should get that rather than a generated one.
    pub tree: Option<VendorTree>,
    /// Its SD card, if it boots as a Raspberry Pi does.
    pub card: Option<Card>,
    /// What a release needs of it, if it can run one.
    pub release: Option<ReleaseSupport>,
    /// How QEMU emulates it.
    pub qemu: Qemu,
    /// Its devices, in order of name.
    #[serde(rename = "device", deserialize_with = "named")]
    pub devices: Vec<BoardDevice>,
}

/// A board's hypervisor.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Firmware {
    /// The Cargo package.
    pub package: String,
    /// Where the boot image is loaded. RAM below it is left to the boot loader.
    pub address: u64,
    /// One for each GIC version that the board can have. The first is the default.
    pub binaries: Vec<Binary>,
}

/// A binary in a board's package.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binary {
    /// The GIC version that it drives.
    pub gic: u32,
    /// Its name.
    pub name: String,
}

/// How many cores a board has.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cores {
    /// When the system file does not say.
    pub default: u32,
    /// The most that a system file may ask for. Without this, the number is fixed.
    pub max: Option<u32>,
    /// Their least clock, below which the self-test fails.
    pub megahertz: Option<u32>,
    /// The sizes of page that they translate with.
    #[serde(default = "usual_page_sizes", deserialize_with = "sizes")]
    pub page_sizes: Vec<u64>,
}

/// Those of the Cortex-A53, A57 and A72.
fn usual_page_sizes() -> Vec<u64> {
    vec![4 * units::KIB, 64 * units::KIB]
}

/// Where a board's RAM is.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoardMemory {
    /// The size when the system file does not say.
    #[serde(deserialize_with = "size")]
    pub default: u64,
    /// The sizes that the board is made in. Without this, any whole number of MiB will do.
    #[serde(default, deserialize_with = "sizes")]
    pub models: Vec<u64>,
    /// The largest model's usable RAM, in rising order. A smaller model has the part that lies
    /// within its size of the first address.
    #[serde(deserialize_with = "spans")]
    pub banks: Vec<Span>,
}

/// The addresses and INTIDs of the base's emulated devices.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmulatedAddresses {
    /// The distributor.
    pub gic_distributor: u64,
    /// The GICv2 CPU interface, or the first GICv3 redistributor.
    pub gic_cpu: u64,
    /// The PL011.
    pub uart: u64,
    /// Its interrupt.
    pub uart_intid: u32,
    /// Its interrupt when the base has a real device on that one.
    pub spare_uart_intid: Option<u32>,
    /// The virtio console that carries mailboxes.
    pub mailbox: u64,
    /// Its interrupt.
    pub mailbox_intid: u32,
    /// The two pages of the watchdog.
    pub watchdog: u64,
}

/// A board's pins.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoardPins {
    /// How many there are.
    pub count: u8,
    /// The device that is their whole controller.
    pub controller: String,
    /// The device that is one domain's part of it, if the hypervisor can divide it.
    pub divided: Option<String>,
    /// At power-on, the pins below this are pulled up and the rest down. Without it they have no pulls.
    pub pulled_up_below: Option<u8>,
    /// Those that no domain can have.
    #[serde(default)]
    pub kept: Vec<KeptPins>,
}

/// Some pins that the board itself uses.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeptPins {
    /// The first of them.
    pub first: u8,
    /// The last.
    pub last: u8,
    /// What uses them.
    pub by: String,
}

/// A board's own device tree.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VendorTree {
    /// Its path among the trees in Debian's kernel package.
    pub file: String,
    /// What the root of any tree that replaces it must be compatible with.
    pub compatible: String,
}

/// What goes on a board's SD card besides the boot image, the device tree and the identity file.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    /// The Debian package that holds the boot loader.
    pub package: String,
    /// Each file's name on the card, and its path in that package.
    pub files: BTreeMap<String, String>,
    /// Lines of `config.txt`, which a system file cannot override.
    pub config: Vec<String>,
    /// Further lines, which it can.
    #[serde(default)]
    pub defaults: Vec<String>,
}

/// How a board runs a release. Its devices `card` and `fuses` then go to the monitor.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReleaseSupport {
    /// What kind those devices are.
    pub hardware: ReleaseHardware,
    /// Further lines of `config.txt`.
    #[serde(default)]
    pub config: Vec<String>,
    /// The modules that Linux needs for its disks, beside those of its devices.
    #[serde(default)]
    pub modules: Vec<String>,
}

/// See [`bartizan_abi::monitor::hardware`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReleaseHardware {
    /// An SD controller, and the VideoCore's mailbox.
    RaspberryPi,
    /// Two virtio disks.
    Virtio,
}

/// How QEMU emulates a board.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Qemu {
    /// The emulator.
    pub program: String,
    /// Its arguments, in which `{gic}`, `{cores}` and `{memory}` stand for the system's choices.
    pub arguments: Vec<String>,
    /// Further ones that choose a CPU with every size of page, if the board may have another CPU.
    #[serde(default)]
    pub every_page_size: Vec<String>,
}

/// A device that a system file can name.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoardDevice {
    /// What a system file calls it.
    #[serde(skip)]
    pub name: String,
    /// What it is, in a few words.
    pub description: String,
    /// Who has it when the system file does not say.
    pub owner: Option<Owner>,
    /// Its physical addresses, which a domain sees unchanged.
    #[serde(deserialize_with = "spans")]
    pub registers: Vec<Span>,
    /// The INTIDs of its shared interrupts, all level-triggered.
    #[serde(default)]
    pub interrupts: Vec<u32>,
    /// Present if it is a bus master.
    pub dma: Option<Dma>,
    /// For a device of a release's monitor, which is never stopped, the address that its DMA ends at.
    pub memory_limit: Option<u64>,
    /// Whether the board's hypervisor has a filter for its registers, which takes away every risk
    /// that it would carry. It must have its pages to itself, and only one range of them.
    #[serde(default)]
    pub filtered: bool,
    /// The number by which the board's hypervisor knows it, if that can divide its page and its
    /// interrupt line among domains.
    pub shared: Option<u32>,
    /// Whether its owner can read or rewrite the medium that the board boots from.
    #[serde(default)]
    pub boot_medium: bool,
    /// How its owner can disturb other domains, if it can: "stop their clocks", say.
    pub interference: Option<String>,
    /// The rate at which the boot loader leaves its clock running, in hertz.
    pub clock: Option<u32>,
    /// Lines of `config.txt` that set its pins, when a domain has it. Its owner owns those pins.
    #[serde(default)]
    pub config: Vec<String>,
    /// Those of them that its owner may name in `pins`, to drive them by itself.
    #[serde(default)]
    pub chip_selects: Vec<u8>,
    /// The Linux modules that drive it.
    #[serde(default)]
    pub modules: Vec<String>,
    /// What QEMU needs when a domain has it.
    #[serde(default)]
    pub qemu: DeviceQemu,
    /// The name of its node in a generated device tree.
    pub node: Option<String>,
    /// That node's entry in `/aliases`, by which Linux numbers it.
    pub alias: Option<String>,
    /// That node's properties. `reg` is made from the first of [`BoardDevice::registers`], and
    /// `interrupts` from [`BoardDevice::interrupts`] unless there is an `interrupt-map`.
    #[serde(default)]
    pub properties: BTreeMap<String, PropertyValue>,
}

/// Who has a device that the system file does not mention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    /// The hypervisor, always.
    Hypervisor,
    /// The base, unless it lists its own devices or another domain asks for this one.
    Base,
    /// The monitor of a release, and never any other domain.
    Release,
    /// Each domain that has `pins`.
    Pins,
}

/// A way in which a device lets its owner out of its domain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Risk {
    Dma,
    BootMedium,
    Interference,
}

impl Risk {
    pub const ALL: [Self; 3] = [Self::Dma, Self::BootMedium, Self::Interference];

    /// Its key in `accept`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Dma => "dma",
            Self::BootMedium => "boot_medium",
            Self::Interference => "interference",
        }
    }

    /// What the owner of `device` can do, if the device carries this risk.
    pub fn of(self, device: &BoardDevice) -> Option<&str> {
        match self {
            _ if device.filtered => None,
            Self::Dma => (device.dma.as_ref().is_some_and(|dma| !dma.smmu))
                .then_some("read and write other domains' RAM, as no SMMU filters this bus master"),
            Self::BootMedium => (device.boot_medium)
                .then_some("read the device's keys and replace the boot image on the boot medium"),
            Self::Interference => device.interference.as_deref(),
        }
    }
}

/// How a bus master reaches memory.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dma {
    /// The number by which the board's hypervisor knows how to stop it.
    pub master: u32,
    /// Whether the SMMU confines it to its owner's RAM.
    #[serde(default)]
    pub smmu: bool,
    /// It reaches only physical addresses below this, so its owner needs some RAM there.
    pub limit: Option<u64>,
    /// Whether the `dma-ranges` of its bus must be set to that limit, which the vendor's tree does not
    /// know of. Linux then copies what lies above it through a buffer below.
    #[serde(default)]
    pub sets_ranges: bool,
    /// How many bytes from a buffer's start its filter wants to be the owner's, whatever the buffer's
    /// length. Whole pages.
    pub overrun: Option<u64>,
}

/// What QEMU needs when a domain has a device.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeviceQemu {
    /// The `-device` that connects its owner to a network.
    pub network: Option<String>,
    /// Likewise a disk.
    pub disk: Option<String>,
    /// Arguments that go after all others, the user's included.
    pub trailing_arguments: Vec<String>,
    /// Whether QEMU lacks it.
    pub absent: bool,
    /// What its owner gets in its place under QEMU, and never on the real board.
    pub stand_in: Option<Box<BoardDevice>>,
}

/// A device-tree property, or a part of one.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum PropertyValue {
    /// `true`, for a property with no value.
    Present(bool),
    /// One cell.
    Cell(u32),
    /// A string; or `&gic` or `&clock`, for the phandle of the interrupt controller or bus clock.
    Text(String),
    /// Several of these, end to end.
    List(Vec<PropertyValue>),
}

impl Board {
    /// Every board, in order of name.
    pub fn all() -> &'static [Self] {
        static BOARDS: LazyLock<Vec<Board>> = LazyLock::new(|| {
            let parse = |&(name, board, system)| {
                Board::parse(name, board, system)
                    .unwrap_or_else(|error| panic!("boards/{name}/board.toml: {error}"))
            };
            FOLDERS.iter().map(parse).collect()
        });
        &BOARDS
    }

    /// The board called `name`, in any letter case.
    pub fn find(name: &str) -> Result<&'static Self> {
        Self::find_among(Self::all(), name)
    }

    /// The device called `name`, which the board's own description refers to.
    pub(crate) fn device(&self, name: &str) -> &BoardDevice {
        let device = self.devices.iter().find(|device| device.name == name);
        device.expect("a board names only its own devices")
    }

    pub(crate) fn find_among(boards: &'static [Self], name: &str) -> Result<&'static Self> {
        let named = |board: &&Self| board.name.eq_ignore_ascii_case(name.trim());
        boards.iter().find(named).ok_or_else(|| {
            error!("there is no board called `{name}`")
                .suggest(name, boards.iter().map(|board| board.name))
        })
    }

    /// The board with this `board.toml` and `system.toml`.
    pub fn parse(
        name: &'static str,
        description: &str,
        default_system: &'static str,
    ) -> Result<Self, toml::de::Error> {
        Ok(Self {
            name,
            default_system,
            ..toml::from_str(description)?
        })
    }
}

impl Firmware {
    /// The name of the binary for a GIC version.
    pub fn binary(&self, gic: u32) -> Option<&str> {
        let binary = self.binaries.iter().find(|binary| binary.gic == gic)?;
        Some(&binary.name)
    }
}

impl BoardMemory {
    /// The size of the largest model.
    pub fn max(&self) -> u64 {
        self.banks[self.banks.len() - 1].end() - self.banks[0].start
    }

    /// The usable RAM of the model with `size` bytes.
    pub fn banks_of(&self, size: u64) -> Vec<Span> {
        let end = self.banks[0].start + size;
        let present = self.banks.iter().filter(|bank| bank.start < end);
        present
            .map(|bank| Span::new(bank.start, bank.end().min(end) - bank.start))
            .collect()
    }
}

impl BoardDevice {
    /// The address below which it needs its owner's RAM, if it does not reach all.
    pub(crate) fn reach(&self) -> Option<u64> {
        self.memory_limit
            .or(self.dma.as_ref().and_then(|dma| dma.limit))
    }

    /// Whether the hypervisor keeps it for itself.
    pub(crate) fn is_hypervisors(&self) -> bool {
        self.owner == Some(Owner::Hypervisor)
    }

    /// The whole pages that its owner must be given.
    pub fn pages(&self) -> impl Iterator<Item = Span> {
        self.registers.iter().map(|registers| {
            let start = registers.start / PAGE * PAGE;
            Span::new(start, registers.end().next_multiple_of(PAGE) - start)
        })
    }
}

fn named<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<BoardDevice>, D::Error> {
    let devices = BTreeMap::<String, BoardDevice>::deserialize(input)?.into_iter();
    Ok(devices
        .map(|(name, device)| BoardDevice { name, ..device })
        .collect())
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    units::size(&String::deserialize(input)?).map_err(serde::de::Error::custom)
}

fn sizes<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u64>, D::Error> {
    let texts = Vec::<String>::deserialize(input)?;
    let sizes: Result<_> = texts.iter().map(|text| units::size(text)).collect();
    sizes.map_err(serde::de::Error::custom)
}

fn spans<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Span>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Written {
        start: u64,
        size: u64,
    }
    let spans = Vec::<Written>::deserialize(input)?.into_iter();
    Ok(spans.map(|span| Span::new(span.start, span.size)).collect())
}
