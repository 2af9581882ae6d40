//! A virtio-mmio console with named ports, which is how a stock kernel reaches its monitor, the
//! hypervisor, channels and other domains' consoles.
//!
//! The registers and queues are [`bartizan_virtio`]'s. This module adds the ports and their control
//! messages.
//!
//! It buffers nothing. What the domain writes stays in its queue until the other side asks for it,
//! and the other side can send only into a buffer that the domain has offered.
//!
//! Linux resets the device when it suspends, and throws away what the queues hold. Programs keep
//! their ports meanwhile. On resuming, the driver says again which are open, before any program runs.

use bartizan_abi::call::Error;
use bartizan_abi::image::{MAX_CHANNELS, MAX_DOMAINS, MAX_MONITORS, MAX_NAME, System, flag, role};
use bartizan_virtio::console::{self, CONTROL_RECEIVE, CONTROL_TRANSMIT, Control, event};
use bartizan_virtio::console::{port_of, queue_count, receive_queue, transmit_queue};
use bartizan_virtio::mmio::{Event, Identity, Transport};
use bartizan_virtio::queue::{self, Queue, Work};
use bartizan_virtio::{Broken, DriverMemory};
use heapless::Vec;
use zerocopy::{FromZeros, IntoBytes};

use crate::ids::{DomainId, GuestAddr, bits};
use crate::memory::{GuestRam, OutsideRam, PhysicalMemory};

const IDENTITY: Identity = Identity {
    device_id: console::DEVICE_ID,
    vendor_id: u32::from_le_bytes(*b"BART"),
    features: console::F_MULTIPORT,
};

/// The most ports that a domain has.
pub const MAX_PORTS: usize = 2 + MAX_MONITORS + MAX_CHANNELS + MAX_DOMAINS;

/// What the driver is told about each port, in order.
const EVENTS: [u16; 3] = [event::PORT_ADD, event::PORT_NAME, event::PORT_OPEN];

impl<M: PhysicalMemory> DriverMemory for GuestRam<'_, M> {
    fn read(&self, from: u64, into: &mut [u8]) -> Result<(), Broken> {
        GuestRam::read(self, GuestAddr(from), into).map_err(|OutsideRam| Broken)
    }

    fn write(&self, to: u64, bytes: &[u8]) -> Result<(), Broken> {
        GuestRam::write(self, GuestAddr(to), bytes).map_err(|OutsideRam| Broken)
    }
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
    /// The ports of domain `id`, in the order of their numbers.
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

