//! Emulated devices. Each is plain state behind a read and a write, with one interrupt line.

pub mod ports;
#[cfg(test)]
mod tests;
pub mod uart;
mod virtqueue;
