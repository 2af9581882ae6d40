//! Exhaustive searches of the hypervisor's own code, on models of the hardware.
//!
//! Each check is a [`search::Model`] whose steps call the code that ships. `cargo test` searches to
//! a small depth, and `cargo xtask soak interleavings` runs the deep searches, which are ignored tests.

pub mod gic;
pub mod machine;
pub mod sd;
pub mod search;

#[cfg(test)]
mod interrupts;
#[cfg(test)]
mod stage2;
