//! Where everything is in physical memory, as plain data.
//!
//! Nothing in a layout overlaps anything else, except that the image starts with the hypervisor.

use bartizan_abi::image::{Banks, Mapping, Span};
use zerocopy::FromZeros;

/// Where everything is in physical memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The most that the hypervisor's own code, data and stacks take.
    pub hypervisor: Span,
    /// The room for the boot image, which starts with the hypervisor.
    pub image: Span,
    /// One for each of [`System::domains`](crate::System::domains).
    pub domains: Vec<Placement>,
    /// The memory of each of [`System::channels`](crate::System::channels).
    pub channels: Vec<Span>,
    /// Where the hypervisor keeps its policies.
    pub policy: Span,
    /// Where it keeps the list of measurements. Empty if there is none.
    pub measurements: Span,
    /// How many bytes nothing is expected to need.
    pub free: u64,
}

/// Where one domain is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The domain's name.
    pub name: String,
    /// Its RAM, in rising order.
    pub ram: Vec<Mapping>,
    /// The RAM that stands for its flash, if it has a boot loader.
    pub flash: Vec<Mapping>,
    /// The pool for its translation tables.
    pub tables: Span,
    /// The store for a sandbox's downloads. Empty if it takes none.
    pub downloads: Span,
    /// A paged domain's pool and all that protects its store, which `ram` then is. Otherwise empty.
    pub local: Span,
}

impl Layout {
    /// Where the domain called `name` is.
    pub fn domain(&self, name: &str) -> Option<&Placement> {
        self.domains.iter().find(|domain| domain.name == name)
    }
}

impl Placement {
    /// The physical address behind a guest-physical one in the domain's RAM.
    pub fn physical(&self, guest: u64) -> Option<u64> {
        let bank = self.bank(guest)?;
        Some(bank.host.start + (guest - bank.guest))
    }

    pub(crate) fn bank(&self, guest: u64) -> Option<&Mapping> {
        let byte = Span::new(guest, 1);
        self.ram
            .iter()
            .find(|bank| bank.guest_span().contains(byte))
    }

    /// The domain's RAM as it sees it: banks that follow one another are one range.
    pub(crate) fn guest_ranges(&self) -> Vec<Span> {
        let mut ranges: Vec<Span> = Vec::new();
        for bank in &self.ram {
            match ranges.last_mut() {
                Some(last) if last.end() == bank.guest => last.size += bank.host.size,
                _ => ranges.push(bank.guest_span()),
            }
        }
        ranges
    }

    pub(crate) fn banks(&self) -> Banks {
        let mut banks = Banks::new_zeroed();
        for &bank in self.ram.iter().chain(&self.flash) {
            banks.push(bank).expect("the planner splits no further");
        }
        banks
    }
}
