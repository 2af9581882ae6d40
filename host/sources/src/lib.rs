//! Lists the files in what an allow-list is built from: a folder, an initramfs, a tar, a Debian
//! package, a disk image, a container image or another list.
//!
//! [`list`] tells the kind from the content. It needs no privilege, mounts nothing and unpacks
//! nothing, so no name in an input ever becomes a path on the host. Any input may be hostile: the
//! work that it can cause is bounded. A listing is whole, or its notes say what it leaves out.
//!
//! An error is a clause that calls the source "it". The caller names the source.

#![forbid(unsafe_code)]

mod archive;
mod budget;
mod container;
mod deb;
mod disk;
mod expand;
mod kind;
mod listing;
mod region;
mod source;
mod tree;

pub use self::listing::Listing;
pub use self::source::list;
