//! Changes that no guest should notice, made all the time by a test's board that has a
//! [`STRESS_PERIOD`](Platform::STRESS_PERIOD).

use bartizan_abi::image::{self, Mapping, PAGE, Span};

use crate::domain::{Domain, Domains};
use crate::memory::tables::Attributes;
use crate::platform::{Platform, Processor, Tlb};

const BLOCK: u64 = 2 << 20;
/// How many pages one round takes away. An emulator stops every core for each.
const PAGES: u64 = 2;
/// How many pages further on the next round starts.
const STRIDE: u64 = 61;

#[derive(Default)]
pub struct Stress {
    round: u64,
}

impl Stress {
    /// Rotates each domain's cores, and takes some of its RAM through every state and back.
    pub fn disturb<P: Platform>(&mut self, domains: &Domains<P>) {
        for domain in domains.iter() {
            let wake = domain.scaler.lock().rotate(domain.id);
            domain.scaler.wake(wake);
            // The pager disturbs its own domains enough.
            if let Some(bank) = domain
                .config
                .ram
                .first()
                .filter(|_| !domain.config.is_paged())
            {
                self.remap(domain, bank);
            }
        }
        self.round += 1;
    }

    fn remap<P: Platform>(&self, domain: &Domain<P>, bank: &Mapping) {
        // Each block that is touched gets split, and takes a spare table.
        let reach = bank.host.size.min(image::Domain::SPARE_TABLES / 2 * BLOCK);
        let offset = self.round * STRIDE * PAGE % reach;
        let size = (PAGES * PAGE).min(reach - offset);
        let guest = Span::new(bank.guest + offset, size);
        let host = Span::new(bank.host.start + offset, size);

        let mut stage2 = domain.stage2.lock();
        for attributes in [Some(Attributes::GUEST_READ_ONLY), None] {
            let invalidate = |address| P::Cpu::invalidate_page(domain.id, address);
            stage2
                .change(guest, attributes, invalidate)
                .expect("spare tables");
        }
        stage2
            .map(guest.start, host, Attributes::GUEST_RAM)
            .expect("unmapped");
        // A core that faulted meanwhile retries once it has had the lock.
        P::Cpu::complete_writes();
    }
}
