//! A board's register filters, which stand between a domain and the devices that could let it out.
//!
//! A filtered device's pages are never mapped, so each load and store there traps. A board that has
//! no filters names `()`, and none of this is compiled.

use core::fmt::Arguments;

use bartizan_abi::image::{Mapping, Span};

use crate::ids::GuestAddr;

/// A board's filters, which it numbers from 0 to 31.
pub trait Filters {
    /// Whether there are any.
    const ANY: bool;

    /// The filter whose device's pages hold `address`, and the offset into those.
    fn find(address: GuestAddr) -> Option<(u32, usize)>;

    /// Makes a filter forget the last boot of its owner, whose cores have left and whose bus masters
    /// have stopped. The owner has `ram`, of which a monitor may have `code` write-protected at any
    /// time in the next boot. Calls `pause` during any long wait, and `log` with a line for the console.
    fn reset(
        filter: u32,
        ram: &[Mapping],
        code: Span,
        pause: impl FnMut(),
        log: impl Fn(Arguments),
    );

    /// Carries out an aligned store of `stored`, or else a load, and returns what was loaded. An
    /// error is the rule that the access broke. Several cores may call this at once.
    fn access(
        filter: u32,
        offset: usize,
        size: usize,
        stored: Option<u32>,
    ) -> Result<u32, &'static str>;

    /// Lends the card's controller to a monitor, as [`BORROW_CARD`](bartizan_abi::board::operation::BORROW_CARD) says.
    fn borrow_card(_by_force: bool) -> Option<u32> {
        Some(0)
    }

    /// Ends that loan, or withdraws the request for it.
    fn return_card() {}
}

impl Filters for () {
    const ANY: bool = false;

    fn find(_: GuestAddr) -> Option<(u32, usize)> {
        None
    }

    fn reset(_: u32, _: &[Mapping], _: Span, _: impl FnMut(), _: impl Fn(Arguments)) {}

    fn access(_: u32, _: usize, _: usize, _: Option<u32>) -> Result<u32, &'static str> {
        Err("the board has no filters")
    }
}
