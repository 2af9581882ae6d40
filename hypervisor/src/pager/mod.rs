//! A paged domain: its faults and its loading.
//!
//! `bartizan_secure_pager` decides what is resident, and the domain's worker does the copying and
//! the cryptography. The hypervisor itself maps frames, and keeps the caches coherent.

use bartizan_abi::call::AlarmSource;
use bartizan_abi::control::Refusal;
use bartizan_abi::image::{self, Load, MAX_DOMAINS, PAGE, Span};
use bartizan_abi::machine::RAM;
use bartizan_abi::pager::{Policy, Statistics, worker};
use bartizan_domain_scaler::{Halt, Outcome};
use bartizan_secure_pager::{Access, Counts, Frame, Job, Mmu, Page, Residency, Step};
use spin::once::Once;
use zerocopy::FromBytes;

use super::core_loop::Core;
use super::domain::Domain;
use super::runner::{Flow, Leave, Runner};
use super::{Board, Kernel};
use crate::Lock;
use crate::access::{Permit, may};
use crate::arch::ram::SystemRam;
use crate::arch::worker::{Pause, Worker};
use crate::arch::{boot, cpu};
use crate::ids::{DomainId, GuestAddr, PhysAddr, VcpuId};
use crate::load::Boot;
use crate::lock::Yield;
use crate::memory::{Memory, locate};
use crate::syndrome::Syndrome;
use crate::tables::{Attributes, Error, Tables};
use crate::vgic::Lists;

const TAMPERED: &str = "page changed in the store";
const FAILED: &str = "the pager's worker failed";

static PAGERS: [Once<Paged, Yield>; MAX_DOMAINS] = [const { Once::new() }; _];

struct Paged {
    /// Only the domain's one core takes this, and holds it while the worker runs.
    pager: Lock<Pager>,
    statistics: Lock<Statistics>,
}

struct Pager {
    residency: Residency<'static>,
    worker: Worker,
    worker_root: PhysAddr,
    /// The latest job, which the worker may still be at.
    job: Option<Job>,
    /// The time spent on it so far, and the most spent on any.
    ticks: u64,
    worst_ticks: u64,
    /// How many workers have been started. Each has a key of its own.
    starts: u64,
}

/// Why a page could not be brought in.
#[derive(Clone, Copy)]
enum Failure {
    Tampered(GuestAddr),
    Worker,
}

fn address_of(page: Page) -> u64 {
    RAM + u64::from(page.0) * PAGE
}

fn frame_span(config: &image::Domain, frame: Frame) -> Span {
    Span::new(config.paging.local.start + u64::from(frame.0) * PAGE, PAGE)
}

/// Gives a paged domain its pinned pages and all the tables that it can need, and sets its pager up
/// with the rest of the pool of `stage2`.
#[inline(never)]
pub fn prepare(
    ram: &mut SystemRam,
    id: DomainId,
    config: &image::Domain,
    stage2: &mut Tables,
) -> Result<(), Error> {
    let (paging, local, memory) = (&config.paging, config.local(), config.memory());
    for block in (RAM..RAM + memory).step_by(2 << 20) {
        stage2.map(block, frame_span(config, Frame(0)), Attributes::GUEST_RAM)?;
        stage2.change(Span::new(block, PAGE), None, |_| {})?;
    }
    // The firmware may have left its seed or the device's keys in the store.
    for bank in config.ram.iter() {
        ram.domain(id).zero(bank.host);
        ram.domain(id).flush(bank.host);
    }
    for pin in paging.pins.iter() {
        stage2.map(pin.guest, pin.host, Attributes::GUEST_RAM)?;
    }

    let mut space = stage2.split_pool(image::Domain::SPARE_TABLES as usize)?;
    let program = boot::image_span().start + paging.worker.start;
    let program = Span::new(program, paging.worker.size.next_multiple_of(PAGE));
    space.map(worker::PROGRAM.start, program, Attributes::GUEST_CODE)?;
    let frames = Span::new(local.pool.start, paging.frames * PAGE);
    let store = (config.ram.iter()).map(|bank| (worker::STORE + bank.guest - RAM, bank.host));
    let own = [
        (worker::STACK.start, local.stack),
        (worker::RECORDS, local.records),
        (worker::FRAMES, frames),
    ];
    for (address, span) in store.chain(own) {
        space.map(address, span, Attributes::GUEST_DATA)?;
    }

    let entries = ram.pager_entries(id);
    let pages = (memory / PAGE) as usize;
    let (pages, rest) = <[_]>::mut_from_prefix_with_elems(entries, pages).expect("validated");
    let frames = <[_]>::mut_from_prefix_with_elems(rest, paging.frames as usize);
    let policy = Policy::from_code(paging.policy).expect("validated");
    let residency = Residency::new(pages, frames.expect("validated").0, policy);
    PAGERS[id.index()].call_once(|| Paged {
        pager: Lock::new(Pager {
            residency: residency.expect("validated"),
            worker: Worker::default(),
            worker_root: space.root(),
            job: None,
            ticks: 0,
            worst_ticks: 0,
            starts: 0,
        }),
        statistics: Lock::default(),
    });
    Ok(())
}

