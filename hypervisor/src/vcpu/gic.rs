//! A virtual core's way to its domain's distributor.
//!
//! `lists` are the calling core's. They are folded before any state that they may hold is changed,
//! and the run loop fills them again. A function whose name starts with `try` returns `None` while
//! it waits for another core to fold, and then has to be called again.

use crate::domain::Domain;
use crate::platform::Platform;
use crate::platform::gic::Controller;
use crate::vgic::{Change, Intid, ListRegisters, Register, Sgi};

pub fn fold<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters) {
    domain.vgic.lock().fold(P::GIC, lists);
}

/// Reads or writes the distributor, once no core that it concerns has anything listed. A write
/// returns zero.
#[inline(never)]
pub fn try_access<P: Platform>(
    domain: &Domain<P>,
    lists: &mut ListRegisters,
    register: Register,
    written: Option<u32>,
) -> Option<u64> {
    let vcpu = lists.vcpu();
    let mut vgic = domain.vgic.lock();
    vgic.fold(P::GIC, lists);
    if !vgic.recall(P::GIC, vcpu, register, written) {
        return None;
    }
    // The recalled cores cannot fill until the lock is dropped.
    vgic.release(vcpu);
    let Some(value) = written else {
        return Some(vgic.read(P::GIC, register));
    };
    vgic.write(P::GIC, vcpu, register, value);
    Some(0)
}

/// A write to GICV_DIR or ICC_DIR_EL1.
pub fn try_deactivate<P: Platform>(
    domain: &Domain<P>,
    lists: &mut ListRegisters,
    number: u32,
) -> Option<()> {
    if let Some(intid) = Intid::new(number).filter(|_| P::GIC.guest_has_eoimode1()) {
        let register = Register::Bits(lists.vcpu(), intid.bank() as u8, Change::Deactivate);
        try_access(domain, lists, register, Some(intid.bit()))?;
    }
    Some(())
}

#[inline(always)]
pub fn send_sgi<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters, sgi: Sgi) {
    if !lists.try_send(P::GIC, sgi) {
        send_through_distributor(domain, lists, sgi);
    }
}

#[inline(never)]
fn send_through_distributor<P: Platform>(domain: &Domain<P>, lists: &mut ListRegisters, sgi: Sgi) {
    let mut vgic = domain.vgic.lock();
    if sgi.is_for(lists.vcpu()) {
        vgic.fold(P::GIC, lists);
    }
    vgic.send(P::GIC, sgi);
}
