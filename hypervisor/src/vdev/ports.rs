//! A virtio-mmio console with named ports, which is how a stock kernel reaches its monitor, the
//! hypervisor, channels and other domains' consoles.
//!
//! It buffers nothing. What the domain writes stays in its queue until the other side asks for it,
//! and the other side can send only into a buffer that the domain has offered.
//!
//! Linux resets the device when it suspends, and throws away what the queues hold. Programs keep
//! their ports meanwhile. On resuming, the driver says again which are open, before any program runs.

use bartizan_abi::call::Error;
use bartizan_abi::image::{MAX_CHANNELS, MAX_DOMAINS, MAX_MONITORS, MAX_NAME, System, flag, role};
use heapless::Vec;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::virtqueue::{Broken, MAX_SIZE, Queue};
use crate::ids::{DomainId, GuestAddr, bits};
use crate::memory::{GuestRam, PhysicalMemory};

#[expect(missing_docs, reason = "the names are virtio's")]
pub mod register {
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
    pub const PORT_COUNT: usize = 0x104;
}
use register::*;

const CONSOLE_DEVICE: u32 = 3;
/// VIRTIO_CONSOLE_F_MULTIPORT, and VIRTIO_F_VERSION_1.
const FEATURE_WORDS: [u32; 2] = [1 << 1, 1 << 0];
const NEEDS_RESET: u32 = 1 << 6;
const USED_BUFFER: u32 = 1 << 0;
const CONFIGURATION_CHANGE: u32 = 1 << 1;

/// The most ports that a domain has.
pub const MAX_PORTS: usize = 2 + MAX_MONITORS + MAX_CHANNELS + MAX_DOMAINS;
/// Queues come in pairs, the driver's input first. The second pair carries control messages.
const CONTROL_IN: usize = 2;
const CONTROL_OUT: usize = 3;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;
/// What the driver is told about each port, in order.
const EVENTS: [u16; 3] = [PORT_ADD, PORT_NAME, PORT_OPEN];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    port: u32,
    event: u16,
    value: u16,
}

/// What a port is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// Messages to and from this monitor.
    Monitor(DomainId),
    /// Control requests and their replies.
    Control,
    /// The stream of the channel with this index.
    Channel(usize),
    /// This domain's console.
    Console(DomainId),
    /// Control requests too, from the one program that measures the others.
    Measurer,
}

/// A port's name, in two parts.
pub type Name<'a> = [&'a str; 2];

impl Port {
    /// The ports of domain `id`, which `monitor` watches.
    pub fn all(system: &System, id: DomainId) -> Vec<Self, MAX_PORTS> {
        let domain = &system.domains[id.index()];
        let channels = (0..system.channels.len()).filter(|&index| {
            let channel = &system.channels[index];
            channel
                .end_of(id.index())
                .is_some_and(|end| channel.ends[end].guest == 0)
        });
        let consoles = DomainId::all(system.domains.len()).filter(|&other| {
            let attachable = system.domains[other.index()].flags & flag::ATTACHABLE != 0;
            attachable && domain.role == role::BASE && other != id
        });
        let ports = DomainId::all(system.domains.len())
            .filter(|other| system.domains[other.index()].relay as usize == id.index())
            .map(Self::Monitor)
            .chain([Self::Control]);
        let ports = ports
            .chain(channels.map(Self::Channel))
            .chain(consoles.map(Self::Console))
            .chain((domain.flags & flag::MEASURES != 0).then_some(Self::Measurer));
        ports.filter(|_| domain.emulated.mailbox != 0).collect()
    }
}

fn input(port: usize) -> usize {
    if port == 0 { 0 } else { 2 * port + 2 }
}

fn output(port: usize) -> usize {
    input(port) + 1
}

/// The device. A `port` is a number below the count that it was made with.
pub struct Ports {
    count: usize,
    queues: [Queue; 2 * MAX_PORTS + 2],
    selected: usize,
    feature_word: usize,
    status: u32,
    interrupts: u32,
    /// For each of [`EVENTS`], a bit for each port whose event waits for a buffer.
    owed: [u64; EVENTS.len()],
    /// A bit for each port that a program has open. The driver throws away what comes on others.
    open: u64,
    /// Likewise for those that were open at a reset, until the driver shows whether they still are.
    suspended: u64,
    /// Likewise for those that have resumed, until the other side is told that it may have lost messages.
    resumed: u64,
}

