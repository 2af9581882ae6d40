//! Requests from a domain to the hypervisor: lending cores, and managing sandboxes.
//!
//! A [`Request`] and its data make one message of at most [`MESSAGE_MAX`] bytes, and a [`Reply`] and
//! its data answer it. They travel on the virtio console port [`PORT`], one message to each `write`
//! and `read`, or by [`call::CONTROL`](crate::call::CONTROL).
//!
//! | Offset | Request | Reply |
//! |---|---|---|
//! | 0 | `u16` [`VERSION`] | `u16` [`VERSION`] |
//! | 2 | `u16` [`operation`] | The same |
//! | 4 | `u32` tag, chosen by the caller | The same. Skip a reply with another tag |
//! | 8 | `u32` index of a domain, or [`CALLER`] | `u64` [`Refusal`], or 0 |
//! | 12 | `u32` physical core | |
//! | 16 | `u64` argument | Data |
//! | 24 | Data | |
//!
//! A request that is refused changes nothing. A transition takes effect at once: the core follows
//! within a bounded time, whatever the domain on it does.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::{MAX_CORES, MAX_NAME};

/// The version of this protocol. A later one may add operations, and fields at the end of a reply.
pub const VERSION: u16 = 1;
/// The port's name.
pub const PORT: &str = "control";
/// The longest message, with its header.
pub const MESSAGE_MAX: usize = 4096;
/// As a request's domain, the caller.
pub const CALLER: u32 = u32::MAX;
/// The most segments in a downloaded program.
pub const MAX_SEGMENTS: usize = 8;

/// Values of [`Request::operation`], beside those of [`policy`](crate::policy::operation) and
/// [`measure`](crate::measure::EXTEND).
pub mod operation {
    /// Returns the domain's [`Status`](super::Status).
    pub const STATUS: u16 = 1;
    /// Gives a sandbox one of the base's cores, which the base has turned off. A sandbox that is not
    /// suspended or running boots afresh.
    pub const LEND: u16 = 2;
    /// Gives a sandbox a core that another sandbox has.
    pub const SWITCH: u16 = 3;
    /// Takes a core from the sandbox that has it. The base can then turn it on.
    pub const RECLAIM: u16 = 4;
    /// Has a sandbox scrubbed and booted afresh, as soon as it has a core, or else a domain that is
    /// [restartable](crate::image::flag::RESTARTABLE).
    pub const RESTART: u16 = 5;
    /// Adds the data to a download, for a sandbox or for an [`UPDATE`]. The argument is how many bytes
    /// were sent before; zero begins anew. The domain's present program is untouched.
    pub const DOWNLOAD: u16 = 6;
    /// Makes the download the program of a sandbox that has no core, and restarts that. The argument
    /// is its entry point, and the data its [`Load`](crate::image::Load)s, whose offsets are into
    /// the download: up to [`MAX_SEGMENTS`](super::MAX_SEGMENTS) triples of `u64`, each an address, an
    /// offset and a size.
    pub const INSTALL: u16 = 7;
    /// Never requested. Sent on a sandbox's port, with no data, when its number of cores changes.
    pub const CORES_CHANGED: u16 = 8;
    /// Monitors only. Makes the download the program of a domain that has cores, and restarts that.
    /// The argument is its version, and the data its verified [`Manifest`](crate::program::Manifest).
    pub const UPDATE: u16 = 9;
    /// Returns a paged domain's [`Statistics`](crate::pager::Statistics).
    pub const PAGING: u16 = 0x20;
}

/// As the argument of [`operation::LEND`]: only say whether it would work once the core is off.
pub const REHEARSE: u64 = 1;

/// The start of a request.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    /// [`VERSION`].
    pub version: u16,
    /// One of [`operation`].
    pub operation: u16,
    /// Comes back in the reply, which tells it from one that a dead program left behind.
    pub tag: u32,
    /// The domain that is acted on.
    pub domain: u32,
    /// The core that moves.
    pub core: u32,
    /// Depends on the operation.
    pub argument: u64,
}

/// The start of a reply.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reply {
    /// [`VERSION`].
    pub version: u16,
    /// The request's operation.
    pub operation: u16,
    /// The request's tag.
    pub tag: u32,
    /// Zero, or a [`Refusal`].
    pub refusal: u64,
}

