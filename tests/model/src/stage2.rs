//! No sequence of stage-2 operations lets a domain reach a page that it was not given.
//!
//! The operations are on every range between six addresses, which lie around the boundaries of pages
//! and of both sizes of block. The pool is small enough to run out. The tables are then read as an MMU
//! reads them, with none of the hypervisor's code.

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::image::{PAGE, Span};
use bartizan_hypervisor::ids::PhysAddr;
use bartizan_hypervisor::memory::tables::{Attributes, Error, Tables};

use crate::search::{Model, search};

const BLOCK: u64 = 2 << 20;
const GIB: u64 = 1 << 30;
const CUTS: [u64; 6] = [
    GIB - BLOCK,
    GIB - PAGE,
    GIB,
    GIB + PAGE,
    GIB + BLOCK,
    2 * GIB,
];
/// How far a mapping's output lies from its input, which decides the blocks that it can use.
const SHIFTS: [u64; 3] = [4 * GIB, 8 * GIB + BLOCK, 12 * GIB + PAGE];
const POOL: u64 = 0x10_0000;
const TABLES: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Action {
    Map(u64),
    Protect,
    Unmap,
}

/// An action on the range between two of [`CUTS`].
type Operation = (Action, usize, usize);

/// Where an address leads: its shift, and whether it is writable.
type Grant = Option<(u64, bool)>;

/// An entry that maps memory: its first address, its size and its descriptor.
type Leaf = (u64, u64, u64);

#[derive(Clone)]
struct Space {
    history: Vec<Operation>,
    /// For the range after each cut, what its pages may be. A failed operation leaves a choice.
    grants: [Vec<Grant>; CUTS.len() - 1],
    leaves: Vec<Leaf>,
    /// Where each table's range starts, and its size.
    tables: Vec<(u64, u64)>,
    /// To show that the search notices: the caller's invalidation does nothing.
    forgets_tlb: bool,
}

impl Hash for Space {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.grants, &self.leaves, &self.tables).hash(state);
    }
}

fn apply(
    tables: &mut Tables,
    operation: Operation,
    invalidate: impl FnMut(u64),
) -> Result<(), Error> {
    let (action, from, to) = operation;
    let span = Span::new(CUTS[from], CUTS[to] - CUTS[from]);
    match action {
        Action::Map(shift) => {
            let output = Span::new(span.start + shift, span.size);
            tables.map(span.start, output, Attributes::GUEST_RAM)
        }
        Action::Protect => tables.change(span, Some(Attributes::GUEST_READ_ONLY), invalidate),
        Action::Unmap => tables.change(span, None, invalidate),
    }
}

impl Space {
    fn new(forgets_tlb: bool) -> Self {
        Self {
            history: Vec::new(),
            grants: std::array::from_fn(|_| vec![None]),
            leaves: Vec::new(),
            tables: Vec::new(),
            forgets_tlb,
        }
    }

    /// Reads the table at `address`, whose entries each cover `size` bytes from `start` on.
    fn walk(&mut self, pool: &[AtomicU64], address: u64, start: u64, size: u64) {
        self.tables.push((start, size));
        assert!(self.tables.len() <= TABLES, "a table is used twice");
        let table = pool.chunks(512).nth(((address - POOL) / PAGE) as usize);
        for (entry, index) in table.expect("a table is outside the pool").iter().zip(0..) {
            let entry = entry.load(Relaxed);
            match (entry & 0b11, size) {
                (0b11, PAGE) | (0b01, BLOCK | GIB) => {
                    self.leaves.push((start + index * size, size, entry))
                }
                (0b11, _) => self.walk(pool, output(entry), start + index * size, size / 512),
                _ => {}
            }
        }
    }
}

fn output(descriptor: u64) -> u64 {
    descriptor & 0xFFFF_FFFF_F000
}

impl Model for Space {
    type Step = Operation;

    fn steps(&self) -> Vec<Operation> {
        let actions = SHIFTS.map(Action::Map).into_iter();
        let actions = actions.chain([Action::Protect, Action::Unmap]);
        let ranges = || (0..CUTS.len()).flat_map(|to| (0..to).map(move |from| (from, to)));
        Vec::from_iter(actions.flat_map(|it| ranges().map(move |(from, to)| (it, from, to))))
    }

    fn is_counted(_: &Operation) -> bool {
        true
    }

    fn take(&mut self, &operation: &Operation, _: &mut Vec<Operation>) -> bool {
        // The pool starts out full of what looks like mappings.
        let pool = Vec::from_iter((0..512 * TABLES).map(|_| AtomicU64::new(0x7FD)));
        let mut tables = Tables::new(&pool, PhysAddr(POOL));
        for &earlier in &self.history {
            // Its outcome was recorded when it was new.
            let _ = apply(&mut tables, earlier, drop);
        }
        let mut invalidated = Vec::new();
        let outcome = apply(&mut tables, operation, |address| {
            invalidated.extend((!self.forgets_tlb).then_some(address))
        });
        self.history.push(operation);

        let cached = std::mem::take(&mut self.leaves);
        self.tables.clear();
        self.walk(&pool, POOL, 0, GIB);
        for leaf @ (start, size, _) in cached {
            let next = invalidated.get(invalidated.partition_point(|&it| it < start));
            let is_dropped = next.is_some_and(|&it| it < start + size);
            let is_current = self.leaves.binary_search(&leaf).is_ok();
            assert!(is_current || is_dropped, "a TLB keeps {leaf:x?}");
        }

        let (action, from, to) = operation;
        for grants in &mut self.grants[from..to] {
            let changed = Vec::from_iter(grants.iter().map(|&old| match action {
                Action::Map(shift) => old.or(Some((shift, true))),
                Action::Protect => old.map(|(shift, _)| (shift, false)),
                Action::Unmap => None,
            }));
            if outcome.is_ok() {
                grants.clear();
            }
            grants.extend(changed);
            grants.sort_unstable();
            grants.dedup();
        }
        true
    }

    fn check(&self) {
        let mut mapped = [0; CUTS.len() - 1];
        for leaf @ &(start, size, entry) in &self.leaves {
            let end = start + size;
            assert!(
                CUTS[0] <= start && end <= 2 * GIB,
                "{leaf:x?} was never given"
            );
            assert!(
                output(entry).is_multiple_of(size),
                "{leaf:x?} is misaligned"
            );
            let found = Some((output(entry).wrapping_sub(start), entry & 1 << 7 != 0));
            for (index, grants) in self.grants.iter().enumerate() {
                let shared = end
                    .min(CUTS[index + 1])
                    .saturating_sub(start.max(CUTS[index]));
                assert!(
                    shared == 0 || grants.contains(&found),
                    "{leaf:x?} was never given"
                );
                mapped[index] += shared;
            }
        }
        for (index, grants) in self.grants.iter().enumerate() {
            let is_whole = mapped[index] == CUTS[index + 1] - CUTS[index];
            assert!(is_whole || grants.contains(&None), "a page is missing");
        }
    }
}

#[test]
fn a_domain_reaches_only_what_it_was_given() {
    println!("{:?}", search(&Space::new(false), 2));
}

#[test]
#[ignore = "a soak"]
fn a_domain_reaches_only_what_it_was_given_at_depth() {
    println!("{:?}", search(&Space::new(false), 3));
}

#[test]
#[should_panic = "a TLB keeps"]
fn the_search_notices_a_translation_that_outlives_its_entry() {
    search(&Space::new(true), 2);
}
