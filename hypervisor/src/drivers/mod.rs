//! Drivers for the devices that the hypervisor keeps for itself, and what the two GICs share.
//!
//! They are safe code over [`MmioDevice`]. A board says where each device is, and no domain is given any.

mod gicv2;
mod gicv3;
mod pci;
mod serial;
mod smmu;

use tock_registers::register_bitfields;

pub use self::gicv2::GicV2;
pub use self::gicv3::GicV3;
pub use self::pci::PciHost;
pub use self::serial::Serial;
pub use self::smmu::Smmu;
use crate::arch::mmio::MmioDevice;
use crate::ids::CoreId;
use crate::lock::Lock;
use crate::platform::gic::{Controller, InterfaceState, Priority};
use crate::vgic::{Change, Gic, Intid, Maintenance};

/// What only the boot needs of an interrupt controller.
pub trait GicDriver: Controller {
    /// The blocks of its registers that EL2 uses.
    fn devices(&self) -> impl Iterator<Item = MmioDevice>;
    /// Disables every shared interrupt and turns the distributor on, or says what this GIC lacks.
    fn reset(&self) -> Result<(), &'static str>;
}

register_bitfields![u32,
    // GICH_HCR and ICH_HCR_EL2.
    Hcr [
        En OFFSET(0) NUMBITS(1) [],
        LRENPIE OFFSET(2) NUMBITS(1) [],
        NPIE OFFSET(3) NUMBITS(1) [],
        /// GICv3 only.
        TDIR OFFSET(14) NUMBITS(1) [],
        EOIcount OFFSET(27) NUMBITS(5) [],
    ],
    // GICH_VMCR and ICH_VMCR_EL2.
    Vmcr [VEOIM OFFSET(9) NUMBITS(1) []],
    Typer [ITLinesNumber OFFSET(0) NUMBITS(5) []]
];

/// The distributor's registers, where both versions agree.
mod gicd {
    pub const CTLR: usize = 0x000;
    pub const TYPER: usize = 0x004;
    pub const IGROUPR: usize = 0x080;
    pub const IPRIORITYR: usize = 0x400;
    pub const ICFGR: usize = 0xC00;

    /// A bank's word in an array of set or clear registers.
    #[inline(always)]
    pub fn word(change: super::Change, bank: usize) -> usize {
        change as usize + 4 * (bank % 32)
    }
}

fn hypervisor_control(maintenance: Maintenance) -> u32 {
    let on_end = Hcr::LRENPIE.val(maintenance.unlisted_end.into());
    (Hcr::En::SET + on_end + Hcr::NPIE.val(maintenance.none_pending.into())).value
}

/// Leaves a bank's interrupts disabled and idle, with a guest's priority.
fn reset_bank(frame: MmioDevice, bank: usize) {
    for change in [Change::Disable, Change::Unpend, Change::Deactivate] {
        frame.write(change as usize + 4 * bank, u32::MAX);
    }
    for word in 0..8 {
        frame.write(
            gicd::IPRIORITYR + 32 * bank + 4 * word,
            u32::from_le_bytes([Priority::Guest as u8; 4]),
        );
    }
}

fn shared_banks(distributor: MmioDevice) -> impl Iterator<Item = usize> {
    1..=Typer::ITLinesNumber.read(distributor.read(gicd::TYPER)) as usize
}

fn set_edge(distributor: MmioDevice, intid: Intid, edge: bool) {
    // Interrupts of different domains share a register.
    static CONFIGURATION: Lock<()> = Lock::new(());
    let _held = CONFIGURATION.lock();
    let register = gicd::ICFGR + intid.index() / 16 * 4;
    let bit = 2 << (intid.index() % 16 * 2);
    let level = distributor.read(register) & !bit;
    distributor.write(register, if edge { level | bit } else { level });
}
