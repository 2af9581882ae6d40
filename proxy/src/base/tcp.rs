//! Listening for TCP connections, for heartbeats and for administration.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// How many connections the kernel holds for a listener.
const BACKLOG: u32 = 4096;

/// The address need not be this host's yet, since the proxy starts before the network.
pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    listen_on(address, None)
}

/// Likewise, for just the connections that come in by the `interface` with that index.
pub fn listen_on(address: SocketAddr, interface: Option<NonZeroU32>) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        SockRef::from(&socket).set_freebind_v4(true)?;
        if interface.is_some() {
            SockRef::from(&socket).bind_device_by_index_v4(interface)?;
        }
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Has the connections of `listener` end once nothing has been acknowledged for a while. TCP's retries
/// would otherwise drift minutes apart, and a device whose link is back would wait for the next.
pub fn limit_retries(listener: &TcpListener) -> Result<()> {
    const LONGEST: Duration = Duration::from_secs(30);
    Ok(SockRef::from(listener).set_tcp_user_timeout(Some(LONGEST))?)
}

/// The next connection. A failure, such as a lack of descriptors, may pass.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    const PAUSE: Duration = Duration::from_millis(50);
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if stream.set_nodelay(true).is_ok() => return (stream, peer),
            Ok(_) => {}
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}
