//! Watches a Linux kernel from outside.
//!
//! The baseline is a private copy, since comparing costs a fiftieth of hashing and tells which
//! byte changed. It is never refreshed: a word that differs from it is judged against the values
//! that its site may hold, and most words are no site at all.
//!
//! Linux runs on during a sweep, and either of the two may stall anywhere for any time. So every
//! pointer is a guess, every walk is bounded, and whatever a healthy kernel can show in passing is
//! only a suspicion until it has lasted.
//!
//! The payload library and the log call the baseline the *reference*.

#![no_std]
#![forbid(unsafe_code)]

mod allocations;
mod arena;
mod compare;
mod cores;
mod executable;
mod linux;
mod lsm_hooks;
mod mappings;
mod measurer;
mod modules;
mod processes;
mod symbols;
mod verdicts;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::integrity::{Check, Feature, Settings, Site, VERSION, WORKING_MEMORY};
use bartizan_module_digest::Catalogue;
use bartizan_payload::{Finding, Memory, PAGE, Payload, Source, Span, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::arena::Arena;
use crate::compare::{Change, Changes, Page};
use crate::linux::{Linux, Placement};
use crate::measurer::Measurer;
use crate::symbols::Symbols;
use crate::verdicts::{History, Verdicts};

/// The payload.
pub struct KernelIntegrity<'a> {
    settings: Settings<'a>,
    catalogue: Catalogue<'a>,
    measurer: Measurer,
    state: &'a mut State,
    baseline: &'a mut [Page],
    arena: Arena<'a>,
}

/// The start of the workspace. A copy of the watched range follows, and then the [`Arena`].
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct State {
    placement: Placement,
    history: History,
    modules: modules::State,
    processes: processes::Scratch,
}

const _: () = assert!(size_of::<State>() + arena::RESERVE <= WORKING_MEMORY as usize);

impl<'a> Payload<'a> for KernelIntegrity<'a> {
    const NAME: &'static str = "kernel-integrity";
    const REFERENCE_FORMAT: u64 = VERSION as u64;

    fn new(settings: &'a [u8], workspace: &'a mut [u64]) -> Option<Self> {
        let settings = Settings::parse(settings)?;
        let pages = (settings.header.watched.size / PAGE) as usize;
        let (state, rest) = State::mut_from_prefix(workspace.as_mut_bytes()).ok()?;
        let (baseline, rest) = <[Page]>::mut_from_prefix_with_elems(rest, pages).ok()?;
        Some(Self {
            measurer: Measurer::among(settings.patches.sites),
            settings,
            catalogue: Catalogue::parse(settings.catalogue)?,
            state,
            baseline,
            arena: Arena(rest),
        })
    }

    fn take_reference(&mut self, watched: &impl Watched) -> Result<(), Finding> {
        self.state.as_mut_bytes().fill(0);
        self.arena.clear();
        for (number, copy) in self.baseline.iter_mut().enumerate() {
            for (copy, live) in copy.iter_mut().zip(page(&self.settings, watched, number)?) {
                *copy = live.load(Relaxed);
            }
        }
        // Thousands of sound sites also show that this is the kernel that the settings describe.
        let changes = Changes::already_in(self.baseline, self.settings.patches);
        let mut verdicts = Verdicts::begin(watched, self.settings.header, &mut self.state.history);
        report(&self.settings, self.baseline, &changes, &mut verdicts);
        if let Some(change) = changes.illegal {
            return Err(finding(&self.settings, change));
        }

        if self.settings.header.checks != 0 {
            self.state.placement = Placement::find(watched, self.settings.header)?;
        }
        self.check_running_kernel(watched, true);
        Ok(())
    }

    fn check(&mut self, watched: &impl Watched) -> Result<(), Finding> {
        Verdicts::begin(watched, self.settings.header, &mut self.state.history);
        // The checks that follow pointers take a secret turn among the batches of pages.
        let batches = self.baseline.len().div_ceil(compare::BATCH);
        for turn in watched.order(batches + 1) {
            if turn == batches {
                self.check_running_kernel(watched, false);
            } else {
                self.check_image(watched, turn)?;
            }
        }
        Ok(())
    }
}

