//! What a domain's own core does about a [`Signal`] that another has left. Its list registers are
//! folded.

use bartizan_abi::machine::DOORBELL_INTID;

use super::{ports, uart};
use crate::domain::{Domain, Signal};
use crate::ipc::channel;
use crate::platform::Platform;
use crate::state::Hypervisor;
use crate::vgic::Intid;

#[inline(never)]
pub fn handle<P: Platform>(hv: &Hypervisor<P>, domain: &'static Domain<P>, signal: Signal) {
    let caller = hv.policy.caller(domain);
    match signal {
        Signal::Doorbell(_) => pulse(domain, DOORBELL_INTID),
        Signal::Channel(index, _) => {
            if let Some(intid) = channel::doorbell_intid(caller, index) {
                pulse(domain, intid);
            }
        }
        Signal::Uart => uart::update(domain),
        Signal::Port(number) => {
            if ports::could_serve(caller, number) {
                ports::serve(hv, domain, number);
            }
            ports::update_interrupt(domain);
        }
        Signal::PortsInterrupt => ports::update_interrupt(domain),
        Signal::CoresChanged => {
            ports::announce_cores(domain);
            ports::update_interrupt(domain);
        }
    }
}

fn pulse<P: Platform>(domain: &Domain<P>, intid: u32) {
    if let Some(intid) = Intid::shared(intid) {
        domain.vgic.lock().pulse(P::GIC, intid);
    }
}
