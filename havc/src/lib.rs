//! Type enforcement, after the hardware access vector cache of Fiorin et al.
//!
//! A policy is compiled on the host into a [`Table`]. On the device a [`Server`] holds the table in
//! force, and each core asks through its own [`Cache`]. Nothing but the compiler allocates.

#![cfg_attr(not(any(test, feature = "compile")), no_std)]
#![forbid(unsafe_code)]

#[cfg(feature = "interleave")]
extern crate bartizan_interleave as core;
#[cfg(feature = "interleave")]
extern crate bartizan_interleave as spin;

pub mod audit;
mod cache;
pub mod class;
#[cfg(feature = "compile")]
pub mod compile;
mod server;
pub mod table;

pub use cache::{Cache, Counters, Label, Vector};
pub use class::{Class, Permission};
pub use server::{Bank, LoadError, Server};
pub use table::{Decision, Masks, Name, Table, Type};