impl KernelIntegrity<'_> {
    /// Compares one batch of the Image's pages with the baseline.
    fn check_image(&mut self, watched: &impl Watched, batch: usize) -> Result<(), Finding> {
        let mut verdicts = Verdicts::resume(watched, self.settings.header, &mut self.state.history);
        for number in compare::batch(batch, self.baseline.len()) {
            let live = page(&self.settings, watched, number)?;
            let mut changes = Changes::default();
            let copy = &mut self.baseline[number];
            if changes.compare(number, live, copy, &self.settings.patches) {
                report(&self.settings, self.baseline, &changes, &mut verdicts);
            }
        }
        Ok(())
    }

    /// Makes the checks that follow the kernel's pointers. While it `is_trusted`, what it has
    /// loaded or compiled is no use of a feature.
    fn check_running_kernel(&mut self, watched: &impl Watched, is_trusted: bool) {
        let header = self.settings.header;
        let state = &mut *self.state;
        let symbols = Symbols::new(header, self.baseline);
        let linux = Linux::new(watched, header, state.placement, symbols);
        let verdicts = &mut Verdicts::resume(watched, header, &mut state.history);
        self.measurer.check(watched, header, symbols, verdicts);
        if header.makes(Check::Registers) {
            cores::check(&linux, verdicts);
        }
        if header.makes(Check::Mappings) {
            mappings::check(&linux, verdicts);
        }
        let mut modules = None;
        if header.makes(Check::Modules) {
            let sweep = modules::Sweep {
                linux: &linux,
                expected: self.settings.expected_modules,
                catalogue: self.catalogue,
                no_tracer: no_tracer(&self.settings, self.baseline),
                is_trusted,
            };
            modules = sweep.check(&mut state.modules, &mut self.arena, verdicts);
        }
        if header.makes(Check::ExecutableMemory) {
            let sweep = executable::Sweep {
                linux: &linux,
                modules,
                measurer_has_probe: self.measurer.has_probe(),
                is_trusted,
            };
            sweep.check(&mut self.arena, verdicts);
            lsm_hooks::check(&linux, self.settings.patches, verdicts);
        }
        if header.makes(Check::Processes) {
            processes::check(&linux, &mut state.processes, verdicts);
        }
    }
}

/// What the pointer before a function holds while nothing traces it, or 0 if there are none.
fn no_tracer(settings: &Settings, baseline: &[Page]) -> u64 {
    if settings.header.tracer_pointers == 0 {
        return 0;
    }
    let mut sites = settings.patches.sites.iter();
    let first = sites.find(|site| site.rule == Site::POINTER_LOW);
    first.map_or(0, |site| baseline.as_flattened()[site.offset as usize / 8])
}

fn page<'m>(
    settings: &Settings,
    memory: &'m impl Memory,
    number: usize,
) -> Result<&'m [AtomicU64], Finding> {
    let address = settings.header.watched.start + number as u64 * PAGE;
    memory.read(Span::new(address, PAGE)).ok_or(Finding {
        source: Source::PAYLOAD,
        address,
    })
}

fn finding(settings: &Settings, change: Change) -> Finding {
    let source = if change.offset < settings.header.code_size {
        Source::KERNEL_CODE
    } else {
        Source::KERNEL_DATA
    };
    let address = settings.header.watched.start + change.first_byte();
    Finding { source, address }
}

fn report(
    settings: &Settings,
    baseline: &[Page],
    changes: &Changes,
    verdicts: &mut Verdicts<impl Watched>,
) {
    let symbols = Symbols::new(settings.header, baseline);
    if let Some(change) = changes.illegal {
        let Finding { source, address } = finding(settings, change);
        let place = symbols.at(change.offset.into());
        verdicts.find(source, address, format_args!("{place}: {change}"));
    }
    for (feature, change) in Feature::ALL.into_iter().zip(changes.uses) {
        if let Some(change) = change {
            let address = settings.header.watched.start + u64::from(change.offset);
            // A tracer's pointer lies before its function, and would be named after the last one.
            let place = match settings.patches.within(change.offset, 4).sites {
                [site] if site.rule == Site::POINTER_LOW => symbols.at((site.offset + 8).into()),
                [site] if site.rule == Site::POINTER_HIGH => symbols.at((site.offset + 4).into()),
                _ => symbols.at(change.offset.into()),
            };
            verdicts.in_use(feature, address, format_args!("{place}: {change}"));
        }
    }
}
