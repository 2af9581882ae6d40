//! Supervising a domain: feeding its watchdog, and learning why it was restarted.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::MAX_NAME;

/// Monitors only. Writes to the buffer at `x1` the [`Failure`] of the first domain from index `x2` on that
/// has one, and returns that domain's index, or else [`Again`](crate::call::Error::Again). Only each
/// domain's last one is kept, until it is taken.
pub const TAKE_FAILURE: u32 = 0xC600_0010;

/// The names of [`Failure::registers`], after `x0` to `x30`. The last three tell of the guest's own
/// last exception, in whose handler many a program hangs.
pub const SPECIAL_REGISTERS: [&str; 6] = ["sp", "pc", "pstate", "esr_el1", "elr_el1", "far_el1"];

/// A core's `x0` to `x30`, and then its [`SPECIAL_REGISTERS`].
pub type Registers = [u64; 31 + SPECIAL_REGISTERS.len()];

/// How a domain's boot ended, when that was by a fault or by its watchdog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Failure {
    /// The domain's name: ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// How many times it has failed since the board started.
    pub count: u32,
    /// [`FAULT`](crate::control::reset::FAULT) or [`WATCHDOG`](crate::control::reset::WATCHDOG).
    pub cause: u8,
    /// 1 if it restarts, and 0 if it stays stopped.
    pub restarts: u8,
    /// The virtual core that faulted, or else the first that was on.
    pub core: u8,
    /// 1 if the policy lets the monitor use the domain's console. Otherwise the rest is zeros.
    pub has_details: u8,
    /// The address of a fault.
    pub address: u64,
    /// That core's registers.
    pub registers: Registers,
    /// The last that the domain wrote to its console, padded with zeros.
    pub console: [u8; 512],
}
