//! The proxy's HTTP API as both of its ends know it: the types, the token and a client.
//!
//! The server is the proxy's. Nothing here reads its database or touches a gate.

mod client;
pub mod http;
mod selection;
pub mod tls;
mod token;
mod types;
mod updates;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

pub use self::client::{Client, Download, encoded, query};
pub use self::selection::{Outcome, Refusal, Selection, check_label, parse_label};
pub use self::token::{NamedToken, Token};
pub use self::types::*;
pub use self::updates::{Rollout, Update, UpdateStage};

/// Where administration listens by default.
pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7467);
/// Where the token is by default: beside the proxy's default database.
pub const DEFAULT_TOKEN_FILE: &str = "/var/lib/bartizan-proxy/token";
/// How long either end lets a whole connection last.
pub const CONNECTION_TIME: Duration = Duration::from_secs(300);
