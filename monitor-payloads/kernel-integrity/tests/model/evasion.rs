//! A kernel that changes its records so as to keep a check from concluding.

use std::sync::atomic::Ordering::Relaxed;

use bartizan_abi::integrity::{Feature, Permission};

use crate::kernel::*;
use crate::{BRIEF, LONG, Rig, TEXT};

#[test]
fn a_module_that_claims_to_be_unformed_owns_no_code() {
    let mut rig = Rig::watching();
    let (module, _) = rig.module();
    assert_eq!(rig.sweeps(1), "");
    rig.kernel.write(module + header().modules.state, 3);
    rig.says_after(LONG, "is no listed module's code");
}

#[test]
fn a_module_that_never_finishes_starting_is_loaded_even_if_it_leaves_sysfs() {
    let mut rig = Rig::permitting(Feature::Modules, Permission::Forbid, &[]).trusting();
    let (module, _) = rig.module();
    let layout = header().modules;
    rig.kernel.write(module + layout.state, 1);
    rig.kernel.write(module + layout.sysfs_node, 0);
    rig.says_after(1, "(dummy, starting)");
}

#[test]
fn a_running_module_cannot_claim_further_code_as_its_init() {
    let mut rig = Rig::watching();
    let (module, _) = rig.module();
    let init = header().modules.init_text;
    assert_eq!(rig.sweeps(1), "");
    rig.kernel
        .write(module + init.base, rig.kernel.add_code(0x400));
    rig.kernel.write(module + init.size, 16);
    rig.says_after(BRIEF, "was allocated by _stext+0x400");
}

#[test]
fn a_broken_list_is_found_however_it_keeps_changing() {
    let mut rig = Rig::watching();
    let (module, _) = rig.module();
    rig.kernel.write(module, module);
    for _ in 1..LONG {
        rig.kernel.set_tree(0);
        assert_eq!(rig.sweeps(1), "");
    }
    rig.kernel.set_tree(0);
    rig.says_after(1, "the modules cannot be counted");

    let mut rig = Rig::watching();
    let task = rig.kernel.fork(1);
    for sweep in 1..LONG as u64 {
        rig.kernel.write(task, 8 * sweep);
        assert_eq!(rig.sweeps(1), "");
    }
    rig.says_after(1, "the task list is broken or endless");
}

#[test]
fn a_flood_of_suspect_pages_hides_no_process() {
    let mut rig = Rig::watching();
    let page = 0x1000;
    for number in 0..200 {
        let entry = rig.kernel.entry(TEXT + (1 << 30) + 2 * page * number);
        entry.store(START | CODE | 3, Relaxed);
    }
    rig.kernel.unlink(rig.kernel.fork(1));
    rig.says_after(BRIEF, "is not in the task list");
}
