//! How the host's programs read and write files.
//!
//! [`read()`] takes a limit, and refuses a longer file by its length. [`replace`] and [`create`] make
//! a file appear whole or not at all, and return once it is on the disk. A [`Draft`] does the same
//! for a file that is written in pieces, or that must change together with others.
//!
//! [`text`] decodes what was read, and [`spelling`] suggests what a mistyped name in it meant.
//!
//! An error is a clause that calls the file "it". The caller names the file.

#![forbid(unsafe_code)]

mod read;
pub mod spelling;
pub mod text;
mod write;

pub use read::{Bounded, open, open_stream, read, read_start, read_stream};
pub use write::{
    Draft, PRIVATE, SHARED, Staged, create, create_folder, remove, replace, sync_folder,
};
