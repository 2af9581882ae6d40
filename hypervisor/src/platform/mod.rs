//! What the mechanisms need of the hardware, as small traits, and the architecture's plain data.
//!
//! A [`Platform`] names one implementation of each trait. All calls are resolved at compile time,
//! so they cost what a direct call would. The firmware's platform is a board on `arch` and
//! `drivers`; the host tests have a fake one.

mod cpu;
pub mod features;
mod filters;
pub mod gic;
mod guest;
pub(crate) mod pl011;
mod shared;
pub mod syndrome;

use core::sync::atomic::AtomicU64;

use bartizan_havc::Bank;

pub use self::cpu::{Block, Clock, NEVER, Processor, Sha256Vectors, Tlb};
pub use self::filters::Filters;
use self::gic::Controller;
pub use self::guest::{Context, Exit, LoadedGuest, Registers, Worker, WorkerExit};
pub use self::shared::SharedDevices;
use crate::ids::{DomainId, GuestAddr};
use crate::memory::PhysicalMemory;
use crate::vgic::Intid;

/// One machine's hardware.
pub trait Platform: Sized + 'static {
    /// The calling core.
    type Cpu: Processor + Clock + Tlb + LoadedGuest + Sha256Vectors;
    /// A virtual core's registers.
    type Context: Context;
    /// A pager's worker.
    type Worker: Worker<Self::Context>;
    /// One owner's RAM.
    type Ram: PhysicalMemory;
    /// The kind of interrupt controller.
    type Gic: Controller;
    /// The kind of console.
    type Serial: SerialPort;
    /// The kind of SMMU.
    type Smmu: Iommu;
    /// The register filters.
    type Filters: Filters;
    /// The pins, and the devices that domains share.
    type Shared: SharedDevices;

    /// The interrupt controller.
    const GIC: &Self::Gic;
    /// The console.
    const SERIAL: Self::Serial;
    /// The SMMU, if the board can have one.
    const SMMU: Option<Self::Smmu>;
    /// Whether the cores may have the crypto extension. If not, the binary has no code for it.
    const CRYPTO_EXTENSION: bool = false;
    /// The milliseconds between two rounds of [stress](crate::sched), which only tests want.
    const STRESS_PERIOD: Option<u64>;

    /// Stops the bus masters whose bits are set, calling `pause` during any long wait.
    fn stop_bus_masters(masters: u32, pause: impl FnMut());
    /// Keeps this core's past branches from steering the speculation of the guest that it now loads.
    fn clear_branch_history() {}
    /// Arms the watchdog, or starts its count again.
    fn feed_watchdog();
    /// Says whether the end of the run, however it comes, resets the board.
    fn reset_at_end(_resets: bool) {}
    /// Lets the console's last bit leave, and turns the board off or resets it.
    fn power_off() -> !;
}

/// The RAM of a validated system, from which each owner gets its part at boot.
pub trait SystemMemory {
    /// One owner's part. It panics at an address outside that.
    type Ram: PhysicalMemory;

    /// A domain's RAM, its downloads and its pager's pool.
    fn domain(&self, id: DomainId) -> Self::Ram;
    /// The memory of the channel with this index.
    fn channel(&self, index: usize) -> Self::Ram;
    /// The memory of the measurement log.
    fn measurements(&self) -> Self::Ram;
    /// The words of a domain's table pool.
    fn table_pool(&self, id: DomainId) -> &'static [AtomicU64];
    /// The bytes in which a paged domain's residency is kept. Panics at a second call for it.
    fn pager_entries(&mut self, id: DomainId) -> &'static mut [u8];
    /// The memory for policies, if it is large enough. Only the first call gets it.
    fn policy_banks(&mut self) -> Option<&'static mut [Bank; 2]>;
}

/// The real console, which only the service core uses once domains run.
pub trait SerialPort {
    /// The interrupt that announces input.
    fn intid(&self) -> Intid;
    /// Sends a byte, unless the FIFO is full.
    fn try_send(&self, byte: u8) -> bool;
    /// Takes a received byte. One that was damaged on the line comes as a zero.
    fn receive(&self) -> Option<u8>;
    /// Says whether a received byte interrupts.
    fn listen(&self, listen: bool);

    /// Sends a byte, when there is room.
    fn send(&self, byte: u8) {
        while !self.try_send(byte) {}
    }
}

/// What confines DMA, as far as its reports go.
pub trait Iommu: Copy {
    /// The edge that announces a blocked transfer.
    fn event_intid(&self) -> Intid;
    /// Empties the event queue, and returns the stream and address of its oldest blocked transfer.
    /// Only an event in an empty queue interrupts, so ask again until there is none.
    fn take_blocked(&self) -> Option<(u32, GuestAddr)>;
}
