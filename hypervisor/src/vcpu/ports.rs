//! What a domain's own cores do about its signals: moving bytes through its ports, and raising its
//! interrupts. Each step moves one buffer each way, and signals again if there may be more.

use core::ops::DerefMut;

use bartizan_abi::call::Error;
use bartizan_abi::control::{self, Reply, operation};
use bartizan_abi::image::{Channel, MAX_CORES};
use bartizan_abi::machine::DOORBELL_INTID;
use zerocopy::IntoBytes;

use super::Board;
use super::runner::Runner;
use super::signals::Signal;
use crate::Lock;
use crate::access::{Action, Permit, may};
use crate::arch::cpu;
use crate::channel::End;
use crate::devices::ports::{Name, Port};
use crate::ids::{DomainId, bits};
use crate::vgic::Intid;

/// Room for any message. Aligned, so that it is copied a word at a time.
#[repr(align(8))]
pub struct Buffer(pub [u8; control::MESSAGE_MAX]);

impl<B: Board> Runner<'_, B> {
    /// This core's buffer. It holds what any domain left there, and is never cleared, so only bytes
    /// that have just been put in it may be used.
    pub fn buffer(&self) -> impl DerefMut<Target = Buffer> + use<B> {
        static BUFFERS: [Lock<Buffer>; MAX_CORES] = [const { Lock::new(Buffer([0; _])) }; _];
        BUFFERS[self.core.id.index()].lock()
    }
    /// The list registers are folded.
    #[inline(always)]
    pub fn take_signals(&mut self) {
        if self.domain.signals.are_waiting() {
            let start = cpu::ticks();
            self.domain
                .signals
                .take()
                .for_each(|signal| self.act_on(signal));
            self.core.charge(self.domain, start);
        }
    }

    #[inline(never)]
    fn act_on(&mut self, signal: Signal) {
        let domain = self.domain;
        let pulse = |intid| {
            if let Some(intid) = Intid::shared(intid) {
                domain.vgic.lock().pulse(B::GIC, intid);
            }
        };
        match signal {
            Signal::Doorbell(_) => return pulse(DOORBELL_INTID),
            Signal::Channel(index, _) => {
                return self
                    .channel(index)
                    .into_iter()
                    .for_each(|(c, end)| pulse(c.ends[end].intid));
            }
            Signal::Uart => {
                let mut uart = domain.uart.lock();
                uart.set_room(!domain.is_base() || domain.outbox.lock().has_room());
                return domain.drive_line(
                    B::GIC,
                    domain.config.emulated.uart_intid,
                    uart.interrupt(),
                );
            }
            Signal::Port(number) if self.could_serve(number) => self.serve(number),
            Signal::Port(_) => {}
            Signal::PortsInterrupt => {}
            Signal::CoresChanged => {
                let (version, operation) = (control::VERSION, operation::CORES_CHANGED);
                let event = Reply {
                    version,
                    operation,
                    ..Reply::default()
                };
                if let Some(number) = domain.port(Port::Control) {
                    // With no buffer free, an earlier event is still waiting to be read.
                    let _ = domain
                        .ports
                        .lock()
                        .send(&domain.ram(), number, event.as_bytes());
                }
            }
        }
        self.update_ports_interrupt();
    }

    fn update_ports_interrupt(&self) {
        let (domain, ports) = (self.domain, self.domain.ports.lock());
        domain.drive_line(
            B::GIC,
            domain.config.emulated.mailbox_intid,
            ports.interrupt(),
        );
    }

    /// A write to one of the virtio console's registers.
    #[inline(never)]
    pub fn write_ports(&mut self, offset: usize, value: u32) {
        let (domain, system) = (self.domain, self.core.kernel.system());
        let name = |number: usize| -> Name {
            let of = |id: DomainId| system.domains[id.index()].name();
            match domain.port_list[number] {
                Port::Monitor(id) => ["monitor.", of(id)],
                Port::Control => [control::PORT, ""],
                Port::Measurer => [bartizan_abi::measure::PORT, ""],
                Port::Channel(index) => ["channel.", system.channels[index].name()],
                Port::Console(id) => ["console.", of(id)],
            }
        };
        self.fold();
        let stirred = domain
            .ports
            .lock()
            .write(&domain.ram(), name, offset, value);
        self.follow_measurer();
        bits(stirred).for_each(|number| self.serve(number));
        self.update_ports_interrupt();
    }

    /// Whether a port may be served when this domain has not asked for that.
    fn could_serve(&self, number: usize) -> bool {
        match self.domain.port_list[number] {
            Port::Monitor(_) | Port::Control | Port::Measurer => true,
            Port::Channel(index) => self.could(index, Action::UseChannel),
            Port::Console(id) => self
                .core
                .kernel
                .would_allow(self.domain, Action::UseConsole, id),
        }
    }

    /// Asks, without a record, about an action on the other end of a channel.
    fn could(&self, index: usize, action: fn(usize) -> Action) -> bool {
        let peer = self.peer(index);
        peer.is_some_and(|id| self.core.kernel.would_allow(self.domain, action(index), id))
    }

    fn serve(&mut self, number: usize) {
        let (domain, kernel) = (self.domain, self.core.kernel);
        let moved = match domain.port_list[number] {
            Port::Monitor(id) => return domain.ring_monitor(kernel, B::GIC, id),
            Port::Control | Port::Measurer => self.serve_control(number),
            Port::Channel(index) => self.serve_channel(number, index),
            Port::Console(id) => (self.may_do(may::UseConsole, id))
                .is_some_and(|permit| self.serve_console(number, permit)),
        };
        if moved {
            domain.signal(B::GIC, Signal::Port(number));
        }
    }

    #[inline(never)]
    fn serve_control(&mut self, number: usize) -> bool {
        let (ports, ram) = (&self.domain.ports, &self.domain.ram());
        let message = &mut self.buffer();
        let received = ports.lock().receive(ram, number, &mut message.0);
        if !matches!(received, Err(Error::Again | Error::Lost)) {
            let length = self.control(message, received.unwrap_or(0));
            // A program that has gone, or reads no replies, loses this one.
            let _ = ports.lock().send(ram, number, &message.0[..length]);
        }
        ports.lock().has_output(ram, number)
    }

    /// The channel with this index and this domain's end of it, if it has one.
    fn channel(&self, index: usize) -> Option<(&'static Channel, usize)> {
        let channel = self.core.kernel.system().channels.get(index)?;
        Some((channel, channel.end_of(self.domain.id.index())?))
    }

    /// The domain at the other end of a channel.
    #[inline(always)]
    fn peer(&self, index: usize) -> Option<DomainId> {
        let (channel, end) = self.channel(index)?;
        DomainId::new(channel.ends[1 - end].domain as usize)
    }

    /// A function of its own, so that the check's instructions can be counted.
    #[inline(never)]
    fn may_ring(&self, index: usize) -> Option<Permit<may::Ring>> {
        (self.core.kernel).check(B::GIC, self.domain, may::Ring(index), self.peer(index)?)
    }

    /// Rings the other end of a channel, if this domain may.
    pub fn ring(&self, index: usize) -> Option<()> {
        self.core.kernel.ring(B::GIC, self.may_ring(index)?);
        Some(())
    }

    #[inline(never)]
    fn serve_channel(&mut self, number: usize, index: usize) -> bool {
        let may_use = |peer| self.may_do(may::UseChannel(index), peer);
        let Some(permit) = self.peer(index).and_then(may_use) else {
            return false;
        };
        let memory = self.core.kernel.ram.channel(index);
        let end = End::open(self.core.kernel.system(), &permit, &memory);
        let (ram, buffer) = (&self.domain.ram(), &mut self.buffer());
        // The lock also makes this core the only one that works this end.
        let mut ports = self.domain.ports.lock();
        let sent = end.send(&mut buffer.0, |room| ports.read_stream(ram, number, room));
        let received = ports.has_input_room(ram, number)
            && end.receive(&mut buffer.0, |bytes| {
                ports.write_stream(ram, number, bytes)
            });
        let moved = sent != 0 || received;
        if sent != 0 || received && self.could(index, Action::Ring) {
            self.ring(index);
        }
        moved
    }

    #[inline(never)]
    fn serve_console(&mut self, number: usize, permit: Permit<may::UseConsole>) -> bool {
        let (ram, buffer) = (&self.domain.ram(), &mut self.buffer().0);
        let (peer, mut ports) = (self.core.kernel.object(&permit), self.domain.ports.lock());
        let mut uart = peer.uart.lock();
        uart.attached = ports.is_open(number);
        let typed = ports.read_stream(ram, number, &mut buffer[..uart.input_room()]);
        uart.type_in(&permit, &buffer[..typed]);
        let shown = if ports.has_input_room(ram, number) {
            uart.take_history(&permit, buffer)
        } else {
            0
        };
        drop(uart);
        if typed != 0 {
            peer.signal(B::GIC, Signal::Uart);
        }
        if shown != 0 {
            ports.write_stream(ram, number, &buffer[..shown]);
        }
        typed + shown != 0
    }
}
