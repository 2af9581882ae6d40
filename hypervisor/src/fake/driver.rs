//! A guest's driver for its virtio console, with one buffer at a time in each queue.

use bartizan_abi::machine::RAM;
use bartizan_virtio::console::{CONTROL_TRANSMIT, Control, event, receive_queue};
use bartizan_virtio::mmio::register::*;
use bartizan_virtio::queue::{DESC_F_WRITE, Descriptor, RING_ENTRIES, RING_INDEX};
use zerocopy::IntoBytes;

use super::platform::Fake;
use crate::domain::Domain;
use crate::ids::GuestAddr;
use crate::vdev::ports::Port;

/// Each queue has 8 KiB from here: its descriptor, its two rings, and a page for its buffer.
const QUEUES: u64 = RAM + 0x1_0000;
const AVAILABLE: u64 = 0x100;
const USED: u64 = 0x200;
const BUFFER: u64 = 0x1000;

/// One port, which a program has open.
pub struct Driver {
    domain: &'static Domain<Fake>,
    pub number: usize,
}

fn at(queue: usize, offset: u64) -> GuestAddr {
    GuestAddr(QUEUES + queue as u64 * 0x2000 + offset)
}

impl Driver {
    pub fn open(domain: &'static Domain<Fake>, port: Port) -> Self {
        let number = domain.port(port).unwrap();
        let driver = Self { domain, number };
        for queue in [CONTROL_TRANSMIT, driver.input(), driver.input() + 1] {
            driver.set(QUEUE_SELECT, queue as u32);
            driver.set(QUEUE_SIZE, 1);
            driver.set(QUEUE_DESCRIPTORS, at(queue, 0).0 as u32);
            driver.set(QUEUE_AVAILABLE, at(queue, AVAILABLE).0 as u32);
            driver.set(QUEUE_USED, at(queue, USED).0 as u32);
            driver.set(QUEUE_READY, 1);
        }
        driver.set_open(true);
        driver
    }

    pub fn set_open(&self, is_open: bool) {
        let message = Control {
            port: self.number as u32,
            event: event::PORT_OPEN,
            value: is_open.into(),
        };
        self.put(CONTROL_TRANSMIT, message.as_bytes());
        self.set(QUEUE_NOTIFY, CONTROL_TRANSMIT as u32);
    }

    /// The queue through which the guest reads. It writes through the next.
    pub fn input(&self) -> usize {
        receive_queue(self.number)
    }

    /// Queues `bytes`, without telling the device.
    pub fn write(&self, bytes: &[u8]) {
        self.put(self.input() + 1, bytes);
    }

    /// Offers a buffer to read into, likewise.
    pub fn make_room(&self) {
        self.offer(self.input(), 0x1000, DESC_F_WRITE);
    }

    /// What the device last put in that buffer.
    pub fn read(&self) -> Vec<u8> {
        let ram = self.domain.ram();
        let length: u32 = ram.get(at(self.input(), USED + RING_ENTRIES + 4)).unwrap();
        let mut bytes = vec![0; length as usize];
        ram.read(at(self.input(), BUFFER), &mut bytes).unwrap();
        bytes
    }

    fn put(&self, queue: usize, bytes: &[u8]) {
        self.domain.ram().write(at(queue, BUFFER), bytes).unwrap();
        self.offer(queue, bytes.len() as u32, 0);
    }

    fn offer(&self, queue: usize, length: u32, flags: u16) {
        let ram = self.domain.ram();
        let descriptor = Descriptor {
            address: at(queue, BUFFER).0,
            length,
            flags,
            next: 0,
        };
        ram.put(at(queue, 0), descriptor).unwrap();
        let offered: u16 = ram.get(at(queue, AVAILABLE + RING_INDEX)).unwrap();
        ram.put(at(queue, AVAILABLE + RING_INDEX), offered + 1)
            .unwrap();
    }

    fn set(&self, register: usize, value: u32) {
        let ram = self.domain.ram();
        self.domain
            .ports
            .lock()
            .write(&ram, |_| [""; 2], register, value);
    }
}
