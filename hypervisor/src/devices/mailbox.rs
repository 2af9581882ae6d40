//! The mailbox between a domain and its monitor: to the domain, a virtio-mmio console with one
//! named port, so that a stock kernel has the driver.
//!
//! It buffers nothing. A message stays in the domain's queue until the monitor asks for it, and the
//! monitor can send only into a buffer that the domain has offered.

use bartizan_abi::call::Error;
use bartizan_abi::image::MAX_NAME;
use heapless::Vec;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::virtqueue::{Broken, MAX_SIZE, Queue};
use crate::ids::GuestAddr;
use crate::memory::{GuestRam, Memory};

pub(super) mod register {
    pub const MAGIC: usize = 0x00;
    pub const VERSION: usize = 0x04;
    pub const DEVICE_ID: usize = 0x08;
    pub const VENDOR_ID: usize = 0x0C;
    pub const FEATURES: usize = 0x10;
    pub const FEATURES_SELECT: usize = 0x14;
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
    pub const MAX_PORTS: usize = 0x104;
}
use register::*;

const CONSOLE_DEVICE: u32 = 3;
/// VIRTIO_CONSOLE_F_MULTIPORT, and VIRTIO_F_VERSION_1.
const FEATURE_WORDS: [u32; 2] = [1 << 1, 1 << 0];
const NEEDS_RESET: u32 = 1 << 6;
const USED_BUFFER: u32 = 1 << 0;
const CONFIGURATION_CHANGE: u32 = 1 << 1;

/// The queues, named as the driver sees them.
const DATA_IN: usize = 0;
const DATA_OUT: usize = 1;
const CONTROL_IN: usize = 2;
const CONTROL_OUT: usize = 3;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;
const NAME_PREFIX: &str = "monitor.";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    port: u32,
    event: u16,
    value: u16,
}

/// The device.
#[derive(Default)]
pub struct Mailbox {
    queues: [Queue; 4],
    selected: usize,
    feature_word: usize,
    status: u32,
    interrupts: u32,
    /// Control events that wait for a buffer.
    owed: &'static [u16],
    /// A program has the port open. The driver throws away what arrives otherwise.
    open: bool,
}

impl Mailbox {
    /// The level of the interrupt line.
    pub fn interrupt(&self) -> bool {
        self.interrupts != 0
    }

    /// Reads a register.
    pub fn read(&self, offset: usize) -> u32 {
        let queue = self.queues.get(self.selected);
        match offset {
            MAGIC => u32::from_le_bytes(*b"virt"),
            VERSION => 2,
            DEVICE_ID => CONSOLE_DEVICE,
            VENDOR_ID => u32::from_le_bytes(*b"BART"),
            FEATURES => *FEATURE_WORDS.get(self.feature_word).unwrap_or(&0),
            QUEUE_SIZE_MAX => queue.map_or(0, |_| MAX_SIZE.into()),
            QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            INTERRUPT_STATUS => self.interrupts,
            STATUS => self.status,
            MAX_PORTS => 1,
            _ => 0,
        }
    }

    /// Writes a register. True if the monitor, called `monitor`, may now have something to do.
    pub fn write(
        &mut self,
        ram: &GuestRam<impl Memory>,
        monitor: &str,
        offset: usize,
        value: u32,
    ) -> bool {
        match offset {
            FEATURES_SELECT => self.feature_word = value as usize,
            QUEUE_SELECT => self.selected = value as usize,
            INTERRUPT_ACK => self.interrupts &= !value,
            STATUS if value == 0 => *self = Self::default(),
            STATUS => self.status = value & 0xFF | self.status & NEEDS_RESET,
            QUEUE_NOTIFY if value as usize >= CONTROL_IN => {
                // The driver learns of a failure from the status register.
                let _ = self.guarded(|mailbox| mailbox.control(ram, monitor));
            }
            _ => self.configure_queue(offset, value),
        }
        offset == QUEUE_NOTIFY
    }

