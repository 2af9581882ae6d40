//! Modules against the catalogue of their files.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bartizan_abi::integrity::{Check, Feature, Header, KPROBE, Permission, Site};
use bartizan_module_digest::{CONSTANTS, Counts, Digester, Entry, Layout, Loaded, Record, name_id};
use bartizan_payload::{PAGE, Span};
use zerocopy::{FromZeros, IntoBytes};

use crate::kernel::*;
use crate::{BRIEF, LONG, Rig, TEXT};

const UNKNOWN: &str = "a module matches no known file";
const DIFFERS: &str = "(dummy: its code or constants differ from its file's)";
/// What the module's first constant points to, in the kernel.
const POINTEE: u64 = 0x40;

/// The module `dummy`, as its file has it: code that is all zero, and one constant.
struct File(Layout);

impl Loaded for File {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn others(&self) -> impl Iterator<Item = &Layout> {
        [].iter()
    }

    fn kernel(&self) -> Span {
        Span::new(0xFFFF_8000_0000_0000, SIZE)
    }

    fn read(&self, offset: u32, bytes: &mut [u8]) -> Option<()> {
        bytes.fill(0);
        if offset == CONSTANTS {
            bytes.copy_from_slice((self.kernel().start + POINTEE).as_bytes());
        }
        Some(())
    }
}

fn catalogue() -> Vec<u8> {
    let mut entry = Entry {
        name: name_id(b"dummy"),
        code_size: 64,
        constants_size: 8,
        ..Entry::new_zeroed()
    };
    let record = Record {
        entry: &entry,
        exceptions: &[],
        originals: &[],
        places: &[],
    };
    let label = Site {
        offset: 4,
        rule: BRANCH,
    };
    let file = File(Layout::new_zeroed());
    entry.digest = Digester::new(&file, record)
        .digest(&[label], &mut [])
        .unwrap();
    let counts = Counts {
        entries: 1,
        ..Counts::new_zeroed()
    };
    [counts.as_bytes(), entry.as_bytes()].concat()
}

/// A kernel that has just loaded a module, which no sweep has seen.
struct Loading {
    rig: Rig,
    module: u64,
    code: u64,
    constants: u64,
}

fn loading(name: &[u8; 8]) -> Loading {
    let mut header = Header {
        checks: header().checks | Check::ModuleFiles.bit(),
        ..header()
    };
    header.permissions[Feature::Kprobes as usize] = Permission::Allow as u8;
    let mut rig = Rig::new(header, &SITES, &[]);
    let catalogue = catalogue();
    let units = catalogue.as_chunks().0.iter();
    rig.settings
        .extend(units.map(|&unit| u64::from_le_bytes(unit)));
    let rig = rig.trusting();
    let code = rig.kernel.add_code(allocator(Feature::Modules));
    let module = rig.kernel.load_module(name, code);
    let constants = rig.kernel.add_region(module, 0, 1, CODE | DATA);
    rig.kernel.write(constants, TEXT + POINTEE);
    Loading {
        rig,
        module,
        code,
        constants,
    }
}

const DUMMY: &[u8; 8] = b"dummy\0\0\0";

#[test]
fn a_module_in_no_file_is_a_finding_in_any_state_and_in_every_sweep() {
    for state in 0..3 {
        let Loading {
            mut rig, module, ..
        } = loading(b"other\0\0\0");
        rig.kernel.write(module + header().modules.state, state);
        for _ in 0..2 {
            rig.says_after(1, "(other: the boot image knows no module of that name)");
        }
    }
}

#[test]
fn a_change_before_the_first_sweep_is_a_finding_in_every_sweep() {
    let changes: [fn(&Loading); 3] = [
        |it| it.rig.kernel.patch(it.code + 8, 1),
        |it| it.rig.kernel.write(it.constants, TEXT + POINTEE + 8),
        |it| it.rig.kernel.write(it.constants + 0x800, 1),
    ];
    for change in changes {
        let mut loading = loading(DUMMY);
        change(&loading);
        for _ in 0..2 {
            loading.rig.says_after(1, DIFFERS);
        }
    }
}

