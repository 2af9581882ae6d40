//! Both halves of the pager over ordinary memory, with an MMU that checks how it is used.

use std::collections::BTreeMap;

use bartizan_abi::pager::{Policy, Primitive};
use bartizan_secure_pager::{
    Access, Frame, Job, Mmu, Page, PageBytes, PageSealer, Record, Residency, Step, Store, Tampered,
};

pub const ZEROS: PageBytes = [0; _];

#[derive(Default)]
pub struct Mappings(pub BTreeMap<Page, (Frame, Access)>);

impl Mmu for Mappings {
    fn map(&mut self, page: Page, frame: Frame, access: Access) {
        assert!(!self.shows(frame), "{frame:?} is mapped twice");
        assert_eq!(self.0.insert(page, (frame, access)), None);
    }

    fn unmap(&mut self, page: Page) {
        self.0.remove(&page);
    }
}

impl Mappings {
    fn shows(&self, frame: Frame) -> bool {
        self.0.values().any(|&(mapped, _)| mapped == frame)
    }
}

/// A store that starts full of rubbish.
pub struct Backing {
    pub pages: Vec<PageBytes>,
    pub records: Vec<Record>,
    pub reads: usize,
    pub writes: usize,
    /// Changes each page just after it has been read, as a racing attacker would.
    pub races: bool,
}

impl Store for Backing {
    fn read(&mut self, page: Page, into: &mut PageBytes) {
        self.reads += 1;
        *into = self.pages[page.0 as usize];
        self.pages[page.0 as usize][0] ^= u8::from(self.races);
    }

    fn write(&mut self, page: Page, bytes: &PageBytes) {
        self.writes += 1;
        self.pages[page.0 as usize] = *bytes;
    }

    fn record(&mut self, page: Page) -> &mut Record {
        &mut self.records[page.0 as usize]
    }
}

pub struct Rig {
    pub residency: Residency<'static>,
    pub mmu: Mappings,
    pub store: Backing,
    pub frames: Vec<PageBytes>,
    /// With none, pages have no contents, which is quicker.
    pub sealer: Option<PageSealer>,
    job: Option<Job>,
}

impl Rig {
    pub fn new(pages: usize, frames: usize, policy: Policy, primitive: Option<Primitive>) -> Self {
        let page_entries = vec![Default::default(); pages].leak();
        let frame_entries = vec![Default::default(); frames].leak();
        Self {
            residency: Residency::new(page_entries, frame_entries, policy).unwrap(),
            mmu: Mappings::default(),
            store: Backing {
                pages: vec![[0xEE; _]; pages],
                records: vec![[0xEE; _]; pages],
                reads: 0,
                writes: 0,
                races: false,
            },
            frames: vec![[0xEE; _]; frames],
            sealer: primitive.map(|primitive| PageSealer::new(primitive, &[7; 32])),
            job: None,
        }
    }

    /// The page's frame, if the MMU allows the access.
    pub fn translate(&self, page: u32, access: Access) -> Option<usize> {
        let &(frame, allowed) = self.mmu.0.get(&Page(page))?;
        (allowed >= access).then_some(frame.0 as usize)
    }

    /// Takes a fault, but leaves its job undone, as an interrupt would. True if there is a job.
    pub fn begin_fault(&mut self, page: u32, access: Access) -> bool {
        match self.residency.fault(Page(page), access, &mut self.mmu) {
            Step::Mapped(_) | Step::Again => return false,
            Step::Start(job) => assert_eq!(self.job.replace(job), None),
            Step::Resume => {}
        }
        assert!(!self.mmu.shows(self.job.unwrap().frame));
        true
    }

    pub fn fault(&mut self, page: u32, access: Access) -> Result<(), Tampered> {
        if self.begin_fault(page, access) {
            self.finish_job()?;
        }
        Ok(())
    }

    fn finish_job(&mut self) -> Result<(), Tampered> {
        if let Some(job) = self.job.take() {
            self.run(job)?;
            self.residency.finish(&mut self.mmu);
        }
        Ok(())
    }

    fn run(&mut self, job: Job) -> Result<(), Tampered> {
        assert!(!self.mmu.shows(job.frame), "the guest can reach {job:?}");
        let frame = &mut self.frames[job.frame.0 as usize];
        (self.sealer.as_mut()).map_or(Ok(()), |sealer| sealer.run(job, frame, &mut self.store))
    }

    /// Faults until the access works.
    pub fn reach(&mut self, page: u32, access: Access) -> Result<&mut PageBytes, Tampered> {
        // One fault may go to an earlier job, and that may bring this page in for reading. Two
        // more may go on ageing.
        for _ in 0..5 {
            match self.translate(page, access) {
                Some(frame) => return Ok(&mut self.frames[frame]),
                None => self.fault(page, access)?,
            }
        }
        panic!("page {page} does not come");
    }

    /// Sends every page to the store.
    pub fn empty_pool(&mut self) {
        self.finish_job().unwrap();
        while let Some(job) = self.residency.evict_any(&mut self.mmu) {
            self.run(job).unwrap();
        }
    }

    pub fn clear(&mut self) {
        self.job = None;
        self.residency.clear(&mut self.mmu, || {});
    }
}