    /// Takes the domain's next message for the monitor, and returns its length.
    pub fn receive(
        &mut self,
        ram: &GuestRam<impl Memory>,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        match self.guarded(|mailbox| mailbox.pop(ram, DATA_OUT, into))? {
            Some(length) if length <= into.len() => Ok(length),
            Some(_) => Err(Error::Invalid),
            None => Err(Error::Again),
        }
    }

    /// Gives the domain a message from the monitor.
    pub fn send(&mut self, ram: &GuestRam<impl Memory>, message: &[u8]) -> Result<(), Error> {
        let sent = self.open && self.guarded(|mailbox| mailbox.push(ram, DATA_IN, message))?;
        sent.then_some(()).ok_or(Error::Again)
    }

    fn configure_queue(&mut self, offset: usize, value: u32) {
        let Some(queue) = self.queues.get_mut(self.selected) else {
            return;
        };
        let set_half = |address: &mut GuestAddr| {
            let shift = (offset & 4) * 8;
            address.0 = address.0 & !(0xFFFF_FFFF << shift) | u64::from(value) << shift;
        };
        match (offset, offset & !4) {
            (QUEUE_SIZE, _) => queue.size = value.try_into().unwrap_or(0),
            (QUEUE_READY, _) => queue.ready = value == 1,
            (_, QUEUE_DESCRIPTORS) => set_half(&mut queue.descriptors),
            (_, QUEUE_AVAILABLE) => set_half(&mut queue.available),
            (_, QUEUE_USED) => set_half(&mut queue.used),
            _ => {}
        }
    }

    /// Once the driver has broken a queue, nothing moves until it resets the device.
    fn guarded<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Broken>,
    ) -> Result<T, Error> {
        if self.status & NEEDS_RESET != 0 {
            return Err(Error::Again);
        }
        work(self).map_err(|Broken| {
            self.status |= NEEDS_RESET;
            self.interrupts |= CONFIGURATION_CHANGE;
            Error::Again
        })
    }

    fn control(&mut self, ram: &GuestRam<impl Memory>, monitor: &str) -> Result<(), Broken> {
        for _ in 0..MAX_SIZE {
            let mut request = Control::new_zeroed();
            if self
                .pop(ram, CONTROL_OUT, request.as_mut_bytes())?
                .is_none()
            {
                break;
            }
            match (request.event, request.value) {
                (DEVICE_READY, 1) => self.owed = &[PORT_ADD],
                (PORT_READY, 1) => self.owed = &[PORT_NAME, PORT_OPEN],
                (PORT_OPEN, open) => self.open = open == 1,
                _ => {}
            }
        }
        while let [event, rest @ ..] = self.owed {
            let (port, event, value) = (0, *event, 1);
            let mut message =
                Vec::<u8, { size_of::<Control>() + NAME_PREFIX.len() + MAX_NAME }>::new();
            message.extend(Control { port, event, value }.as_bytes().iter().copied());
            if event == PORT_NAME {
                message.extend(NAME_PREFIX.bytes().chain(monitor.bytes().take(MAX_NAME)));
            }
            if !self.push(ram, CONTROL_IN, &message)? {
                break;
            }
            self.owed = rest;
        }
        Ok(())
    }

    fn pop(
        &mut self,
        ram: &GuestRam<impl Memory>,
        queue: usize,
        into: &mut [u8],
    ) -> Result<Option<usize>, Broken> {
        let length = self.queues[queue].pop(ram, into)?;
        self.interrupts |= length.map_or(0, |_| USED_BUFFER);
        Ok(length)
    }

    fn push(
        &mut self,
        ram: &GuestRam<impl Memory>,
        queue: usize,
        message: &[u8],
    ) -> Result<bool, Broken> {
        let pushed = self.queues[queue].push(ram, message)?;
        self.interrupts |= if pushed { USED_BUFFER } else { 0 };
        Ok(pushed)
    }
}
