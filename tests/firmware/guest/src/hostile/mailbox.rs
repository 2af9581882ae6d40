//! A driver for the mailbox, a virtio-mmio multiport console. It keeps to the specification, and its
//! only weapon is to ring without rest.

use core::sync::atomic::{AtomicU8, Ordering::SeqCst, fence};

use bartizan_guest::mmio::Registers;
use bartizan_guest::println;
use bartizan_virtio::console::{self, Control, event};
use bartizan_virtio::mmio::{self, register, status};
use bartizan_virtio::queue::{DESC_F_WRITE, Descriptor};
use zerocopy::IntoBytes;

use crate::check::{Outcome, ensure, same, wait_for};
use crate::helper::Helper;

const ACKNOWLEDGED: u32 = status::ACKNOWLEDGE | status::DRIVER;
const FEATURES: u64 = console::F_MULTIPORT | mmio::F_VERSION_1;

const CONTROL_RECEIVE: u32 = console::CONTROL_RECEIVE as u32;
const CONTROL_SEND: u32 = console::CONTROL_TRANSMIT as u32;
const QUEUES: u32 = 6;
const QUEUE_SIZE: u16 = 4;
const MESSAGE: &[u8] = b"is anybody there?";

/// Where each part of a queue is in its page.
const DESCRIPTORS: usize = 0x000;
const AVAILABLE: usize = 0x100;
const USED: usize = 0x200;
const BUFFERS: usize = 0x400;
const BUFFER_SIZE: u32 = 0x100;

#[repr(align(4096))]
struct Page([AtomicU8; 4096]);

static PAGES: [Page; QUEUES as usize] =
    [const { Page([const { AtomicU8::new(0) }; 4096]) }; QUEUES as usize];

#[derive(Clone, Copy)]
struct Queue {
    device: Registers,
    index: u32,
}

impl Queue {
    fn bytes(self, offset: usize) -> &'static [AtomicU8] {
        &PAGES[self.index as usize].0[offset..]
    }

    fn address(self, offset: usize) -> u64 {
        self.bytes(offset).as_ptr() as u64
    }

    fn put(self, offset: usize, bytes: &[u8]) {
        let places = self.bytes(offset).iter();
        places
            .zip(bytes)
            .for_each(|(at, &byte)| at.store(byte, SeqCst));
    }

    fn get<const N: usize>(self, offset: usize) -> [u8; N] {
        core::array::from_fn(|at| self.bytes(offset)[at].load(SeqCst))
    }

    fn ring_index(self, ring: usize) -> u16 {
        u16::from_le_bytes(self.get(ring + 2))
    }

    fn buffer(slot: u16) -> usize {
        BUFFERS + usize::from(slot % QUEUE_SIZE) * BUFFER_SIZE as usize
    }

    fn set_up(self) {
        self.put(0, &[0; BUFFERS]);
        self.device.write(register::QUEUE_SELECT, self.index);
        if self.device.read(register::QUEUE_SIZE_MAX) == 0 {
            return;
        }
        self.device.write(register::QUEUE_SIZE, QUEUE_SIZE.into());
        for (register, part) in [
            (register::QUEUE_DESCRIPTORS, DESCRIPTORS),
            (register::QUEUE_AVAILABLE, AVAILABLE),
            (register::QUEUE_USED, USED),
        ] {
            let address = self.address(part);
            self.device.write(register, address as u32);
            self.device.write(register + 4, (address >> 32) as u32);
        }
        self.device.write(register::QUEUE_READY, 1);
    }

    /// Offers the next slot's own buffer, which is given `contents`. With none, it is for the device
    /// to write.
    fn offer(self, contents: &[u8]) {
        let index = self.ring_index(AVAILABLE);
        let buffer = Self::buffer(index);
        self.put(buffer, contents);
        let (length, flags) = match contents.len() {
            0 => (BUFFER_SIZE, DESC_F_WRITE),
            length => (length as u32, 0),
        };
        let descriptor = Descriptor {
            address: self.address(buffer),
            length,
            flags,
            next: 0,
        };
        let head = index % QUEUE_SIZE;
        let slot = usize::from(head);
        self.put(
            DESCRIPTORS + size_of::<Descriptor>() * slot,
            descriptor.as_bytes(),
        );
        self.put(AVAILABLE + 4 + 2 * slot, head.as_bytes());
        self.put(AVAILABLE + 2, index.wrapping_add(1).as_bytes());
        // The device has to see the ring before it is notified.
        fence(SeqCst);
        self.device.write(register::QUEUE_NOTIFY, self.index);
    }

    /// Says on the control queue that `port` is ready or open.
    fn send_control(self, port: u32, event: u16) {
        let message = Control {
            port,
            event,
            value: 1,
        };
        self.offer(message.as_bytes());
    }

    /// Waits until the device has used all that was offered, and returns the last length.
    #[track_caller]
    fn used(self) -> Outcome<u32> {
        let offered = self.ring_index(AVAILABLE);
        let entry = USED + 4 + 8 * usize::from((offered - 1) % QUEUE_SIZE);
        wait_for("a used buffer", || {
            (self.ring_index(USED) == offered).then(|| u32::from_le_bytes(self.get(entry + 4)))
        })
    }
}

