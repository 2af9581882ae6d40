//! Copies a module's code and constants when it is first seen running, has the copy compared with
//! its file, and compares the module with the copy from then on.
//!
//! A module that there is no room to copy is compared with its file in every sweep.
//!
//! The module may be unloaded at any point, so nothing that was read counts until the same load of
//! it has been seen afterwards.

use bartizan_abi::integrity::{self, Feature, PatchTable, Site};
use bartizan_payload::{Finding, PAGE, Source, Span, Watched};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::files::{Contents, Likeness};
use super::{Module, Sweep};
use crate::arena::{self, Arena, Item, ItemHeader};
use crate::compare::{self, Changes, Page};
use crate::symbols::padded;
use crate::verdicts::{GracePeriod, Verdicts};

/// A jump label's entry holds the distances to the instruction, to its target and to its key.
const JUMP_ENTRY_SIZE: u64 = 16;
/// A module that is out of a tracer's reach calls it through a stub of three instructions.
const STUB_SIZE: i64 = 12;
/// For pages in which no word may change.
const NO_SITES: PatchTable = PatchTable {
    sites: &[],
    code_size: 0,
    tracers: [0; 4],
    direct_calls: false,
};
const DIFFERS: &str = "its code or constants differ from its file's";

impl<W: Watched> Sweep<'_, W> {
    /// The address and length of one of the module's tables.
    fn table(&self, module: u64, [items, length]: [u64; 2]) -> Option<(u64, u64)> {
        if items == 0 {
            return Some((0, 0));
        }
        Some((
            self.linux.word(module, items)?,
            self.linux.half(module, length)?.into(),
        ))
    }

    pub(super) fn header(&self, module: &Module) -> Option<ItemHeader> {
        let linux = self.linux;
        let layout = self.layout();
        let within = |address: u64| address.wrapping_sub(module.layout.regions[0].start) as i64;
        let [plain, saving] = linux
            .header
            .tracers
            .map(|at| within(linux.address(at.into())));
        let stub = within(linux.word(module.address, layout.tracer_stubs)?);
        // From Linux 6.2 there is one tracer, and so one stub.
        let second_stub = stub.wrapping_add(if plain == saving { 0 } else { STUB_SIZE });
        let (_, jump_labels) = self.table(module.address, layout.jump_labels)?;
        let (_, traceable) = self.table(module.address, layout.traceable)?;
        Some(ItemHeader {
            module: module.address,
            instance: module.instance,
            name: linux.bytes(module.address, layout.name)?,
            layout: module.layout,
            tracers: [plain, saving, stub, second_stub],
            site_capacity: jump_labels + 3 * traceable + self.scratch_for(&module.layout),
            ..ItemHeader::new_zeroed()
        })
    }

    /// Puts a running module in the arena, unless it goes meanwhile or cannot be judged yet.
    pub(super) fn record(
        &self,
        header: ItemHeader,
        others: &[Module],
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) -> Option<()> {
        arena.add(header, |mut item| {
            let examined = self.examine(&mut item, others);
            self.is_loaded(&header).then_some(())?;
            let name = padded(&header.name);
            let Some((likeness, changes)) = examined else {
                let detail = format_args!("{name}: its code or its patch tables are not mapped");
                verdicts.find(Source::MODULE_CODE, header.text().start, detail);
                return None;
            };
            report(&header, &changes, verdicts);
            if likeness == Likeness::Probed {
                suspect(&header, likeness, GracePeriod::Long, verdicts);
                return None;
            }
            if item.pages.is_empty() && !self.knows_files() {
                item.header.is_bare = 1;
            } else if item.pages.is_empty() && item.header.is_bare == 0 {
                self.linux.watched.notice(format_args!(
                    "the monitor has no room to copy module {name}, so its sweeps are slower"
                ));
            }
            // Without a copy the reads may have raced with a kprobe, and each sweep judges afresh.
            item.header.differs = (likeness != Likeness::Same && !item.pages.is_empty()).into();
            self.report_standing(item.header, verdicts);
            Some(())
        })
    }

    /// Judges a module that is starting or stopping, and keeps nothing of it. Linux may be sorting
    /// its tables or freeing it, so only its name is sure.
    pub(super) fn check_in_passing(
        &self,
        header: ItemHeader,
        others: &[Module],
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) {
        if !self.knows_files() || !self.has_file(&header.layout) {
            return self.report_standing(&header, verdicts);
        }
        arena.add(header, |mut item| {
            let likeness = match self.examine(&mut item, others) {
                Some((likeness, Changes { illegal: None, .. })) if item.header.is_bare == 0 => {
                    likeness
                }
                _ => Likeness::Different,
            };
            suspect(&header, likeness, GracePeriod::Long, verdicts);
            None
        });
    }

    /// Compares a recorded module with its file, if it has no copy to be compared with.
    pub(super) fn check_without_copy(
        &self,
        item: &mut Item,
        others: &[Module],
        verdicts: &mut Verdicts<W>,
    ) {
        if item.pages.is_empty() && self.can_compare(item.header) {
            let likeness = self.likeness(item, others);
            let changes = self.judge_sites(item);
            if self.is_loaded(item.header) {
                let grace = match likeness {
                    Likeness::Probed => GracePeriod::Long,
                    _ => GracePeriod::Short,
                };
                suspect(item.header, likeness, grace, verdicts);
                report(item.header, &changes, verdicts);
            }
        }
    }

    fn can_compare(&self, header: &ItemHeader) -> bool {
        self.knows_files() && header.is_bare == 0 && self.has_file(&header.layout)
    }

    /// Fills in a new item, and judges it. It is the [same](Likeness::Same) as its file if there is
    /// none to compare it with, which [`Self::report_standing`] deals with.
    fn examine(&self, item: &mut Item, others: &[Module]) -> Option<(Likeness, Changes)> {
        item.copy(self.linux)?;
        self.find_sites(item)?;
        let likeness = if self.can_compare(item.header) {
            self.likeness(item, others)
        } else {
            Likeness::Same
        };
        if item.pages.is_empty() {
            return Some((likeness, self.judge_sites(item)));
        }
        // The file cannot vouch for these words, so a tracer that is there already must stand out.
        let words = <[u32]>::mut_from_bytes(item.pages.as_mut_bytes()).ok()?;
        for site in &item.sites[..item.header.sites as usize] {
            let word = words.get_mut(site.offset as usize / 4)?;
            *word = self.untraced(site).unwrap_or(*word);
        }
        let patches = self.patches(item.header, item.sites);
        Some((likeness, Changes::already_in(item.pages, patches)))
    }

    /// What `site` holds while nothing traces its function, if it is half of a pointer.
    fn untraced(&self, site: &Site) -> Option<u32> {
        match site.rule {
            Site::POINTER_LOW => Some(self.no_tracer as u32),
            Site::POINTER_HIGH => Some((self.no_tracer >> 32) as u32),
            _ => None,
        }
    }

    /// Judges the sites of a module that has no copy. A page that is missing fails its digest.
    fn judge_sites(&self, item: &Item) -> Changes {
        let contents = self.contents(item.header, &[]);
        let patches = self.patches(item.header, item.sites);
        let mut changes = Changes::default();
        for site in patches.sites {
            if let Some(found) = contents.word(site.offset) {
                changes.judge(
                    site.offset,
                    self.untraced(site).unwrap_or(found),
                    found,
                    patches,
                );
            }
        }
        changes
    }

    fn contents<'c>(&'c self, header: &'c ItemHeader, copy: &'c [Page]) -> Contents<'c, W> {
        Contents {
            linux: self.linux,
            header,
            copy,
            others: &[],
        }
    }

    /// Reports what will be wrong with a module for as long as it is loaded. Every sweep does, so
    /// that an operator's release does not excuse it.
    fn report_standing(&self, header: &ItemHeader, verdicts: &mut Verdicts<W>) {
        let reason = if self.knows_files() && !self.has_file(&header.layout) {
            "the boot image knows no module of that name"
        } else if header.differs != 0 {
            DIFFERS
        } else if header.is_bare != 0 {
            "the monitor has too little memory to check it"
        } else {
            return;
        };
        let detail = format_args!("{}: {reason}", padded(&header.name));
        verdicts.find(Source::UNKNOWN_MODULE, header.text().start, detail);
    }

    /// Reads the module's tables once, so that a later change to them excuses nothing.
    fn find_sites(&self, item: &mut Item) -> Option<()> {
        let linux = self.linux;
        let layout = self.layout();
        let header = *item.header;
        let contents = self.contents(&header, item.pages);
        let within = |address: u64| address.wrapping_sub(header.text().start);
        let mut count = 0;
        // The rest are in code that is freed once the module has started.
        let mut add = |site: Site| {
            if let Some(slot) = item.sites.get_mut(count)
                && u64::from(site.offset) < header.text().size
            {
                *slot = site;
                count += 1;
            }
        };

        let (table, length) = self.table(header.module, layout.jump_labels)?;
        for index in 0..length.min(header.site_capacity) {
            let follow = |field: u64| {
                let at = table.wrapping_add(index * JUMP_ENTRY_SIZE + field);
                Some(within(
                    at.wrapping_add_signed((linux.half(at, 0)? as i32).into()),
                ))
            };
            let at = follow(0)?;
            let target = follow(4)?;
            if let (Ok(offset), Some(rule)) =
                (at.try_into(), integrity::branch(at as _, target as _))
            {
                add(Site { offset, rule });
            }
        }
        let (table, length) = self.table(header.module, layout.traceable)?;
        for index in 0..length.min(header.site_capacity) {
            let entry = within(linux.word(table, 8 * index)?);
            if entry < header.text().size {
                let third = contents.word((entry as u32).wrapping_add(8)).unwrap_or(0);
                let pointer = linux.header.tracer_pointers != 0;
                Site::traceable(entry as u32, third, pointer).for_each(&mut add);
            }
        }
        item.sites[..count].sort_unstable_by_key(|site| (site.offset, site.rule));
        item.header.sites = count as u64;
        Some(())
    }

    fn patches<'s>(&self, header: &ItemHeader, sites: &'s [Site]) -> PatchTable<'s> {
        PatchTable {
            sites: &sites[..header.sites as usize],
            code_size: header.text().size as u32,
            tracers: header.tracers,
            direct_calls: self.linux.header.tracer_pointers != 0,
        }
    }

    /// Compares a recorded module with what has been copied of it.
    pub(super) fn compare(&self, item: Item, verdicts: &mut Verdicts<W>) {
        let header = *item.header;
        let patches = self.patches(&header, item.sites);
        let count = item.pages.len().min((header.text().size / PAGE) as usize);
        let (code, constants) = item.pages.split_at_mut(count);
        let sealed: &mut [Page] = match header.is_sealed {
            0 => {
                item.header.is_sealed = self
                    .copy_sealed(header.sealed(), item.sealed)
                    .is_some()
                    .into();
                &mut []
            }
            _ => item.sealed,
        };
        let code = self.changes(header.text(), code, patches);
        let data = [
            ("constant", header.constants(), constants),
            ("sealed data", header.sealed(), sealed),
        ]
        .map(|(kind, span, copy)| (kind, span, self.changes(span, copy, NO_SITES)));
        if !self.is_loaded(&header) {
            return;
        }
        self.report_standing(&header, verdicts);
        let name = padded(&header.name);
        if let Some(offset) = code.1 {
            let address = header.text().start.wrapping_add(offset);
            let detail = format_args!("{name}+{offset:#x}: expected a page, found none");
            verdicts.find(Source::MODULE_CODE, address, detail);
        }
        report(&header, &code.0, verdicts);
        for (kind, span, (changes, hole)) in data {
            if let Some(offset) = hole {
                let detail =
                    format_args!("{name}, {kind} {offset:#x}: expected a page, found none");
                verdicts.find(Source::MODULE_DATA, span.start.wrapping_add(offset), detail);
            }
            if let Some(change) = changes.illegal {
                let address = span.start.wrapping_add(change.first_byte());
                let detail = format_args!("{name}, {kind} {:#x}: {change}", change.offset);
                verdicts.find(Source::MODULE_DATA, address, detail);
            }
        }
    }

    /// Copies what a module may write while it starts, once Linux has made all of that read-only.
    fn copy_sealed(&self, span: Span, copy: &mut [Page]) -> Option<()> {
        for number in 0..copy.len() as u64 {
            let page = self
                .linux
                .space
                .translate(span.start.wrapping_add(number * PAGE))?;
            (!page.writable).then_some(())?;
        }
        arena::copy(self.linux, span, copy)
    }

    /// How `span` differs from its `copy`, and the offset of a page that is missing.
    fn changes(
        &self,
        span: Span,
        copy: &mut [Page],
        patches: PatchTable,
    ) -> (Changes, Option<u64>) {
        let mut changes = Changes::default();
        let mut hole = None;
        let count = copy.len();
        let batches = self.linux.watched.order(count.div_ceil(compare::BATCH));
        for number in batches.flat_map(|batch| compare::batch(batch, count)) {
            match self.linux.page(span, number) {
                Some(live) => _ = changes.compare(number, live, &mut copy[number], &patches),
                None => hole = Some(number as u64 * PAGE),
            }
        }
        (changes, hole)
    }
}

