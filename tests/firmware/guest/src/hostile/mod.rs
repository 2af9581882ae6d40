//! What a hostile guest would try. The host judges the outcome, by the state of a witness.

#![allow(unsafe_code)]

pub mod console;
pub mod dma;
pub mod fuzz;
pub mod interrupts;
pub mod mailbox;
pub mod memory;
pub mod system;
