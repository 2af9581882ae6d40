//! Reads the programs that domains run. A file means the same whether it is packed into a boot
//! image or downloaded into a sandbox, because both go through here.
//!
//! Any file may be hostile. Each number in one is checked before it is used, and a compressed file
//! expands to no more than its caller's limit.

#![forbid(unsafe_code)]

pub mod compression;
pub mod elf;
mod error;
mod known;
pub mod program;

pub use self::error::Error;
