//! Channels: how much memory each takes, and where its ends find it.

use bartizan_abi::channel::RING;
use bartizan_abi::image::{self as abi, Emulated, End, MAX_CHANNELS, MAX_INTIDS, Span};

use crate::devices;
use crate::error::Place;
use crate::system::{Domain, System};
use crate::units::{GIB, MIB};

/// The largest ring.
pub(crate) const MAX_SIZE: u64 = 16 * MIB;
/// The distance between channels in a domain's addresses.
const STRIDE: u64 = GIB / MAX_CHANNELS as u64;
/// The doorbell of a system's first channel, in a domain where no device has that interrupt.
const FIRST_DOORBELL: u32 = 64;

/// A `[channel.NAME]`.
pub struct Channel {
    /// Its name.
    pub name: String,
    /// The indices of its two domains.
    pub between: [usize; 2],
    /// How many bytes can wait in each direction.
    pub size: u64,
    /// Where the file gives its name.
    pub(crate) place: Place,
}

impl Channel {
    /// How many bytes its two halves take.
    pub(crate) fn memory(&self) -> u64 {
        2 * (RING as u64 + self.size)
    }

    /// Whether the domain at `index` maps its memory. Linux has no driver for that, and uses a port.
    pub(crate) fn is_mapped_by(&self, domains: &[Domain], index: usize) -> bool {
        self.between.contains(&index) && !domains[index].is_linux()
    }

    /// What the hypervisor is told about it, apart from its ends.
    pub(crate) fn describe(&self, memory: Span) -> abi::Channel {
        let mut name = [0; abi::MAX_NAME];
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        let ends = self.between.map(|domain| End {
            domain: domain as u32,
            intid: 0,
            guest: 0,
        });
        abi::Channel { name, memory, ends }
    }
}

impl System {
    /// What the hypervisor is told about each channel.
    pub(crate) fn describe_channels(&self) -> impl Iterator<Item = abi::Channel> {
        self.channels.iter().enumerate().map(|(number, channel)| {
            let mut entry = channel.describe(self.layout.channels[number]);
            for (end, index) in entry.ends.iter_mut().zip(channel.between) {
                if channel.is_mapped_by(&self.domains, index) {
                    let emulated = devices::emulated(&self.hardware, &self.domains, index);
                    end.guest = self.channel_window(index, &emulated) + number as u64 * STRIDE;
                    end.intid = doorbell(&self.domains[index], &emulated, number);
                }
            }
            entry
        })
    }

    /// The first empty GiB above a domain's RAM, which a simple guest can map with one block.
    fn channel_window(&self, index: usize, emulated: &Emulated) -> u64 {
        let domain = &self.domains[index];
        let mut taken = devices::gic_registers(self.gic(), emulated, domain).to_vec();
        taken.extend([emulated.uart, emulated.mailbox].map(|page| Span::new(page, abi::PAGE)));
        taken.extend(domain.devices.iter().flat_map(|device| device.pages()));
        let ram = self.layout.domains[index].guest_ranges();
        let mut window = ram.last().map_or(0, |ram| ram.end()).next_multiple_of(GIB);
        while taken.iter().any(|t| t.overlaps(Span::new(window, GIB))) {
            window += GIB;
        }
        window
    }
}

fn doorbell(domain: &Domain, emulated: &Emulated, number: usize) -> u32 {
    let is_free = |intid: &u32| {
        let mut real = domain.devices.iter().flat_map(|device| &device.interrupts);
        ![emulated.uart_intid, emulated.mailbox_intid].contains(intid) && !real.any(|i| i == intid)
    };
    let mut free = (FIRST_DOORBELL..MAX_INTIDS as u32).filter(is_free);
    free.nth(number).expect("no board has that many interrupts")
}
