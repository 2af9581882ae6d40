//! Drivers for the devices that the hypervisor keeps for itself.

mod gicv2;
mod gicv3;
mod pci;
mod serial;
mod smmu;

use bartizan_abi::image::Span;
use tock_registers::register_bitfields;

pub use self::gicv2::GicV2;
pub use self::gicv3::GicV3;
pub use self::pci::PciHost;
pub use self::serial::Serial;
pub use self::smmu::Smmu;
use crate::arch::mmio::Device;
use crate::ids::CoreId;
use crate::vgic::{Change, Gic, Intid, Maintenance};

/// The SGI that brings a core into EL2.
pub const KICK: Intid = Intid(0);
/// The virtual CPU interface's maintenance interrupt.
pub const MAINTENANCE: Intid = Intid(25);
/// The EL2 timer's interrupt.
pub const EL2_TIMER: Intid = Intid(26);
/// From here up, an acknowledged number means that no interrupt was pending.
pub const SPURIOUS: u32 = 1020;

/// The state of a guest's CPU interface, apart from its list registers.
#[derive(Clone, Copy, Default)]
pub struct Interface {
    control: u64,
    active_priorities: [u64; 2],
}

/// What the kernel needs from an interrupt controller, beyond what virtual distributors do.
///
/// It runs with priority drop and deactivation apart, so that a guest can do the second.
pub trait Controller: Gic {
    /// The blocks of its registers that EL2 uses.
    fn devices(&self) -> impl Iterator<Item = Device>;
    /// The page that guests get as their CPU interface, if that is memory-mapped.
    fn guest_interface(&self) -> Option<Span>;
    /// Disables every shared interrupt and turns the distributor on.
    fn reset(&self);
    /// Prepares the calling `core`, with all its private interrupts disabled.
    fn reset_core(&self, core: CoreId);

    /// Ranks an interrupt.
    fn set_rank(&self, core: CoreId, intid: Intid, rank: Rank);
    /// Keeps interrupts that rank below `lowest` from the calling core. They stay pending.
    fn admit(&self, lowest: Rank);
    /// Takes the most urgent pending interrupt.
    fn acknowledge(&self) -> u32;
    /// The number in what [`Self::acknowledge`] returned.
    fn number(acknowledged: u32) -> u32;
    /// Lets other interrupts through. This one stays active.
    fn drop_priority(&self, acknowledged: u32);
    /// Lets this one through again.
    fn finish(&self, acknowledged: u32);

    /// Turns the calling core's virtual CPU interface on, with this state.
    fn load(&self, interface: &Interface);
    /// Turns it off, and returns its state.
    fn save(&self) -> Interface;
    /// Whether the guest deactivates interrupts apart from dropping their priority.
    fn guest_splits_end(&self) -> bool;

    /// Whether an interrupt that is pending again when a guest deactivates it stays unsignalled
    /// until some other interrupt line changes.
    fn misses_linked_ends(&self) -> bool {
        false
    }

    /// Enables or disables one of the hypervisor's own interrupts.
    fn set_enabled(&self, core: CoreId, intid: Intid, enabled: bool) {
        let change = if enabled {
            Change::Enable
        } else {
            Change::Disable
        };
        self.change(core, intid.bank(), intid.bit(), change);
    }
}

register_bitfields![u32,
    // GICH_HCR and ICH_HCR_EL2.
    Hcr [
        ENABLE OFFSET(0) NUMBITS(1) [],
        ON_UNLISTED_END OFFSET(2) NUMBITS(1) [],
        ON_NONE_PENDING OFFSET(3) NUMBITS(1) [],
        /// GICv3 only.
        TRAP_DEACTIVATE OFFSET(14) NUMBITS(1) [],
        UNLISTED_ENDS OFFSET(27) NUMBITS(5) [],
    ],
    // GICH_VMCR and ICH_VMCR_EL2.
    Vmcr [SPLIT_END OFFSET(9) NUMBITS(1) []],
    Typer [LAST_BANK OFFSET(0) NUMBITS(5) []]
];

/// The distributor's registers, where both versions agree.
mod gicd {
    pub const CTLR: usize = 0x000;
    pub const TYPER: usize = 0x004;
    pub const IGROUPR: usize = 0x080;
    pub const IPRIORITYR: usize = 0x400;
    pub const ICFGR: usize = 0xC00;
}

/// Which physical interrupt is taken first. Whatever a guest can keep pending ranks below what it
/// could otherwise starve. Nothing is preempted, since EL2 drops the priority at once.
#[derive(Clone, Copy)]
pub enum Rank {
    /// The hypervisor's timer and devices.
    Own = 0x80,
    /// Kicks and maintenance.
    Request = 0xA0,
    /// Guests' timers and devices.
    Guest = 0xC0,
}

impl Rank {
    /// The priority mask that lets this rank and those above it through.
    fn mask(self) -> u32 {
        self as u32 + 0x20
    }
}

fn hypervisor_control(maintenance: Maintenance) -> u32 {
    let on_end = Hcr::ON_UNLISTED_END.val(maintenance.unlisted_end.into());
    (Hcr::ENABLE::SET + on_end + Hcr::ON_NONE_PENDING.val(maintenance.none_pending.into())).value
}

/// Leaves a bank's interrupts disabled and idle, with a guest's rank.
fn reset_bank(frame: Device, bank: usize) {
    for change in [Change::Disable, Change::Unpend, Change::Deactivate] {
        frame.write(change as usize + 4 * bank, u32::MAX);
    }
    for word in 0..8 {
        frame.write(
            gicd::IPRIORITYR + 32 * bank + 4 * word,
            u32::from_le_bytes([Rank::Guest as u8; 4]),
        );
    }
}

fn shared_banks(distributor: Device) -> impl Iterator<Item = usize> {
    1..=Typer::LAST_BANK.read(distributor.read(gicd::TYPER)) as usize
}

fn set_edge(distributor: Device, intid: Intid, edge: bool) {
    // Interrupts of different domains share a register.
    static CONFIGURATION: crate::Lock<()> = crate::Lock::new(());
    let _held = CONFIGURATION.lock();
    let register = gicd::ICFGR + intid.index() / 16 * 4;
    let bit = 2 << (intid.index() % 16 * 2);
    let level = distributor.read(register) & !bit;
    distributor.write(register, if edge { level | bit } else { level });
}