/// Notes that a module seems not to be its file, unless it is the same.
fn suspect(
    header: &ItemHeader,
    likeness: Likeness,
    grace: GracePeriod,
    verdicts: &mut Verdicts<impl Watched>,
) {
    let reason = match likeness {
        Likeness::Same => return,
        Likeness::Different => DIFFERS,
        Likeness::Probed => "a kprobe keeps it from being compared with its file",
    };
    let finding = Finding::new(Source::UNKNOWN_MODULE, header.text().start);
    let detail = format_args!("{}: {reason}", padded(&header.name));
    verdicts.suspect(grace, finding, header.layout.name, detail);
}

fn report(header: &ItemHeader, changes: &Changes, verdicts: &mut Verdicts<impl Watched>) {
    let name = padded(&header.name);
    if let Some(change) = changes.illegal {
        let address = header.text().start.wrapping_add(change.first_byte());
        let detail = format_args!("{name}+{:#x}: {change}", change.offset);
        verdicts.find(Source::MODULE_CODE, address, detail);
    }
    for (feature, change) in Feature::ALL.into_iter().zip(changes.uses) {
        if let Some(change) = change {
            let address = header.text().start.wrapping_add(change.offset.into());
            verdicts.in_use(
                feature,
                address,
                format_args!("{name}+{:#x}: {change}", change.offset),
            );
        }
    }
}
