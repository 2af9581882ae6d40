//! A guest's loads and stores on its [shared devices](SharedDevices), and their polled interrupts.
//!
//! A refusal is a finding, as with any [filter](super::filtered).

use super::filtered::report;
use crate::domain::Domain;
use crate::ids::GuestAddr;
use crate::platform::syndrome::Transfer;
use crate::platform::{Platform, Processor, Registers, SharedDevices};
use crate::policy::Caller;
use crate::vgic::{Intid, ListRegisters};

/// Carries out `transfer` on the device that was `found` at `address`. False if the guest has to make
/// it again, which lets it take its interrupts while a neighbour is using the register.
#[inline(never)]
pub fn access<P: Platform>(
    caller: Caller<P>,
    registers: &mut impl Registers,
    lists: &mut ListRegisters,
    transfer: Transfer,
    address: GuestAddr,
    found: (u32, usize),
) -> bool {
    let operand = transfer.operand();
    let stored = (transfer.is_write()).then(|| transfer.stored(registers.get(operand)) as u32);
    let wiring = &caller.domain.config.wiring;
    let outcome = P::Shared::access(wiring, found, transfer.size(), stored);
    let Some(loaded) = outcome.unwrap_or_else(|rule| {
        report(caller, address, stored, registers.pc(), rule);
        Some(0)
    }) else {
        P::Cpu::relax();
        return false;
    };
    if stored.is_none() {
        registers.set(operand, transfer.loaded(loaded.into()));
    }
    if wiring.polled & 1 << found.0 != 0 {
        update_lines(caller.domain, lists, 1 << found.0);
    }
    true
}

/// Brings the polled lines that `devices` are on up to date. They are read under the distributor's
/// lock, so that changes of level arrive in order.
#[inline(never)]
pub fn update_lines<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters, devices: u32) {
    let mut vgic = domain.vgic.lock();
    P::Shared::lines(&domain.config.wiring, devices, |intid, high| {
        vgic.set_line(P::GIC, lists, Intid(intid as u8), high)
    });
}
