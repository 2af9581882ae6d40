//! Digests a loaded arm64 Linux module, so that every faithful load of one file has one digest.
//!
//! `pack` loads each module's file into its own memory and digests that. The monitor digests what
//! Linux has loaded, with this same code, and compares. So a module costs the boot image a small
//! [`Record`], and none of its contents.
//!
//! No list of relocations is needed, because Linux starts each [`Region`] on a page boundary:
//!
//! - A branch, an ADRP or a pointer is recognised by its form. It is digested as the [`Place`] that
//!   it leads to, through any stub, so a reference that is aimed elsewhere changes the digest.
//! - The low 12 bits of an address are the same in every load, and are digested as they stand.
//! - The few bytes for which either rule is wrong are the record's [`Exception`]s.
//!
//! What Linux has loaded is hostile. Work is bounded by the sizes of the module's regions, and no
//! contents cause a panic.

#![no_std]
#![forbid(unsafe_code)]

mod alternatives;
mod catalogue;
mod digest;
pub mod instruction;
mod place;
mod reader;
#[cfg(test)]
mod tests;

pub use self::catalogue::{
    CONSTANTS, Catalogue, Counts, Digest, Entry, Exception, Field, Kind, Original, Record,
};
pub use self::digest::Digester;
pub use self::place::{KERNEL, Layout, Place, Region, name_id};
pub use self::reader::Loaded;
