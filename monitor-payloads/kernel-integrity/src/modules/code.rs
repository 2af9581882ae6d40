//! Copies a module's code when it is first seen running, and compares it from then on.
//!
//! The module may be unloaded at any point, so nothing that was read counts until the same load of
//! it has been seen afterwards.

use bartizan_abi::integrity::{self, Feature, PatchTable, Site};
use bartizan_payload::{PAGE, Source, Watched};
use zerocopy::{FromBytes, IntoBytes};

use super::{Module, Sweep};
use crate::arena::{Arena, Item, ItemHeader};
use crate::compare::{self, Changes};
use crate::symbols::padded;
use crate::verdicts::Verdicts;

/// A jump label's entry holds the distances to the instruction, to its target and to its key.
const JUMP_ENTRY_SIZE: u64 = 16;
/// A module that is out of a tracer's reach calls it through a stub of three instructions.
const STUB_SIZE: i64 = 12;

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
        let within = |address: u64| address.wrapping_sub(module.text.start) as i64;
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
            text: module.text,
            tracers: [plain, saving, stub, second_stub],
            site_capacity: jump_labels + 3 * traceable,
            sites: 0,
            pages: 0,
        })
    }

    /// Puts a running module in the arena, unless it goes meanwhile.
    pub(super) fn record(
        &self,
        header: ItemHeader,
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) -> Option<()> {
        arena.add(header, |mut item| {
            let copied = item
                .copy(self.linux)
                .and_then(|()| self.find_sites(&mut item));
            let changes = Changes::already_in(item.pages, self.patches(item.header, item.sites));
            self.is_loaded(&header).then_some(())?;
            let name = padded(&header.name);
            if copied.is_none() {
                let detail = format_args!("{name}: its code or its patch tables are not mapped");
                verdicts.find(Source::MODULE_CODE, header.text.start, detail);
                return None;
            }
            if item.header.pages < header.text.size / PAGE {
                let text = format_args!("the monitor has too little memory to check module {name}");
                self.linux.watched.notice(text);
            }
            report(&header, &changes, verdicts);
            Some(())
        })
    }

    /// Reads the module's tables once, so that a later change to them excuses nothing.
    fn find_sites(&self, item: &mut Item) -> Option<()> {
        let linux = self.linux;
        let layout = self.layout();
        let header = *item.header;
        let words = <[u32]>::ref_from_bytes(item.pages.as_bytes()).ok()?;
        let within = |address: u64| address.wrapping_sub(header.text.start);
        let mut count = 0;
        // The rest are in code that is freed once the module has started.
        let mut add = |site: Site| {
            if let Some(slot) = item.sites.get_mut(count)
                && u64::from(site.offset) < header.text.size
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
            if entry < header.text.size {
                let third = words.get(entry as usize / 4 + 2).copied().unwrap_or(0);
                let pointer = linux.header.tracer_pointers != 0;
                Site::traceable(entry as u32, third, pointer).for_each(&mut add);
            }
        }
        item.sites[..count].sort_unstable_by_key(|site| site.offset);
        item.header.sites = count as u64;
        Some(())
    }

    fn patches<'s>(&self, header: &ItemHeader, sites: &'s [Site]) -> PatchTable<'s> {
        PatchTable {
            sites: &sites[..header.sites as usize],
            code_size: (header.pages * PAGE) as u32,
            tracers: header.tracers,
            direct_calls: self.linux.header.tracer_pointers != 0,
        }
    }

    pub(super) fn compare(&self, item: Item, verdicts: &mut Verdicts<W>) {
        let header = *item.header;
        let patches = self.patches(item.header, item.sites);
        let mut changes = Changes::default();
        let mut hole = None;
        let count = item.pages.len();
        let batches = self.linux.watched.order(count.div_ceil(compare::BATCH));
        for number in batches.flat_map(|batch| compare::batch(batch, count)) {
            match self.linux.page(header.text, number) {
                Some(live) => _ = changes.compare(number, live, &mut item.pages[number], patches),
                None => hole = Some(number as u64 * PAGE),
            }
        }
        if !self.is_loaded(&header) {
            return;
        }
        if let Some(offset) = hole {
            let name = padded(&header.name);
            let detail = format_args!("{name}+{offset:#x}: expected a page, found none");
            verdicts.find(
                Source::MODULE_CODE,
                header.text.start.wrapping_add(offset),
                detail,
            );
        }
        report(&header, &changes, verdicts);
    }
}

fn report(header: &ItemHeader, changes: &Changes, verdicts: &mut Verdicts<impl Watched>) {
    let name = padded(&header.name);
    if let Some(change) = changes.illegal {
        let address = header.text.start.wrapping_add(change.first_byte());
        let detail = format_args!("{name}+{:#x}: {change}", change.offset);
        verdicts.find(Source::MODULE_CODE, address, detail);
    }
    for (feature, change) in Feature::ALL.into_iter().zip(changes.uses) {
        if let Some(change) = change {
            let address = header.text.start.wrapping_add(change.offset.into());
            verdicts.in_use(
                feature,
                address,
                format_args!("{name}+{:#x}: {change}", change.offset),
            );
        }
    }
}
