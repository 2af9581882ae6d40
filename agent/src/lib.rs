//! What the host's initramfs generator and `bartizan-agent` agree on.
//!
//! The program itself runs only on Linux. This library builds anywhere, so that both ends link
//! the one definition.

pub mod excludes;
pub mod plan;
pub mod status;

/// Where the generated initramfs keeps the agent. `/init` is a link to it.
pub const AGENT_PATH: &str = "/sbin/bartizan-agent";
/// Holds the process ID of the relay that init started.
pub const RELAY_PID_PATH: &str = "/run/bartizan-relay.pid";
/// The console shell's prompt.
pub const PROMPT: &str = "linux# ";
