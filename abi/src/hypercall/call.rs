//! Calls from a guest to the hypervisor, beside PSCI.
//!
//! They follow the SMC Calling Convention: `HVC #0` or `SMC #0`, the function in `w0`, arguments
//! in `x1` to `x3`. `x0` returns a count or a negative [`Error`]; `x1` to `x3` may be overwritten,
//! and every other register is kept. A buffer is named by its guest-physical address, lies in the
//! caller's own RAM (a pinned part, if it is paged), and must be mapped write-back and
//! inner-shareable.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Returns [`UID`] in `w0` to `w3`.
pub const GET_UID: u32 = 0x8600_FF01;
/// Identifies this hypervisor.
pub const UID: [u32; 4] = [0x7472_6162, 0x6E61_7A69, 0x8F4C_21B7, 0x5D03_9AE6];
/// Returns [`REVISION`] in `w0` and `w1`.
pub const GET_REVISION: u32 = 0x8600_FF03;
/// The major and minor version of these calls. A new minor version only adds.
pub const REVISION: [u32; 2] = [1, 1];

/// Monitors only. Moves the next message from the relaying domain into the buffer at `x1`, of `x2`
/// bytes, and returns its length. A message that does not fit is dropped with [`Error::Invalid`].
pub const MAILBOX_RECEIVE: u32 = 0xC600_0001;
/// Monitors only. Sends the `x2` bytes at `x1` to the relaying domain as one message.
pub const MAILBOX_SEND: u32 = 0xC600_0002;
/// The longest mailbox message.
pub const MAILBOX_MESSAGE_MAX: usize = 4096;

/// Monitors only. Returns the watched domain's generation, which is odd while the domain runs.
///
/// It turns even before a stop or reset changes any of the domain's memory, and odd again once a
/// fresh copy of its images is in place. So whatever a monitor read between two calls that
/// returned the same odd value belongs to that one boot.
pub const WATCH_GENERATION: u32 = 0xC600_0003;

/// Monitors only. Takes the oldest waiting alarm: returns its [`AlarmSource`], with the address
/// concerned in `x1` and the PC in `x2`, or 0 for none; or [`Error::Again`].
pub const TAKE_ALARM: u32 = 0xC600_0004;

/// Rings the other end of the channel whose index is `x1`: its interrupt is raised, as an edge.
pub const CHANNEL_RING: u32 = 0xC600_0005;

/// Carries out the [`control`](crate::control) request of `x2` bytes in the buffer at `x1`, which
/// has room for `x3`. Leaves the reply there, cut short if need be, and returns its length.
pub const CONTROL: u32 = 0xC600_0006;

/// Scheduled monitors only. Gives up the core until the counter reaches `x1`, or until the doorbell
/// has rung since the last sleep ended. It may end sooner.
pub const SLEEP: u32 = 0xC600_0007;

/// Monitors only. Writes to the buffer at `x2` the [`ControlRegisters`] that the watched domain's
/// core `x1` had at some moment since the counter read `x3`, and returns 1; or returns 0 if the core
/// is off. After [`Error::Again`] the core has been asked for them.
pub const WATCH_REGISTERS: u32 = 0xC600_0008;

/// Monitors only. Succeeds if the policy lets the caller run a new payload.
pub const MAY_LOAD_PAYLOAD: u32 = 0xC600_0009;

/// Monitors only. Write-protects the watched kernel's code until that domain is reset, if its
/// generation is `x3`. From then on only the patches land that the [`integrity`](crate::integrity)
/// settings allow: the `x2` bytes at `x1` in the caller, as the boot image has them.
pub const ENFORCE: u32 = 0xC600_000A;

/// Monitors only. Copies the last that the watched domain wrote to its console into the `x2` bytes
/// at `x1`, and returns how many it copied. `x1` returns how many it has written in all its boots.
pub const WATCH_CONSOLE: u32 = 0xC600_000B;

/// Monitors only. Says that the caller has cleared its verdict, so alarms that are raised once may
/// come again. If `x1` is 1, the relaying domain first boots afresh.
pub const RELEASE: u32 = 0xC600_000C;

/// Feeds the caller's watchdog, and returns its period in milliseconds. A domain that has none gets
/// [`Error::NotSupported`].
pub const FEED_WATCHDOG: u32 = 0xC600_000E;

/// Returns why the caller last booted, as one of [`reset`](crate::control::reset), and in `x1` how
/// many of its boots in a row have failed.
pub const RESET_CAUSE: u32 = 0xC600_000F;

/// Ends the caller's boot as a fault, so that `on_fault` applies. It is reported with `x1` as its
/// address, and `x2` as its pc.
pub const FAIL: u32 = 0xC600_0011;

/// The EL1 registers that decide what code a core runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlRegisters {
    /// `SCTLR_EL1`: the MMU's and the caches' switches.
    pub sctlr: u64,
    /// `TCR_EL1`: the shape of the translation tables.
    pub tcr: u64,
    /// `TTBR0_EL1`: the tables for low addresses.
    pub ttbr0: u64,
    /// `TTBR1_EL1`: the tables for high addresses.
    pub ttbr1: u64,
    /// `MAIR_EL1`: the memory types.
    pub mair: u64,
    /// `VBAR_EL1`: the exception vectors.
    pub vbar: u64,
}

/// What the hypervisor saw the watched domain do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AlarmSource {
    /// One of its cores reached outside the domain, or did what the hypervisor cannot emulate.
    Fault = 1,
    /// The SMMU blocked one of its devices.
    Dma = 2,
    /// The policy refused a domain that the system file quarantines for that. It may be any domain.
    Denial = 16,
    /// A page of some paged domain, which need not be the watched one, was changed in its store.
    Pager = 3,
    /// One of its cores tried to write code that is protected.
    CodeWrite = 4,
    /// It closed its [measurer's port](crate::measure::PORT). The address is its generation.
    Measurer = 5,
    /// A device's filter refused one of its accesses. The address is the register's.
    Filter = 6,
}

impl AlarmSource {
    /// Decodes the result of [`TAKE_ALARM`].
    pub fn from_code(code: u64) -> Option<Self> {
        [
            Self::Fault,
            Self::Dma,
            Self::Pager,
            Self::CodeWrite,
            Self::Measurer,
            Self::Filter,
            Self::Denial,
        ]
        .into_iter()
        .find(|source| *source as u64 == code)
    }
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i64)]
pub enum Error {
    /// There is no such function.
    NotSupported = -1,
    /// An argument is out of range.
    Invalid = -2,
    /// The caller may not do this.
    Denied = -3,
    /// There is nothing to take, or no room to put. The doorbell rings when that changes.
    Again = -4,
    /// Mailbox calls only, once for each time that the relaying domain has been suspended. Messages
    /// that were on their way then, in either direction, may be gone. This call moved none.
    Lost = -5,
}

impl Error {
    /// Splits a call's `x0` into a count or an error.
    pub fn check(x0: u64) -> Result<u64, Self> {
        match x0 as i64 {
            0.. => Ok(x0),
            -2 => Err(Self::Invalid),
            -3 => Err(Self::Denied),
            -4 => Err(Self::Again),
            -5 => Err(Self::Lost),
            _ => Err(Self::NotSupported),
        }
    }
}
