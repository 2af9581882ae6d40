//! `kernel-integrity` against Debian's kernels: no alarm while they work, and a finding for each
//! fault. A boot is dear, so each serves for many faults, which the console goes on showing after
//! the first has latched.

mod enforce;
mod faults;
mod patient;
mod unfamiliar;

use std::fs;

use bartizan_abi::wire::Source;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::workload::{self, HOOKS, LSM, ORDINARY, TRACING};
use bartizan_harness::{Boot, Result};
use bartizan_initramfs::File;

use crate::patient::Patient;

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
fn linux_6_1_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut patient = Patient::boot("6.1", REPORT_ALL, |boot| boot)?;
    workload::run(&mut patient, 0, "")?;
    for (source, detail, command) in uses() {
        patient.run(&command)?;
        let notice = format!("notice: {source} {detail}");
        patient.wait_for(&format!("[kernel] {notice}"))?;
        patient.wait_for_proxy(&notice)?;
    }
    patient.run(
        "killall -9 stress-ng; rmmod dummy && echo nop >current_tracer && \
         echo 0 >events/kprobes/held/enable",
    )?;
    workload::run(&mut patient, 2, &format!("{ORDINARY} {HOOKS}"))?;
    faults::inject_all(&mut patient, true)
}

/// Its header is mapped as code, it lists no data, and its graph tracer has a patch of its own.
#[test]
fn the_oldest_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut patient = Patient::boot("5.10", ALLOW_ALL, |boot| boot)?;
    workload::run(&mut patient, 1, &format!("{ORDINARY} {HOOKS}"))?;
    faults::inject_all_but_registers(&mut patient, true)?;

    let in_header = patient.header.watched.start + 0x800;
    patient.flip_bit(in_header, 0)?;
    patient.expect_finding(Source::KERNEL_CODE, "(_text+0x800: ")?;
    faults::in_registers(&mut patient)
}

/// With the default permissions, which let an LSM program in and no other hook.
#[test]
fn the_newest_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let disk = tempfile::NamedTempFile::new()?;
    disk.as_file().set_len(1 << 20)?;
    let with_disk = |boot: Boot| boot.options(|options| options.disk = Some(disk.path().into()));
    let mut patient = Patient::boot("stable-backports", "", with_disk)?;
    patient.run("test -b /dev/vda && grep -qw ext4 /proc/filesystems")?;
    hold(&mut patient, "lsm bpf_lsm_file_receive")?;
    workload::run(&mut patient, 1, &format!("{ORDINARY} {LSM}"))?;
    patient.assert_no_other_finding(&[]);
    faults::inject_all_but_registers(&mut patient, true)?;

    faults::in_lsm_hook(&mut patient, "bpf_lsm_file_receive")
}

#[test]
fn an_lsm_program_counts_as_bpf_and_a_program_on_any_other_function_as_tracing() -> Result<()> {
    let rules = "bpf = 'report'";
    let mut patient = Patient::boot("6.12", rules, |boot| boot.interleaved())?;
    hold(&mut patient, "lsm bpf_lsm_file_open")?;
    patient.wait_for("[kernel] notice: BPF is in use")?;
    hold(&mut patient, "fentry __arm64_sys_swapon")?;
    let line = patient.expect_finding(Source::FUNCTION_TRACING, "(__arm64_sys_swapon")?;
    patient.wait_for_proxy(&format!("quarantined: {line}"))?;
    patient.assert_no_other_finding(&[]);
    Ok(())
}

/// Attaches a BPF program for the rest of the boot.
fn hold(patient: &mut Patient, program: &str) -> Result<()> {
    let said = patient.run(&format!("(attach {program} 999999 &) | head -n 1"))?;
    assert_eq!(said, "attached");
    Ok(())
}

/// This CPU has five levels of page tables, and needs no KPTI.
#[test]
fn linux_6_12_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut patient = Patient::boot("6.12", ALLOW_ALL, |boot| boot.gic(3).cpu("max"))?;
    workload::run(&mut patient, 2, &format!("{ORDINARY} {LSM} {HOOKS}"))?;
    assert!(!patient.console().contains("notice"));
    faults::inject_all(&mut patient, false)
}

#[test]
#[ignore = "slow"]
fn a_real_time_linux_works_without_alarm_and_every_fault_is_found() -> Result<()> {
    let mut patient = Patient::boot("6.1-rt", "", |boot| boot)?;
    assert_eq!(patient.run("cat /sys/kernel/realtime")?, "1");
    workload::run(&mut patient, 2, ORDINARY)?;
    faults::inject_all(&mut patient, true)
}

#[test]
fn what_the_system_file_forbids_is_a_finding_and_so_is_kexec() -> Result<()> {
    let rules = r#"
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
    let mut patient = Patient::boot("6.12", rules, |boot| {
        boot.initramfs(move |initramfs| initramfs.files.extend(files.clone()))
    })?;
    patient.run("modprobe veth")?;
    workload::run(&mut patient, 1, "static_keys")?;
    for (source, detail, command) in uses() {
        patient.run(&command)?;
        let line = patient.expect_finding(source, detail)?;
        if source == Source::MODULE_LOADED {
            patient.wait_for_proxy(&format!("quarantined: {line}"))?;
        }
    }
    patient.assert_no_other_finding(&[Source::BPF, Source::KPROBE, Source::FUNCTION_TRACING]);

    patient.run("killall -9 stress-ng; rmmod veth && modprobe veth")?;
    patient.expect_finding(Source::MODULE_LOADED, "(veth")?;

    patient.launch("kexec --no-checks --load /Image && kexec --exec")?;
    patient
        .expect_finding(Source::CORE_REGISTER, "of core")
        .map(drop)
}
