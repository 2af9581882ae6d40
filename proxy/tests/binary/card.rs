//! The device's network card and TCP stack, with a link-local address and no lease.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use bartizan_abi::wire::{DEVICE, PREFIX, PROXY};
use bartizan_proxy::dataplane::endpoint::Link;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant as Timestamp;
use smoltcp::wire::{EthernetAddress, IpCidr};

use crate::frames::DEVICE_MAC;
use crate::rig::{Port, TIMEOUT};

/// A TCP connection to the proxy's heartbeat port. While it waits, it eats every other frame.
pub struct Card {
    started: Instant,
    port: Port,
    link: Link,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
}

impl Card {
    pub fn connect(port: &Port, local_port: u16) -> Self {
        let mut link = Link::default();
        let config = Config::new(EthernetAddress(DEVICE_MAC).into());
        let mut interface = Interface::new(config, &mut link, Timestamp::ZERO);
        interface
            .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(DEVICE.into(), PREFIX)]));
        let buffer = || SocketBuffer::new(vec![0; 4096]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket
            .connect(interface.context(), PROXY, local_port)
            .unwrap();
        let mut sockets = SocketSet::new(Vec::new());
        let socket = sockets.add(socket);
        let mut card = Self {
            started: Instant::now(),
            port: Port(port.0.try_clone().unwrap()),
            link,
            interface,
            sockets,
            socket,
        };
        card.until(|socket| socket.may_send());
        card
    }

    /// Runs the stack until `done`.
    fn until(&mut self, done: impl Fn(&Socket<'_>) -> bool) -> &mut Socket<'static> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let now = Timestamp::ZERO + self.started.elapsed().into();
            self.interface.poll(now, &mut self.link, &mut self.sockets);
            for frame in self.link.sent.drain(..) {
                self.port.send(&frame);
            }
            if done(self.sockets.get(self.socket)) {
                return self.sockets.get_mut(self.socket);
            }
            assert!(
                Instant::now() < deadline,
                "the heartbeat port does not answer"
            );
            let timer = self
                .interface
                .poll_delay(now, &self.sockets)
                .map_or(TIMEOUT, Duration::from);
            self.link.received = self
                .port
                .receive_within(timer.max(Duration::from_millis(1)));
        }
    }
}

impl Port {
    pub fn receive_within(&mut self, time: Duration) -> Option<Vec<u8>> {
        self.0.set_read_timeout(Some(time)).unwrap();
        let mut first = [0];
        let read = self.0.read_exact(&mut first);
        self.0.set_read_timeout(Some(TIMEOUT)).unwrap();
        match read {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            _ => Some(crate::rig::ethernet_frame(&mut first.chain(&self.0))),
        }
    }
}

impl Read for Card {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = self.until(|socket| socket.can_recv() || !socket.may_recv());
        Ok(socket.recv_slice(buffer).unwrap_or(0))
    }
}

impl Write for Card {
    /// Returns once the proxy has acknowledged the bytes, or has reset the connection.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self
            .sockets
            .get_mut::<Socket>(self.socket)
            .send_slice(bytes)
            .unwrap();
        self.until(|socket| socket.send_queue() == 0 || !socket.is_open());
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
