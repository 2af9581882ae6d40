//! `bartizan key` and `bartizan payload`, and the system file's `[keys]`.

mod devices;
mod payloads;
mod rig;
mod ring;
mod systems;
