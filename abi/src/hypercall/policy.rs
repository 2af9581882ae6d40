//! Access control's calls and control requests: loading a policy, reading the audit log, and asking
//! what the policy says about a guest's own classes.
//!
//! The hypervisor does no public-key cryptography. It trusts the caller of [`LOAD`], a monitor's
//! runtime, to have verified the policy's signature.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::base::MAX_CORES;
use crate::boot::policy::Name;

/// The longest line of the audit log, in bytes.
pub const MAX_LINE: usize = 232;

/// Puts in force the compiled policy of `x2` bytes at `x1`, whose version is `x3`. Returns an
/// [`Outcome`], once no core can act on the old policy and the mappings follow the new one.
pub const LOAD: u32 = 0xC600_0020;
/// Moves the next line of the audit log into the [`MAX_LINE`] bytes at `x1`, and returns its length.
pub const TAKE_AUDIT: u32 = 0xC600_0021;

/// The [`control`](crate::control) operations of access control. They ignore the domain and core.
pub mod operation {
    /// Returns the [`Status`](super::Status).
    pub const STATUS: u16 = 0x100;
    /// Turns the [`Names`](super::Names) in the data into a [`Question`](super::Question).
    pub const RESOLVE: u16 = 0x101;
    /// Gives the [`Answer`](super::Answer) to the [`Question`](super::Question) in the data.
    pub const DECIDE: u16 = 0x102;
}

/// The policy in force, and the caches.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Status {
    /// The policy's version.
    pub version: u64,
    /// How many entries each cache has.
    pub cache_entries: u32,
    /// How many cores there are.
    pub cores: u32,
    /// Each physical core's hits, misses and evictions since boot.
    pub counters: [[u64; 3]; MAX_CORES],
}

/// An action in one of the classes that the policy defines for guests.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Names {
    /// The type that acts.
    pub source: Name,
    /// The type that is acted on.
    pub target: Name,
    /// The class.
    pub class: Name,
    /// The permission.
    pub permission: Name,
}

impl Names {
    /// From a source, a target, a class and a permission. `None` if one is too long.
    pub fn new(texts: [&str; 4]) -> Option<Self> {
        let mut names: [Name; 4] = [[0; _]; _];
        for (name, text) in names.iter_mut().zip(texts) {
            name.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        }
        Some(zerocopy::transmute!(names))
    }
}

/// [`Names`] as one policy numbers them. Under any other it is refused as stale.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Question {
    /// Tells that policy from the others of this boot.
    pub sequence: u64,
    /// The type that acts.
    pub source: u16,
    /// The type that is acted on.
    pub target: u16,
    /// The class.
    pub class: u8,
    /// The permission's bit.
    pub permission: u8,
    /// Zero.
    pub reserved: u16,
}

/// What the policy says. The hypervisor has logged it, if the policy asks for that.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Answer {
    /// 1 if the action may go ahead, else 0.
    pub allowed: u32,
    /// A bit for each permission of the class that the source has on the target.
    pub vector: u32,
}

/// How a load ended. Unless it is [`Outcome::LOADED`], the old policy is still in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(pub u8);

impl Outcome {
    /// The policy is in force.
    pub const LOADED: Self = Self(0);
    /// The boot image has no key for policies.
    pub const NO_KEY: Self = Self(1);
    /// The file is not a signed policy.
    pub const NOT_SIGNED: Self = Self(2);
    /// Another key signed it.
    pub const WRONG_KEY: Self = Self(3);
    /// It is not what was signed.
    pub const ALTERED: Self = Self(4);
    /// Its version is not above that of the policy in force.
    pub const NOT_NEWER: Self = Self(5);
    /// What was signed is not a table.
    pub const MALFORMED: Self = Self(6);
    /// It lacks the type of one of the system's objects.
    pub const MISSING_TYPE: Self = Self(7);
    /// The policy in force does not let the monitor load another.
    pub const DENIED: Self = Self(8);
    /// Another load got in its way.
    pub const INTERRUPTED: Self = Self(9);
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::LOADED => "it is in force",
            Self::NO_KEY => "the boot image has no key for policies",
            Self::NOT_SIGNED => "it is not a signed policy",
            Self::WRONG_KEY => "it is signed by another key",
            Self::ALTERED => "it was altered or cut short after it was signed",
            Self::NOT_NEWER => "its version is not above that of the policy in force",
            Self::MALFORMED => "its table is malformed",
            Self::MISSING_TYPE => "it lacks a type that the system uses",
            Self::DENIED => "the policy in force denies `load_policy` to the monitor",
            Self::INTERRUPTED => "another load got in its way",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}
