//! A small kernel in host memory, with page tables, modules, allocations and processes.

use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bartizan_abi::integrity::{self, Check, Feature, Header, ModuleText, NOP, Site};
use bartizan_payload::{ControlRegisters, Finding, Memory, Order, PAGE, Span, Watched};
use zerocopy::FromZeros;

/// Physical addresses: code, constants, the top-level table, variables and a heap, and then pages
/// for any other use.
pub const START: u64 = 0x6021_0000;
pub const SIZE: u64 = 2 * PAGE;
const VARIABLES: u64 = SIZE + PAGE;
pub const HEAP: u64 = VARIABLES + PAGE;
const MAPPED: u64 = HEAP + 4 * PAGE;
pub const RAM: Span = Span::new(START - PAGE, 128 * PAGE);

/// Permissions of a page.
pub const CODE: u64 = 1 << 7;
pub const DATA: u64 = 1 << 53;
const CONSTANTS: u64 = CODE | DATA;

pub const BRANCH: u32 = 0x1400_0008;
/// Both halves of one unit, and the last word of the code.
pub const SITES: [Site; 3] = [label(0x100), label(0x104), label(PAGE as u32 - 4)];
/// Offsets of the functions that allocate code, by feature.
pub const fn allocator(feature: Feature) -> u64 {
    0x200 + 0x10 * feature as u64
}

const fn label(offset: u32) -> Site {
    Site {
        offset,
        rule: BRANCH,
    }
}

pub fn header() -> Header {
    let mut header = Header {
        magic: integrity::MAGIC,
        version: integrity::VERSION,
        sites: SITES.len() as u32,
        watched: Span::new(START, SIZE),
        code_size: PAGE as u32,
        checks: !Check::ModuleFiles.bit(),
        permissions: [0, 0, 2, 2],
        vectors: [0x800, 0x800],
        ..Header::new_zeroed()
    };
    let m = &mut header.modules;
    m.head = VARIABLES;
    m.sequence = VARIABLES + 16;
    m.roots = [VARIABLES + 24; 2];
    m.list = 0;
    m.state = 16;
    m.name = 24;
    m.sysfs_node = 80;
    m.sysfs_id = 88;
    m.node_module = 96;
    m.node_links = [104; 2];
    m.text = ModuleText {
        base: 128,
        size: 136,
    };
    m.init_text = ModuleText {
        base: 144,
        size: 152,
    };
    m.jump_labels = [160, 168];
    m.data = [192, 208, 224].map(|base| ModuleText {
        base,
        size: base + 8,
    });
    m.per_cpu = 240;
    m.image_size = SIZE;
    let a = &mut header.areas;
    a.trees = VARIABLES + 32;
    a.start = 24;
    a.end = 32;
    a.vm = 40;
    a.caller = 48;
    a.allocators = Feature::ALL.map(|feature| [Span::new(allocator(feature), 0x10); _]);
    let p = &mut header.processes;
    p.table = VARIABLES + 40;
    p.init_task = VARIABLES + 48;
    p.list = 0;
    p.id = 16;
    p.name = 24;
    p.state = 40;
    p.exit_state = 44;
    p.leader = 48;
    p.pid_link = 56;
    p.pid_task = 64;
    p.node_slots = 8;
    header
}

type Act = fn(&Kernel);

pub struct Kernel {
    ram: Vec<AtomicU64>,
    /// The virtual address of the code.
    pub text: u64,
    pub registers: Cell<ControlRegisters>,
    pub now: Cell<Duration>,
    /// Findings, and notices as `notice: TEXT`.
    pub said: RefCell<Vec<String>>,
    /// How many reads there have been.
    pub reads: Cell<u64>,
    /// Something that Linux does just before the read with that number.
    pub meanwhile: Cell<Option<(u64, Act)>>,
    free_page: Cell<u64>,
    free_heap: Cell<u64>,
}

