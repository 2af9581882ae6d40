//! The datagram sockets over which the agent's commands reach its services.
//!
//! They lie in a folder that only root can enter, so a service takes every sender for root.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::UnixAddr;

/// Where the sockets are.
pub const FOLDER: &str = "/run/bartizan-mailbox";
/// How long a sender waits for a service that may have died.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Connects to the socket at `path`, from an address that responses can come back to.
pub fn connect(path: &Path) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    // Linux gives the socket an address of its own, which goes when the socket does.
    nix::sys::socket::bind(socket.as_raw_fd(), &UnixAddr::new_unnamed())?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.connect(path)?;
    Ok(socket)
}
