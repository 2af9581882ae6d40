//! The proxy's decisions, without sockets or clocks.

mod causes;
mod filter;
#[path = "../frames/mod.rs"]
mod frames;
mod gate;
