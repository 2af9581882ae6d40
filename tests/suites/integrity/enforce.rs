//! Under `enforce`, which is the default, Linux's own patches land and no other write by a core does.

use bartizan_abi::wire::Source;
use bartizan_harness::Result;
use bartizan_harness::machine::Trap;
use bartizan_harness::workload::{self, HOOKS, LSM};

use crate::guest::Guest;

#[test]
fn only_legitimate_patches_reach_enforced_code() -> Result<()> {
    let rules = "function_tracing = 'allow'\nkprobes = 'allow'";
    let mut guest = Guest::boot("6.12", rules, |boot| boot)?;
    workload::run(
        &mut guest,
        1,
        &format!("hotplug static_keys tracepoints {LSM} {HOOKS}"),
    )?;
    see_a_patch_land(&mut guest)?;

    // A booting kernel patches itself all over, so the protection has to go and come back.
    guest.launch("reboot")?;
    guest.expect("[hv] linux restarting")?;
    guest.wait_for_shell()?;
    guest.relocate()?;
    guest.assert_no_other_finding(&[]);

    let victim = guest.symbol("__arm64_sys_acct")? + 0x10;
    let before = guest.debugger()?.read(victim)?;
    write_from_a_core(&mut guest, victim, before as u32 ^ 1)?;
    let address = guest.debugger()?.physical(victim)?;
    let line = guest.expect_finding(Source::CODE_WRITE, &format!("{address:#x} (pc 0x"))?;
    guest.wait_for_proxy(&format!("quarantined: {line}"))?;
    assert_eq!(guest.debugger()?.read(victim)?, before);
    let pc = u64::from_str_radix(&line[line.len() - 17..][..16], 16)?;
    let writer = guest.symbol("copy_to_kernel_nofault")?;
    assert!((writer..writer + 0x200).contains(&pc), "{line}");

    // A write that passes no core's stage 2, as DMA does not.
    guest.debugger()?.write(victim, before ^ 1)?;
    guest
        .expect_finding(Source::KERNEL_CODE, &format!("{address:#x} "))
        .map(drop)
}

/// An event shows that a patch has landed, and was not merely passed over in silence.
pub fn see_a_patch_land(guest: &mut Guest) -> Result<()> {
    let tracing = workload::TRACING;
    guest.run(&format!("cd {tracing}; echo >trace; echo 1 >events/sched/sched_process_fork/enable; (:); grep -q child_pid trace")).map(drop)
}

/// Has an idle core call the kernel's own routine for patching, and then puts it back.
fn write_from_a_core(guest: &mut Guest, address: u64, word: u32) -> Result<()> {
    const CORE: u32 = 1;
    let idle = guest.symbol("cpu_do_idle")?;
    let unused = guest.symbol("__arm64_sys_swapoff")?;
    let call = [
        ("x0", address),
        ("x1", word.into()),
        ("x30", unused),
        ("pc", guest.symbol("aarch64_insn_write")?),
    ];
    loop {
        let paused = &mut guest.debugger()?.paused;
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
