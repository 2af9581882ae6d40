//! What is attached to an LSM hook counts as BPF only if it leads to BPF's memory.

use bartizan_abi::integrity::{LsmHooks, branch};

use crate::*;

const POINTER: u64 = 0x300;
const CALL: u64 = 0x30C;
const TRACER: u64 = 0x600;
/// The stub's `ftrace_ops`, whose second field is `direct_call`.
const OPERATIONS: u64 = TEXT + HEAP + 2 * PAGE;

fn rig(bpf: Permission) -> Rig {
    let rules = [
        (POINTER, Site::POINTER_LOW),
        (POINTER + 4, Site::POINTER_HIGH),
        (CALL, Site::TRACER_CALL),
    ];
    let sites = rules.map(|(offset, rule)| Site {
        offset: offset as u32,
        rule: rule | Site::LSM,
    });
    let mut header = Header {
        sites: 3,
        tracer_pointers: 1,
        tracers: [TRACER as u32; 2],
        lsm_hooks: LsmHooks {
            code: Span::new(CALL, 4),
            direct_call: 8,
        },
        ..header()
    };
    header.permissions[Feature::Bpf as usize] = bpf as u8;
    let rig = Rig::new(header, &sites, &[]);
    rig.kernel.patch(TEXT + CALL, NOP);
    rig
}

fn call(rig: &Rig, target: u64) {
    let word = branch((TEXT + CALL) as i64, target as i64).unwrap();
    rig.kernel.patch(TEXT + CALL, word | 1 << 31);
}

fn call_through_the_tracer(rig: &Rig, target: u64) {
    rig.kernel.write(OPERATIONS + 8, target);
    rig.kernel.write(TEXT + POINTER, OPERATIONS);
    call(rig, TEXT + TRACER);
}

#[test]
fn a_program_is_bpf_by_either_way_of_calling_it() {
    for attach in [call, call_through_the_tracer] {
        for (permission, said) in [
            (Permission::Allow, ""),
            (
                Permission::Forbid,
                "BPF is in use, address 0x6021030c (_stext+0x30c: an LSM program)",
            ),
        ] {
            let rig = rig(permission);
            let trampoline = rig.kernel.add_code(allocator(Feature::Bpf));
            let mut rig = rig.trusting();
            attach(&rig, trampoline);
            assert_eq!(rig.sweeps(LONG + 1), said);
        }
    }
}

#[test]
fn a_hook_that_leads_into_a_module_is_tracing() {
    for attach in [call, call_through_the_tracer] {
        let mut rig = rig(Permission::Allow).trusting();
        let (_, code) = rig.module();
        attach(&rig, code);
        rig.says_after(BRIEF, &format!("it calls {code:#x}, which is not BPF's"));
    }
}

#[test]
fn a_tracer_on_a_hook_is_a_finding_once_it_has_outlasted_a_swap_of_trampolines() {
    let mut rig = rig(Permission::Allow).trusting();
    call_through_the_tracer(&rig, 0);
    rig.says_after(LONG, "function tracing is in use");
}
