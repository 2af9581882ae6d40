//! Loading a paged domain. Its files are written as the guest would write them, so nothing reaches
//! the store but through the worker, and each load has a new worker with a new key.
//!
//! The domain has a core of its own, so a load always runs to its end.

use bartizan_abi::image::{Load, PAGE, Span};
use bartizan_secure_pager::{Access, Counts, Frame, Page, Step};

use super::{Failure, Pager, Pagers, Stage2, frame_span, page_at};
use crate::config::image::BootImage;
use crate::domain::Domain;
use crate::domain::load::Boot;
use crate::ids::{GuestAddr, PhysAddr, VcpuId};
use crate::memory::{PhysicalMemory, chunks, locate};
use crate::platform::gic::Controller;
use crate::platform::{Platform, Tlb, Worker, WorkerExit};
use crate::vgic::ListRegisters;

impl<P: Platform> Pagers<P> {
    /// Puts a paged domain's files in its store. Between short steps, `interrupt` gets whatever the
    /// GIC acknowledges.
    #[inline(never)]
    pub fn load(
        &self,
        domain: &Domain<P>,
        image: &BootImage,
        boot: &Boot,
        interrupt: impl FnMut(u32),
    ) -> Result<(), Failure> {
        let paged = self.of(domain);
        let pager = &mut *paged.pager.lock();
        let mut loader = Loader {
            domain,
            pager,
            lists: &ListRegisters::new(P::GIC, VcpuId::FIRST),
            interrupt,
        };
        let outcome = loader.load(image, boot);
        paged.publish(pager);
        outcome
    }
}

struct Loader<'a, P: Platform, I> {
    domain: &'a Domain<P>,
    pager: &'a mut Pager<P>,
    /// These are empty, so every interrupt comes to the core.
    lists: &'a ListRegisters,
    interrupt: I,
}

impl<P: Platform, I: FnMut(u32)> Loader<'_, P, I> {
    fn load(&mut self, image: &BootImage, boot: &Boot) -> Result<(), Failure> {
        let domain = self.domain;
        // Unmapping invalidates under this core's current VMID.
        P::Cpu::use_stage2(domain.id, domain.stage2_root);
        let pause = || (self.interrupt)(P::GIC.acknowledge());
        self.pager.residency.clear(&mut Stage2::lock(domain), pause);
        for chunk in chunks(&domain.config.paging.pins) {
            domain.memory.zero(chunk);
            // The guest starts with its caches off.
            domain.memory.flush(chunk);
            self.pause();
        }

        self.pager.starts += 1;
        let [k0, k1, k2, k3]: [u64; 4] = zerocopy::transmute!(boot.key(self.pager.starts));
        let arguments = [domain.config.paging.primitive.into(), k0, k1, k2, k3];
        self.pager.worker = P::Worker::new(domain.id, self.pager.worker_root, arguments);
        self.pager.job = None;
        self.run_worker()?;

        let file = |load: &Load| image.file(load.file).expect("validated");
        boot.place(&domain.memory, file, |to, bytes| self.write(to, bytes))?;
        let evict = |pager: &mut Pager<P>| pager.residency.evict_any(&mut Stage2::lock(domain));
        while let Some(job) = evict(self.pager) {
            self.pager.start(job);
            self.run_worker()?;
        }
        self.pager.residency.counts = Counts::default();
        self.pager.worst_ticks = 0;
        Ok(())
    }

    fn pause(&mut self) {
        (self.interrupt)(P::GIC.acknowledge());
    }

    fn write(&mut self, mut to: GuestAddr, mut bytes: &[u8]) -> Result<(), Failure> {
        let config = self.domain.config;
        while !bytes.is_empty() {
            let offset = to.0 % PAGE;
            let (part, rest) = bytes.split_at(bytes.len().min((PAGE - offset) as usize));
            let at = match page_at(config, to) {
                Some(page) => frame_span(config, self.bring_in(page)?).start + offset,
                None => locate(&config.paging.pins, to, 1).expect("validated").0,
            };
            self.domain.memory.write(PhysAddr(at), part);
            // A pinned page goes straight to the guest, which starts with its caches off.
            self.domain.memory.flush(Span::new(at, part.len() as u64));
            self.pause();
            to = to.offset(part.len() as u64);
            bytes = rest;
        }
        Ok(())
    }

    fn bring_in(&mut self, page: Page) -> Result<Frame, Failure> {
        let step = self
            .pager
            .residency
            .fault(page, Access::Write, &mut Stage2::lock(self.domain));
        match step {
            Step::Mapped(frame) => Ok(frame),
            Step::Again => self.bring_in(page),
            Step::Start(job) => {
                self.pager.start(job);
                self.run_worker().map(|()| job.frame)
            }
            Step::Resume => unreachable!("loading leaves no job undone"),
        }
    }

    /// Runs the worker until it has nothing to do.
    fn run_worker(&mut self) -> Result<(), Failure> {
        loop {
            match self.pager.worker.run(None, self.lists) {
                WorkerExit::Ready(verdict) => {
                    return self.pager.finish(&mut Stage2::lock(self.domain), verdict);
                }
                WorkerExit::Interrupt(acknowledged) => (self.interrupt)(acknowledged),
                WorkerExit::Preempted | WorkerExit::Failed => return Err(Failure::Worker),
            }
        }
    }
}
