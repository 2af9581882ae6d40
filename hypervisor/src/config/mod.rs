//! What the hypervisor is told at boot, and the check that it makes sense.
//!
//! The [`image`] describes a system, the [`firmware`] describes a board, and [`validate`] checks the
//! one against the other. Neither changes afterwards, so all other modules may assume what
//! validation checked. They say `expect("validated")` where they do.

pub mod firmware;
pub mod image;
pub mod validate;
