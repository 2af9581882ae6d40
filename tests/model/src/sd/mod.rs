//! The Pi's SD controller and a card, behind the filter that ships.
//!
//! Both are written from the SD specifications and from what Linux's drivers work around, and share
//! no constant with the filter. Where a controller may do either of two things, the model does the
//! more harmful one. It notes the first [`Harm`] that is done.

pub mod attack;
mod card;
mod controller;
mod driver;
mod rig;
#[cfg(test)]
mod tests;

/// What the filter is there to prevent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// A sector below the disk was read, written or erased.
    HiddenSector,
    /// DMA reached RAM that is not the guest's, or wrote to its protected code.
    ForeignRam,
    /// The card was locked, protected, reprogrammed or given over to its vendor's commands.
    CardChanged,
    /// The card may have taken a command for any other.
    GarbledCommand,
    /// The guest read what the boot loader left in the controller's buffer.
    StaleBuffer,
    /// The controller was asked for something whose effect is not known.
    Undefined,
}