/// Resets the device and opens its first port. Returns the port's receive and send queues.
fn open(device: Registers) -> Outcome<(Queue, Queue)> {
    let queue = |index| Queue { device, index };
    same(device.read(register::MAGIC), mmio::MAGIC_VALUE)?;
    device.write(register::STATUS, 0);
    device.write(register::STATUS, ACKNOWLEDGED);
    for word in 0..2 {
        device.write(register::DRIVER_FEATURES_SELECT, word);
        device.write(register::DRIVER_FEATURES, (FEATURES >> (32 * word)) as u32);
    }
    device.write(register::STATUS, ACKNOWLEDGED | status::FEATURES_OK);
    for index in 0..QUEUES {
        queue(index).set_up();
    }
    device.write(
        register::STATUS,
        ACKNOWLEDGED | status::FEATURES_OK | status::DRIVER_OK,
    );

    let replies = queue(CONTROL_RECEIVE);
    let requests = queue(CONTROL_SEND);
    let request = |port, event| requests.send_control(port, event);
    replies.offer(&[]);
    request(0, event::DEVICE_READY);
    replies.used()?;
    let added: Control = zerocopy::transmute!(replies.get::<8>(Queue::buffer(0)));
    same(added.event, event::PORT_ADD)?;
    let port = added.port;
    (1..QUEUE_SIZE).for_each(|_| replies.offer(&[]));
    request(port, event::PORT_READY);
    request(port, event::PORT_OPEN);
    ensure(port < 2, "the first port is 0 or 1")?;
    let first = console::receive_queue(port as usize) as u32;
    Ok((queue(first), queue(first + 1)))
}

/// Sends the witness a message through the mailbox at `address`, and prints `echoed` if it comes back.
pub fn echo(address: usize) {
    // SAFETY: the host names the mailbox.
    let device = unsafe { Registers::new(address) };
    if exchange(device).is_ok() {
        println!("echoed");
    }
}

/// Opens the mailbox at `address`, prints `ringing`, and never lets it rest. This core keeps the
/// control queue full, while the next rings for the port's send queue.
pub fn ring_for_ever(address: usize) {
    // SAFETY: the host names the mailbox.
    let device = unsafe { Registers::new(address) };
    let Ok((_, send)) = open(device) else {
        return;
    };
    let requests = Queue {
        device,
        index: CONTROL_SEND,
    };
    let ring = || loop {
        device.write(register::QUEUE_NOTIFY, send.index);
    };
    Helper::start(1).beside::<(), ()>(ring, || {
        println!("ringing");
        loop {
            let waiting = requests
                .ring_index(AVAILABLE)
                .wrapping_sub(requests.ring_index(USED));
            if waiting < QUEUE_SIZE {
                requests.send_control(0, event::PORT_OPEN);
            }
        }
    });
}

/// Opens the first port of the mailbox, and returns what rings its doorbell.
pub fn doorbell(device: Registers) -> Outcome<impl Fn() + Copy> {
    let (_, send) = open(device)?;
    Ok(move || device.write(register::QUEUE_NOTIFY, send.index))
}

fn exchange(device: Registers) -> Outcome {
    let (receive, send) = open(device)?;
    receive.offer(&[]);
    send.offer(MESSAGE);
    same(receive.used()? as usize, MESSAGE.len())?;
    same(&receive.get::<{ MESSAGE.len() }>(BUFFERS)[..], MESSAGE)
}
