//! Emulated devices, and the [`console`] that their output shares.
//!
//! Each device is plain state behind a read and a write, with one interrupt line. It takes any offset and
//! value from a hostile driver, does bounded work, and reaches no memory but its own domain's. Its caller
//! holds its lock, and passes the line's level on to the domain's distributor.

pub mod console;
pub mod ports;
#[cfg(test)]
mod tests;
pub mod uart;
