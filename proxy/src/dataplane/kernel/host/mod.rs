//! What the gate asks of its Linux host: interfaces, tc, nftables and WireGuard. Every call may block.

pub mod changes;
pub mod links;
pub mod nftables;
pub mod tc;
mod tool;
pub mod wireguard;
