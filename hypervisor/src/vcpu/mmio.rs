//! A guest's loads and stores on its emulated devices: which device, and which of its registers.
//!
//! Accesses are aligned. Any offset and size is harmless, and what is reserved reads as zero.

use bartizan_abi::image::PAGE;
use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;

use crate::domain::Domain;
use crate::ids::{GuestAddr, VcpuId};
use crate::platform::Platform;
use crate::vgic::{Gic, Register, Version, v2, v3};

/// An emulated device, and an offset into it.
#[derive(Clone, Copy)]
pub enum Place {
    Distributor(usize),
    Redistributors(usize),
    /// The second page of a GICv2 CPU interface.
    Deactivation(usize),
    Uart(usize),
    Ports(usize),
    Watchdog(usize),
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
    let watchdog = || within(at.watchdog, 2 * PAGE).filter(|_| at.watchdog != 0);
    gic.or_else(|| within(at.uart, PAGE).map(Place::Uart))
        .or_else(|| ports().map(Place::Ports))
        .or_else(|| watchdog().map(Place::Watchdog))
}

/// The distributor's register at `place`, as `vcpu` sees it.
#[inline(always)]
pub fn register<P: Platform>(
    domain: &Domain<P>,
    vcpu: VcpuId,
    place: Place,
    size: usize,
) -> Register {
    match (place, P::Gic::VERSION) {
        (Place::Distributor(offset), Version::V2) => {
            v2::distributor(vcpu, domain.vcpus, offset, size)
        }
        (Place::Distributor(offset), Version::V3) => v3::distributor(offset, size),
        (Place::Redistributors(offset), Version::V3) => {
            v3::redistributor(domain.vcpus, offset, size)
        }
        _ => Register::constant(0),
    }
}
