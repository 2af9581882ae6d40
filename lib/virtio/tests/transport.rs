//! The transport and its queues, as a driver finds them.

use std::cell::RefCell;
use std::ops::Range;

use bartizan_virtio::mmio::{Event, Identity, Transport, register, status};
use bartizan_virtio::queue::{DESC_F_INDIRECT, DESC_F_NEXT, DESC_F_WRITE, Descriptor};
use bartizan_virtio::queue::{MAX_SIZE, RING_ENTRIES, RING_INDEX};
use bartizan_virtio::{Broken, DriverMemory};
use zerocopy::{FromBytes, IntoBytes};

/// The driver's memory lies above 4 GiB, so that both halves of an address count.
const START: u64 = 0x1_0000_0000;
const SIZE: u64 = 0x1000;
const AVAILABLE: u64 = START + 0x100;
const USED: u64 = START + 0x200;
const BUFFER: u64 = START + 0x400;
const QUEUE_SIZE: u16 = 4;

struct Ram(RefCell<Vec<u8>>);

impl Ram {
    fn range(address: u64, length: usize) -> Result<Range<usize>, Broken> {
        let start = address.checked_sub(START).ok_or(Broken)?;
        let end = start.checked_add(length as u64).filter(|&end| end <= SIZE);
        Ok(start as usize..end.ok_or(Broken)? as usize)
    }

    fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).unwrap();
        value
    }

    /// Offers a chain of one part.
    fn offer(&self, address: u64, length: u32, flags: u16) {
        let index: u16 = self.get(AVAILABLE + RING_INDEX);
        let head = index % QUEUE_SIZE;
        let slot = u64::from(head);
        let descriptor = Descriptor {
            address,
            length,
            flags,
            next: head,
        };
        self.write(START + 16 * slot, descriptor.as_bytes())
            .unwrap();
        self.write(AVAILABLE + RING_ENTRIES + 2 * slot, head.as_bytes())
            .unwrap();
        self.write(AVAILABLE + RING_INDEX, index.wrapping_add(1).as_bytes())
            .unwrap();
    }
}

impl DriverMemory for Ram {
    fn read(&self, from: u64, into: &mut [u8]) -> Result<(), Broken> {
        into.copy_from_slice(&self.0.borrow()[Self::range(from, into.len())?]);
        Ok(())
    }

    fn write(&self, to: u64, bytes: &[u8]) -> Result<(), Broken> {
        self.0.borrow_mut()[Self::range(to, bytes.len())?].copy_from_slice(bytes);
        Ok(())
    }
}

fn set(device: &mut Transport<2>, offset: usize, value: u32) {
    assert_eq!(device.write(offset, value), None);
}

/// A device that shows one queue, which has been set up.
fn set_up() -> (Transport<2>, Ram) {
    let identity = Identity {
        device_id: 9,
        vendor_id: 7,
        features: 0b101,
    };
    let mut device = Transport::new(identity, 1);
    set(&mut device, register::QUEUE_SIZE, QUEUE_SIZE.into());
    for (offset, address) in [
        (register::QUEUE_DESCRIPTORS, START),
        (register::QUEUE_AVAILABLE, AVAILABLE),
        (register::QUEUE_USED, USED),
    ] {
        set(&mut device, offset, address as u32);
        set(&mut device, offset + 4, (address >> 32) as u32);
    }
    set(&mut device, register::QUEUE_READY, 1);
    (device, Ram(vec![0; SIZE as usize].into()))
}

fn needs_reset(device: &Transport<2>) -> bool {
    device.read(register::STATUS) & status::NEEDS_RESET != 0
}

#[test]
fn a_driver_finds_the_devices_identity_its_features_and_only_its_queues() {
    let (mut device, _) = set_up();
    let header = [0, 4, 8, 12].map(|offset| device.read(offset));
    assert_eq!(header, [0x7472_6976, 2, 9, 7]);
    let features = [0, 1, 2].map(|word| {
        set(&mut device, register::DEVICE_FEATURES_SELECT, word);
        device.read(register::DEVICE_FEATURES)
    });
    assert_eq!(features, [0b101, 1, 0]);
    let sizes = [0, 1, u32::MAX].map(|queue| {
        set(&mut device, register::QUEUE_SELECT, queue);
        device.read(register::QUEUE_SIZE_MAX)
    });
    assert_eq!(sizes, [MAX_SIZE.into(), 0, 0]);
    assert_eq!(
        device.write(register::QUEUE_NOTIFY, 5),
        Some(Event::Notify(5))
    );
}

