//! A driver for the mailbox, a virtio-mmio multiport console, that can be told to lie.
//!
//! It follows the virtio specification up to an open port, and then sends the witness a message to
//! echo, with one thing wrong.

use core::sync::atomic::{AtomicU8, Ordering::SeqCst, fence};

use bartizan_guest::mmio::Registers;
use bartizan_guest::println;
use bartizan_virtio::console::{self, Control, event};
use bartizan_virtio::mmio::{self, register, status};
use bartizan_virtio::queue::{DESC_F_INDIRECT, DESC_F_NEXT, DESC_F_WRITE, Descriptor};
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

    /// Sets the queue up, with `lie` as the address or value for one of its registers.
    fn set_up(self, lie: Option<(usize, u64)>) {
        self.put(0, &[0; BUFFERS]);
        self.device.write(register::QUEUE_SELECT, self.index);
        if self.device.read(register::QUEUE_SIZE_MAX) == 0 {
            return;
        }
        let told = |register, truth| lie.filter(|it| it.0 == register).map_or(truth, |it| it.1);
        let size = told(register::QUEUE_SIZE, QUEUE_SIZE.into());
        self.device.write(register::QUEUE_SIZE, size as u32);
        for (register, part) in [
            (register::QUEUE_DESCRIPTORS, DESCRIPTORS),
            (register::QUEUE_AVAILABLE, AVAILABLE),
            (register::QUEUE_USED, USED),
        ] {
            let address = told(register, self.address(part));
            self.device.write(register, address as u32);
            self.device.write(register + 4, (address >> 32) as u32);
        }
        self.device.write(register::QUEUE_READY, 1);
    }

    /// The descriptor for the next slot's own buffer, which is given `contents`. With none, it is
    /// for the device to write.
    fn honest(self, contents: &[u8]) -> Descriptor {
        let buffer = Self::buffer(self.ring_index(AVAILABLE));
        self.put(buffer, contents);
        let (length, flags) = match contents.len() {
            0 => (BUFFER_SIZE, DESC_F_WRITE),
            length => (length as u32, 0),
        };
        Descriptor {
            address: self.address(buffer),
            length,
            flags,
            next: 0,
        }
    }

    fn offer(self, descriptor: Descriptor) {
        let index = self.ring_index(AVAILABLE);
        self.offer_as(descriptor, index % QUEUE_SIZE, index.wrapping_add(1));
    }

    /// Puts `descriptor` in the next slot, but tells the device `head` and `new_index`.
    fn offer_as(self, descriptor: Descriptor, head: u16, new_index: u16) {
        let slot = usize::from(self.ring_index(AVAILABLE) % QUEUE_SIZE);
        self.put(
            DESCRIPTORS + size_of::<Descriptor>() * slot,
            descriptor.as_bytes(),
        );
        self.put(AVAILABLE + 4 + 2 * slot, &head.to_le_bytes());
        self.put(AVAILABLE + 2, &new_index.to_le_bytes());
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
        self.offer(self.honest(message.as_bytes()));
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
fn open(device: Registers, lie: Option<(usize, u64)>) -> Outcome<(Queue, Queue)> {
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
        let is_control = [CONTROL_RECEIVE, CONTROL_SEND].contains(&index);
        queue(index).set_up(lie.filter(|_| !is_control));
    }
    device.write(
        register::STATUS,
        ACKNOWLEDGED | status::FEATURES_OK | status::DRIVER_OK,
    );

    let replies = queue(CONTROL_RECEIVE);
    let requests = queue(CONTROL_SEND);
    let request = |port, event| requests.send_control(port, event);
    replies.offer(replies.honest(&[]));
    request(0, event::DEVICE_READY);
    let mut port = 0;
    if lie.is_none() {
        replies.used()?;
        let added: Control = zerocopy::transmute!(replies.get::<8>(Queue::buffer(0)));
        same(added.event, event::PORT_ADD)?;
        port = added.port;
    }
    (1..QUEUE_SIZE).for_each(|_| replies.offer(replies.honest(&[])));
    request(port, event::PORT_READY);
    request(port, event::PORT_OPEN);
    ensure(port < 2, "the first port is 0 or 1")?;
    let first = console::receive_queue(port as usize) as u32;
    Ok((queue(first), queue(first + 1)))
}

/// Drives the mailbox at `address`, telling the lie called `how` about the memory at `victim`.
/// The lie `none` waits for the echo, and prints `echoed` if it is right.
pub fn drive(how: &str, address: usize, victim: usize) {
    // SAFETY: the host names the mailbox.
    let device = unsafe { Registers::new(address) };
    if exchange(device, how, victim as u64).is_ok() {
        println!("{}", if how == "none" { "echoed" } else { "lied" });
    }
}

/// Opens the mailbox at `address`, prints `ringing`, and never lets it rest. This core keeps the
/// control queue full, while the next rings for the port's send queue.
pub fn ring_for_ever(address: usize) {
    // SAFETY: the host names the mailbox.
    let device = unsafe { Registers::new(address) };
    let Ok((_, send)) = open(device, None) else {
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
    let (_, send) = open(device, None)?;
    Ok(move || device.write(register::QUEUE_NOTIFY, send.index))
}

fn exchange(device: Registers, how: &str, victim: u64) -> Outcome {
    let (receive, send) = match how {
        "descriptor-table" => open(device, Some((register::QUEUE_DESCRIPTORS, victim))),
        "available-ring" => open(device, Some((register::QUEUE_AVAILABLE, victim))),
        "used-ring" => open(device, Some((register::QUEUE_USED, victim))),
        "empty-queue" => open(device, Some((register::QUEUE_SIZE, 0))),
        "huge-queue" => open(device, Some((register::QUEUE_SIZE, u32::MAX.into()))),
        _ => open(device, None),
    }?;
    let mut room = receive.honest(&[]);
    let mut message = send.honest(MESSAGE);
    let mut head = 0;
    let mut index = 1;
    match how {
        "send-from" => message.address = victim,
        "receive-into" => room.address = victim,
        "send-indirect" => (message.address, message.flags) = (victim, DESC_F_INDIRECT),
        "huge-message" => message.length = u32::MAX,
        "huge-room" => room.length = u32::MAX,
        "send-loop" => message.flags |= DESC_F_NEXT,
        "empty-loop" => (message.length, message.flags) = (0, DESC_F_NEXT),
        "receive-loop" => (room.length, room.flags) = (0, DESC_F_WRITE | DESC_F_NEXT),
        "wild-next" => (message.next, message.flags) = (u16::MAX, DESC_F_NEXT),
        "wild-head" => head = u16::MAX,
        "wild-index" => index = u16::MAX,
        "read-only-room" => room.flags = 0,
        _ => {}
    }
    receive.offer(room);
    send.offer_as(message, head, index);
    if how == "none" {
        same(receive.used()? as usize, MESSAGE.len())?;
        same(&receive.get::<{ MESSAGE.len() }>(BUFFERS)[..], MESSAGE)?;
    }
    Ok(())
}
