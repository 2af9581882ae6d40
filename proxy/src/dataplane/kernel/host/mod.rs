//! What the gate asks of its Linux host: interfaces, tc and nftables. Every call may block.

pub mod links;
pub mod netlink;
pub mod nftables;
pub mod tc;