impl Kernel {
    pub fn new(text: u64) -> Self {
        let kernel = Self {
            ram: (0..RAM.size / 8).map(|_| 0.into()).collect(),
            text,
            registers: Cell::new(ControlRegisters {
                sctlr: 0x1005,
                tcr: 2 << 30 | 16 << 16,
                ttbr1: START + SIZE,
                vbar: text + 0x800,
                ..ControlRegisters::default()
            }),
            now: Cell::default(),
            said: RefCell::default(),
            reads: Cell::default(),
            meanwhile: Cell::default(),
            free_page: Cell::new(START + MAPPED),
            free_heap: Cell::new(text + HEAP),
        };
        for offset in (0..MAPPED).step_by(PAGE as usize) {
            let rights = [CODE, CONSTANTS]
                .get((offset / PAGE) as usize)
                .unwrap_or(&DATA);
            kernel.map(text + offset, (START + offset) | rights);
        }
        for offset in (0..SIZE).step_by(8) {
            kernel.write(text + offset, offset.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        }
        for site in SITES {
            kernel.patch(text + u64::from(site.offset), NOP);
        }
        let Header {
            modules, processes, ..
        } = header();
        for head in [text + modules.head, text + processes.init_task] {
            kernel.write(head, head);
            kernel.write(head + 8, head);
        }
        kernel.write(text + processes.table, kernel.allocate(8 + 64 * 8) + 2);
        kernel
    }

    pub fn unit(&self, physical: u64) -> &AtomicU64 {
        &self.ram[(physical - RAM.start) as usize / 8]
    }

    pub fn new_page(&self) -> u64 {
        self.free_page.replace(self.free_page.get() + PAGE)
    }

    fn allocate(&self, size: u64) -> u64 {
        self.free_heap.replace(self.free_heap.get() + size)
    }

    /// The last-level entry for `address`.
    pub fn entry(&self, address: u64) -> &AtomicU64 {
        let mut table = START + SIZE;
        for shift in [39, 30, 21] {
            let entry = self.unit(table + 8 * (address >> shift & 511));
            if entry.load(Relaxed) == 0 {
                entry.store(self.new_page() | 3, Relaxed);
            }
            table = entry.load(Relaxed) - 3;
        }
        self.unit(table + 8 * (address >> 12 & 511))
    }

    pub fn map(&self, address: u64, page_and_rights: u64) {
        self.entry(address).store(page_and_rights | 3, Relaxed);
    }

    fn at(&self, address: u64) -> &AtomicU64 {
        self.unit((self.entry(address).load(Relaxed) & 0xFFFF_F000) + address % PAGE)
    }

    pub fn get(&self, address: u64) -> u64 {
        self.at(address).load(Relaxed)
    }

    pub fn write(&self, address: u64, value: u64) {
        self.at(address).store(value, Relaxed);
    }

    pub fn patch(&self, address: u64, word: u32) {
        let shift = address % 8 * 8;
        let rest = self.get(address) & !(0xFFFF_FFFF << shift);
        self.write(address, rest | u64::from(word) << shift);
    }

    fn link(&self, link: u64, head: u64) {
        let last = self.get(head + 8);
        for (at, value) in [
            (link, head),
            (link + 8, last),
            (last, link),
            (head + 8, link),
        ] {
            self.write(at, value);
        }
    }

    pub fn unlink(&self, link: u64) {
        self.write(self.get(link + 8), self.get(link));
        self.write(self.get(link) + 8, self.get(link + 8));
    }

    /// Maps a page of code below all the others, for the function at the offset `caller`.
    pub fn add_code(&self, caller: u64) -> u64 {
        let root = self.text + header().areas.trees;
        let area = self.allocate(56);
        let start = self.text - 2 * (self.free_page.get() - START);
        self.map(start, self.new_page() | CODE);
        let fields = [
            self.get(root),
            0,
            start,
            start + 2 * PAGE,
            area,
            self.text + caller,
        ];
        for (field, value) in (8..).step_by(8).zip(fields) {
            self.write(area + field, value);
        }
        self.write(root, area);
        start
    }

    /// Loads the only module, with a jump label in its second word. Returns its structure.
    pub fn load_module(&self, name: &[u8; 8], code: u64) -> u64 {
        let layout = header().modules;
        let module = self.text + VARIABLES + 0x200;
        let entry = module + 176;
        for (field, value) in [
            (layout.state, 0),
            (layout.name, u64::from_le_bytes(*name)),
            (layout.sysfs_node, module),
            (layout.sysfs_id, self.get(module + layout.sysfs_id) + 1),
            (layout.node_module, module),
            (layout.text.base, code),
            (layout.text.size, 16),
            (layout.jump_labels[0], entry),
            (layout.jump_labels[1], 1),
        ] {
            self.write(module + field, value);
        }
        self.patch(entry, (code + 4).wrapping_sub(entry) as u32);
        self.patch(entry + 4, (code + 36).wrapping_sub(entry + 4) as u32);
        self.patch(code + 4, NOP);
        self.link(module, self.text + layout.head);
        self.set_tree(module + layout.node_links[0]);
        module
    }

    /// Gives `module` that many pages of one of its kinds of data. All but the first are one page.
    pub fn add_region(&self, module: u64, kind: usize, pages: u64, rights: u64) -> u64 {
        let start = self.text + (2 << 20) * (1 + kind as u64);
        let [first, rest] = [(); 2].map(|()| self.new_page());
        for number in 0..pages {
            let page = if number == 0 { first } else { rest };
            self.map(start + number * PAGE, page | rights);
        }
        let fields = header().modules.data[kind];
        self.write(module + fields.base, start);
        self.write(module + fields.size, pages * PAGE);
        start
    }

    /// Leaves its code mapped, as Linux does for a while.
    pub fn unload_module(&self) {
        let module = self.text + VARIABLES + 0x200;
        self.write(module + header().modules.state, 3);
        self.unlink(module);
        self.set_tree(0);
    }

    pub fn set_tree(&self, node: u64) {
        let layout = header().modules;
        let sequence = self.text + layout.sequence;
        self.write(sequence, self.get(sequence) + 2);
        self.write(self.text + layout.roots[0], node);
    }

    /// Starts a process whose ID is below 64, and returns its task.
    pub fn fork(&self, id: u64) -> u64 {
        let layout = header().processes;
        let task = self.allocate(72);
        self.write(task + layout.id, id);
        self.write(task + layout.name, u64::from_le_bytes(*b"sh\n\0\0\0\0\0"));
        self.write(task + layout.leader, task);
        self.write(task + layout.pid_task, task + layout.pid_link);
        self.write(self.slot(id), task);
        self.link(task, self.text + layout.init_task);
        task
    }

    /// Where the table of IDs keeps `id`.
    pub fn slot(&self, id: u64) -> u64 {
        let layout = header().processes;
        self.get(self.text + layout.table) - 2 + layout.node_slots + 8 * id
    }
}

impl Memory for Kernel {
    fn read(&self, span: Span) -> Option<&[AtomicU64]> {
        let number = self.reads.replace(self.reads.get() + 1);
        if let Some((_, act)) = self.meanwhile.get().filter(|(due, _)| *due == number) {
            act(self);
        }
        let first = span.start.wrapping_sub(RAM.start) as usize / 8;
        let is_ram = RAM.contains(span) && span.start.is_multiple_of(8);
        is_ram.then(|| &self.ram[first..][..span.size as usize / 8])
    }
}

impl Watched for Kernel {
    fn cores(&self) -> usize {
        2
    }

    fn registers(&self, core: usize) -> Option<ControlRegisters> {
        (core == 1).then(|| self.registers.get())
    }

    fn order(&self, count: usize) -> Order {
        Order::new(count, self.reads.get())
    }

    fn now(&self) -> Duration {
        self.now.get()
    }

    fn report(&self, finding: Finding, detail: Arguments) {
        self.said.borrow_mut().push(format!("{finding} ({detail})"));
    }

    fn notice(&self, text: Arguments) {
        self.said.borrow_mut().push(format!("notice: {text}"));
    }
}