/// The device. A `port` is a number below the count that it was made with.
pub struct Ports {
    count: usize,
    transport: Transport<{ queue_count(MAX_PORTS) }>,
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
            transport: Transport::new(IDENTITY, queue_count(count)),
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
        self.transport.interrupt()
    }

    /// Reads a register.
    pub fn read(&self, offset: usize) -> u32 {
        match offset {
            console::MAX_NR_PORTS => self.count as u32,
            _ => self.transport.read(offset),
        }
    }

    /// Writes a register, and returns a bit for each port on which something may now move.
    pub fn write<'n>(
        &mut self,
        ram: &impl DriverMemory,
        name: impl Fn(usize) -> Name<'n>,
        offset: usize,
        value: u32,
    ) -> u64 {
        match self.transport.write(offset, value) {
            None => 0,
            Some(Event::Reset) => {
                let held = self.open | self.suspended;
                self.reset();
                self.suspended = held;
                0
            }
            Some(Event::Notify(queue)) => {
                let Some(port) = port_of(queue) else {
                    let before = self.open;
                    self.listen(ram);
                    self.announce(ram, name);
                    return before ^ self.open;
                };
                // Only a program writes to a port, so the driver has finished resuming.
                if queue == transmit_queue(port) {
                    self.suspended = 0;
                }
                self.bit(port)
            }
        }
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
    pub fn has_output(&mut self, ram: &impl DriverMemory, port: usize) -> bool {
        self.output(port, |queue| queue.has_buffer(ram))
    }

    /// Whether the domain can be sent something on `port`.
    pub fn has_input_room(&mut self, ram: &impl DriverMemory, port: usize) -> bool {
        self.input(port, |queue| queue.has_buffer(ram))
    }

    /// Takes the domain's next message, and returns its length.
    pub fn receive(
        &mut self,
        ram: &impl DriverMemory,
        port: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.check_unbroken(port)?;
        match self.output(port, |queue| queue.pop(ram, into)) {
            Some(length) if length <= into.len() => Ok(length),
            Some(_) => Err(Error::Invalid),
            None => Err(Error::Again),
        }
    }

    /// Gives the domain a message.
    pub fn send(
        &mut self,
        ram: &impl DriverMemory,
        port: usize,
        message: &[u8],
    ) -> Result<(), Error> {
        self.check_unbroken(port)?;
        let sent = self.input(port, |queue| queue.push_whole(ram, message));
        sent.then_some(()).ok_or(Error::Again)
    }

    /// Takes some of what the domain has written, and returns how much.
    pub fn read_stream(&mut self, ram: &impl DriverMemory, port: usize, into: &mut [u8]) -> usize {
        self.output(port, |queue| queue.pop_some(ram, into))
    }

    /// Gives the domain some of `bytes`, and returns how many.
    pub fn write_stream(&mut self, ram: &impl DriverMemory, port: usize, bytes: &[u8]) -> usize {
        self.input(port, |queue| queue.push(ram, bytes))
            .unwrap_or(0)
    }

    /// Works on the queue of what the domain writes to `port`.
    fn output<T: Default>(&mut self, port: usize, work: impl Work<T>) -> T {
        self.transport.with_queue(transmit_queue(port), work)
    }

    /// Works on the queue of what it reads there, unless the driver would throw that away.
    fn input<T: Default>(&mut self, port: usize, work: impl Work<T>) -> T {
        match self.is_open(port) {
            true => self.transport.with_queue(receive_queue(port), work),
            false => T::default(),
        }
    }

    fn bit(&self, port: usize) -> u64 {
        if port < self.count { 1 << port } else { 0 }
    }

    /// Takes the driver's control messages.
    fn listen(&mut self, ram: &impl DriverMemory) {
        for _ in 0..queue::MAX_SIZE {
            let mut request = Control::new_zeroed();
            let bytes = request.as_mut_bytes();
            let pop = |queue: &mut Queue| queue.pop(ram, bytes);
            if self.transport.with_queue(CONTROL_TRANSMIT, pop).is_none() {
                break;
            }
            let port = self.bit(request.port as usize);
            let [add, name, open] = &mut self.owed;
            match (request.event, request.value) {
                // This driver starts afresh, so no program has a port of it.
                (event::DEVICE_READY, 1) => {
                    *add = (1 << self.count) - 1;
                    self.suspended = 0;
                }
                (event::PORT_READY, 1) => {
                    *name |= port;
                    *open |= port;
                }
                (event::PORT_OPEN, is_open) => {
                    self.open = self.open & !port | if is_open == 1 { port } else { 0 };
                    self.resumed |= self.suspended & port;
                    self.suspended &= !port;
                }
                _ => {}
            }
        }
    }

    /// Sends the control messages that are owed, while there are buffers.
    fn announce<'n>(&mut self, ram: &impl DriverMemory, name: impl Fn(usize) -> Name<'n>) {
        for (kind, event) in EVENTS.into_iter().enumerate() {
            for port in bits(self.owed[kind]) {
                let header = Control {
                    port: port as u32,
                    event,
                    value: 1,
                };
                let name = if event == event::PORT_NAME {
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
                let push = |queue: &mut Queue| queue.push_whole(ram, &message);
                if !self.transport.with_queue(CONTROL_RECEIVE, push) {
                    return;
                }
                self.owed[kind] &= !(1 << port);
            }
        }
    }
}
