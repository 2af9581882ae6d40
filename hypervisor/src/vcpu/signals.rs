//! What a domain's own core does about a [`Signal`] that another has left.

use bartizan_abi::machine::DOORBELL_INTID;

use super::{ports, shared, uart};
use crate::domain::{Domain, Signal};
use crate::ids::VcpuId;
use crate::platform::Platform;
use crate::state::Hypervisor;
use crate::vgic::{Intid, ListRegisters};

#[inline(never)]
pub fn handle<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    lists: &mut ListRegisters,
    signal: Signal,
) {
    let caller = hv.policy.caller(domain);
    match signal {
        Signal::Doorbell(_) => pulse(domain, lists, DOORBELL_INTID),
        Signal::Channel(index, _) => pulse(domain, lists, domain.doorbells[index].into()),
        Signal::Uart => uart::update(domain, lists),
        Signal::Port(number) => {
            if ports::could_serve(caller, number) {
                ports::serve(hv, domain, number);
            }
            ports::update_interrupt(domain, lists);
        }
        Signal::PortsInterrupt => ports::update_interrupt(domain, lists),
        Signal::PolledLines => shared::update_lines(domain, lists, u32::MAX),
        Signal::CoresChanged => {
            ports::announce_cores(domain);
            ports::update_interrupt(domain, lists);
        }
    }
}

fn pulse<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters, intid: u32) {
    if let Some(intid) = Intid::shared(intid) {
        domain
            .vgic
            .lock()
            .raise(P::GIC, lists, intid, VcpuId::FIRST);
    }
}
