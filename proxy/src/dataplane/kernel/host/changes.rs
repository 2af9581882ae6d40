//! Word from the kernel of changes to links, tc and nftables.

use std::io;

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use nix::libc;

/// Tells when an interface, a tc filter or an nftables table may have changed.
pub struct Changes([TokioSocket; 2]);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let join = |protocol, groups: &[u32]| {
            let mut socket = TokioSocket::new(protocol)?;
            socket.socket_mut().bind_auto()?;
            for &group in groups {
                socket.socket_ref().add_membership(group)?;
            }
            io::Result::Ok(socket)
        };
        Ok(Self([
            join(NETLINK_ROUTE, &[libc::RTNLGRP_LINK, libc::RTNLGRP_TC])?,
            join(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?,
        ]))
    }

    /// Waits for one change or more. An overflow of the socket is an error, and counts as a change.
    pub async fn wait(&self) {
        let [route, netfilter] = &self.0;
        tokio::select! {
            _ = route.recv_from_full() => {}
            _ = netfilter.recv_from_full() => {}
        }
        for socket in &self.0 {
            let is_empty = |error: io::Error| error.raw_os_error() != Some(libc::ENOBUFS);
            while !socket.socket_ref().recv_from_full().is_err_and(is_empty) {}
        }
    }
}
