//! Setting a paged domain up at boot: its pinned pages, its worker's address space and its pager.
//!
//! Every table that paging can need is made here, so no fault finds the pool empty.

use bartizan_abi::image::{self, PAGE, Span};
use bartizan_abi::machine::RAM;
use bartizan_abi::pager::{Policy, worker};
use bartizan_secure_pager::{Frame, Residency};
use zerocopy::FromBytes;

use super::{Paged, Pager, Pagers, frame_span};
use crate::config::image::BootImage;
use crate::ids::DomainId;
use crate::lock::Lock;
use crate::memory::PhysicalMemory;
use crate::memory::tables::{Attributes, Error, Tables};
use crate::platform::{Platform, SystemMemory};

/// What one last-level table covers.
const BLOCK: usize = 2 << 20;

impl<P: Platform> Pagers<P> {
    /// Sets up the pager of domain `id`. Its worker gets the rest of the pool of `stage2`.
    #[inline(never)]
    pub fn set_up(
        &self,
        image: &BootImage,
        id: DomainId,
        ram: &mut impl SystemMemory,
        stage2: &mut Tables,
    ) -> Result<(), Error> {
        let config = &image.system.domains[id.index()];
        // Mapping a page makes its table, which stays.
        for block in (RAM..RAM + config.memory()).step_by(BLOCK) {
            stage2.map(block, frame_span(config, Frame(0)), Attributes::GUEST_RAM)?;
            stage2.change(Span::new(block, PAGE), None, drop)?;
        }
        // The firmware may have left its seed or the device's keys in the store.
        let memory = ram.domain(id);
        for bank in config.ram.iter() {
            memory.zero(bank.host);
            // The zeros have to reach the RAM itself, where the store can be read.
            memory.flush(bank.host);
        }
        for pin in config.paging.pins.iter() {
            stage2.map(pin.guest, pin.host, Attributes::GUEST_RAM)?;
        }

        let mut space = stage2.split_pool(image::Domain::SPARE_TABLES as usize)?;
        map_worker(&mut space, image, config)?;
        let residency = residency(config, ram.pager_entries(id)).expect("validated");
        self.0[id.index()].call_once(|| Paged {
            pager: Lock::new(Pager {
                residency,
                worker: P::Worker::default(),
                worker_root: space.root(),
                job: None,
                ticks: 0,
                worst_ticks: 0,
                starts: 0,
            }),
            statistics: Default::default(),
        });
        Ok(())
    }
}

/// The worker sees its program, the store, its stack, the records and the frames, and nothing else.
fn map_worker(space: &mut Tables, image: &BootImage, config: &image::Domain) -> Result<(), Error> {
    let paging = &config.paging;
    let local = config.local();
    let size = paging.worker.size.next_multiple_of(PAGE);
    let program = Span::new(image.start + paging.worker.start, size);
    space.map(worker::PROGRAM.start, program, Attributes::GUEST_CODE)?;
    let store = config
        .ram
        .iter()
        .map(|bank| (worker::STORE + bank.guest - RAM, bank.host));
    let own = [
        (worker::STACK.start, local.stack),
        (worker::RECORDS, local.records),
        (
            worker::FRAMES,
            Span::new(local.pool.start, paging.frames * PAGE),
        ),
    ];
    for (address, span) in store.chain(own) {
        space.map(address, span, Attributes::GUEST_DATA)?;
    }
    Ok(())
}

fn residency(config: &image::Domain, entries: &'static mut [u8]) -> Option<Residency<'static>> {
    let pages = (config.memory() / PAGE) as usize;
    let (pages, rest) = <[_]>::mut_from_prefix_with_elems(entries, pages).ok()?;
    let (frames, _) =
        <[_]>::mut_from_prefix_with_elems(rest, config.paging.frames as usize).ok()?;
    Residency::new(pages, frames, Policy::from_code(config.paging.policy)?)
}
