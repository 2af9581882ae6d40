//! A guest's loads and stores on its emulated devices: which device, and which of its registers.
//!
//! Accesses are aligned. Any offset and size is harmless, and what is reserved reads as zero. `try`
//! means what it does in [`gic`].

use bartizan_abi::image::PAGE;
use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;

use super::{gic, ports, uart};
use crate::domain::Domain;
use crate::ids::{GuestAddr, VcpuId};
use crate::platform::Platform;
use crate::platform::gic::Controller;
use crate::policy::Caller;
use crate::state::Hypervisor;
use crate::vgic::{Gic, ListRegisters, Register, Version, v2, v3};

/// An emulated device, and an offset into it.
#[derive(Clone, Copy)]
pub enum Place {
    Distributor(usize),
    Redistributors(usize),
    /// The second page of a GICv2 CPU interface.
    Deactivation(usize),
    Uart(usize),
    Ports(usize),
}

/// What `domain` has at `address`, if that is emulated.
#[inline(always)]
pub fn place<P: Platform>(domain: &Domain<P>, address: GuestAddr) -> Option<Place> {
    let at = &domain.config.emulated;
    let within = |base: u64, size: u64| {
        let offset = address.0.wrapping_sub(base);
        (offset < size).then_some(offset as usize)
    };
    let distributor = |size| within(at.gic_distributor, size).map(Place::Distributor);
    let gic = match P::Gic::VERSION {
        Version::V2 => distributor(v2::DISTRIBUTOR_SIZE)
            .or_else(|| within(at.gic_cpu + v2::DIR, PAGE).map(Place::Deactivation)),
        Version::V3 => distributor(v3::DISTRIBUTOR_SIZE).or_else(|| {
            let size = domain.vcpus as u64 * GIC_REDISTRIBUTOR_STRIDE;
            within(at.gic_cpu, size).map(Place::Redistributors)
        }),
    };
    let ports = || within(at.mailbox, PAGE).filter(|_| at.mailbox != 0);
    gic.or_else(|| within(at.uart, PAGE).map(Place::Uart))
        .or_else(|| ports().map(Place::Ports))
}

/// The short path for reads of ISENABLER and ICENABLER. `None` for any other read.
#[inline(always)]
pub fn read_enables<P: Platform>(
    domain: &Domain<P>,
    vcpu: VcpuId,
    place: Place,
    size: usize,
) -> Option<u32> {
    let enables = match place {
        Place::Distributor(offset) => match Register::enables(offset) {
            // With GICv3, bank 0 is in the redistributors.
            Some(0) if P::Gic::VERSION == Version::V3 => return Some(0),
            bank => bank.map(|bank| (vcpu, bank)),
        },
        Place::Redistributors(offset) => v3::enables(offset).map(|vcpu| (vcpu, 0)),
        _ => None,
    };
    let (vcpu, bank) = enables.filter(|_| size == 4)?;
    Some(domain.vgic.lock().enabled(vcpu, bank))
}

pub fn try_read<P: Platform>(
    caller: Caller<P>,
    lists: &mut ListRegisters,
    place: Place,
    size: usize,
) -> Option<u64> {
    let domain = caller.domain;
    match (place, decode(domain, lists.vcpu(), place, size)) {
        (Place::Uart(offset), _) => Some(uart::access(caller, lists, offset, None).into()),
        (Place::Ports(offset), _) => Some(domain.ports.lock().read(offset).into()),
        (_, register) if register.reads_lists() => gic::try_access(domain, lists, register, None),
        (_, register) => Some(domain.vgic.lock().read(P::GIC, register)),
    }
}

pub fn try_write<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    lists: &mut ListRegisters,
    place: Place,
    size: usize,
    value: u32,
) -> Option<()> {
    match place {
        Place::Deactivation(0) => gic::try_deactivate(domain, lists, P::Gic::number(value))?,
        Place::Uart(offset) => {
            uart::access(hv.policy.caller(domain), lists, offset, Some(value));
        }
        Place::Ports(offset) => {
            gic::fold(domain, lists);
            ports::write(hv, domain, offset, value);
        }
        _ => {
            let register = decode(domain, lists.vcpu(), place, size);
            gic::try_access(domain, lists, register, Some(value))?;
        }
    }
    Some(())
}

/// The distributor's register at `place`, as `vcpu` sees it.
fn decode<P: Platform>(domain: &Domain<P>, vcpu: VcpuId, place: Place, size: usize) -> Register {
    match (place, P::Gic::VERSION) {
        (Place::Distributor(offset), Version::V2) => {
            v2::distributor(vcpu, domain.vcpus, offset, size)
        }
        (Place::Distributor(offset), Version::V3) => v3::distributor(offset, size),
        (Place::Redistributors(offset), _) => v3::redistributor(domain.vcpus, offset, size),
        _ => Register::RESERVED,
    }
}
