//! The payload against a model, for what a real kernel cannot be made to do on cue: races, long
//! waits and corrupt structures.

mod evasion;
mod files;
mod kernel;
mod lsm_hooks;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bartizan_abi::integrity::{Feature, Header, KPROBE, ModuleName, NOP, Permission, Site};
use bartizan_kernel_integrity::KernelIntegrity;
use bartizan_payload::{ControlRegisters, PAGE, Payload, Source, Span};
use zerocopy::IntoBytes;

use crate::kernel::*;

const TEXT: u64 = 0xFFFF_A000_0021_0000;
/// Sweeps, a second apart, that outlast the two kinds of suspicion.
const BRIEF: usize = 3;
const LONG: usize = 31;

/// Starts the payload afresh for every job, so that only the workspace carries anything over.
struct Rig {
    kernel: Kernel,
    settings: Vec<u64>,
    workspace: Vec<u64>,
}

impl Rig {
    fn new(mut header: Header, sites: &[Site], expected: &[ModuleName]) -> Self {
        header.expected_modules = expected.len() as u64;
        let bytes = [header.as_bytes(), sites.as_bytes(), expected.as_bytes()].concat();
        let mut settings = vec![0; bytes.len() / 8];
        settings.as_mut_bytes().copy_from_slice(&bytes);
        let size = SIZE + bartizan_abi::integrity::WORKING_MEMORY;
        let kernel = Kernel::new(TEXT);
        let workspace = vec![0; size as usize / 8];
        Self {
            kernel,
            settings,
            workspace,
        }
    }

    fn watching() -> Self {
        Self::new(header(), &SITES, &[]).trusting()
    }

    fn permitting(feature: Feature, permission: Permission, expected: &[ModuleName]) -> Self {
        let mut header = header();
        header.permissions[feature as usize] = permission as u8;
        Self::new(header, &SITES, expected)
    }

    fn payload(&mut self) -> Option<(KernelIntegrity<'_>, &Kernel)> {
        let payload = KernelIntegrity::new(self.settings.as_bytes(), &mut self.workspace)?;
        Some((payload, &self.kernel))
    }

    fn trusting(mut self) -> Self {
        let (mut payload, kernel) = self.payload().unwrap();
        payload.take_reference(kernel).unwrap();
        self
    }

    /// What is said in that many sweeps.
    fn sweeps(&mut self, count: usize) -> String {
        for _ in 0..count {
            let (mut payload, kernel) = self.payload().unwrap();
            kernel.now.update(|now| now + Duration::from_secs(1));
            payload.check(kernel).unwrap();
        }
        self.kernel.said.take().join("\n")
    }

    /// Checks that nothing is said until the last of `count` sweeps, and then one thing.
    #[track_caller]
    fn says_after(&mut self, count: usize, text: &str) {
        assert_eq!(self.sweeps(count - 1), "");
        let said = self.sweeps(1);
        assert!(said.contains(text) && !said.contains(")\n"), "{said:?}");
    }

    /// Loads a module, and returns its structure and its code.
    fn module(&mut self) -> (u64, u64) {
        let code = self.kernel.add_code(allocator(Feature::Modules));
        (self.kernel.load_module(b"dummy\0\0\0", code), code)
    }
}

#[test]
fn a_bit_flipped_in_any_byte_is_reported_with_that_bytes_address() {
    let mut rig = Rig::new(
        Header {
            checks: 0,
            ..header()
        },
        &SITES,
        &[],
    )
    .trusting();
    for address in START..START + SIZE {
        let source =
            [Source::KERNEL_CODE, Source::KERNEL_DATA][((address - START) / PAGE) as usize];
        let bit = 1 << (address % 8 * 8 + address / 8 % 8);
        rig.kernel.unit(address).fetch_xor(bit, Relaxed);
        rig.says_after(1, &format!("{source}, address {address:#x} "));
        rig.kernel.unit(address).fetch_xor(bit, Relaxed);
    }
    rig.kernel.unit(START - 8).store(1, Relaxed);
    assert_eq!(rig.sweeps(1), "");
}

