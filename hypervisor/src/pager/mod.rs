//! A paged domain, which runs from a small pool of frames and keeps the rest in an untrusted store.
//!
//! `bartizan_secure_pager` decides what is resident, and the domain's worker does the copying, the
//! cryptography and the flushing of the data caches. The hypervisor itself maps frames. No page is
//! mapped before the worker has vouched for it. Validation has seen that the domain has one core, so
//! that core's TLB is the only one to maintain.

mod loader;
mod setup;
#[cfg(test)]
mod tests;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::control::Refusal;
use bartizan_abi::image::{self, MAX_DOMAINS, PAGE, Span};
use bartizan_abi::machine::RAM;
use bartizan_abi::pager::{Statistics, worker};
use bartizan_secure_pager::{Access, Frame, Job, Mmu, Page, Residency, Step};
use spin::once::Once;

use crate::access::{Permit, may};
use crate::domain::Domain;
use crate::ids::{GuestAddr, PhysAddr};
use crate::lock::{Lock, LockGuard, Yield};
use crate::memory::locate;
use crate::memory::tables::{Attributes, Tables};
use crate::platform::syndrome::Syndrome;
use crate::platform::{Clock, Platform, Processor, Tlb, Worker, WorkerExit};
use crate::vgic::ListRegisters;

/// The pager of each domain that has one.
pub struct Pagers<P: Platform>([Once<Paged<P>, Yield>; MAX_DOMAINS]);

struct Paged<P: Platform> {
    /// Only the domain's one core takes this, and holds it while the worker runs.
    pager: Lock<Pager<P>>,
    /// The words of a [`Statistics`], for other cores. They must not wait for the worker, nor the
    /// domain for them.
    statistics: [AtomicU64; 5],
}

struct Pager<P: Platform> {
    residency: Residency<'static>,
    worker: P::Worker,
    worker_root: PhysAddr,
    /// The latest job, which the worker may still be at.
    job: Option<Job>,
    /// The time spent on it so far.
    ticks: u64,
    /// The most spent on any.
    worst_ticks: u64,
    /// How many workers have been started. Each has a key of its own.
    starts: u64,
}

/// Why a page could not be brought in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The page at this address was changed in the store.
    Tampered(GuestAddr),
    /// The worker crashed, or broke its protocol.
    Worker,
}

impl Failure {
    /// What the console is told.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Tampered(_) => "page changed in the store",
            Self::Worker => "the pager's worker failed",
        }
    }
}

/// The page at `address`, if a pager is in charge of it.
pub fn page_at(config: &image::Domain, address: GuestAddr) -> Option<Page> {
    let within = |banks| locate(banks, address, 1).is_ok();
    let is_pageable = config.is_paged() && within(&config.ram) && !within(&config.paging.pins);
    is_pageable.then(|| Page(((address.0 - RAM) / PAGE) as u32))
}

/// Where the domain finds `page`.
pub fn address_of(page: Page) -> GuestAddr {
    GuestAddr(RAM + u64::from(page.0) * PAGE)
}

fn frame_span(config: &image::Domain, frame: Frame) -> Span {
    Span::new(config.paging.local.start + u64::from(frame.0) * PAGE, PAGE)
}

impl<P: Platform> Pagers<P> {
    /// With none set up yet.
    pub const fn none() -> Self {
        Self([const { Once::new() }; _])
    }

    fn of(&self, domain: &Domain<P>) -> &Paged<P> {
        self.0[domain.id.index()].get().expect("it is paged")
    }

    /// What paging has cost a domain since it last booted.
    pub fn statistics(&self, of: Permit<may::ReadStatus>) -> Result<Statistics, Refusal> {
        let paged = self.0[of.object().index()].get().ok_or(Refusal::NotPaged)?;
        let [faults, minor_faults, evictions, write_backs, worst_ticks] =
            paged.statistics.each_ref().map(|word| word.load(Relaxed));
        let frequency = P::Cpu::frequency();
        Ok(Statistics {
            faults,
            minor_faults,
            evictions,
            write_backs,
            worst_ticks,
            frequency,
        })
    }