/// A paged domain's stage 2, as the core that runs the domain changes it.
struct Stage2(&'static Domain);

impl Mmu for Stage2 {
    fn map(&mut self, page: Page, frame: Frame, access: Access) {
        let attributes = match access {
            Access::Read => Attributes::GUEST_CODE,
            Access::Write => Attributes::GUEST_RAM,
        };
        let (mut tables, frame) = (self.0.stage2.lock(), frame_span(self.0.config, frame));
        let mapped = tables.map(address_of(page), frame, attributes);
        mapped.expect("it has a table for every page");
        cpu::complete_writes();
    }

    fn unmap(&mut self, page: Page) {
        let (mut tables, page) = (self.0.stage2.lock(), Span::new(address_of(page), PAGE));
        let unmapped = tables.change(page, None, cpu::forget_mapping_locally);
        unmapped.expect("it has no block to split");
    }
}

impl Pager {
    fn start(&mut self, domain: &Domain, job: Job) {
        // A guest whose MMU is off writes past the caches, which may hold stale lines.
        domain.memory.flush(frame_span(domain.config, job.frame));
        let number = |page: Option<Page>| page.map_or(worker::NO_PAGE, |page| page.0.into());
        let frame = job.frame.0.into();
        (self.worker).answer(&[frame, number(job.write_back), number(job.load)]);
        (self.job, self.ticks) = (Some(job), 0);
    }

    /// Maps the job's page, if the worker's `verdict` allows.
    fn finish(&mut self, domain: &'static Domain, verdict: u64) -> Result<(), Failure> {
        let job = self.job.take();
        if verdict != worker::INTACT {
            let page = job.and_then(|job| job.load).ok_or(Failure::Worker)?;
            return Err(Failure::Tampered(GuestAddr(address_of(page))));
        }
        if let Some(job) = job {
            domain.memory.flush(frame_span(domain.config, job.frame));
            cpu::forget_instructions_locally();
            self.residency.finish(&mut Stage2(domain));
        }
        Ok(())
    }
}

impl Paged {
    fn publish(&self, pager: &Pager) {
        let counts = pager.residency.counts;
        *self.statistics.lock() = Statistics {
            faults: counts.faults,
            minor_faults: counts.minor_faults,
            evictions: counts.evictions,
            write_backs: counts.write_backs,
            worst_ticks: pager.worst_ticks,
            frequency: cpu::frequency(),
        };
    }
}

impl Domain {
    fn paged(&self) -> &'static Paged {
        PAGERS[self.id.index()].get().expect("it is paged")
    }

    /// The page at `address`, if the pager is in charge of it.
    pub fn pageable(&self, address: GuestAddr) -> Option<Page> {
        let within = |banks| locate(banks, address, 1).is_ok();
        let config = self.config;
        (config.is_paged() && within(&config.ram) && !within(&config.paging.pins))
            .then(|| Page(((address.0 - RAM) / PAGE) as u32))
    }
}

impl Kernel {
    /// What paging has cost a domain since it last booted.
    pub fn paging_statistics(&self, of: Permit<may::ReadStatus>) -> Result<Statistics, Refusal> {
        let paged = PAGERS[of.object().index()].get().ok_or(Refusal::NotPaged)?;
        Ok(*paged.statistics.lock())
    }
}

impl<B: Board> Runner<'_, B> {
    /// Works on a fault until the guest can try again, or has an interrupt to take. In that case the
    /// job goes on at its next fault on a page that is not resident, whichever that is.
    #[inline(never)]
    pub fn page_fault(&mut self, syndrome: Syndrome, page: Page) -> Flow {
        let (domain, began) = (self.domain, cpu::ticks());
        let paged = domain.paged();
        let pager = &mut *paged.pager.lock();
        let access = match syndrome.needs_write() {
            true => Access::Write,
            false => Access::Read,
        };
        match pager.residency.fault(page, access, &mut Stage2(domain)) {
            Step::Mapped(_) => {
                paged.publish(pager);
                return Ok(());
            }
            Step::Start(job) => pager.start(domain, job),
            Step::Resume => {}
        }

        let pause = pager.worker.run(Some(self.registers), self.lists);
        let outcome = match pause {
            Pause::Ready(verdict) => pager.finish(domain, verdict),
            Pause::Preempted | Pause::Interrupt(_) => Ok(()),
            Pause::Failed => Err(Failure::Worker),
        };
        pager.ticks += cpu::ticks() - began;
        pager.worst_ticks = pager.worst_ticks.max(pager.ticks);
        paged.publish(pager);
        match (outcome, pause) {
            (Err(failure), _) => Err(self.page_failed(failure, page)),
            (_, Pause::Interrupt(acknowledged)) => self.interrupted(acknowledged),
            _ => Ok(()),
        }
    }

    #[cold]
    fn page_failed(&mut self, failure: Failure, page: Page) -> Leave {
        let Failure::Tampered(address) = failure else {
            return self.fault(format_args!("{FAILED}"), GuestAddr(address_of(page)));
        };
        (self.core.kernel).report(B::GIC, AlarmSource::Pager, address);
        self.fault(format_args!("{TAMPERED}"), address)
    }
}

