//! A virtio block device on the MMIO transport, polled, with one request at a time. Only an emulator
//! has these, so the device is trusted, and sees the caches.

use core::time::Duration;

use super::Physical;
use crate::mmio::{Register, share_with_device};
use crate::{hypervisor, timer};

const VERSION: u64 = 0x04;
const DEVICE_ID: u64 = 0x08;
const DRIVER_FEATURES: u64 = 0x20;
const DRIVER_FEATURES_SELECT: u64 = 0x24;
const QUEUE_SIZE: u64 = 0x38;
const QUEUE_READY: u64 = 0x44;
const QUEUE_NOTIFY: u64 = 0x50;
const STATUS: u64 = 0x70;
/// The low words of the addresses of the descriptors, the available ring and the used ring.
const QUEUE_PARTS: [u64; 3] = [0x80, 0x90, 0xA0];

const BLOCK_DEVICE: u32 = 2;
const ACKNOWLEDGED: u32 = 0b11;
const FEATURES_OK: u32 = 1 << 3;
const DRIVER_OK: u32 = 1 << 2;
const NEXT: u16 = 1;
const WRITABLE: u16 = 2;
const NO_INTERRUPT: u16 = 1;
const SIZE: usize = 4;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Descriptor {
    address: u64,
    length: u32,
    flags: u16,
    next: u16,
}

#[derive(Default)]
#[repr(C, align(16))]
struct Queue {
    descriptors: [Descriptor; SIZE],
    /// The flags, the index and the ring, whose entries all name the first descriptor.
    available: [u16; 2 + SIZE + 2],
    /// The flags and the index, and then the ring.
    used: [u32; 1 + 2 * SIZE + 1],
    /// The request's type and its first sector.
    request: [u64; 2],
    status: u8,
}

pub struct Disk {
    registers: u64,
    physical: Physical,
}

impl Disk {
    pub fn new(registers: u64, physical: Physical) -> Self {
        Self {
            registers,
            physical,
        }
    }

    pub fn read(&mut self, offset: u64, into: &mut [u8]) -> Option<()> {
        let done = self.request(0, offset, &raw const *into, WRITABLE);
        share_with_device(into);
        done
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Option<()> {
        self.request(1, offset, bytes, 0)
    }

    /// The device is started for each request and reset after it, so it holds no address of ours between two.
    fn request(&self, kind: u64, offset: u64, data: *const [u8], flags: u16) -> Option<()> {
        const TIMEOUT: Duration = Duration::from_secs(30);
        let register = |offset| Register::at(self.registers + offset);
        if [VERSION, DEVICE_ID].map(|offset| register(offset).read()) != [2, BLOCK_DEVICE] {
            return None;
        }
        let physical = self.physical;
        let queue = &mut Queue {
            request: [kind, offset / 512],
            status: u8::MAX,
            ..Queue::default()
        };
        let parts = [
            (
                physical.of(&raw const queue.request),
                size_of_val(&queue.request),
                NEXT,
            ),
            (physical.of(data), data.len(), flags | NEXT),
            (physical.of(&raw const queue.status), 1, WRITABLE),
        ];
        for (index, (address, length, flags)) in parts.into_iter().enumerate() {
            queue.descriptors[index] = Descriptor {
                address,
                length: length as u32,
                flags,
                next: index as u16 + 1,
            };
        }
        queue.available[..2].copy_from_slice(&[NO_INTERRUPT, 1]);

        register(STATUS).write(ACKNOWLEDGED);
        // Only VIRTIO_F_VERSION_1. Without VIRTIO_BLK_F_FLUSH, a write is on the disk when it is done.
        register(DRIVER_FEATURES_SELECT).write(1);
        register(DRIVER_FEATURES).write(1);
        register(STATUS).write(ACKNOWLEDGED | FEATURES_OK);
        register(QUEUE_SIZE).write(SIZE as u32);
        let addresses = [
            physical.of(&raw const queue.descriptors),
            physical.of(&raw const queue.available),
            physical.of(&raw const queue.used),
        ];
        for (low, address) in QUEUE_PARTS.into_iter().zip(addresses) {
            register(low).write(address as u32);
            register(low + 4).write((address >> 32) as u32);
        }
        register(QUEUE_READY).write(1);
        register(STATUS).write(ACKNOWLEDGED | FEATURES_OK | DRIVER_OK);
        share_with_device(queue);
        register(QUEUE_NOTIFY).write(0);

        let deadline = timer::now() + TIMEOUT;
        while queue.used[0] >> 16 == 0 && timer::now() < deadline {
            hypervisor::relax();
            share_with_device(queue);
        }
        register(STATUS).write(0);
        share_with_device(queue);
        (queue.status == 0).then_some(())
    }
}
