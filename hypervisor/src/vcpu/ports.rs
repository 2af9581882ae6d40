//! Joining each port of a domain's virtio console to what lies behind it.
//!
//! Serving a port is one short step. If there may be more to move, the domain signals itself, so a
//! long transfer is rate-limited like any other signal.

use bartizan_abi::call::Error;
use bartizan_abi::control::{self, Reply, operation};
use bartizan_abi::image::System;
use bartizan_abi::measure;
use zerocopy::IntoBytes;

use crate::access::Action;
use crate::domain::{Domain, Signal};
use crate::hypercall::control::respond;
use crate::ids::{DomainId, bits};
use crate::ipc::{channel, console, doorbell};
use crate::measure::measurer;
use crate::platform::Platform;
use crate::policy::Caller;
use crate::state::Hypervisor;
use crate::vdev::ports::{Name, Port};
use crate::vgic::ListRegisters;

/// Writes one of the device's registers, and serves the ports on which something may now move.
#[inline(never)]
pub fn write<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    lists: &mut ListRegisters,
    offset: usize,
    value: u32,
) {
    let name = |number: usize| name(hv.policy.system, domain.port_list[number]);
    let stirred = domain
        .ports
        .lock()
        .write(&domain.ram(), name, offset, value);
    measurer::follow(hv.policy.caller(domain));
    for number in bits(stirred) {
        serve(hv, domain, number);
    }
    update_interrupt(domain, lists);
}

fn name(system: &System, port: Port) -> Name<'_> {
    let of = |id: DomainId| system.domains[id.index()].name();
    match port {
        Port::Monitor(id) => ["monitor.", of(id)],
        Port::Control => [control::PORT, ""],
        Port::Measurer => [measure::PORT, ""],
        Port::Channel(index) => ["channel.", system.channels[index].name()],
        Port::Console(id) => ["console.", of(id)],
    }
}

/// Whether a port may be served when the domain has not asked for that, and so must not be logged as
/// denied.
pub fn could_serve<P: Platform>(caller: Caller<P>, number: usize) -> bool {
    match caller.domain.port_list[number] {
        Port::Monitor(_) | Port::Control | Port::Measurer => true,
        Port::Channel(index) => channel::would_allow(caller, index, Action::UseChannel),
        Port::Console(id) => caller.would_allow(Action::UseConsole, id),
    }
}

pub fn serve<P: Platform>(hv: &Hypervisor<P>, domain: &'static Domain<P>, number: usize) {
    let caller = hv.policy.caller(domain);
    let has_more = match domain.port_list[number] {
        // The monitor fetches its messages itself.
        Port::Monitor(id) => return doorbell::notify_monitor(caller, id),
        Port::Control | Port::Measurer => serve_control(hv, domain, number),
        Port::Channel(index) => channel::serve(caller, number, index, &hv.channels[index]),
        Port::Console(id) => console::serve(caller, number, id),
    };
    if has_more {
        domain.signal(Signal::Port(number));
    }
}

/// Answers the next request on one of `domain`'s control ports. True if another is waiting.
#[inline(never)]
fn serve_control<P: Platform>(hv: &Hypervisor<P>, domain: &'static Domain<P>, port: usize) -> bool {
    let ram = &domain.ram();
    let buffer = &mut *domain.storage.buffer.lock();
    let received = domain.ports.lock().receive(ram, port, &mut buffer.0);
    if !matches!(received, Err(Error::Again | Error::Lost)) {
        let length = respond(hv, domain, buffer, received.unwrap_or(0));
        // A program that has gone, or reads no replies, loses this one.
        let _ = domain.ports.lock().send(ram, port, &buffer.0[..length]);
    }
    domain.ports.lock().has_output(ram, port)
}

/// Sends [`operation::CORES_CHANGED`] on the control port.
pub fn announce_cores<P: Platform>(domain: &Domain<P>) {
    let event = Reply {
        version: control::VERSION,
        operation: operation::CORES_CHANGED,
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

pub fn update_interrupt<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters) {
    let ports = domain.ports.lock();
    domain.drive_line(
        lists,
        domain.config.emulated.mailbox_intid,
        ports.interrupt(),
    );
}
