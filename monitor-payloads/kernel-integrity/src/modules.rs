//! Checks loaded modules: that none is hidden, that each is a known file, and that it stays so.
//!
//! Linux records a running module three times over: in a list, in a tree of addresses and in sysfs.
//! It enters all three before it marks the module live, and leaves them only afterwards.

mod code;
mod files;

use bartizan_abi::integrity::{self, Check, Feature, MAX_EXPECTED_MODULES, ModuleName, ModuleText};
use bartizan_module_digest::{Catalogue, Layout, Region, name_id};
use bartizan_payload::{Finding, PAGE, Source, Span, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arena::{Arena, ItemHeader};
use crate::linux::Linux;
use crate::symbols::padded;
use crate::verdicts::{GracePeriod, Verdicts};

pub const MAX_MODULES: usize = 1024;
/// A module has a node in the tree for each kind of memory.
const MAX_NODES: usize = 8 * MAX_MODULES;
/// A red-black tree of that many nodes is no deeper.
const MAX_DEPTH: usize = 32;
/// Where `rb_node` keeps its children.
pub const RIGHT: u64 = 8;
pub const LEFT: u64 = 16;

/// Values of `module.state`.
const LIVE: u32 = 0;
const COMING: u32 = 1;
const UNFORMED: u32 = 3;

/// Bits of [`Module::records`].
const IN_LIST: u32 = 1 << 0;
const IN_TREE: u32 = 1 << 1;

/// A module as one sweep saw it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Module {
    address: u64,
    /// The ID of its folder in sysfs, which no other load has, or 0.
    instance: u64,
    layout: Layout,
    init_text: Span,
    state: u32,
    records: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    /// Not 0 for each expected module that has been loaded.
    arrived: [u8; MAX_EXPECTED_MODULES],
    scratch: [Module; MAX_MODULES],
}

/// The modules that there were at one moment.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    modules: &'a [Module],
    /// Changes whenever a module comes, starts or goes.
    pub sequence: u32,
}

impl Snapshot<'_> {
    /// The code of a module that Linux shows in its list, if that holds `address`.
    pub fn text_at(self, address: u64) -> Option<Span> {
        let is_shown = |it: &&Module| it.records & IN_LIST != 0 && it.state < UNFORMED;
        let listed = self.modules.iter().filter(is_shown);
        let mut spans = listed.flat_map(|module| {
            [
                module.layout.regions[Region::Code as usize],
                module.init_text,
            ]
        });
        spans.find(|span| span.contains(Span::new(address, 1)))
    }
}

pub struct Sweep<'a, W> {
    pub linux: &'a Linux<'a, W>,
    pub expected: &'a [ModuleName],
    pub catalogue: Catalogue<'a>,
    /// What the pointer before a function holds while nothing traces it.
    pub no_tracer: u64,
    pub is_trusted: bool,
}

