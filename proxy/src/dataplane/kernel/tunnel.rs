//! The heartbeats that come through one tunnel. They use the host's own TCP, which copes best with delay
//! and loss.
//!
//! A connection belongs to the device that has its address, and only that device's key is taken on it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bartizan_abi::wire::TUNNEL_PROXY;
use tokio::sync::watch;

use super::guard::PortStatus;
use crate::base::tcp;
use crate::config::{Port, TunnelPort};
use crate::fleet::Fleet;
use crate::session::Acceptor;

/// How soon a socket that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// Listens on whichever interface `status` gives for that name.
pub async fn listen(fleet: Arc<Fleet>, interface: String, mut status: watch::Receiver<PortStatus>) {
    let mut has_complained = false;
    loop {
        let binding = status.borrow().binding;
        let index = binding.and_then(|binding| NonZeroU32::new(binding.index));
        tokio::select! {
            Err(error) = serve(&fleet, &interface, index), if index.is_some() => {
                if !std::mem::replace(&mut has_complained, true) {
                    fleet.journal.record(format_args!("in the tunnel {interface}, still trying: {error:#}"));
                }
                tokio::time::sleep(RETRY).await;
            }
            has_ended = async { status.wait_for(|status| status.binding != binding).await.is_err() } => {
                if has_ended {
                    return;
                }
            }
        }
    }
}

async fn serve(
    fleet: &Arc<Fleet>,
    interface: &str,
    index: Option<NonZeroU32>,
) -> Result<Infallible> {
    let listener = tcp::listen_on(TUNNEL_PROXY.into(), index)?;
    tcp::limit_retries(&listener)?;
    let mut acceptor = Acceptor::for_many(fleet.clone());
    loop {
        let (stream, peer) = tcp::accept(&listener).await;
        let IpAddr::V4(address) = peer.ip() else {
            continue;
        };
        let interface = interface.to_owned();
        let owner = fleet
            .roster()
            .on_port(&Port::Tunnel(TunnelPort { interface, address }));
        if owner.is_some() {
            acceptor.accept(Box::new(stream), Some(peer.ip()), owner);
        }
    }
}