#[test]
fn jump_labels_flip_freely_and_hide_no_other_change() {
    let mut rig = Rig::watching();
    for word in [BRANCH, NOP, BRANCH] {
        for site in SITES {
            rig.kernel.patch(TEXT + u64::from(site.offset), word);
            assert_eq!(rig.sweeps(1), "");
        }
    }
    rig.kernel.patch(TEXT + 0x104, BRANCH + 1);
    for _ in 0..3 {
        rig.says_after(1, "(_stext+0x104: expected 0x14000008, found 0x14000009)");
    }
}

#[test]
fn there_is_no_reference_of_a_kernel_whose_sites_are_wrong() {
    let mut rig = Rig::new(header(), &SITES, &[]);
    rig.kernel.patch(TEXT + 0x100, 0);
    let (mut payload, kernel) = rig.payload().unwrap();
    assert_eq!(
        payload.take_reference(kernel).unwrap_err().source,
        Source::KERNEL_CODE
    );
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let [a, b, c] = SITES;
    let sound = header();
    let watching = |start, size| Header {
        watched: Span::new(start, size),
        ..sound
    };
    for (header, sites) in [
        (
            Header {
                version: 1,
                ..sound
            },
            SITES,
        ),
        (Header { sites: 4, ..sound }, SITES),
        (watching(START + 8, SIZE), SITES),
        (watching(START, 1 << 30), SITES),
        (watching(0u64.wrapping_sub(PAGE), SIZE), SITES),
        (sound, [b, a, c]),
        (
            sound,
            [
                a,
                b,
                Site {
                    offset: PAGE as u32,
                    ..c
                },
            ],
        ),
    ] {
        assert!(Rig::new(header, &sites, &[]).payload().is_none());
    }
}

#[test]
fn each_of_twenty_boots_has_its_own_slide() {
    let mut rig = Rig::watching();
    for boot in 1..=20u64 {
        let text = 0xFFFF_8000_1021_0000 + (boot.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 39 << 21);
        rig.kernel = Kernel::new(text);
        rig = rig.trusting();
        assert_eq!(rig.sweeps(BRIEF), "");
        rig.kernel.entry(text + PAGE).store(0, Relaxed);
        rig.says_after(1, &format!("mapping changed, address {:#x} ", text + PAGE));
    }
}

#[test]
fn a_reported_feature_is_noticed_once_for_each_spell_of_use() {
    let mut rig = Rig::permitting(Feature::Kprobes, Permission::Report, &[]).trusting();
    let word = rig.kernel.get(TEXT + 8) as u32;
    for _ in 0..2 {
        rig.kernel.patch(TEXT + 8, KPROBE);
        rig.says_after(1, "notice: a kprobe is in use (_stext+0x8:");
        assert_eq!(rig.sweeps(2), "");
        rig.kernel.patch(TEXT + 8, word);
        assert_eq!(rig.sweeps(1), "");
    }
}

#[test]
fn what_a_kprobe_covered_when_a_module_was_first_seen_is_learnt_once() {
    let mut rig = Rig::permitting(Feature::Kprobes, Permission::Allow, &[]).trusting();
    let (_, code) = rig.module();
    for (address, word) in [
        (code, KPROBE),
        (code, 7),
        (code + 4, BRANCH),
        (code, KPROBE),
    ] {
        rig.kernel.patch(address, word);
        assert_eq!(rig.sweeps(1), "");
    }
    rig.kernel.patch(code, 8);
    rig.says_after(1, "(dummy+0x0: expected 0x7, found 0x8)");
}

