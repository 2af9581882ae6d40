//! What the author of a guest does, outside the checkout and with only a release: writing a kit,
//! building, debugging and profiling. Also other people's guests, as they come.

mod building;
mod debugging;
mod desk;
mod profiling;
mod u_boot;
