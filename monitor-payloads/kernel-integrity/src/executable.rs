//! Finds an owner for every page that the kernel can execute.
//!
//! Beyond the Image and listed modules, the owner is whichever function Linux says allocated the
//! page. No list would do in its place: socket and seccomp filters are compiled but are in none.

use core::iter::zip;
use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::integrity::{Feature, Permission};
use bartizan_payload::{AddressSpace, ControlRegisters, Finding, PAGE, Source, Span, Watched};
use zerocopy::FromZeros;

use crate::allocations::Area;
use crate::arena::{Arena, ItemHeader};
use crate::linux::{Linux, for_each_executable};
use crate::modules::Snapshot;
use crate::verdicts::{GracePeriod, Verdicts};

/// The most ranges of code that one sweep looks up.
const MAX_RANGES: u32 = 1 << 14;

pub struct Sweep<'a, W> {
    pub linux: &'a Linux<'a, W>,
    /// `None` if this sweep does not know them, and so trusts the module loader's memory.
    pub modules: Option<Snapshot<'a>>,
    pub measurer_has_probe: bool,
    pub is_trusted: bool,
}

impl<W: Watched> Sweep<'_, W> {
    pub fn check(&self, arena: &mut Arena, verdicts: &mut Verdicts<W>) {
        let placement = self.linux.placement;
        let code = Span::new(placement.text, self.linux.header.code_size.into());
        let mut explained = 0;
        let mut ranges = 0;
        let mut visit = |pages: Span, _| {
            if code.contains(pages) || placement.trampoline.contains(pages) {
                return;
            }
            explained = explained.max(pages.start);
            while explained < pages.end() && ranges < MAX_RANGES {
                ranges += 1;
                explained = self.explain(explained, pages, arena, verdicts);
            }
        };
        let searched = for_each_executable(self.linux.watched, placement.registers, &mut visit);
        if searched.is_break() || ranges == MAX_RANGES {
            let detail = format_args!("there are too many page tables or pages to search");
            verdicts.suspect(GracePeriod::Long, unknown(0), 0, detail);
        }
        if let Some(registers) = self.linux.user_registers() {
            self.check_user_tables(registers, verdicts);
        }
    }

    /// The tables that stay in place under user space have no code but the trampoline.
    fn check_user_tables(&self, registers: ControlRegisters, verdicts: &mut Verdicts<W>) {
        let space = AddressSpace::new(self.linux.watched, registers);
        let mut stray = None;
        let searched = for_each_executable(self.linux.watched, registers, &mut |pages, _| {
            if stray.is_none() && !self.linux.placement.trampoline.contains(pages) {
                stray = space.translate(pages.start).map(|_| pages.start);
            }
        });
        if let Some(address) = stray.or(searched.is_break().then_some(0)) {
            let detail = format_args!("the tables for user space map more than the trampoline");
            verdicts.find(Source::UNKNOWN_CODE, address, detail);
        }
    }

    /// Accounts for the page at `address`, in `pages`. Returns where the next range may start.
    fn explain(
        &self,
        address: u64,
        pages: Span,
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) -> u64 {
        let Some(page) = self
            .linux
            .space
            .translate(address)
            .filter(|it| it.executable)
        else {
            return pages.end();
        };
        let next_page = address.saturating_add(PAGE);
        let finding = unknown(address);
        let physical = page.physical;
        let is_modules = self.modules.and_then(|all| all.text_at(address)).is_some();
        if is_modules && !page.writable {
            return next_page;
        }
        let Some(area) = Area::holding(self.linux, address) else {
            // Linux forgets an area just before it unmaps it, and can be preempted in between.
            let grace = if page.writable {
                GracePeriod::Short
            } else {
                GracePeriod::Long
            };
            let detail = format_args!("page {physical:#x} is in no allocation");
            verdicts.suspect(grace, finding, physical, detail);
            return pages.end();
        };

        match area.owner {
            Some(Feature::Bpf) => self.check_compiled(area.span, arena, verdicts),
            // Linux 6.1 leaves BPF's trampolines writable, but no other code.
            _ if page.writable => {
                let detail = format_args!("page {physical:#x} is writable too");
                verdicts.suspect(GracePeriod::Short, finding, physical, detail);
            }
            Some(Feature::Modules) => {
                // What a module has finished with stays mapped until every core has moved on.
                if let Some(Snapshot { sequence, .. }) = self.modules {
                    let detail = format_args!("page {physical:#x} is no listed module's code");
                    verdicts.suspect(GracePeriod::Long, finding, sequence.into(), detail);
                }
            }
            // Any other probe shows as a breakpoint in the code.
            Some(Feature::Kprobes) if self.measurer_has_probe => {}
            // These hold the instructions that probes have displaced.
            Some(feature) => verdicts.in_use(feature, address, format_args!("page {physical:#x}")),
            None if area.caller < self.linux.header.watched.size => {
                let caller = self.linux.symbols.at(area.caller);
                let detail = format_args!("page {physical:#x} was allocated by {caller}");
                verdicts.suspect(GracePeriod::Short, finding, physical, detail);
            }
            None => {
                let caller = self.linux.address(area.caller);
                let detail = format_args!("page {physical:#x} was allocated by {caller:#x}");
                verdicts.suspect(GracePeriod::Short, finding, physical, detail);
            }
        }
        area.span.end().max(next_page)
    }

    /// Tells new BPF programs from those that the kernel compiled for itself while it booted. From
    /// Linux 6.9 they share pages.
    fn check_compiled(&self, area: Span, arena: &mut Arena, verdicts: &mut Verdicts<W>) {
        if self.linux.header.permission(Feature::Bpf) == Permission::Allow {
            return;
        }
        // An area ends with a page that is not mapped.
        let text = Span::new(area.start, area.size.saturating_sub(PAGE));
        if self.is_trusted {
            let mut header = ItemHeader::new_zeroed();
            header.layout.regions[0] = text;
            arena.add(header, |mut item| item.copy(self.linux));
            return;
        }
        let is_unchanged = |(number, copy)| {
            let live = self.linux.page(text, number).unwrap_or_default();
            zip(live, copy).all(|(live, &copy): (_, &u64)| live.load(Relaxed) == copy)
        };
        let old = arena
            .items()
            .find(|it| it.header.module == 0 && it.header.text() == text);
        if !old.is_some_and(|item| item.pages.iter().enumerate().all(is_unchanged)) {
            let detail = format_args!("new code in {} KiB at {:#x}", text.size >> 10, text.start);
            verdicts.in_use(Feature::Bpf, text.start, detail);
        }
    }
}

fn unknown(address: u64) -> Finding {
    let source = Source::UNKNOWN_CODE;
    Finding { source, address }
}
