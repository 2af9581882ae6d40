//! Follows Linux's measurer through a boot, and traps its [hooks'](bartizan_abi::hooks) page.
//!
//! Without a measurer the log would be silently incomplete. So one that has gone is an alarm, as is
//! one that is not there when Linux turns to a monitor. It stays lost until the domain boots again.

use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::Refusal;
use bartizan_abi::image::{PAGE, Span};

use crate::access::may;
use crate::domain::{Domain, Measurer};
use crate::ids::GuestAddr;
use crate::ipc::doorbell;
use crate::memory::locate;
use crate::memory::tables::Attributes;
use crate::platform::{Platform, Tlb};
use crate::policy::Caller;
use crate::vdev::ports::Port;

/// [`TRAP_PAGE`](bartizan_abi::hooks::TRAP_PAGE).
#[inline(never)]
pub fn trap_page<P: Platform>(caller: Caller<P>, page: GuestAddr) -> Result<(), Refusal> {
    let domain = caller.domain;
    domain.port(Port::Measurer).ok_or(Refusal::NotMeasured)?;
    caller.may(may::Extend).ok_or(Refusal::Denied)?;
    let mut measurer = domain.measurer.lock();
    let is_sound = *measurer == Measurer::Awaited
        && !domain.config.is_paged()
        && page.0.is_multiple_of(PAGE)
        && locate(&domain.config.ram, page, PAGE).is_ok();
    is_sound.then_some(()).ok_or(Refusal::Malformed)?;
    *measurer = Measurer::Present(page);
    remap(domain, page, Attributes::GUEST_CODE);
    Ok(())
}

fn remap<P: Platform>(domain: &Domain<P>, page: GuestAddr, attributes: Attributes) {
    let span = Span::new(page.0, PAGE);
    let mut stage2 = domain.stage2.lock();
    // Whatever Linux has named, its code stays protected.
    if !domain.protected.get().overlaps(span) {
        let invalidate = |address| P::Cpu::invalidate_page(domain.id, address);
        let changed = stage2.change(span, Some(attributes), invalidate);
        changed.expect("there is a spare table for each block");
    }
}

/// Moves on to the state `next`, gives Linux any page back, and returns the former state.
pub fn end<P: Platform>(domain: &Domain<P>, next: Measurer) -> Measurer {
    let mut measurer = domain.measurer.lock();
    if let Measurer::Present(page) = *measurer {
        remap(domain, page, Attributes::GUEST_RAM);
    }
    core::mem::replace(&mut *measurer, next)
}

/// Notices ports being opened or closed. A suspend does neither.
pub fn follow<P: Platform>(caller: Caller<P>) {
    let domain = caller.domain;
    let Some(own) = domain.port(Port::Measurer) else {
        return;
    };
    let ports = domain.ports.lock();
    let is_open_mailbox =
        |(number, port)| matches!(port, &Port::Monitor(_)) && ports.is_held(number);
    let is_lost = match *domain.measurer.lock() {
        Measurer::Awaited => domain.port_list.iter().enumerate().any(is_open_mailbox),
        Measurer::Present(_) => !ports.is_held(own),
        Measurer::Lost => false,
    };
    drop(ports);
    if is_lost {
        lose(caller);
    }
}

/// Gives up on the measurer for this boot.
#[cold]
pub fn lose<P: Platform>(caller: Caller<P>) {
    if end(caller.domain, Measurer::Lost) != Measurer::Lost {
        report_if_lost(caller);
    }
}

/// Tells the domain's monitors if its measurer has been lost in this boot.
pub fn report_if_lost<P: Platform>(caller: Caller<P>) {
    let is_lost = *caller.domain.measurer.lock() == Measurer::Lost;
    if is_lost {
        let generation = GuestAddr(caller.domain.generation());
        doorbell::raise_alarm(caller, AlarmSource::Measurer, generation, 0);
    }
}
