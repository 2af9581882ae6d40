//! The proxy's HTTP API as both of its ends know it: the types, the token and a client.
//!
//! The server is the proxy's. Nothing here reads its database or touches a gate.

mod client;
pub mod http;
mod token;
mod types;
mod updates;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

pub use self::client::{Client, Download, encoded};
pub use self::token::Token;
pub use self::types::*;

/// Where administration listens by default.
pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7467);
/// Where the token is by default: beside the proxy's default database.
pub const DEFAULT_TOKEN_FILE: &str = "/var/lib/bartizan-proxy/token";
/// How long either end lets a whole connection last.
pub const CONNECTION_TIME: Duration = Duration::from_secs(300);
pub use self::updates::{Rollout, Update, UpdateStage};
