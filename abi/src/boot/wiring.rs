//! A domain's pins, and its part of the devices that a board divides among domains.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The pins that a domain can have are numbered below this.
pub const MAX_PINS: usize = 32;

/// One domain's pins and shared devices. It is all zeros if the domain has none.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Wiring {
    /// A bit for each pin that it owns, those of its devices included.
    pub pins: u32,
    /// Those whose safe level is high.
    pub high: u32,
    /// Each pin's function while the domain does not run: [`Wiring::INPUT`], [`Wiring::OUTPUT`], or
    /// the board's code for the device that the pin belongs to.
    pub functions: [u8; MAX_PINS],
    /// Likewise its pull: 0 for none, [`Wiring::PULL_UP`] or [`Wiring::PULL_DOWN`].
    pub pulls: [u8; MAX_PINS],
    /// A bit for each of the board's shared devices that it owns, as the board numbers them.
    pub devices: u32,
    /// Those whose interrupt line another domain has, and which are therefore polled.
    pub polled: u32,
    /// A bit for each of [`Domain::devices`](super::domain::Domain::devices) in which other domains
    /// have pins too.
    pub divided: u64,
}

impl Wiring {
    /// The function of a pin that is read.
    pub const INPUT: u8 = 0;
    /// The function of a pin that is driven.
    pub const OUTPUT: u8 = 1;
    /// A resistor to the supply.
    pub const PULL_UP: u8 = 1;
    /// A resistor to ground.
    pub const PULL_DOWN: u8 = 2;
}