#[test]
fn a_module_may_give_way_to_another_at_any_point_in_a_sweep() {
    fn replace(kernel: &Kernel) {
        let layout = header().modules;
        let code = kernel.get(kernel.get(TEXT + layout.head) + layout.text.base);
        kernel.unload_module();
        kernel.write(code + 8, kernel.get(code + 8) + 1);
        kernel.load_module(b"other\0\0\0", code);
    }
    let mut rig = Rig::watching();
    let (_, code) = rig.module();
    rig.kernel.reads.set(0);
    rig.sweeps(1);
    let length = rig.kernel.reads.take();
    for point in 0..length {
        // The first sweep has the module to compare, and the second has it to copy.
        for _ in 0..2 {
            rig.kernel.reads.set(0);
            rig.kernel.meanwhile.set(Some((point, replace)));
            assert_eq!(rig.sweeps(1), "", "at read {point}");
        }
        rig.kernel.meanwhile.set(None);
        assert_eq!(rig.sweeps(1), "");
    }
    rig.kernel.patch(code, 1);
    rig.says_after(1, "module code changed");
}

#[test]
fn a_running_module_that_leaves_any_record_is_hidden() {
    let layout = header().modules;
    for (list, tree, sysfs, missing) in [
        (true, false, false, "the list)"),
        (false, true, false, "the tree)"),
        (false, false, true, "sysfs)"),
        (true, true, false, "the list and the tree)"),
    ] {
        let mut rig = Rig::watching();
        let (module, _) = rig.module();
        assert_eq!(rig.sweeps(1), "");
        list.then(|| rig.kernel.unlink(module));
        tree.then(|| rig.kernel.set_tree(0));
        sysfs.then(|| rig.kernel.write(module + layout.sysfs_node, 0));
        rig.says_after(
            BRIEF,
            &format!("(dummy is running, but is not in {missing}"),
        );
    }
}

#[test]
fn code_that_a_module_leaves_behind_has_a_long_time_to_go() {
    let mut rig = Rig::watching();
    let (_, code) = rig.module();
    for _ in 0..2 {
        rig.kernel.unload_module();
        assert_eq!(rig.sweeps(LONG - 1), "");
        rig.kernel.load_module(b"dummy\0\0\0", code);
    }
    rig.kernel.unload_module();
    rig.says_after(LONG, "is no listed module's code");
}

#[test]
fn an_expected_module_is_let_in_once() {
    let mut name = [0; _];
    name[..5].copy_from_slice(b"dummy");
    let mut rig = Rig::permitting(Feature::Modules, Permission::Forbid, &[name]).trusting();
    let (_, code) = rig.module();
    assert_eq!(rig.sweeps(BRIEF), "");
    rig.kernel.unload_module();
    rig.kernel.load_module(b"dummy\0\0\0", code);
    rig.says_after(1, "a module was loaded");
}

#[test]
fn without_files_a_module_that_is_too_large_to_copy_is_a_finding() {
    let mut rig = Rig::watching();
    let (module, _) = rig.module();
    rig.kernel
        .write(module + header().modules.text.size, 1 << 20);
    for _ in 0..2 {
        rig.says_after(1, "(dummy: the monitor has too little memory to check it)");
    }
}

#[test]
fn executable_memory_needs_an_owner() {
    let mut rig = Rig::watching();
    rig.kernel.add_code(allocator(Feature::Bpf));
    assert_eq!(rig.sweeps(LONG), "");
    let code = rig.kernel.add_code(0x400);
    rig.says_after(BRIEF, "was allocated by _stext+0x400");
    rig.kernel.entry(code).store(0, Relaxed);
    rig.kernel
        .map(TEXT + (1 << 30), rig.kernel.new_page() | CODE);
    rig.says_after(LONG, "is in no allocation");
}

#[test]
fn what_bpf_compiled_while_booting_is_not_its_use_until_it_changes() {
    let rig = Rig::permitting(Feature::Bpf, Permission::Forbid, &[]);
    let code = rig.kernel.add_code(allocator(Feature::Bpf));
    let mut rig = rig.trusting();
    assert_eq!(rig.sweeps(BRIEF), "");
    rig.kernel.patch(code + 64, 1);
    rig.says_after(1, "BPF is in use");
}

