//! Relocates a module in the host's memory, at made-up addresses.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use bartizan_abi::image::{PAGE, Span};
use bartizan_module_digest::instruction::{self, ADD, ADRP, BR_X16, Immediate, STUB_SIZE, X16};
use bartizan_module_digest::{CONSTANTS, Field, KERNEL, Kind, Layout, Loaded, Place};
use zerocopy::{FromBytes, IntoBytes};

use super::ModuleError::{self, Unwatchable};
use super::link::{Form, Link, Linked, UNKNOWN};

const MIB: u64 = 1 << 20;
const BRANCH_REACH: i64 = 128 << 20;

/// How far from the kernel a module is put. No address is the same in both cases.
#[derive(Clone, Copy, PartialEq)]
pub enum Distance {
    Near,
    /// So far that its calls go through stubs, if the kernel has room for those.
    Far,
}

/// A module as Linux would leave it, on a CPU that needs none of its alternatives.
pub struct Relocated {
    /// Its code and its constants.
    contents: [Vec<u8>; 2],
    kernel: Span,
    /// Its own, and then those of the modules that it refers to.
    layouts: Vec<Layout>,
    /// Where the memory was that has been freed.
    freed: u64,
}

impl Loaded for Relocated {
    fn layout(&self) -> &Layout {
        &self.layouts[0]
    }

    fn others(&self) -> impl Iterator<Item = &Layout> {
        self.layouts.iter()
    }

    fn kernel(&self) -> Span {
        self.kernel
    }

    fn read(&self, offset: u32, bytes: &mut [u8]) -> Option<()> {
        let region = self.contents.get((offset / CONSTANTS) as usize)?;
        bytes.copy_from_slice(
            region
                .get((offset % CONSTANTS) as usize..)?
                .get(..bytes.len())?,
        );
        Some(())
    }
}

impl Relocated {
    fn address(&self, offset: u32) -> u64 {
        self.layout().regions[(offset / CONSTANTS) as usize].start + u64::from(offset % CONSTANTS)
    }

    fn address_of(&self, place: Place) -> u64 {
        match place {
            UNKNOWN => self.freed,
            _ if place.owner == KERNEL => {
                self.kernel.start.wrapping_add_signed(place.offset.into())
            }
            _ => (self.layouts.iter().find_map(|it| it.address_of(place)))
                .expect("each module that it refers to has a layout"),
        }
    }

    fn bytes(&mut self, offset: u32, size: u32) -> &mut [u8] {
        let region = &mut self.contents[(offset / CONSTANTS) as usize];
        &mut region[(offset % CONSTANTS) as usize..][..size as usize]
    }
}

