//! Signed boot and updates: the updater on a card in memory, the proxy's rollouts, and the real firmware.

mod backlog;
mod firmware;
mod formats;
mod rig;
mod rollout;
mod signing;
mod system_file;
mod updater;
