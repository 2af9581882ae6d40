//! How much memory each channel takes, and where its ends find that memory and its doorbell.
//!
//! No window overlaps a domain's RAM or devices, and no doorbell is a device's interrupt.

use bartizan_abi::channel::RING;
use bartizan_abi::image::{self as abi, Emulated, End, MAX_CHANNELS, MAX_INTIDS, Span};

use super::emulated;
use super::layout::{Layout, Placement};
use crate::model::{Channel, Domain, Model};
use crate::units::GIB;

/// The distance between channels in a domain's addresses.
const STRIDE: u64 = GIB / MAX_CHANNELS as u64;
/// The doorbell of a system's first channel, in a domain where no device has that interrupt.
const FIRST_DOORBELL: u32 = 64;

/// A channel as one domain that maps it sees it.
pub(crate) struct MappedChannel {
    pub name: String,
    /// Its index among the system's channels.
    pub number: usize,
    /// The half that the domain writes, in its own addresses. The peer's half follows it.
    pub own: Span,
    /// The INTID of its doorbell.
    pub doorbell: u32,
}

/// How many bytes a channel's two halves take.
pub(super) fn memory_size(channel: &Channel) -> u64 {
    2 * (RING as u64 + channel.size)
}

/// Whether the domain at `index` maps the channel. Linux has no driver for that, and uses a port.
pub(super) fn is_mapped_by(channel: &Channel, domains: &[Domain], index: usize) -> bool {
    channel.between.contains(&index) && !domains[index].is_linux()
}

/// What the hypervisor is told about a channel, apart from where its ends map it.
pub(super) fn describe(channel: &Channel, memory: Span) -> abi::Channel {
    let mut name = [0; abi::MAX_NAME];
    name[..channel.name.len()].copy_from_slice(channel.name.as_bytes());
    let ends = channel.between.map(|domain| End {
        domain: domain as u32,
        intid: 0,
        guest: 0,
    });
    abi::Channel { name, memory, ends }
}

/// What the hypervisor is told about each channel, in the model's order.
pub(crate) fn describe_all(model: &Model, layout: &Layout) -> Vec<abi::Channel> {
    let complete = |(number, channel): (usize, &Channel)| {
        let mut entry = describe(channel, layout.channels[number]);
        for (end, index) in entry.ends.iter_mut().zip(channel.between) {
            if is_mapped_by(channel, &model.domains, index) {
                let domain = &model.domains[index];
                let emulated = emulated::addresses(&model.hardware, &model.domains, index);
                let window = window(
                    model.hardware.gic,
                    domain,
                    &emulated,
                    &layout.domains[index],
                );
                end.guest = window + number as u64 * STRIDE;
                end.intid = doorbell(domain, &emulated, number);
            }
        }
        entry
    };
    model.channels.iter().enumerate().map(complete).collect()
}

/// Those of `channels` that the domain at `index` maps.
pub(super) fn mapped_by(channels: &[abi::Channel], index: usize) -> Vec<MappedChannel> {
    let mapped = |(number, channel): (usize, &abi::Channel)| {
        let end = channel.ends[channel.end_of(index)?];
        (end.guest != 0).then(|| MappedChannel {
            name: channel.name().to_owned(),
            number,
            own: Span::new(end.guest, channel.half(0).size),
            doorbell: end.intid,
        })
    };
    channels.iter().enumerate().filter_map(mapped).collect()
}

/// The first empty GiB above a domain's RAM, which a simple guest can map with one block.
fn window(gic: u32, domain: &Domain, emulated: &Emulated, placement: &Placement) -> u64 {
    let mut taken = emulated::gic_registers(gic, emulated, domain).to_vec();
    taken.extend([emulated.uart, emulated.mailbox].map(|page| Span::new(page, abi::PAGE)));
    taken.extend(domain.devices.iter().flat_map(|device| device.pages()));
    let ram = placement.guest_ranges();
    let mut window = ram.last().map_or(0, |ram| ram.end()).next_multiple_of(GIB);
    while taken.iter().any(|t| t.overlaps(Span::new(window, GIB))) {
        window += GIB;
    }
    window
}

/// The interrupt by which `domain` hears of the channel with that `number`.
fn doorbell(domain: &Domain, emulated: &Emulated, number: usize) -> u32 {
    let is_free = |intid: &u32| {
        let mut real = domain.devices.iter().flat_map(|device| &device.interrupts);
        ![emulated.uart_intid, emulated.mailbox_intid].contains(intid) && !real.any(|i| i == intid)
    };
    let mut free = (FIRST_DOORBELL..MAX_INTIDS as u32).filter(is_free);
    free.nth(number).expect("no board has that many interrupts")
}
