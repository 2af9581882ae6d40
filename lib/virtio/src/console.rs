//! The formats of a console device that has several ports. Its behaviour is not here.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What [`DEVICE_ID`](crate::mmio::register::DEVICE_ID) reads as.
pub const DEVICE_ID: u32 = 3;
/// The feature that gives it several ports, and the control queues.
pub const F_MULTIPORT: u64 = 1 << 1;
/// The offset of `max_nr_ports` among the transport's registers.
pub const MAX_NR_PORTS: usize = crate::mmio::register::CONFIG + 4;

/// The queue in which the driver receives [`Control`] messages.
pub const CONTROL_RECEIVE: usize = 2;
/// The queue in which it transmits them.
pub const CONTROL_TRANSMIT: usize = 3;

/// How many queues a device with so many `ports` has: a pair for each, and the control pair.
pub const fn queue_count(ports: usize) -> usize {
    2 * ports + 2
}

/// The queue in which the driver receives from `port`. Port 0's pair comes before the control pair.
pub const fn receive_queue(port: usize) -> usize {
    if port == 0 { 0 } else { 2 * port + 2 }
}

/// The queue in which the driver transmits on `port`.
pub const fn transmit_queue(port: usize) -> usize {
    receive_queue(port) + 1
}

/// The port that `queue` belongs to, unless it is a control queue.
pub const fn port_of(queue: usize) -> Option<usize> {
    match queue {
        CONTROL_RECEIVE | CONTROL_TRANSMIT => None,
        _ => Some((queue / 2).saturating_sub(1)),
    }
}

/// A control message, in either direction.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    /// The port that it is about.
    pub port: u32,
    /// One of [`event`].
    pub event: u16,
    /// 1 for ready or open, and 0 for the opposite.
    pub value: u16,
}

/// Values of [`Control::event`].
pub mod event {
    /// From the driver: it can be told of ports.
    pub const DEVICE_READY: u16 = 0;
    /// From the device: this port exists.
    pub const PORT_ADD: u16 = 1;
    /// From the driver: it has set this port up.
    pub const PORT_READY: u16 = 3;
    /// From either: its end of this port has been opened or closed.
    pub const PORT_OPEN: u16 = 6;
    /// From the device: this port's name follows.
    pub const PORT_NAME: u16 = 7;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_control_pair_lies_between_the_first_two_ports() {
        assert_eq!([0, 1, 2].map(receive_queue), [0, 4, 6]);
        assert_eq!(transmit_queue(2) + 1, queue_count(3));
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(port_of),
            [Some(0), Some(0), None, None, Some(1), Some(1)]
        );
    }
}
