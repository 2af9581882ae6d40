//! The MMIO transport, version 2: the registers through which a driver finds a device, sets its
//! queues up and notifies them.
//!
//! Any offset and value is harmless. Once the driver has broken a queue, the device shows
//! [`NEEDS_RESET`](status::NEEDS_RESET), and nothing moves in any queue until the driver resets it.
//! The driver's choice of features is ignored, so a device has to offer only those that it can assume.

use crate::Broken;
use crate::queue::{MAX_SIZE, Queue, Work};

/// The offsets of the 32-bit registers. An address takes two, with its low half first.
#[expect(missing_docs, reason = "the names are virtio's")]
pub mod register {
    pub const MAGIC: usize = 0x00;
    pub const VERSION: usize = 0x04;
    pub const DEVICE_ID: usize = 0x08;
    pub const VENDOR_ID: usize = 0x0C;
    pub const DEVICE_FEATURES: usize = 0x10;
    pub const DEVICE_FEATURES_SELECT: usize = 0x14;
    pub const DRIVER_FEATURES: usize = 0x20;
    pub const DRIVER_FEATURES_SELECT: usize = 0x24;
    pub const QUEUE_SELECT: usize = 0x30;
    pub const QUEUE_SIZE_MAX: usize = 0x34;
    pub const QUEUE_SIZE: usize = 0x38;
    pub const QUEUE_READY: usize = 0x44;
    pub const QUEUE_NOTIFY: usize = 0x50;
    pub const INTERRUPT_STATUS: usize = 0x60;
    pub const INTERRUPT_ACK: usize = 0x64;
    pub const STATUS: usize = 0x70;
    pub const QUEUE_DESCRIPTORS: usize = 0x80;
    pub const QUEUE_AVAILABLE: usize = 0x90;
    pub const QUEUE_USED: usize = 0xA0;
    /// The device's own configuration starts here.
    pub const CONFIG: usize = 0x100;
}

/// The bits of [`register::STATUS`].
#[expect(missing_docs, reason = "the names are virtio's")]
pub mod status {
    pub const ACKNOWLEDGE: u32 = 1 << 0;
    pub const DRIVER: u32 = 1 << 1;
    pub const DRIVER_OK: u32 = 1 << 2;
    pub const FEATURES_OK: u32 = 1 << 3;
    /// Only the device sets this.
    pub const NEEDS_RESET: u32 = 1 << 6;
}

/// What [`register::MAGIC`] reads as.
pub const MAGIC_VALUE: u32 = u32::from_le_bytes(*b"virt");
/// The feature that tells a device from a legacy one. Every [`Transport`] offers it.
pub const F_VERSION_1: u64 = 1 << 32;

/// The bits of [`register::INTERRUPT_STATUS`].
const USED_BUFFER: u32 = 1 << 0;
const CONFIGURATION_CHANGE: u32 = 1 << 1;

/// What a driver is told about a device.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Its type.
    pub device_id: u32,
    /// Its maker.
    pub vendor_id: u32,
    /// The features of that type which it offers.
    pub features: u64,
}

/// What a write to a register leaves for the device to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The transport has been reset, and the device has to follow.
    Reset,
    /// The driver says that this queue has buffers. It may name one that the device does not have.
    Notify(usize),
}

/// One device's transport, with room for `N` queues. A method panics at a `queue` beyond those.
pub struct Transport<const N: usize> {
    identity: Identity,
    queue_count: usize,
    queues: [Queue; N],
    selected_queue: usize,
    selected_features: u32,
    status: u32,
    interrupts: u32,
}

impl<const N: usize> Transport<N> {
    /// A device that has just been reset, and shows its driver the first `queue_count` queues.
    pub fn new(identity: Identity, queue_count: usize) -> Self {
        assert!(queue_count <= N);
        Self {
            identity,
            queue_count,
            queues: [Queue::default(); N],
            selected_queue: 0,
            selected_features: 0,
            status: 0,
            interrupts: 0,
        }
    }

    /// The level of the interrupt line.
    pub fn interrupt(&self) -> bool {
        self.interrupts != 0
    }

    /// Reads a register. The device's own configuration is not among them, and reads as zero.
    pub fn read(&self, offset: usize) -> u32 {
        let queue = self.queues[..self.queue_count].get(self.selected_queue);
        let features = self.identity.features | F_VERSION_1;
        match offset {
            register::MAGIC => MAGIC_VALUE,
            register::VERSION => 2,
            register::DEVICE_ID => self.identity.device_id,
            register::VENDOR_ID => self.identity.vendor_id,
            register::DEVICE_FEATURES => match self.selected_features {
                0 => features as u32,
                1 => (features >> 32) as u32,
                _ => 0,
            },
            register::QUEUE_SIZE_MAX => queue.map_or(0, |_| MAX_SIZE.into()),
            register::QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            register::INTERRUPT_STATUS => self.interrupts,
            register::STATUS => self.status,
            _ => 0,
        }
    }

    /// Writes a register.
    #[must_use]
    pub fn write(&mut self, offset: usize, value: u32) -> Option<Event> {
        match offset {
            register::DEVICE_FEATURES_SELECT => self.selected_features = value,
            register::QUEUE_SELECT => self.selected_queue = value as usize,
            register::QUEUE_NOTIFY => return Some(Event::Notify(value as usize)),
            register::INTERRUPT_ACK => self.interrupts &= !value,
            register::STATUS if value == 0 => {
                *self = Self::new(self.identity, self.queue_count);
                return Some(Event::Reset);
            }
            register::STATUS => self.status = value & 0xFF | self.status & status::NEEDS_RESET,
            _ => self.configure_queue(offset, value),
        }
        None
    }

    /// Does `work` on a queue, and interrupts if that gives a buffer back. If the queues are broken,
    /// or it finds them so, the result is that of an empty queue.
    pub fn with_queue<T: Default>(&mut self, queue: usize, work: impl Work<T>) -> T {
        if self.status & status::NEEDS_RESET != 0 {
            return T::default();
        }
        let queue = &mut self.queues[queue];
        let done = queue.done;
        let result = work(queue);
        if queue.done != done {
            self.interrupts |= USED_BUFFER;
        }
        result.unwrap_or_else(|Broken| {
            self.status |= status::NEEDS_RESET;
            self.interrupts |= CONFIGURATION_CHANGE;
            T::default()
        })
    }

    fn configure_queue(&mut self, offset: usize, value: u32) {
        let Some(queue) = self.queues[..self.queue_count].get_mut(self.selected_queue) else {
            return;
        };
        let set_half = |address: &mut u64| {
            let shift = (offset & 4) * 8;
            *address = *address & !(0xFFFF_FFFF << shift) | u64::from(value) << shift;
        };
        match (offset, offset & !4) {
            // A size of zero breaks the queue at its first use, as any other wrong one does.
            (register::QUEUE_SIZE, _) => queue.size = value.try_into().unwrap_or(0),
            (register::QUEUE_READY, _) => queue.ready = value == 1,
            (_, register::QUEUE_DESCRIPTORS) => set_half(&mut queue.descriptors),
            (_, register::QUEUE_AVAILABLE) => set_half(&mut queue.available),
            (_, register::QUEUE_USED) => set_half(&mut queue.used),
            _ => {}
        }
    }
}
