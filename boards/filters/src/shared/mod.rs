//! The Pi's devices that several domains share: its pins, its extra PL011s, and its I2C and SPI buses.
//!
//! Each kind has one interrupt line, which one domain, its *holder*, gets as it gets any real
//! interrupt. Every other owner is *polled*: its interrupt enables stay here, so that its devices
//! never raise the line, and [`Shared::lines`] works out what they would have raised.
//!
//! Any core may call anything here at any time. Nothing but a reset waits for another core.

mod events;
mod pins;
mod ports;

use bartizan_abi::image::Wiring;

pub use self::events::INTERRUPTS_PER_SAMPLE;
use self::pins::Pins;
use self::ports::{PORTS, Ports};
use crate::{Refusal, Registers};

/// The physical address that the offsets of [`Registers`] count from here. It is that of the pins.
pub const BASE: u64 = 0xFE20_0000;
/// The number of the pins, as `board.toml` has it. The ports follow.
pub const PINS: u32 = 2;
/// The interrupt of the first bank of pins, which has all those of the header.
pub const PINS_INTID: u32 = 145;

const FIRST_PORT: u32 = PINS + 1;
/// Each device has this many bytes, and starts at a multiple of that.
const STRIDE: usize = 0x200;
/// Each interrupt line, and a bit for each device on it.
const LINES: [(u32, u32); 4] = [
    (PINS_INTID, 1 << PINS),
    (153, 0b1111 << FIRST_PORT),
    (149, 0b11_1111 << (FIRST_PORT + 4)),
    (150, 0b1111 << (FIRST_PORT + 10)),
];

/// The number of the device whose registers hold `address`, and the offset into those.
#[inline(always)]
pub fn find(address: u64) -> Option<(u32, usize)> {
    let offset = u32::try_from(address.checked_sub(BASE)?).ok()? as usize;
    let device = match offset - offset % STRIDE {
        0 => PINS,
        start => FIRST_PORT + PORTS.iter().position(|port| port.start == start)? as u32,
    };
    Some((device, offset % STRIDE))
}

/// One load or store.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// The device's number, from [`find`].
    pub device: u32,
    /// Likewise the offset.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
    /// What is stored, unless it is a load.
    pub stored: Option<u32>,
}

/// The state of all the devices.
pub struct Shared {
    pins: Pins,
    ports: Ports,
}

impl Shared {
    /// Before any domain has been reset.
    pub const fn new() -> Self {
        Self {
            pins: Pins::new(),
            ports: Ports::new(),
        }
    }

    /// Carries out an access of `owner`, which has that device, and returns what was loaded. With
    /// `None`, another core was using the register, and the access has to be made again.
    #[inline(always)]
    pub fn access(
        &self,
        chip: &mut impl Registers,
        owner: &Wiring,
        access: Access,
    ) -> Result<Option<u32>, Refusal> {
        let Access { device, offset, .. } = access;
        // Linux reaches a PL011 by half words.
        if offset % 4 != 0 || access.size > 4 || device == PINS && access.size != 4 {
            return Err(Refusal("the access is not of one register"));
        }
        match (device.checked_sub(FIRST_PORT), access.stored) {
            (None, None) => self.pins.read(chip, owner, offset).map(Some),
            (None, Some(value)) => Ok(self.pins.write(chip, owner, offset, value)?.then_some(0)),
            (Some(port), stored) => {
                let is_polled = owner.polled & 1 << device != 0;
                let loaded = (self.ports).access(chip, port as usize, is_polled, offset, stored);
                loaded.map(Some)
            }
        }
    }

    /// Puts the pins of `owner`, whose cores have left, at their safe levels, and stops its ports.
    pub fn reset(&self, chip: &mut impl Registers, owner: &Wiring) {
        self.pins.reset(chip, owner);
        for port in ports(owner.devices) {
            self.ports.reset(chip, port);
        }
    }

    /// Puts the pins of `owner` at their safe levels for good. It waits for no other core.
    pub fn freeze(&self, chip: &mut impl Registers, owner: &Wiring) {
        self.pins.freeze(chip, owner);
    }

    /// Looks for events on the polled pins. One core calls this, periodically. A chip that has no
    /// edge detectors shows only the changes that last until then.
    pub fn sample(&self, chip: &mut impl Registers, detects_edges: bool) {
        self.pins.events.sample(chip, detects_edges);
    }

    /// Takes the polled pins' events off [`PINS_INTID`], and says whether its holder has any.
    #[inline(always)]
    pub fn screen(&self, chip: &mut impl Registers) -> bool {
        self.pins.events.screen(chip)
    }

    /// Passes `each` the INTID and the level of the polled lines of `owner` that `devices` are on.
    #[inline(always)]
    pub fn lines(
        &self,
        chip: &mut impl Registers,
        owner: &Wiring,
        devices: u32,
        mut each: impl FnMut(u32, bool),
    ) {
        for (intid, members) in LINES {
            let polled = members & owner.polled;
            if polled & devices != 0 {
                let is_high = match intid {
                    PINS_INTID => self.pins.events.pending(chip, owner) != 0,
                    _ => ports(polled).any(|port| self.ports.pending(chip, port) != 0),
                };
                each(intid, is_high);
            }
        }
    }
}

impl Default for Shared {
    fn default() -> Self {
        Self::new()
    }
}

/// The index of each port among `devices`.
fn ports(devices: u32) -> impl Iterator<Item = usize> {
    each(devices >> FIRST_PORT).take_while(|&port| port < PORTS.len())
}

/// The position of each bit that is set.
#[inline(always)]
fn each(mut bits: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
