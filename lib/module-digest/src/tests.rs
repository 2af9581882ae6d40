//! A module of a few words, which is loaded in each way that Linux might.

extern crate std;
use std::vec::Vec;

use bartizan_abi::image::{PAGE, Span};
use bartizan_abi::integrity::{NOP, Site};
use zerocopy::{FromZeros, IntoBytes};

use crate::instruction::*;
use crate::*;

const B: u32 = 0x1400_0000;
const BL: u32 = 0x9400_0000;
const RET: u32 = 0xD65F_03C0;
const ADR: u32 = 0x1000_0000;

/// Offsets in the code.
const TRACED: u32 = 0x04;
const KERNEL_CALL: u32 = 0x08;
const MODULE_CALL: u32 = 0x0C;
const PER_CPU: u32 = 0x10;
const ALTERNATIVE: u32 = 0x18;
const REPLACEMENT: u32 = 0x20;
const SIGN: u32 = 0x24;
const LOOKALIKE: u32 = 0x28;
/// In the last word of a page, where the erratum strikes.
const LATE_ADRP: u32 = 0xFFC;
const STUBS: u32 = 0x1000;
/// Offsets in the constants.
const POINTER: u32 = CONSTANTS;
const TABLE: u32 = CONSTANTS + 0x08;
const EXPORT: u32 = CONSTANTS + 0x14;
const FIXUP: u32 = CONSTANTS + 0x18;
const NUMBER: u32 = CONSTANTS + 0x24;

const SITES: [Site; 1] = [Site {
    offset: TRACED,
    rule: Site::TRACER_CALL,
}];
const CAPABILITY: u32 = 7;
const PER_CPU_VARIABLE: Place = Place {
    owner: 1,
    region: Region::PerCpu as u32,
    offset: 8,
};

#[derive(Clone)]
struct Module {
    regions: [Vec<u8>; 2],
    /// Its own, and that of a module which it calls.
    layouts: [Layout; 2],
    kernel: Span,
}

impl Loaded for Module {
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
        let region = self.regions.get((offset / CONSTANTS) as usize)?;
        bytes.copy_from_slice(
            region
                .get((offset % CONSTANTS) as usize..)?
                .get(..bytes.len())?,
        );
        Some(())
    }
}

impl Module {
    /// With its calls made directly, and nothing patched.
    fn at(kernel: u64, gap: u64) -> Self {
        let layout = |name: u64| Layout {
            name,
            regions: [(0, 2), (1, 1), (2, 0), (3, 1)].map(|(index, pages)| {
                Span::new(kernel + (1 << 20) + (4 * name + index) * gap, pages * PAGE)
            }),
            per_cpu: kernel + (1 << 19) + gap / 8,
        };
        let mut module = Self {
            regions: [2, 1].map(|pages| std::vec![0; pages * PAGE as usize]),
            layouts: [1, 2].map(layout),
            kernel: Span::new(kernel, 1 << 18),
        };
        let [code, _, _, data] = module.layouts[0].regions.map(|span| span.start);
        let per_cpu = module.layouts[0].per_cpu + 8;
        let distance = |from: u32, to: u64| to.wrapping_sub(module.address(from)) as u32;
        let in_code = |offset: u32| code + u64::from(offset);
        let words = [
            (0, NOP),
            (TRACED, NOP),
            (KERNEL_CALL, module.branch(BL, KERNEL_CALL, kernel + 0x40)),
            (MODULE_CALL, module.branch(B, MODULE_CALL, module.export())),
            (PER_CPU, with_page(ADRP, in_code(PER_CPU), per_cpu)),
            (PER_CPU + 4, Immediate::LOW12.put(ADD, per_cpu as i64)),
            (ALTERNATIVE, RET),
            (REPLACEMENT, module.branch(B, REPLACEMENT, code)),
            (SIGN, SHADOW_STACK[0].0),
            (LOOKALIKE, ADRP | 1 << 29),
            (LATE_ADRP, with_page(ADRP | 3, in_code(LATE_ADRP), data)),
            (POINTER, (kernel + 0x80) as u32),
            (POINTER + 4, (kernel >> 32) as u32),
            (TABLE, distance(TABLE, in_code(ALTERNATIVE))),
            (TABLE + 4, distance(TABLE + 4, in_code(REPLACEMENT))),
            (TABLE + 8, CAPABILITY | 4 << 16 | 4 << 24),
            (EXPORT, distance(EXPORT, data + 0x10)),
            (FIXUP, distance(FIXUP, in_code(SIGN))),
            (FIXUP + 4, distance(FIXUP + 4, code)),
            (NUMBER, 42),
        ];
        for (offset, word) in words {
            module.put(offset, &[word]);
        }
        module
    }

    fn export(&self) -> u64 {
        self.layouts[1].regions[0].start + 0x20
    }

    fn address(&self, offset: u32) -> u64 {
        self.layouts[0].regions[(offset / CONSTANTS) as usize].start + u64::from(offset % CONSTANTS)
    }

    fn branch(&self, word: u32, from: u32, to: u64) -> u32 {
        Immediate::BRANCH.put(word, to.wrapping_sub(self.address(from)) as i64 >> 2)
    }

    fn put(&mut self, offset: u32, words: &[u32]) {
        let region = &mut self.regions[(offset / CONSTANTS) as usize];
        region[(offset % CONSTANTS) as usize..][..4 * words.len()]
            .copy_from_slice(words.as_bytes());
    }