    /// Works on a fault until the guest can try again, or has an interrupt to take. In that case the
    /// job goes on at its next fault on a page that is not resident, whichever that is.
    ///
    /// Returns an interrupt that was acknowledged meanwhile, which the caller has to handle.
    #[inline(never)]
    pub fn fault(
        &self,
        domain: &Domain<P>,
        guest: &P::Context,
        lists: &ListRegisters,
        syndrome: Syndrome,
        page: Page,
    ) -> Result<Option<u32>, Failure> {
        // A policy that loads looks at the tables. The guest then takes its interrupts, and faults again.
        let Some(tables) = domain.lock_promptly(&domain.stage2) else {
            return Ok(None);
        };
        let stage2 = &mut Stage2(domain, tables);
        let began = P::Cpu::ticks();
        let paged = self.of(domain);
        let pager = &mut *paged.pager.lock();
        // Choosing a frame is the longest step, and an interrupt need not wait for that as well.
        if P::Cpu::is_interrupted() {
            return Ok(None);
        }
        let access = if syndrome.needs_write() {
            Access::Write
        } else {
            Access::Read
        };
        match pager.residency.fault(page, access, stage2) {
            Step::Mapped(_) => {
                paged.publish(pager);
                return Ok(None);
            }
            Step::Again => return Ok(None),
            Step::Start(job) => pager.start(job),
            Step::Resume => {}
        }

        let outcome = match pager.worker.run(Some(guest), lists) {
            WorkerExit::Ready(verdict) => pager.finish(stage2, verdict).map(|()| None),
            WorkerExit::Preempted => Ok(None),
            WorkerExit::Interrupt(acknowledged) => Ok(Some(acknowledged)),
            WorkerExit::Failed => Err(Failure::Worker),
        };
        pager.ticks += P::Cpu::ticks() - began;
        // While the job is unfinished, an interrupt is waiting.
        if pager.job.is_none() {
            pager.worst_ticks = pager.worst_ticks.max(pager.ticks);
            paged.publish(pager);
        }
        outcome
    }
}

impl<P: Platform> Paged<P> {
    fn publish(&self, pager: &Pager<P>) {
        let counts = pager.residency.counts;
        let words = [
            counts.faults,
            counts.minor_faults,
            counts.evictions,
            counts.write_backs,
            pager.worst_ticks,
        ];
        for (shown, word) in self.statistics.iter().zip(words) {
            shown.store(word, Relaxed);
        }
    }
}

impl<P: Platform> Pager<P> {
    fn start(&mut self, job: Job) {
        let number = |page: Option<Page>| page.map_or(worker::NO_PAGE, |page| page.0.into());
        let arguments = [job.frame.0.into(), number(job.write_back), number(job.load)];
        self.worker.set_arguments(&arguments);
        self.job = Some(job);
        self.ticks = 0;
    }

    /// Maps the job's page, if the worker's `verdict` allows.
    fn finish(&mut self, stage2: &mut Stage2<P>, verdict: u64) -> Result<(), Failure> {
        let job = self.job.take();
        if verdict != worker::INTACT {
            let page = job.and_then(|job| job.load).ok_or(Failure::Worker)?;
            return Err(Failure::Tampered(address_of(page)));
        }
        if job.is_some() {
            // The guest could fetch instructions that were cached from the frame's last page.
            P::Cpu::invalidate_icache_locally();
            self.residency.finish(stage2);
        }
        Ok(())
    }
}

/// A paged domain's stage 2, as the core that runs the domain changes it.
struct Stage2<'a, P: Platform>(&'a Domain<P>, LockGuard<'a, Tables<'static>>);

impl<'a, P: Platform> Stage2<'a, P> {
    fn lock(domain: &'a Domain<P>) -> Self {
        Self(domain, domain.stage2.lock())
    }
}

impl<P: Platform> Mmu for Stage2<'_, P> {
    fn map(&mut self, page: Page, frame: Frame, access: Access) {
        let attributes = match access {
            Access::Read => Attributes::GUEST_CODE,
            Access::Write => Attributes::GUEST_RAM,
        };
        let mapped = self.1.map(
            address_of(page).0,
            frame_span(self.0.config, frame),
            attributes,
        );
        mapped.expect("it has a table for every page");
        // The entry was invalid, so no TLB has it; but the walker must see it before the guest retries.
        P::Cpu::complete_writes();
    }

    fn unmap(&mut self, page: Page) {
        let page = Span::new(address_of(page).0, PAGE);
        let unmapped = self.1.change(page, None, P::Cpu::invalidate_page_locally);
        unmapped.expect("it has no block to split");
    }
}
