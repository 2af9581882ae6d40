//! An Ethernet link as smoltcp sees it: one frame in, and the frames that it sends in answer.

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant as Timestamp;

/// The longest frame that is sent.
const MTU: usize = 1514;

/// The frames of one turn.
#[derive(Default)]
pub struct Link {
    /// The frame for the stack to take.
    pub received: Option<Vec<u8>>,
    /// What it has sent.
    pub sent: Vec<Vec<u8>>,
}

/// A frame for the stack.
pub struct Received(Vec<u8>);
/// Room for one from it.
pub struct Sending<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Link {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sending<'a>;

    fn receive(&mut self, _: Timestamp) -> Option<(Received, Sending<'_>)> {
        Some((Received(self.received.take()?), Sending(&mut self.sent)))
    }

    fn transmit(&mut self, _: Timestamp) -> Option<Sending<'_>> {
        Some(Sending(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = MTU;
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut frame = vec![0; length];
        let result = write(&mut frame);
        self.0.push(frame);
        result
    }
}
