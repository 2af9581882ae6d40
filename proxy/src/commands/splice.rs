//! `splice`: joins standard input and output to a port on loopback, for QEMU's `guestfwd`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::thread;

/// Ends when the server does. It reports nothing, since standard error also leads to the guest.
pub fn run(port: u16) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.set_nodelay(true)?;
    let upstream = server.try_clone()?;
    thread::spawn(move || {
        let _ = copy(io::stdin(), &upstream);
        upstream.shutdown(Shutdown::Write)
    });
    copy(&server, io::stdout())
}

/// Unlike [`io::copy`], this holds nothing back in standard output's line buffer.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
        to.flush()?;
    }
    Ok(())
}
