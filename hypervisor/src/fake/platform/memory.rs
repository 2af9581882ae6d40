//! The fake's RAM.

use super::*;

pub struct FakeMemory(pub Validated<'static>);

impl SystemMemory for FakeMemory {
    type Ram = FakeRam;

    fn domain(&self, id: DomainId) -> FakeRam {
        FakeRam::private(self.0.domain(id))
    }

    fn channel(&self, index: usize) -> FakeRam {
        FakeRam {
            extent: self.0.channel(index),
            is_shared: true,
        }
    }

    fn measurements(&self) -> FakeRam {
        FakeRam::private(self.0.measurements())
    }

    fn table_pool(&self, id: DomainId) -> &'static [AtomicU64] {
        let words = self.0.system().domains[id.index()].tables.size / 8;
        let pool = Vec::from_iter((0..words).map(|_| AtomicU64::new(0))).leak();
        note_as_own(pool);
        pool
    }

    fn pager_entries(&mut self, id: DomainId) -> &'static mut [u8] {
        let words = self.0.system().domains[id.index()].local().entries.size / 8;
        zerocopy::IntoBytes::as_mut_bytes(vec![0u64; words as usize].leak())
    }

    fn policy_banks(&mut self) -> Option<&'static mut [Bank; 2]> {
        let banks = Vec::from_iter((0..2).map(|_| Bank::new_zeroed())).leak();
        note_as_own(banks);
        banks.first_chunk_mut()
    }
}

/// Like the real one, it panics outside its owner's extent.
pub struct FakeRam {
    extent: Extent<'static>,
    /// It is a channel's, whose other end runs on another core.
    is_shared: bool,
}

impl FakeRam {
    fn private(extent: Extent<'static>) -> Self {
        Self {
            extent,
            is_shared: false,
        }
    }

    fn with(&self, span: Span, access: Access, work: impl FnOnce(&mut [u8])) {
        assert!(self.extent.contains(span), "{span:x?}");
        let addresses = host_addresses(span);
        match span.size {
            _ if !self.is_shared => {}
            // The real one copies an aligned word with one access.
            4 if span.start.is_multiple_of(4) => thread::step(addresses.start, access, Relaxed),
            _ => thread::data(addresses, access),
        }
        hardware(|hardware| work(&mut hardware.ram[span.start as usize..span.end() as usize]));
    }
}

impl PhysicalMemory for FakeRam {
    fn read(&self, from: PhysAddr, into: &mut [u8]) {
        self.with(
            Span::new(from.0, into.len() as u64),
            Access::Load,
            |bytes| into.copy_from_slice(bytes),
        );
    }

    fn write(&self, to: PhysAddr, bytes: &[u8]) {
        self.with(Span::new(to.0, bytes.len() as u64), Access::Store, |into| {
            into.copy_from_slice(bytes)
        });
    }

    fn zero(&self, pages: Span) {
        racing::scrub(pages);
        self.with(pages, Access::Store, |bytes| bytes.fill(0));
        record(Event::Zero(pages));
    }

    fn flush(&self, span: Span) {
        record(Event::Flush(span));
    }
}