/// One loading of a paged domain. It has a core of its own, so it is never evicted from this.
struct Loader<'a, B> {
    core: &'a mut Core<B>,
    domain: &'static Domain,
    pager: &'a mut Pager,
    /// These are empty, so every interrupt comes to the core.
    lists: &'a Lists,
}

impl<B: Board> Loader<'_, B> {
    fn load(&mut self, boot: &Boot) -> Result<(), Failure> {
        let (domain, kernel) = (self.domain, self.core.kernel);
        cpu::use_stage2(domain.id, domain.stage2_root);
        let pause = || self.core.poll().unwrap_or(());
        self.pager.residency.clear(&mut Stage2(domain), pause);
        for chunk in crate::memory::chunks(&domain.config.paging.pins) {
            domain.memory.zero(chunk);
            domain.memory.flush(chunk);
            self.core.poll().unwrap_or(());
        }

        self.pager.starts += 1;
        let [k0, k1, k2, k3]: [u64; 4] = zerocopy::transmute!(boot.key(self.pager.starts));
        let arguments = [domain.config.paging.primitive.into(), k0, k1, k2, k3];
        self.pager.worker = Worker::new(domain.id, self.pager.worker_root, arguments);
        self.pager.job = None;
        self.work()?;

        let file = |load: &Load| kernel.packed.file(load.file).expect("validated");
        boot.place(file, |to, bytes| self.write(to, bytes))?;
        while let Some(job) = self.pager.residency.evict_any(&mut Stage2(domain)) {
            self.pager.start(domain, job);
            self.work()?;
        }
        (self.pager.residency.counts, self.pager.worst_ticks) = (Counts::default(), 0);
        Ok(())
    }

    /// Writes as the guest would, so that nothing reaches the store but through the worker.
    fn write(&mut self, mut to: GuestAddr, mut bytes: &[u8]) -> Result<(), Failure> {
        let config = self.domain.config;
        while !bytes.is_empty() {
            let offset = to.0 % PAGE;
            let (part, rest) = bytes.split_at(bytes.len().min((PAGE - offset) as usize));
            let at = match self.domain.pageable(to) {
                Some(page) => frame_span(config, self.bring_in(page)?).start + offset,
                None => locate(&config.paging.pins, to, 1).expect("validated").0,
            };
            self.domain.memory.write(PhysAddr(at), part);
            self.domain.memory.flush(Span::new(at, part.len() as u64));
            self.core.poll().unwrap_or(());
            (to, bytes) = (to.offset(part.len() as u64), rest);
        }
        Ok(())
    }

    fn bring_in(&mut self, page: Page) -> Result<Frame, Failure> {
        let mmu = &mut Stage2(self.domain);
        match self.pager.residency.fault(page, Access::Write, mmu) {
            Step::Mapped(frame) => Ok(frame),
            Step::Start(job) => {
                self.pager.start(self.domain, job);
                self.work().map(|()| job.frame)
            }
            Step::Resume => unreachable!("loading leaves no job undone"),
        }
    }

    fn work(&mut self) -> Result<(), Failure> {
        loop {
            match self.pager.worker.run(None, self.lists) {
                Pause::Ready(verdict) => return self.pager.finish(self.domain, verdict),
                Pause::Interrupt(acknowledged) => self.core.interrupt(acknowledged),
                Pause::Preempted | Pause::Failed => return Err(Failure::Worker),
            }
        }
    }
}

impl<B: Board> Core<B> {
    /// Puts a paged domain's files in its store, under a new key. The error is what comes of the
    /// domain if that fails.
    #[inline(never)]
    pub fn load_paged(&mut self, domain: &'static Domain, boot: &Boot) -> Result<(), Outcome> {
        let (kernel, paged, name) = (self.kernel, domain.paged(), domain.config.name());
        let pager = &mut *paged.pager.lock();
        let lists = &Lists::new(B::GIC, VcpuId::FIRST);
        let mut loader = Loader {
            core: self,
            domain,
            pager,
            lists,
        };
        let outcome = loader.load(boot);
        paged.publish(pager);
        match outcome {
            Ok(()) => return Ok(()),
            Err(Failure::Worker) => {
                let report = format_args!("cannot load {name}: {FAILED}");
                domain.remark(kernel, B::GIC, report);
            }
            Err(Failure::Tampered(address @ GuestAddr(at))) => {
                let report = format_args!("cannot load {name}: {TAMPERED}, address {at:#x}");
                domain.remark(kernel, B::GIC, report);
                kernel.report(B::GIC, AlarmSource::Pager, address);
                if domain.config.flags & image::flag::RESTART_ON_FAULT != 0 {
                    return Err(Outcome::Evicted);
                }
            }
        }
        Err(self.finish(domain, Halt::Stop))
    }
}