impl Ports {
    /// A device with so many ports.
    pub fn new(count: usize) -> Self {
        Self {
            count,
            queues: [Queue::default(); _],
            selected: 0,
            feature_word: 0,
            status: 0,
            interrupts: 0,
            owed: [0; _],
            open: 0,
            suspended: 0,
            resumed: 0,
        }
    }

    /// Forgets all that the driver did.
    pub fn reset(&mut self) {
        *self = Self::new(self.count);
    }

    /// The level of the interrupt line.
    pub fn interrupt(&self) -> bool {
        self.interrupts != 0
    }

    /// Reads a register.
    pub fn read(&self, offset: usize) -> u32 {
        let queue = self.queues[..2 * self.count + 2].get(self.selected);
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
            PORT_COUNT => self.count as u32,
            _ => 0,
        }
    }

    /// Writes a register, and returns a bit for each port on which something may now move.
    pub fn write<'n>(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        name: impl Fn(usize) -> Name<'n>,
        offset: usize,
        value: u32,
    ) -> u64 {
        match (offset, value as usize) {
            (FEATURES_SELECT, word) => self.feature_word = word,
            (QUEUE_SELECT, queue) => self.selected = queue,
            (INTERRUPT_ACK, _) => self.interrupts &= !value,
            (STATUS, 0) => {
                let held = self.open | self.suspended;
                self.reset();
                self.suspended = held;
            }
            (STATUS, _) => self.status = value & 0xFF | self.status & NEEDS_RESET,
            (QUEUE_NOTIFY, CONTROL_IN | CONTROL_OUT) => {
                let before = self.open;
                self.guarded(|ports| ports.listen(ram).and_then(|()| ports.announce(ram, name)));
                return before ^ self.open;
            }
            (QUEUE_NOTIFY, queue) => {
                // Only a program writes to a port, so the driver has finished resuming.
                if queue % 2 == 1 {
                    self.suspended = 0;
                }
                return self.bit((queue / 2).saturating_sub(1));
            }
            _ => self.configure_queue(offset, value),
        }
        0
    }

    /// Whether a program has `port` open.
    pub fn is_open(&self, port: usize) -> bool {
        self.open & self.bit(port) != 0
    }

    /// Whether a program has `port` open, or had when the domain began the suspend that it is in.
    pub fn is_held(&self, port: usize) -> bool {
        (self.open | self.suspended) & self.bit(port) != 0
    }

    /// Fails once after each suspend through which `port` was open.
    fn check_unbroken(&mut self, port: usize) -> Result<(), Error> {
        let resumed = self.resumed & self.bit(port);
        self.resumed &= !resumed;
        (resumed == 0).then_some(()).ok_or(Error::Lost)
    }

    /// Whether the domain has written something to `port` that has not been taken.
    pub fn has_output(&mut self, ram: &GuestRam<impl PhysicalMemory>, port: usize) -> bool {
        self.guarded(|ports| ports.queues[output(port)].has_buffer(ram))
    }

    /// Whether the domain can be sent something on `port`.
    pub fn has_input_room(&mut self, ram: &GuestRam<impl PhysicalMemory>, port: usize) -> bool {
        self.is_open(port) && self.guarded(|ports| ports.queues[input(port)].has_buffer(ram))
    }

    /// Takes the domain's next message, and returns its length.
    pub fn receive(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        port: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.check_unbroken(port)?;
        match self.guarded(|ports| ports.pop(ram, output(port), into)) {
            Some(length) if length <= into.len() => Ok(length),
            Some(_) => Err(Error::Invalid),
            None => Err(Error::Again),
        }
    }

    /// Gives the domain a message.
    pub fn send(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        port: usize,
        message: &[u8],
    ) -> Result<(), Error> {
        self.check_unbroken(port)?;
        let sent =
            self.is_open(port) && self.guarded(|ports| ports.push_whole(ram, input(port), message));
        sent.then_some(()).ok_or(Error::Again)
    }

    /// Takes some of what the domain has written, and returns how much.
    pub fn read_stream(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        port: usize,
        into: &mut [u8],
    ) -> usize {
        self.guarded(|ports| {
            // Empty buffers are passed over, so that none holds up those behind it.
            for _ in 0..MAX_SIZE {
                let (count, finished) = ports.queues[output(port)].pop_some(ram, into)?;
                ports.interrupts |= if finished { USED_BUFFER } else { 0 };
                if count != 0 || !finished {
                    return Ok(count);
                }
            }
            Ok(0)
        })
    }

    /// Gives the domain some of `bytes`, and returns how many.
    pub fn write_stream(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        port: usize,
        bytes: &[u8],
    ) -> usize {
        self.guarded(|ports| ports.push(ram, input(port), bytes))
            .unwrap_or(0)
    }

    fn bit(&self, port: usize) -> u64 {
        if port < self.count { 1 << port } else { 0 }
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
    fn guarded<T: Default>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Broken>) -> T {
        if self.status & NEEDS_RESET != 0 {
            return T::default();
        }
        work(self).unwrap_or_else(|Broken| {
            self.status |= NEEDS_RESET;
            self.interrupts |= CONFIGURATION_CHANGE;
            T::default()
        })
    }

    /// Takes the driver's control messages.
    fn listen(&mut self, ram: &GuestRam<impl PhysicalMemory>) -> Result<(), Broken> {
        for _ in 0..MAX_SIZE {
            let mut request = Control::new_zeroed();
            if self
                .pop(ram, CONTROL_OUT, request.as_mut_bytes())?
                .is_none()
            {
                break;
            }
            let port = self.bit(request.port as usize);
            let [add, name, open] = &mut self.owed;
            match (request.event, request.value) {
                // This driver starts afresh, so no program has a port of it.
                (DEVICE_READY, 1) => {
                    *add = (1 << self.count) - 1;
                    self.suspended = 0;
                }
                (PORT_READY, 1) => {
                    *name |= port;
                    *open |= port;
                }
                (PORT_OPEN, is_open) => {
                    self.open = self.open & !port | if is_open == 1 { port } else { 0 };
                    self.resumed |= self.suspended & port;
                    self.suspended &= !port;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Sends the control messages that are owed, while there are buffers.
    fn announce<'n>(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        name: impl Fn(usize) -> Name<'n>,
    ) -> Result<(), Broken> {
        for (kind, event) in EVENTS.into_iter().enumerate() {
            for port in bits(self.owed[kind]) {
                let header = Control {
                    port: port as u32,
                    event,
                    value: 1,
                };
                let name = if event == PORT_NAME {
                    name(port)
                } else {
                    [""; 2]
                };
                let bytes = header
                    .as_bytes()
                    .iter()
                    .copied()
                    .chain(name.into_iter().flat_map(str::bytes));
                let message: Vec<u8, { 2 * MAX_NAME }> = bytes.take(2 * MAX_NAME).collect();
                if !self.push_whole(ram, CONTROL_IN, &message)? {
                    return Ok(());
                }
                self.owed[kind] &= !(1 << port);
            }
        }
        Ok(())
    }

    fn pop(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        queue: usize,
        into: &mut [u8],
    ) -> Result<Option<usize>, Broken> {
        Ok(self.queues[queue]
            .pop(ram, into)?
            .inspect(|_| self.interrupts |= USED_BUFFER))
    }

    fn push(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        queue: usize,
        bytes: &[u8],
    ) -> Result<Option<usize>, Broken> {
        Ok(self.queues[queue]
            .push(ram, bytes)?
            .inspect(|_| self.interrupts |= USED_BUFFER))
    }

    /// False if there is no buffer.
    fn push_whole(
        &mut self,
        ram: &GuestRam<impl PhysicalMemory>,
        queue: usize,
        message: &[u8],
    ) -> Result<bool, Broken> {
        match self.push(ram, queue, message)? {
            Some(written) if written < message.len() => Err(Broken),
            written => Ok(written.is_some()),
        }
    }
}
