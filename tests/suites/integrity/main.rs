//! `kernel-integrity` against Debian's kernels: no alarm while they work, and a finding for each
//! fault. A boot is dear, so each serves for many faults, which the console goes on showing after
//! the first has latched.

mod enforce;
mod faults;
mod guest;
mod module_files;
mod unfamiliar;

use std::fs;

use bartizan_abi::wire::Source;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::workload::{self, HOOKS, LSM, ORDINARY, TRACING};
use bartizan_harness::{Boot, Result};
use bartizan_initramfs::File;

use crate::guest::Guest;

const REPORT_ALL: &str = r#"
    function_tracing = "report"
    kprobes = "report"
    bpf = "report"
    modules = "report"
"#;
const ALLOW_ALL: &str = r#"
    function_tracing = "allow"
    kprobes = "allow"
"#;

/// Each command leaves its feature in use.
fn uses() -> [(Source, &'static str, String); 4] {
    let probe =
        "echo 'p:held __arm64_sys_acct+12' >kprobe_events && echo 1 >events/kprobes/held/enable";
    let tracer = "echo __arm64_sys_swapon >set_ftrace_filter && echo function >current_tracer";
    let filter = "stress-ng -q --temp-path /tmp --seccomp 1 --timeout 600 &";
    [
        (Source::MODULE_LOADED, "(dummy", "modprobe dummy".into()),
        (Source::BPF, "(new code in", format!("({filter})")),
        (Source::KPROBE, "(", format!("cd {TRACING} && {probe}")),
        (
            Source::FUNCTION_TRACING,
            "(",
            format!("cd {TRACING} && {tracer}"),
        ),
    ]
}

#[test]
#[ignore = "slow"]
fn linux_6_1_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut guest = Guest::boot("6.1", REPORT_ALL, |boot| boot)?;
    workload::run(&mut guest, 0, "")?;
    for (source, detail, command) in uses() {
        guest.run(&command)?;
        let notice = format!("notice: {source} {detail}");
        guest.wait_for(&format!("[kernel] {notice}"))?;
        guest.wait_for_proxy(&notice)?;
    }
    guest.run(
        "killall -9 stress-ng; rmmod dummy && echo nop >current_tracer && \
         echo 0 >events/kprobes/held/enable",
    )?;
    workload::run(&mut guest, 2, &format!("{ORDINARY} {HOOKS}"))?;
    faults::inject_all(&mut guest, true)
}

/// Its header is mapped as code, it lists no data, and its graph tracer has a patch of its own. It
/// patches its protected code with stores that the syndrome does not describe.
#[test]
#[ignore = "slow"]
fn the_oldest_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut guest = Guest::boot("5.10", ALLOW_ALL, |boot| boot)?;
    workload::run(&mut guest, 1, &format!("{ORDINARY} {HOOKS}"))?;
    enforce::see_a_patch_land(&mut guest)?;
    faults::inject_all_but_registers(&mut guest, true)?;

    let in_header = guest.header.watched.start + 0x800;
    guest.flip_bit(in_header, 0)?;
    guest.expect_finding(Source::KERNEL_CODE, "(_text+0x800: ")?;
    faults::in_registers(&mut guest)
}

/// With the default permissions, which let an LSM program in and no other hook.
#[test]
#[ignore = "slow"]
fn the_newest_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let disk = tempfile::NamedTempFile::new()?;
    disk.as_file().set_len(1 << 20)?;
    let with_disk = |boot: Boot| boot.options(|options| options.disk = Some(disk.path().into()));
    let mut guest = Guest::boot("stable-backports", "", with_disk)?;
    guest.run("test -b /dev/vda && grep -qw ext4 /proc/filesystems")?;
    hold(&mut guest, "lsm bpf_lsm_file_receive")?;
    workload::run(&mut guest, 1, &format!("{ORDINARY} {LSM}"))?;
    guest.assert_no_other_finding(&[]);
    faults::inject_all_but_registers(&mut guest, true)?;

    faults::in_file_operations(&mut guest)?;
    faults::in_lsm_hook(&mut guest, "bpf_lsm_file_receive")
}

#[test]
#[ignore = "slow"]
fn an_lsm_program_counts_as_bpf_and_a_program_on_any_other_function_as_tracing() -> Result<()> {
    let rules = "bpf = 'report'\nenforce = false";
    let mut guest = Guest::boot("6.12", rules, |boot| boot.interleaved())?;
    hold(&mut guest, "lsm bpf_lsm_file_open")?;
    guest.wait_for("[kernel] notice: BPF is in use")?;
    hold(&mut guest, "fentry __arm64_sys_swapon")?;
    let line = guest.expect_finding(Source::FUNCTION_TRACING, "(__arm64_sys_swapon")?;
    guest.wait_for_proxy(&format!("quarantined: {line}"))?;
    guest.assert_no_other_finding(&[]);
    Ok(())
}

/// Attaches a BPF program for the rest of the boot.
fn hold(guest: &mut Guest, program: &str) -> Result<()> {
    let said = guest.run(&format!("(attach {program} 999999 &) | head -n 1"))?;
    assert_eq!(said, "attached");
    Ok(())
}

/// This CPU has five levels of page tables, and needs no KPTI.
#[test]
fn linux_6_12_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut guest = Guest::boot("6.12", ALLOW_ALL, |boot| boot.gic(3).cpu("max"))?;
    workload::run(&mut guest, 2, &format!("{ORDINARY} {LSM} {HOOKS}"))?;
    assert!(!guest.console().contains("notice"));
    faults::inject_all(&mut guest, false)
}

#[test]
#[ignore = "slow"]
fn a_real_time_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut guest = Guest::boot("6.1-rt", "", |boot| boot)?;
    assert_eq!(guest.run("cat /sys/kernel/realtime")?, "1");
    workload::run(&mut guest, 2, ORDINARY)?;
    faults::inject_all(&mut guest, true)
}

#[test]
fn what_the_system_file_forbids_is_a_finding_and_so_is_kexec() -> Result<()> {
    let rules = r#"
        enforce = false
        bpf = "forbid"
        modules = "forbid"
        expected_modules = ["virtio_pci", "virtio_pci_legacy_dev", "virtio_pci_modern_dev",
            "virtio_net", "net_failover", "failover", "veth"]
    "#;
    let mut files = workload::kexec()?;
    files.push(File::data(
        "/Image",
        fs::read(Kernel::debian("6.1")?.image)?,
    ));
    let mut guest = Guest::boot("6.12", rules, |boot| {
        boot.initramfs(move |initramfs| initramfs.files.extend(files.clone()))
    })?;
    guest.run("modprobe veth")?;
    workload::run(&mut guest, 1, "static_keys")?;
    for (source, detail, command) in uses() {
        guest.run(&command)?;
        let line = guest.expect_finding(source, detail)?;
        if source == Source::MODULE_LOADED {
            guest.wait_for_proxy(&format!("quarantined: {line}"))?;
        }
    }
    guest.assert_no_other_finding(&[Source::BPF, Source::KPROBE, Source::FUNCTION_TRACING]);

    guest.run("killall -9 stress-ng; rmmod veth && modprobe veth")?;
    guest.expect_finding(Source::MODULE_LOADED, "(veth")?;

    guest.launch("kexec --no-checks --load /Image && kexec --exec")?;
    guest
        .expect_finding(Source::CORE_REGISTER, "of core")
        .map(drop)
}