#[test]
fn a_changed_module_gains_only_time_by_never_finishing_its_start() {
    let Loading {
        mut rig,
        module,
        code,
        ..
    } = loading(DUMMY);
    rig.kernel.write(module + header().modules.state, 1);
    assert_eq!(rig.sweeps(LONG), "");
    rig.kernel.patch(code + 8, 1);
    rig.says_after(LONG, DIFFERS);
}

#[test]
fn init_code_cannot_stay_for_ever() {
    let Loading {
        mut rig, module, ..
    } = loading(DUMMY);
    let fields = header().modules;
    let init = rig.kernel.add_code(allocator(Feature::Modules));
    rig.kernel.write(module + fields.state, 1);
    rig.kernel.write(module + fields.init_text.base, init);
    rig.kernel.write(module + fields.init_text.size, 16);
    assert_eq!(rig.sweeps(LONG), "");
    rig.kernel.now.update(|now| now + Duration::from_secs(600));
    rig.says_after(1, "(dummy: it has kept its init code for ten minutes)");
}

#[test]
fn a_later_change_to_a_constant_is_found_at_its_address() {
    let Loading {
        mut rig,
        code,
        constants,
        ..
    } = loading(DUMMY);
    rig.kernel.patch(code + 4, BRANCH);
    assert_eq!(rig.sweeps(LONG), "");
    rig.kernel.write(constants + 0x10, 0x100);
    let address = constants + 0x11;
    let detail = "(dummy, constant 0x10: expected 0x0, found 0x100)";
    rig.says_after(
        1,
        &format!("read-only data changed, address {address:#x} {detail}"),
    );
}

#[test]
fn what_a_module_writes_while_it_starts_is_frozen_once_linux_has_sealed_it() {
    let Loading {
        mut rig, module, ..
    } = loading(DUMMY);
    let sealed = rig.kernel.add_region(module, 1, 1, DATA);
    for value in 1..4 {
        rig.kernel.write(sealed, value);
        assert_eq!(rig.sweeps(1), "");
    }
    rig.kernel.entry(sealed).fetch_or(CODE, Relaxed);
    assert_eq!(rig.sweeps(1), "");
    rig.kernel.write(sealed, 4);
    rig.says_after(1, "(dummy, sealed data 0x0: expected 0x3, found 0x4)");
}

#[test]
fn a_kprobe_puts_off_the_comparison_but_not_for_ever() {
    let Loading { mut rig, code, .. } = loading(DUMMY);
    rig.kernel.patch(code + 8, KPROBE);
    rig.says_after(LONG, "(dummy: a kprobe keeps it from being compared");
    rig.kernel.patch(code + 8, 0);
    assert_eq!(rig.sweeps(1), "");
    rig.kernel.patch(code + 8, KPROBE);
    assert_eq!(rig.sweeps(LONG), "");
}

#[test]
fn a_module_that_is_too_large_to_copy_is_still_held_to_its_file() {
    let Loading {
        mut rig,
        module,
        code,
        ..
    } = loading(DUMMY);
    let constants = rig.kernel.add_region(module, 0, 200, CODE | DATA);
    rig.kernel.write(constants, TEXT + POINTEE);
    rig.says_after(1, "notice: the monitor has no room to copy module dummy");
    assert_eq!(rig.sweeps(BRIEF), "");
    rig.kernel.patch(code + 4, BRANCH + 1);
    rig.says_after(1, "module code changed");
    rig.kernel.patch(code + 4, BRANCH);
    rig.kernel.write(constants, TEXT);
    rig.says_after(BRIEF, DIFFERS);
}

#[test]
fn a_module_that_cannot_be_checked_at_all_is_a_finding() {
    let Loading {
        mut rig, module, ..
    } = loading(DUMMY);
    let sealed = header().modules.data[1];
    rig.kernel.write(module + sealed.size, 1000 * PAGE);
    rig.says_after(1, "(dummy: the monitor has too little memory to check it)");
    rig.says_after(1, UNKNOWN);
}
