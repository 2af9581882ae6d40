//! Turns a system file into a boot image.
//!
//! [`System::load`] does everything that needs only the user's own files: it reads and checks
//! them, shares out the board's devices and lays out its memory. [`System::pack`] then asks its
//! caller for the [`Parts`] that must be built or fetched, and joins them into an [`Image`].
//!
//! | Folder | Job |
//! |---|---|
//! | `model` | What a system file says, as plain data |
//! | `read` | Turns a system file, and the files that it names, into the model |
//! | `plan` | Decides devices, memory, channels, command lines and policy |
//! | `emit` | Writes device trees, the boot image, reference values and other text |
//!
//! [`System`] only calls those in order. A module imports only modules that are declared above it
//! here, and no files import each other in a circle. `tests/layers.rs` checks both.

#![forbid(unsafe_code)]

mod source;

mod error;

mod units;

pub mod board;
mod text;

mod policy;

mod model;

mod read;

mod plan;

mod emit;

mod system;

pub use self::board::Board;
pub use self::emit::{Contents, Image, InitramfsRequest, Parts, Preview, card, padded};
pub use self::error::Error;
pub use self::model::{
    Channel, Domain, Flavour, GpioPin, KERNEL_INTEGRITY, Measurement, Monitor, Origin, Paging,
    Release, Rights, Role, Root, SafeLevel, Sandbox, Series,
};
pub use self::plan::{Layout, Placement};
pub use self::policy::{Policy, Ruling};
pub use self::read::payload_image;
pub use self::system::{ProgramFile, System};

#[cfg(test)]
mod tests;
