//! A board's pins, and the devices that it divides among domains although they share a page or an
//! interrupt line.
//!
//! One domain holds each such line, and gets it as it gets any real interrupt. For the line's other
//! owners the board works out a level, which the service core polls. A board that has none of this
//! names `()`.

use bartizan_abi::image::Wiring;

use crate::ids::GuestAddr;

/// A board's shared devices. They are numbered along with its [`Filters`](super::Filters). Only
/// [`Self::reset`] may wait for another core.
pub trait SharedDevices {
    /// The interrupt that has to be [screened](Self::screen), if there is one.
    const SCREENED: Option<u32> = None;

    /// The device whose registers hold `address`, and the offset into those.
    fn find(_address: GuestAddr) -> Option<(u32, usize)> {
        None
    }

    /// As [`Filters::access`](super::Filters::access), for a device and an offset that were found. With
    /// `None`, nothing has happened, and the access has to be made again.
    fn access(
        _owner: &Wiring,
        _found: (u32, usize),
        _size: usize,
        _stored: Option<u32>,
    ) -> Result<Option<u32>, &'static str> {
        Err("the board shares no device")
    }

    /// Puts the pins of `owner`, whose cores have left, at their safe levels, and stops its devices.
    fn reset(_owner: &Wiring) {}

    /// Puts them at their safe levels as the run ends, whatever other cores are doing.
    fn freeze(owner: &Wiring) {
        Self::reset(owner);
    }

    /// Looks for what [`Self::lines`] cannot see by itself. The service core calls this as it polls.
    fn sample() {}

    /// Passes `each` the INTID and the level of the polled lines of `owner` that `devices` are on.
    fn lines(_owner: &Wiring, _devices: u32, _each: impl FnMut(u32, bool)) {}

    /// Whether [`Self::SCREENED`], which this core has acknowledged, is for the line's holder.
    fn screen() -> bool {
        true
    }
}

impl SharedDevices for () {}