#[test]
fn an_address_that_leads_elsewhere_or_allows_writes_is_a_finding() {
    let mut rig = Rig::watching();
    let elsewhere = rig.kernel.new_page();
    rig.kernel.map(TEXT, elsewhere | CODE);
    rig.says_after(
        1,
        &format!("expected page {START:#x}, found {elsewhere:#x})"),
    );
    rig.kernel.map(TEXT, START);
    rig.says_after(1, "expected read-only, found writable");
}

#[test]
fn one_wrong_sample_of_a_register_is_a_finding_but_a_new_asid_is_not() {
    type Change = fn(&mut ControlRegisters);
    let mut rig = Rig::watching();
    let usual = rig.kernel.registers.get();
    let changes: [(&str, Change); 5] = [
        ("VBAR_EL1", |it| it.vbar -= 0x800),
        ("TTBR1_EL1", |it| it.ttbr1 += PAGE),
        ("TCR_EL1", |it| it.tcr ^= 1 << 16),
        ("SCTLR_EL1", |it| it.sctlr ^= 1 << 2),
        ("MAIR_EL1", |it| it.mair ^= 1),
    ];
    for (name, change) in changes {
        let mut sample = ControlRegisters {
            ttbr1: usual.ttbr1 | 7 << 48,
            ..usual
        };
        change(&mut sample);
        rig.kernel.registers.set(sample);
        rig.says_after(1, &format!("({name} of core 1: expected"));
    }
}

#[test]
fn a_core_has_a_long_time_to_start() {
    let mut rig = Rig::watching();
    let running = rig.kernel.registers.take();
    assert_eq!(rig.sweeps(LONG - 1), "");
    rig.kernel.registers.set(running);
    assert_eq!(rig.sweeps(1), "");
    rig.kernel.registers.set(ControlRegisters {
        sctlr: 0,
        ..running
    });
    rig.says_after(LONG, "core 1 runs outside the kernel");
}

#[test]
fn a_process_is_hidden_only_if_it_stays_half_removed() {
    let mut rig = Rig::watching();
    rig.kernel.fork(1);
    for id in 2..20 {
        let task = rig.kernel.fork(id);
        rig.kernel.write(rig.kernel.slot(id), 0);
        assert_eq!(rig.sweeps(BRIEF - 1), "");
        rig.kernel.unlink(task);
    }
    rig.kernel.unlink(rig.kernel.fork(20));
    rig.says_after(BRIEF, "(process 20, sh\n, is not in the task list)");
    rig.kernel.fork(21);
    (20..=21).for_each(|id| rig.kernel.write(rig.kernel.slot(id), 0));
    rig.says_after(BRIEF, "(process 21, sh\n, is not in the table of IDs)");
}

#[test]
fn lists_without_an_end_are_findings() {
    let mut rig = Rig::watching();
    let (module, _) = rig.module();
    rig.kernel.write(module, module);
    rig.says_after(BRIEF, "modules is broken or endless");

    let mut rig = Rig::watching();
    rig.kernel.write(rig.kernel.fork(1), 0xDEAD_0000_0000_0100);
    rig.says_after(LONG, "the task list is broken or endless");
}

#[test]
fn no_corruption_crashes_a_sweep_or_keeps_it_from_ending() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let mut rig = Rig::watching();
        rig.module();
        (1..4).for_each(|id| _ = rig.kernel.fork(id));
        let units = (START + SIZE..RAM.end())
            .step_by(8)
            .map(|at| rig.kernel.unit(at));
        let used = Vec::from_iter(units.filter(|unit| unit.load(Relaxed) != 0));
        for _ in 0..random.usize(1..4) {
            let other = random.choice(&used).unwrap().load(Relaxed);
            let values = [
                other,
                other ^ 1 << random.u32(..64),
                u64::MAX,
                !7,
                random.u64(..),
            ];
            random
                .choice(&used)
                .unwrap()
                .store(random.choice(values).unwrap(), Relaxed);
        }
        rig.sweeps(2);
        assert!(rig.kernel.reads.get() < 50_000_000);
    }
}
