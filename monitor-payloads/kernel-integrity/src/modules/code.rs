//! Copies a module's code when it is first seen running, and compares it from then on.
//!
//! The module may be unloaded at any point, so nothing that was read counts until the same load of
//! it has been seen afterwards.

use bartizan_abi::integrity::{self, Feature, PatchTable, Site};
use bartizan_payload::{PAGE, Source, Watched};
use zerocopy::{FromBytes, IntoBytes};

use super::{Module, Sweep};
use crate::compare::Changes;
use crate::shelf::{Item, Label, Shelf};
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

    pub(super) fn label(&self, module: &Module) -> Option<Label> {
        let (linux, layout) = (self.linux, self.layout());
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
        Some(Label {
            module: module.address,
            instance: module.instance,
            name: linux.bytes(module.address, layout.name)?,
            text: module.text,
            tracers: [plain, saving, stub, second_stub],
            room: jump_labels + 3 * traceable,
            sites: 0,
            pages: 0,
        })
    }

    /// Puts a running module on the shelf, unless it goes meanwhile.
    pub(super) fn record(
        &self,
        label: Label,
        shelf: &mut Shelf,
        verdicts: &mut Verdicts<W>,
    ) -> Option<()> {
        shelf.add(label, |mut item| {
            let copied = item
                .copy(self.linux)
                .and_then(|()| self.find_sites(&mut item));
            let changes = Changes::already_in(item.pages, self.patches(item.label, item.sites));
            self.is_loaded(&label).then_some(())?;
            let name = padded(&label.name);
            if copied.is_none() {
                let detail = format_args!("{name}: its code or its patch tables are not mapped");
                verdicts.find(Source::MODULE_CODE, label.text.start, detail);
                return None;
            }
            if item.label.pages < label.text.size / PAGE {
                let text = format_args!("the monitor has too little memory to check module {name}");
                self.linux.watched.notice(text);
            }
            report(&label, &changes, verdicts);
            Some(())
        })
    }

    /// Reads the module's tables once, so that a later change to them excuses nothing.
    fn find_sites(&self, item: &mut Item) -> Option<()> {
        let (linux, layout, label) = (self.linux, self.layout(), *item.label);
        let words = <[u32]>::ref_from_bytes(item.pages.as_bytes()).ok()?;
        let within = |address: u64| address.wrapping_sub(label.text.start);
        let mut count = 0;
        // The rest are in code that is freed once the module has started.
        let mut add = |site: Site| {
            if let Some(slot) = item.sites.get_mut(count)
                && u64::from(site.offset) < label.text.size
            {
                (*slot, count) = (site, count + 1);
            }
        };

        let (table, length) = self.table(label.module, layout.jump_labels)?;
        for index in 0..length.min(label.room) {
            let follow = |field: u64| {
                let at = table.wrapping_add(index * JUMP_ENTRY_SIZE + field);
                Some(within(
                    at.wrapping_add_signed((linux.half(at, 0)? as i32).into()),
                ))
            };
            let (at, target) = (follow(0)?, follow(4)?);
            if let (Ok(offset), Some(rule)) =
                (at.try_into(), integrity::branch(at as _, target as _))
            {
                add(Site { offset, rule });
            }
        }
        let (table, length) = self.table(label.module, layout.traceable)?;
        for index in 0..length.min(label.room) {
            let entry = within(linux.word(table, 8 * index)?);
            if entry < label.text.size {
                let third = words.get(entry as usize / 4 + 2).copied().unwrap_or(0);
                let pointer = linux.header.tracer_pointers != 0;
                Site::traceable(entry as u32, third, pointer).for_each(&mut add);
            }
        }
        item.sites[..count].sort_unstable_by_key(|site| site.offset);
        item.label.sites = count as u64;
        Some(())
    }

    fn patches<'s>(&self, label: &Label, sites: &'s [Site]) -> PatchTable<'s> {
        PatchTable {
            sites: &sites[..label.sites as usize],
            code_size: (label.pages * PAGE) as u32,
            tracers: label.tracers,
            direct_calls: self.linux.header.tracer_pointers != 0,
        }
    }

    pub(super) fn compare(&self, item: Item, verdicts: &mut Verdicts<W>) {
        let (label, patches) = (*item.label, self.patches(item.label, item.sites));
        let (mut changes, mut hole) = (Changes::default(), None);
        for number in self.linux.watched.order(item.pages.len()) {
            match self.linux.page(label.text, number) {
                Some(live) => _ = changes.compare(number, live, &mut item.pages[number], patches),
                None => hole = Some(number as u64 * PAGE),
            }
        }
        if !self.is_loaded(&label) {
            return;
        }
        if let Some(offset) = hole {
            let name = padded(&label.name);
            let detail = format_args!("{name}+{offset:#x}: expected a page, found none");
            verdicts.find(
                Source::MODULE_CODE,
                label.text.start.wrapping_add(offset),
                detail,
            );
        }
        report(&label, &changes, verdicts);
    }
}

fn report(label: &Label, changes: &Changes, verdicts: &mut Verdicts<impl Watched>) {
    let name = padded(&label.name);
    if let Some(change) = changes.illegal {
        let address = label.text.start.wrapping_add(change.first_byte());
        let detail = format_args!("{name}+{:#x}: {change}", change.offset);
        verdicts.find(Source::MODULE_CODE, address, detail);
    }
    for (feature, change) in Feature::ALL.into_iter().zip(changes.uses) {
        if let Some(change) = change {
            let address = label.text.start.wrapping_add(change.offset.into());
            verdicts.in_use(
                feature,
                address,
                format_args!("{name}+{:#x}: {change}", change.offset),
            );
        }
    }
}