impl<W: Watched> Sweep<'_, W> {
    /// Returns the snapshot, unless modules came and went too quickly to take one.
    pub fn check<'s>(
        &self,
        state: &'s mut State,
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) -> Option<Snapshot<'s>> {
        if self.layout().head == 0 {
            return None;
        }
        // This needs no snapshot, so no amount of loading and unloading holds it up.
        arena.retain(|header| header.module == 0 || self.is_loaded(header));
        for item in arena.items().filter(|item| item.header.module != 0) {
            self.compare(item, verdicts);
        }

        let snapshot = (0..4).find_map(|_| self.snapshot(&mut state.scratch, verdicts));
        let Some((count, sequence)) = snapshot else {
            let detail = format_args!("the modules cannot be counted");
            verdicts.suspect(GracePeriod::Long, self.broken_list(), u64::MAX, detail);
            return None;
        };
        let modules = &mut state.scratch[..count];
        for item in arena.items().filter(|item| item.header.module != 0) {
            let header = *item.header;
            match modules.iter_mut().find(|it| it.address == header.module) {
                // Whatever the structure says by now, it owns no other code than this.
                Some(module) if module.instance == header.instance => {
                    module.layout = header.layout;
                    module.init_text = Span::new(0, 0);
                }
                Some(_) => {}
                None if self.state(header.module) == Some(LIVE) && self.is_loaded(&header) => {
                    self.hidden(header.module, "the list and the tree", sequence, verdicts);
                }
                None => {}
            }
        }
        let modules = &*modules;
        for mut item in arena.items().filter(|item| item.header.module != 0) {
            self.check_without_copy(&mut item, modules, verdicts);
        }
        for module in modules {
            self.check_records(module, sequence, verdicts);
            let is_new = |arena: &mut Arena| {
                let mut headers = arena.items().map(|item| *item.header);
                headers.all(|it| (it.module, it.instance) != (module.address, module.instance))
            };
            if module.state < UNFORMED && is_new(arena) {
                self.admit(module, modules, &mut state.arrived, arena, verdicts);
            }
        }
        Some(Snapshot { modules, sequence })
    }

    fn layout(&self) -> &integrity::Modules {
        &self.linux.header.modules
    }

    fn knows_files(&self) -> bool {
        self.linux.header.makes(Check::ModuleFiles)
    }

    fn state(&self, module: u64) -> Option<u32> {
        self.linux.half(module, self.layout().state)
    }

    fn instance(&self, module: u64) -> Option<u64> {
        let node = self.linux.word(module, self.layout().sysfs_node)?;
        self.linux.word(node, self.layout().sysfs_id)
    }

    /// Whether the load that `header` is from has lasted until now. If it has, whatever was read of
    /// the module before this call was still the module's.
    fn is_loaded(&self, header: &ItemHeader) -> bool {
        self.state(header.module)
            .is_some_and(|state| state < UNFORMED)
            && self.instance(header.module).unwrap_or(0) == header.instance
    }

    /// Fills `modules` from the list and the tree. Linux changes the tree's sequence number before
    /// it frees any module, so if that stays the same, nothing was read from freed memory.
    fn snapshot(&self, modules: &mut [Module], verdicts: &mut Verdicts<W>) -> Option<(usize, u32)> {
        let read_sequence = || {
            self.linux
                .half(self.linux.placement.text, self.layout().sequence)
        };
        let sequence = read_sequence()?;
        let mut count = 0;
        let mut note = |address: u64, record: u32| {
            let known = modules[..count].iter().position(|it| it.address == address);
            if known.is_none() {
                *modules.get_mut(count)? = self.read(address)?;
                count += 1;
            }
            modules[known.unwrap_or(count - 1)].records |= record;
            Some(())
        };
        let walked = (self.walk_list(|module| note(module, IN_LIST)))
            .and_then(|()| self.walk_tree(sequence, |module| note(module, IN_TREE)));
        if read_sequence()? != sequence {
            return None;
        }
        if walked.is_none() {
            let detail = format_args!("the list or the tree of modules is broken or endless");
            verdicts.suspect(
                GracePeriod::Short,
                self.broken_list(),
                sequence.into(),
                detail,
            );
        }
        walked.map(|()| (count, sequence))
    }

    fn broken_list(&self) -> Finding {
        Finding {
            source: Source::HIDDEN_MODULE,
            address: self.linux.address(self.layout().head),
        }
    }

    fn walk_list(&self, mut visit: impl FnMut(u64) -> Option<()>) -> Option<()> {
        let head = self.linux.address(self.layout().head);
        let mut link = head;
        for _ in 0..=MAX_MODULES {
            link = self.linux.word(link, 0)?;
            if link == head {
                return Some(());
            }
            visit(link.wrapping_sub(self.layout().list))?;
        }
        None
    }

    /// Walks the copy of the tree that is not being changed.
    fn walk_tree(&self, sequence: u32, mut visit: impl FnMut(u64) -> Option<()>) -> Option<()> {
        let linux = self.linux;
        let layout = self.layout();
        let copy = sequence as usize % 2;
        let mut pending = heapless::Vec::<u64, MAX_DEPTH>::new();
        let mut link = linux.word(linux.placement.text, layout.roots[copy])?;
        for _ in 0..=2 * MAX_NODES {
            if link == 0 {
                let Some(next) = pending.pop() else {
                    return Some(());
                };
                link = next;
                continue;
            }
            visit(linux.word(
                link.wrapping_sub(layout.node_links[copy]),
                layout.node_module,
            )?)?;
            pending.push(linux.word(link, RIGHT)?).ok()?;
            link = linux.word(link, LEFT)?;
        }
        None
    }

    fn read(&self, address: u64) -> Option<Module> {
        let span = |text: ModuleText| {
            let size = u64::from(self.linux.half(address, text.size)?).next_multiple_of(PAGE);
            Some(Span::new(self.linux.word(address, text.base)?, size))
        };
        let state = self.state(address)?;
        let fields = self.layout();
        let [constants, sealed, variables] = fields.data.map(span);
        let mut regions = [span(fields.text)?, constants?, sealed?, variables?];
        if fields.data[0].base == fields.text.base {
            for index in (1..regions.len()).rev() {
                let before = regions[index - 1].size;
                let Span { start, size } = regions[index];
                regions[index] = Span::new(start.wrapping_add(before), size.saturating_sub(before));
            }
        }
        let name: ModuleName = self.linux.bytes(address, fields.name)?;
        Some(Module {
            address,
            instance: self.instance(address).unwrap_or(0),
            layout: Layout {
                name: name_id(&name),
                regions,
                per_cpu: self.linux.word(address, fields.per_cpu)?,
            },
            init_text: span(self.layout().init_text)?,
            // If it has moved on meanwhile, the fields may be from either state.
            state: if self.state(address)? == state {
                state
            } else {
                UNFORMED
            },
            records: 0,
        })
    }

    fn check_records(&self, module: &Module, sequence: u32, verdicts: &mut Verdicts<W>) {
        let missing = match module {
            Module { state: 1.., .. } => return,
            _ if module.records & IN_LIST == 0 => "the list",
            _ if module.records & IN_TREE == 0 => "the tree",
            Module { instance: 0, .. } => "sysfs",
            _ => return,
        };
        self.hidden(module.address, missing, sequence, verdicts);
    }

    fn hidden(&self, address: u64, missing: &str, sequence: u32, verdicts: &mut Verdicts<W>) {
        let name: ModuleName = self
            .linux
            .bytes(address, self.layout().name)
            .unwrap_or([0; _]);
        let source = Source::HIDDEN_MODULE;
        let name = padded(&name);
        // Other modules' comings and goings must not start the wait afresh.
        let instance = self.instance(address).unwrap_or(sequence.into());
        let detail = format_args!("{name} is running, but is not in {missing}");
        verdicts.suspect(
            GracePeriod::Short,
            Finding { source, address },
            instance,
            detail,
        );
    }

    /// Records a module that has not been seen before, and applies the system file's rule.
    fn admit(
        &self,
        module: &Module,
        others: &[Module],
        arrived: &mut [u8],
        arena: &mut Arena,
        verdicts: &mut Verdicts<W>,
    ) {
        let Some(header) = self.header(module) else {
            return;
        };
        let length = header.name.iter().take_while(|&&byte| byte != 0).count();
        let is_named = |name: &ModuleName| {
            name[..length] == header.name[..length] && name.get(length).is_none_or(|&end| end == 0)
        };
        let mut expected = self.expected.iter().zip(arrived);
        let expectation = expected.find(|(name, arrived)| is_named(name) && **arrived == 0);
        let is_expected = self.is_trusted || expectation.is_some();
        let name = padded(&header.name);

        // Its tables of sites are not final until it is live, which it can put off for ever.
        if !matches!((module.state, module.instance), (LIVE, 1..)) {
            self.check_in_passing(header, others, arena, verdicts);
            // No digest covers the init code, so that must not become a place to stay.
            if self.knows_files() && module.init_text.size != 0 {
                let finding = Finding::new(Source::UNKNOWN_MODULE, module.init_text.start);
                let detail = format_args!("{name}: it has kept its init code for ten minutes");
                verdicts.suspect(GracePeriod::Start, finding, module.layout.name, detail);
            }
            if !is_expected
                && module.state == COMING
                && self.is_loaded(&header)
                && self.state(header.module) == Some(COMING)
            {
                verdicts.in_use(
                    Feature::Modules,
                    module.address,
                    format_args!("{name}, starting"),
                );
            }
        } else if self.record(header, others, arena, verdicts).is_some() {
            if let Some((_, arrived)) = expectation {
                *arrived = 1;
            }
            if !is_expected {
                verdicts.used(Feature::Modules, module.address, format_args!("{name}"));
            }
        }
    }
}
