//! A guest's loads and stores on its [filtered](crate::policy::filtered) devices.
//!
//! One that is refused is a finding, and the guest goes on: its store is lost, or its load gives zero.

use bartizan_abi::call::AlarmSource;

use crate::domain::Domain;
use crate::ids::GuestAddr;
use crate::ipc::doorbell;
use crate::platform::syndrome::Transfer;
use crate::platform::{Filters, Platform, Registers};
use crate::policy::{Caller, filtered};
use crate::sched::Core;

/// Carries out `transfer`, if it is an aligned access to such a device.
#[inline(always)]
pub fn try_access<P: Platform>(
    core: &Core<P>,
    domain: &'static Domain<P>,
    registers: &mut impl Registers,
    transfer: Transfer,
    address: GuestAddr,
) -> bool {
    let size = transfer.size();
    let found = filtered::find(domain, address).filter(|(_, offset)| offset & (size - 1) == 0);
    let Some((filter, offset)) = found else {
        return false;
    };
    let operand = transfer.operand();
    let refused = |registers: &_, stored, rule| {
        let caller = core.hv.policy.caller(domain);
        report(caller, address, stored, Registers::pc(registers), rule);
        0
    };
    // Each way is compiled on its own.
    if transfer.is_write() {
        let stored = Some(transfer.stored(registers.get(operand)) as u32);
        if let Err(rule) = P::Filters::access(filter, offset, size, stored) {
            refused(registers, stored, rule);
        }
    } else {
        let loaded = P::Filters::access(filter, offset, size, None);
        let loaded = loaded.unwrap_or_else(|rule| refused(registers, None, rule));
        registers.set(operand, transfer.loaded(u32::into(loaded)));
    }
    true
}

/// Tells the console and the monitors of an access that broke `rule`.
#[cold]
#[inline(never)]
pub fn report<P: Platform>(
    caller: Caller<P>,
    address: GuestAddr,
    stored: Option<u32>,
    pc: u64,
    rule: &str,
) {
    let domain = caller.domain;
    let name = domain.config.name();
    let at = address.0;
    // A flood of these must not crowd out the report of a fault.
    if domain.has_output_room() {
        match stored {
            Some(value) => domain.log(format_args!(
                "refused a write of {name}: {rule}, address {at:#x}, value {value:#x}, pc {pc:#x}"
            )),
            None => domain.log(format_args!(
                "refused a read of {name}: {rule}, address {at:#x}, pc {pc:#x}"
            )),
        }
    }
    doorbell::raise_alarm(caller, AlarmSource::Filter, address, pc);
}
