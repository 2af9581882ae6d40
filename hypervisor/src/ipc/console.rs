//! Another domain's console, behind one of the base's ports. The other domain never waits for the
//! base: its output is kept in a bounded history, of which the oldest is lost.

use crate::access::may;
use crate::domain::Signal;
use crate::ids::DomainId;
use crate::platform::Platform;
use crate::policy::Caller;

/// Moves one buffer each way between the caller's `port` and the UART of `owner`. True if anything
/// moved, and so there may be more.
#[inline(never)]
pub fn serve<P: Platform>(caller: Caller<P>, port: usize, owner: DomainId) -> bool {
    let Some(permit) = caller.may_do(may::UseConsole, owner) else {
        return false;
    };
    let owner = caller.object(&permit);
    let ram = &caller.domain.ram();
    let buffer = &mut caller.domain.storage.buffer.lock().0;
    let mut ports = caller.domain.ports.lock();
    let mut uart = owner.uart.lock();
    uart.reader = ports.is_open(port).then_some((caller.domain.id, port));
    let typed = ports.read_stream(ram, port, &mut buffer[..uart.input_room()]);
    uart.type_in(&permit, &buffer[..typed]);
    let shown = if ports.has_input_room(ram, port) {
        uart.take_history(&permit, buffer)
    } else {
        0
    };
    drop(uart);
    if typed != 0 {
        owner.signal(Signal::Uart);
    }
    if shown != 0 {
        ports.write_stream(ram, port, &buffer[..shown]);
    }
    typed + shown != 0
}
