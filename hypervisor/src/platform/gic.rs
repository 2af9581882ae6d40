//! The interrupt controller, as the hypervisor uses it for itself.
//!
//! It runs with `EOImode` 1, which parts the drop in priority from deactivation. So EL2 can pass an
//! interrupt on, and leave the guest to deactivate it.

use bartizan_abi::image::Span;

use crate::ids::CoreId;
use crate::vgic::{Change, Gic, Intid};

/// The EL2 timer's interrupt.
pub const EL2_TIMER: Intid = Intid(26);
/// From here up, an acknowledged number means that no interrupt was pending.
pub const SPURIOUS: u32 = 1020;

/// The state of a guest's CPU interface, apart from its list registers.
#[derive(Clone, Copy, Default)]
pub struct InterfaceState {
    /// GICH_VMCR or ICH_VMCR_EL2.
    pub vmcr: u64,
    /// GICH_APR, or ICH_AP0R0_EL2 and ICH_AP1R0_EL2.
    pub active_priorities: [u64; 2],
}

/// Which physical interrupt is taken first. Whatever a guest can keep pending comes after what it
/// could otherwise starve. Nothing is preempted, since EL2 drops the priority at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// The hypervisor's timer and devices.
    Own = 0x80,
    /// Other cores' SGIs, and maintenance.
    Request = 0xA0,
    /// Guests' timers and devices.
    Guest = 0xC0,
}

impl Priority {
    /// The priority mask that lets this priority and the more urgent ones through.
    pub fn mask(self) -> u32 {
        self as u32 + 0x20
    }
}

/// What the hypervisor needs from an interrupt controller, beyond what virtual distributors do.
pub trait Controller: Gic + 'static {
    /// The page that guests get as their CPU interface, if that is memory-mapped.
    fn guest_interface(&self) -> Option<Span>;
    /// Prepares the calling `core`, with all its private interrupts disabled.
    fn reset_core(&self, core: CoreId);

    /// Sets an interrupt's priority.
    fn set_priority(&self, core: CoreId, intid: Intid, priority: Priority);
    /// Keeps interrupts that are less urgent than `lowest` from the calling core. They stay pending.
    fn set_priority_mask(&self, lowest: Priority);
    /// Takes the most urgent pending interrupt.
    fn acknowledge(&self) -> u32;
    /// The number in what [`Self::acknowledge`] returned.
    fn number(acknowledged: u32) -> u32;
    /// Lets other interrupts through. This one stays active.
    fn drop_priority(&self, acknowledged: u32);
    /// Lets this one through again.
    fn deactivate(&self, acknowledged: u32);

    /// Turns the calling core's virtual CPU interface on, with this state.
    fn load(&self, interface: &InterfaceState);
    /// Turns it off, and returns its state.
    fn save(&self) -> InterfaceState;
    /// Whether the guest has `EOImode` 1, and so deactivates interrupts by a write of its own.
    fn guest_has_eoimode1(&self) -> bool;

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