    /// Sends its call of the kernel through a stub, to `target`.
    fn call_through_stub(&mut self, target: u64) {
        let adrp = with_page(ADRP | X16, self.address(STUBS), target);
        let add = Immediate::LOW12.put(ADD | X16 << 5 | X16, target as i64);
        self.put(STUBS, &[adrp, add, BR_X16]);
        self.put(
            KERNEL_CALL,
            &[self.branch(BL, KERNEL_CALL, self.address(STUBS))],
        );
    }

    /// Has a veneer stand in for its late ADRP, and return to the offset `back`.
    fn use_veneer(&mut self, back: u32) {
        let veneer = STUBS + STUB_SIZE;
        let adrp = with_page(
            ADRP | 3,
            self.address(veneer),
            self.layouts[0].regions[3].start,
        );
        let branch = self.branch(B, veneer + 8, self.address(back));
        self.put(veneer, &[adrp, ADD | 3 << 5 | 3, branch]);
        self.put(
            LATE_ADRP,
            &[self.branch(B, LATE_ADRP, self.address(veneer))],
        );
    }

    fn apply_alternative(&mut self) {
        self.put(ALTERNATIVE, &[self.branch(B, ALTERNATIVE, self.address(0))]);
    }

    /// Whether it matches the record of a load at other addresses.
    fn matches(&self, sites: &[Site]) -> bool {
        let exceptions = [
            (PER_CPU, Kind::Field(Field::Page), 0),
            (PER_CPU + 4, Kind::Field(Field::Low12(0)), 0),
            (LOOKALIKE, Kind::Literal, 4),
            (TABLE, Kind::Alternatives, 12),
            (EXPORT, Kind::Relative, 4),
            (FIXUP, Kind::Fixups, 12),
        ];
        let entry = Entry {
            code_size: STUBS,
            constants_size: NUMBER + 4 - CONSTANTS,
            ..Entry::new_zeroed()
        };
        let record = Record {
            entry: &entry,
            exceptions: &exceptions
                .map(|(at, kind, operand)| Exception::new(at, kind, operand).unwrap()),
            originals: &[],
            places: &[PER_CPU_VARIABLE],
        };
        let packed = Self::at(0xFFFF_8000_0800_0000, 2 * PAGE);
        let packed = Digester::new(&packed, record);
        let scratch = &mut [[0; 2]];
        let record = Record {
            entry: &Entry {
                digest: packed.digest(&SITES, scratch).unwrap(),
                ..entry
            },
            originals: &[Original {
                capability: CAPABILITY,
                digest: packed.original(CAPABILITY).unwrap(),
            }],
            ..record
        };
        Digester::new(self, record).matches(sites, scratch)
    }
}

fn loaded() -> Module {
    Module::at(0xFFFF_A123_4560_0000, 5 * PAGE)
}

/// With all that Linux may do to it done.
fn patched() -> Module {
    let mut module = loaded();
    module.call_through_stub(module.kernel.start + 0x40);
    module.use_veneer(LATE_ADRP + 4);
    module.apply_alternative();
    module.put(0, &[SAVE_LINK]);
    module.put(SIGN, &[SHADOW_STACK[0].1]);
    module
}

#[test]
fn every_faithful_load_matches() {
    assert!(loaded().matches(&SITES));
    assert!(patched().matches(&SITES));

    let mut module = loaded();
    let distance = module.layouts[0].regions[3].start - module.address(LATE_ADRP);
    module.put(LATE_ADRP, &[with_adr_distance(ADR | 3, distance as i64)]);
    assert!(module.matches(&SITES));
}

#[test]
fn a_bit_flipped_anywhere_but_at_a_patch_site_does_not_match() {
    for module in [loaded(), patched()] {
        let code = (0..0x30).chain(LATE_ADRP..STUBS + 0x20).chain([0x1FFF]);
        let constants = (CONSTANTS..NUMBER + 8).chain([CONSTANTS + 0xFFF]);
        for offset in code.chain(constants) {
            for bit in 0..8 {
                let mut changed = module.clone();
                changed.regions[(offset / CONSTANTS) as usize][(offset % CONSTANTS) as usize] ^=
                    1 << bit;
                // The last byte of an alternative only tells whether a function makes it.
                let is_free =
                    (TRACED..TRACED + 4).contains(&offset) || (offset == TABLE + 11 && bit != 2);
                assert_eq!(changed.matches(&SITES), is_free, "bit {bit} at {offset:#x}");
            }
        }
    }
}

#[test]
fn a_well_formed_reference_to_another_place_does_not_match() {
    let changes: [fn(&mut Module); 6] = [
        |it| it.call_through_stub(it.kernel.start + 0x44),
        |it| it.call_through_stub(it.layouts[0].regions[0].start + 0x40),
        |it| it.use_veneer(0),
        |it| it.layouts[1].name = 3,
        |it| it.layouts[0].per_cpu += 8,
        |it| it.layouts[0].regions.swap(2, 3),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut module = patched();
        change(&mut module);
        assert!(!module.matches(&SITES), "change {index}");
    }
}

#[test]
fn a_site_that_the_file_does_not_have_excuses_nothing() {
    let mut module = loaded();
    module.put(0x40, &[RET]);
    let [site] = SITES;
    assert!(!module.matches(&[
        site,
        Site {
            offset: 0x40,
            ..site
        }
    ]));
    assert!(!loaded().matches(&[Site {
        rule: B | 1,
        ..site
    }]));
}
