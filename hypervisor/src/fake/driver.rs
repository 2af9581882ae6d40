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
#[derive(Clone, Copy)]
pub struct Driver {
    domain: &'static Domain<Fake>,
    pub number: usize,
}

fn at(queue: usize, offset: u64) -> GuestAddr {
    GuestAddr(QUEUES + queue as u64 * 0x2000 + offset)
}

impl Driver {
    pub fn open(domain: &'static Domain<Fake>, port: Port) -> Self {
        let driver = Self::set_up(domain, domain.port(port).unwrap());
        driver.set_open(true);
        driver
    }

    fn set_up(domain: &'static Domain<Fake>, number: usize) -> Self {
        let driver = Self { domain, number };
        for queue in [CONTROL_TRANSMIT, driver.input(), driver.input() + 1] {
            domain
                .ram()
                .put(at(queue, 0), [0_u8; BUFFER as usize])
                .unwrap();
            driver.set_for_queue(queue, QUEUE_SIZE, 1);
            driver.set_for_queue(queue, QUEUE_DESCRIPTORS, at(queue, 0).0);
            driver.set_for_queue(queue, QUEUE_AVAILABLE, at(queue, AVAILABLE).0);
            driver.set_for_queue(queue, QUEUE_USED, at(queue, USED).0);
            driver.set_for_queue(queue, QUEUE_READY, 1);
        }
        driver
    }

    pub fn set_open(&self, is_open: bool) {
        self.send_control(event::PORT_OPEN, is_open.into());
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
        self.make_room_for(0x1000);
    }

    pub fn make_room_for(&self, length: u32) {
        self.offer(self.input(), length, DESC_F_WRITE);
    }

    /// Whether the device has finished with all that it was offered in one of its queues.
    pub fn is_used(&self, queue: usize) -> bool {
        let count = |ring| -> u16 { self.domain.ram().get(at(queue, ring + RING_INDEX)).unwrap() };
        count(USED) == count(AVAILABLE)
    }

    /// What the device last put in that buffer.
    pub fn read(&self) -> Vec<u8> {
        let ram = self.domain.ram();
        let length: u32 = ram.get(at(self.input(), USED + RING_ENTRIES + 4)).unwrap();
        let mut bytes = vec![0; length as usize];
        ram.read(at(self.input(), BUFFER), &mut bytes).unwrap();
        bytes
    }

    /// Offers `descriptor` in one of its queues, whatever that says.
    pub fn offer_as_is(&self, queue: usize, descriptor: Descriptor) {
        let ram = self.domain.ram();
        ram.put(at(queue, 0), descriptor).unwrap();
        let offered: u16 = ram.get(at(queue, AVAILABLE + RING_INDEX)).unwrap();
        ram.put(at(queue, AVAILABLE + RING_INDEX), offered + 1)
            .unwrap();
    }

    /// Writes a register of one of its queues, with both halves if it is an address.
    pub fn set_for_queue(&self, queue: usize, register: usize, value: u64) {
        self.set(QUEUE_SELECT, queue as u32);
        self.set(register, value as u32);
        if register >= QUEUE_DESCRIPTORS {
            self.set(register + 4, (value >> 32) as u32);
        }
    }

    /// Resets the device, and starts afresh with the same port.
    pub fn restart(self) -> Self {
        self.set(STATUS, 0);
        let driver = Self::set_up(self.domain, self.number);
        driver.send_control(event::DEVICE_READY, 1);
        driver.set_open(true);
        driver
    }

    fn send_control(&self, event: u16, value: u16) {
        let port = self.number as u32;
        self.put(CONTROL_TRANSMIT, Control { port, event, value }.as_bytes());
        self.set(QUEUE_NOTIFY, CONTROL_TRANSMIT as u32);
    }

    fn put(&self, queue: usize, bytes: &[u8]) {
        self.domain.ram().write(at(queue, BUFFER), bytes).unwrap();
        self.offer(queue, bytes.len() as u32, 0);
    }

    fn offer(&self, queue: usize, length: u32, flags: u16) {
        let descriptor = Descriptor {
            address: at(queue, BUFFER).0,
            length,
            flags,
            next: 0,
        };
        self.offer_as_is(queue, descriptor);
    }

    fn set(&self, register: usize, value: u32) {
        let ram = self.domain.ram();
        self.domain
            .ports
            .lock()
            .write(&ram, |_| [""; 2], register, value);
    }
}
