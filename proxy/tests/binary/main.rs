//! The real `bartizan-proxy`, between sockets that stand where QEMU's would, against a device that
//! runs the monitor's own link code.

mod card;
#[path = "../frames/mod.rs"]
mod frames;
mod rig;
mod speaker;

mod command_line;
mod heartbeats;
mod runs;
mod strangers;
mod traffic;
mod updates;