impl Linked<'_> {
    pub fn load(&self, distance: Distance) -> Result<Relocated, ModuleError> {
        let mut module = self.arrange(distance);
        let mut room = self.placement.stubs[0].clone().step_by(STUB_SIZE as usize);
        let mut stubs = HashMap::new();
        for &Link {
            offset,
            form,
            place,
        } in &self.links
        {
            let at = module.address(offset);
            let mut target = module.address_of(place);
            let is_far = !(-BRANCH_REACH..BRANCH_REACH).contains(&(target.wrapping_sub(at) as i64));
            if is_far && form == Form::Field(Field::Branch) {
                if let Entry::Vacant(entry) = stubs.entry(target) {
                    let slot = room
                        .next()
                        .ok_or(Unwatchable("it has no room for a stub"))?;
                    let stub = stub(module.address(slot), target);
                    module
                        .bytes(slot, STUB_SIZE)
                        .copy_from_slice(stub.as_bytes());
                    entry.insert(module.address(slot));
                }
                target = stubs[&target];
            }
            relocate(module.bytes(offset, form.size()), form, at, target);
        }
        for (range, kind) in &self.tables {
            let bytes = module.bytes(range.start, range.len() as u32);
            match kind {
                Kind::ShortFixups => sort_fixups::<2>(bytes),
                Kind::Fixups => sort_fixups::<3>(bytes),
                _ => {}
            }
        }
        Ok(module)
    }

    /// Gives addresses to the module, to those that it refers to, and to the kernel.
    fn arrange(&self, distance: Distance) -> Relocated {
        let world = self.world;
        let has_stubs = world.loader.has_far_branches && !self.placement.stubs[0].is_empty();
        let (kernel, gap, per_cpu) = match distance {
            Distance::Near => (0xFFFF_8000_8001_0000, PAGE, 0x40),
            Distance::Far => (0xFFFF_A5A5_0021_0000, 3 * PAGE, 0x1F80),
        };
        let kernel = Span::new(kernel, world.loader.size);
        let mut next = kernel.end().next_multiple_of(PAGE);
        if distance == Distance::Far && has_stubs {
            next += 512 * MIB;
        }
        let mut allocate = |size: u32| {
            let span = Span::new(next + gap, u64::from(size).next_multiple_of(PAGE));
            next = span.end();
            span
        };
        let freed = allocate(0).start;
        let owners = BTreeSet::from_iter(self.links.iter().map(|link| link.place.owner));
        let others = owners.into_iter().filter(|&name| name != self.file.name);
        let layouts = [self.file.name]
            .into_iter()
            .chain(others)
            .filter_map(|name| {
                let sizes = world.placements[world.owner(Place {
                    owner: name,
                    ..UNKNOWN
                })?]
                .sizes;
                Some(Layout {
                    name,
                    regions: [0, 1, 2, 3].map(|region| allocate(sizes[region])),
                    per_cpu: allocate(sizes[4]).start + per_cpu,
                })
            });
        Relocated {
            contents: self.contents.clone(),
            kernel,
            layouts: layouts.collect(),
            freed,
        }
    }
}

fn stub(at: u64, target: u64) -> [u32; 3] {
    let add = Immediate::LOW12.put(ADD | X16 << 5 | X16, target as i64);
    [instruction::with_page(ADRP | X16, at, target), add, BR_X16]
}

/// Makes the field in `bytes`, which are at `at`, lead to `target`.
fn relocate(bytes: &mut [u8], form: Form, at: u64, target: u64) {
    let (word, _) = u32::read_from_prefix(bytes).expect("every field has four bytes");
    let distance = target.wrapping_sub(at) as i64;
    let word = match form {
        Form::Field(Field::Pointer) => return bytes.copy_from_slice(target.as_bytes()),
        Form::Field(Field::Relative) => distance as u32,
        Form::Field(Field::Branch) => Immediate::BRANCH.put(word, distance >> 2),
        Form::Field(Field::Page) => instruction::with_page(word, at, target),
        Form::Field(Field::Low12(shift)) => {
            Immediate::LOW12.put(word, (target % PAGE) as i64 >> shift)
        }
        Form::Near(field) => field.put(word, distance >> 2),
        Form::Adr => instruction::with_adr_distance(word, distance),
    };
    bytes.copy_from_slice(word.as_bytes());
}

/// Sorts a table by the addresses that may fault. The first two of each entry's `N`
/// words count from themselves.
fn sort_fixups<const N: usize>(bytes: &mut [u8]) {
    let chunks = bytes.chunks_exact(4 * N);
    let mut entries = Vec::from_iter(chunks.filter_map(|it| <[i32; N]>::read_from_bytes(it).ok()));
    let shift = |entries: &mut [[i32; N]], sign: i32| {
        for (index, entry) in entries.iter_mut().enumerate() {
            for word in &mut entry[..2] {
                *word = word.wrapping_add(sign * (4 * N * index) as i32);
            }
        }
    };
    shift(&mut entries, 1);
    entries.sort_by_key(|entry| entry[0]);
    shift(&mut entries, -1);
    bytes[..entries.as_bytes().len()].copy_from_slice(entries.as_bytes());
}