/// Values of [`Status::state`].
pub mod state {
    /// It will be scrubbed and booted, as soon as it has a core.
    pub const FRESH: u32 = 0;
    /// It is on, and has a core.
    pub const RUNNING: u32 = 1;
    /// It is on, and will resume where it was when it has a core.
    pub const SUSPENDED: u32 = 2;
    /// It turned itself off.
    pub const OFF: u32 = 3;
    /// It was stopped after a fault.
    pub const FAULTED: u32 = 4;

    /// The word for a state.
    pub fn name(state: u32) -> &'static str {
        match state {
            FRESH => "fresh",
            RUNNING => "running",
            SUSPENDED => "suspended",
            OFF => "off",
            FAULTED => "faulted",
            _ => "unknown",
        }
    }
}

/// Values of [`Status::last_reset`].
pub mod reset {
    /// It has not been reset since the board was.
    pub const BOARD: u8 = 0;
    /// It asked.
    pub const REQUESTED: u8 = 1;
    /// It faulted.
    pub const FAULT: u8 = 2;
    /// The base restarted it, or gave it a new program.
    pub const BASE: u8 = 3;
    /// An operator released the device.
    pub const RELEASE: u8 = 4;
    /// Its watchdog expired.
    pub const WATCHDOG: u8 = 5;
    /// It was given a signed program.
    pub const UPDATE: u8 = 6;

    /// The word for a cause.
    pub fn name(cause: u8) -> &'static str {
        match cause {
            BOARD => "board",
            REQUESTED => "requested",
            FAULT => "fault",
            BASE => "base",
            RELEASE => "release",
            WATCHDOG => "watchdog",
            UPDATE => "update",
            _ => "unknown",
        }
    }
}

/// One domain, as it is now.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Status {
    /// ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// The domain's index.
    pub domain: u32,
    /// One of [`role`](crate::image::role).
    pub role: u32,
    /// One of [`state`].
    pub state: u32,
    /// How many virtual cores it has.
    pub vcpus: u32,
    /// A bit for each virtual core that is on.
    pub vcpus_on: u32,
    /// A bit for each physical core that it has now.
    pub cores: u32,
    /// The physical core of each virtual one, or 255. A sandbox has none of its own.
    pub own_cores: [u8; MAX_CORES],
    /// How long its virtual cores have been on physical ones in all, in ticks of the counter.
    pub ticks: u64,
    /// The counter's ticks in a second.
    pub frequency: u64,
    /// How many times it has booted.
    pub boots: u64,
    /// The longest download that it takes, in bytes.
    pub download_max: u64,
    /// How many bytes of RAM, from the first, a downloaded program may occupy.
    pub program_room: u64,
    /// One of [`reset`].
    pub last_reset: u64,
    /// The version of its program, if that can be [updated](operation::UPDATE). Otherwise 0.
    pub version: u64,
}

/// Declares the refusals, each with its number and its words.
macro_rules! refusals {
    ($($name:ident = $code:literal, $words:literal;)*) => {
        /// Why a request was refused.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Refusal {
            $(#[doc = concat!("Because ", $words, ".")] $name = $code,)*
        }

        impl Refusal {
            /// Decodes [`Reply::refusal`]. `None` for zero, and for one from a later version.
            pub fn from_code(code: u64) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for Refusal {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $words,)* })
            }
        }
    };
}

refusals! {
    Malformed = 1, "the request is malformed";
    Unsupported = 2, "the hypervisor lacks this version or operation";
    Denied = 3, "the policy denies it";
    NoSuchDomain = 4, "there is no such domain";
    NotASandbox = 5, "the domain is not a sandbox";
    NotLendable = 6, "the core is not one of the base's";
    LastCore = 7, "the base always keeps its first core";
    CoreIsOn = 8, "the base has not turned the core off";
    AlreadyLent = 9, "the core is lent already";
    NotLent = 10, "the core is not lent to that sandbox";
    EnoughCores = 11, "the sandbox has as many cores as it can use";
    NotStopped = 12, "the sandbox still has a core";
    TooLarge = 13, "the program does not fit";
    NotNewer = 14, "its version is no higher than that of the program in use";
    OtherLayout = 15, "it was signed for another system, domain or layout";
    Altered = 16, "it has been altered or cut short since it was signed";
    WrongKey = 17, "it is signed by a key that is not trusted";
    UnknownName = 32, "the policy has no such type or permission";
    Stale = 33, "the policy has changed since the names were resolved";
    NotPaged = 48, "the domain is not paged";
    NotAllowed = 64, "the allow-list lacks its digest";
    NotMeasured = 65, "this system keeps no measurements";
}

impl core::error::Error for Refusal {}
