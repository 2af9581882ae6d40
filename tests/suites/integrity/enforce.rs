//! With `enforce`, Linux's own patches land and no other write by a core does.

use bartizan_abi::wire::Source;
use bartizan_harness::Result;
use bartizan_harness::machine::Trap;
use bartizan_harness::workload::{self, HOOKS, LSM};

use crate::patient::Patient;

#[test]
fn only_legitimate_patches_reach_enforced_code() -> Result<()> {
    let rules = "enforce = true\nfunction_tracing = 'allow'\nkprobes = 'allow'";
    let mut patient = Patient::boot("6.12", rules, |boot| boot)?;
    workload::run(
        &mut patient,
        1,
        &format!("hotplug static_keys tracepoints {LSM} {HOOKS}"),
    )?;
    see_a_patch_land(&mut patient)?;

    // A booting kernel patches itself all over, so the protection has to go and come back.
    patient.launch("reboot")?;
    patient.expect("[hv] linux restarting")?;
    patient.wait_for_shell()?;
    patient.relocate()?;
    patient.assert_no_other_finding(&[]);

    let victim = patient.symbol("__arm64_sys_acct")? + 0x10;
    let before = patient.debugger()?.read(victim)?;
    write_from_a_core(&mut patient, victim, before as u32 ^ 1)?;
    let address = patient.debugger()?.physical(victim)?;
    let line = patient.expect_finding(Source::CODE_WRITE, &format!("{address:#x} (pc 0x"))?;
    patient.wait_for_proxy(&format!("quarantined: {line}"))?;
    assert_eq!(patient.debugger()?.read(victim)?, before);
    let pc = u64::from_str_radix(&line[line.len() - 17..][..16], 16)?;
    let writer = patient.symbol("copy_to_kernel_nofault")?;
    assert!((writer..writer + 0x200).contains(&pc), "{line}");

    // A write that passes no core's stage 2, as DMA does not.
    patient.debugger()?.write(victim, before ^ 1)?;
    patient
        .expect_finding(Source::KERNEL_CODE, &format!("{address:#x} "))
        .map(drop)
}

/// Its patches are stores that the syndrome does not describe.
#[test]
fn the_oldest_linux_patches_enforced_code_too() -> Result<()> {
    let rules = "enforce = true\nfunction_tracing = 'allow'\nkprobes = 'allow'";
    let mut patient = Patient::boot("5.10", rules, |boot| boot.interleaved())?;
    workload::run(&mut patient, 1, &format!("static_keys {HOOKS}"))?;
    see_a_patch_land(&mut patient)?;
    assert!(!patient.console().contains("blocked a write"));
    patient.assert_no_other_finding(&[]);
    Ok(())
}

/// An event shows that a patch has landed, and was not merely passed over in silence.
fn see_a_patch_land(patient: &mut Patient) -> Result<()> {
    let tracing = workload::TRACING;
    patient.run(&format!("cd {tracing}; echo >trace; echo 1 >events/sched/sched_process_fork/enable; (:); grep -q child_pid trace")).map(drop)
}

/// Has an idle core call the kernel's own routine for patching, and then puts it back.
fn write_from_a_core(patient: &mut Patient, address: u64, word: u32) -> Result<()> {
    const CORE: u32 = 1;
    let (idle, unused) = (
        patient.symbol("cpu_do_idle")?,
        patient.symbol("__arm64_sys_swapoff")?,
    );
    let call = [
        ("x0", address),
        ("x1", word.into()),
        ("x30", unused),
        ("pc", patient.symbol("aarch64_insn_write")?),
    ];
    loop {
        let paused = &mut patient.debugger()?.paused;
        if !(idle..idle + 0x40).contains(&paused.register(CORE, "pc")?) {
            continue;
        }
        let mut saved = Vec::new();
        for name in (0..=30)
            .map(|number| format!("x{number}"))
            .chain(["pc".into()])
        {
            saved.push((paused.register(CORE, &name)?, name));
        }
        (call.into_iter()).try_for_each(|(name, value)| paused.set_register(CORE, name, value))?;
        paused.run_until(&[Trap::Execute(unused)])?;
        return (saved.iter())
            .try_for_each(|(value, name)| paused.set_register(CORE, name, *value));
    }
}