#[test]
fn a_used_buffer_is_listed_with_its_length_and_interrupts_until_that_is_acknowledged() {
    let (mut device, ram) = set_up();
    assert_eq!(
        device.with_queue(0, |queue| queue.push(&ram, b"early")),
        None
    );
    assert!(!device.interrupt());
    ram.offer(BUFFER, 3, DESC_F_WRITE);
    assert_eq!(
        device.with_queue(0, |queue| queue.push(&ram, b"hello")),
        Some(3)
    );
    assert_eq!(&ram.get::<[u8; 4]>(BUFFER), b"hel\0");
    assert_eq!(ram.get::<u16>(USED + RING_INDEX), 1);
    assert_eq!(ram.get::<[u32; 2]>(USED + RING_ENTRIES), [0, 3]);
    assert_eq!(device.read(register::INTERRUPT_STATUS), 1);
    set(&mut device, register::INTERRUPT_ACK, 1);
    assert!(!device.interrupt());
}

#[test]
fn the_rings_indices_wrap() {
    let (mut device, ram) = set_up();
    for round in 0..=u32::from(u16::MAX) + 2 {
        ram.offer(BUFFER, round, 0);
        assert_eq!(
            device.with_queue(0, |queue| queue.pop(&ram, &mut [])),
            Some(round as usize)
        );
    }
    assert_eq!(ram.get::<u16>(USED + RING_INDEX), 2);
    assert!(!device.with_queue(0, |queue| queue.has_buffer(&ram)));
}

#[test]
fn a_bad_descriptor_stops_the_device_until_it_is_reset() {
    for (address, flags) in [
        (START + SIZE - 1, 0),
        (u64::MAX, 0),
        (BUFFER, DESC_F_NEXT),
        (BUFFER, DESC_F_WRITE),
        (BUFFER, DESC_F_INDIRECT),
    ] {
        let (mut device, ram) = set_up();
        ram.offer(address, 2, flags);
        ram.offer(BUFFER, 2, 0);
        assert_eq!(
            device.with_queue(0, |queue| queue.pop(&ram, &mut [0; 2])),
            None
        );
        assert_eq!(device.read(register::INTERRUPT_STATUS), 2);
        set(&mut device, register::STATUS, status::DRIVER_OK);
        assert!(needs_reset(&device) && !device.with_queue(0, |queue| queue.has_buffer(&ram)));
        assert_eq!(device.write(register::STATUS, 0), Some(Event::Reset));
        assert!(!needs_reset(&device) && !device.interrupt());
        assert_eq!(device.read(register::QUEUE_READY), 0);
    }
}

#[test]
fn a_queue_that_is_set_up_wrongly_is_broken_at_its_first_use() {
    for (offset, value) in [
        (register::QUEUE_SIZE, 0),
        (register::QUEUE_SIZE, 3),
        (register::QUEUE_SIZE, 2 * u32::from(MAX_SIZE)),
        (register::QUEUE_SIZE, 0x1_0004),
        (register::QUEUE_DESCRIPTORS + 4, 0),
        (register::QUEUE_AVAILABLE + 4, u32::MAX),
        (register::QUEUE_USED, SIZE as u32 - 8),
    ] {
        let (mut device, ram) = set_up();
        set(&mut device, offset, value);
        ram.offer(BUFFER, 2, 0);
        assert_eq!(
            device.with_queue(0, |queue| queue.pop(&ram, &mut [0; 2])),
            None
        );
        assert!(needs_reset(&device), "{offset:#x} = {value:#x}");
    }
}

#[test]
fn a_wild_index_or_head_breaks_the_queue() {
    for (place, value) in [(RING_INDEX, QUEUE_SIZE + 1), (RING_ENTRIES, QUEUE_SIZE)] {
        let (mut device, ram) = set_up();
        ram.offer(BUFFER, 2, 0);
        ram.write(AVAILABLE + place, value.as_bytes()).unwrap();
        assert_eq!(
            device.with_queue(0, |queue| queue.pop(&ram, &mut [0; 2])),
            None
        );
        assert!(needs_reset(&device));
    }
}

#[test]
fn a_buffer_that_is_too_small_for_a_whole_message_breaks_the_queue() {
    let (mut device, ram) = set_up();
    assert!(
        !device.with_queue(0, |queue| queue.push_whole(&ram, b"four")) && !needs_reset(&device)
    );
    ram.offer(BUFFER, 4, DESC_F_WRITE);
    assert!(device.with_queue(0, |queue| queue.push_whole(&ram, b"four")));
    ram.offer(BUFFER, 3, DESC_F_WRITE);
    assert!(!device.with_queue(0, |queue| queue.push_whole(&ram, b"four")) && needs_reset(&device));
}
