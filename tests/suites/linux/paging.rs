//! Linux beside a paged RTOS, and Linux as a paged domain itself.

use anyhow::Context;
use bartizan_abi::wire::Source;
use bartizan_harness::{Boot, Result};
use bartizan_pack::Board;

use crate::device::{LONG_TIMEOUTS, Setup};

/// The default system, with its RTOS made to report, and with `paging` added to its settings.
fn default_system(paging: &str) -> Result<Boot> {
    let text = Board::find("qemu-virt")?.default_system;
    let text = (text.replace("board = \"qemu-virt\"", ""))
        .replace("\"512MiB\"", "\"256MiB\"")
        .replace("[domain.rtos]", "[domain.rtos]\ncmdline = 'report'")
        .replace(
            "[domain.rtos.paging]",
            &format!("[domain.rtos.paging]\n{paging}"),
        );
    Ok(Boot::new(&text).long_timeouts())
}

#[test]
fn a_page_changed_from_linuxs_shell_stops_the_rtos_and_reaches_the_proxy() -> Result<()> {
    // The RTOS's history starts here. It reads its old pages back in an order of its own.
    const HISTORY: u64 = 0x4000_0000;
    let mut machine = default_system("expose_store = true")?.start()?;
    machine.wait_for_proxy("admitted")?;
    let placement = machine
        .system()
        .layout()
        .domain("rtos")
        .context("no RTOS")?;
    let store = placement.physical(HISTORY).context("no store")?;

    // Whichever pages have been written back by now are the ones to change.
    machine.run("until bartizan-agent paging rtos | grep -q 'write-backs  *[1-9][0-9]'; do usleep 200000; done")?;
    machine.run(&format!(
        "for page in $(seq 0 127); do devmem $(({store} + page * 4096)) 32 0xBAD; done"
    ))?;
    let fault = machine.expect("[hv] fault in rtos on core 0: page changed in the store")?;
    machine.expect("[hv] rtos stopped")?;
    let address = fault.split(", ").find(|part| part.starts_with("address"));
    let expected = format!(
        "quarantined: {}, {}",
        Source::PAGER,
        address.context("no address")?
    );
    assert_eq!(machine.wait_for_proxy("quarantined")?, expected);
    assert!(!machine.console().contains("guest panic"));

    assert_eq!(machine.run("nproc")?, "2");
    let refusal = machine.shell("bartizan-agent paging linux")?;
    assert!(
        refusal.status != 0 && refusal.text.contains("not paged"),
        "{refusal:?}"
    );
    Ok(())
}

/// With `-icount`, time is counted in instructions, so a busy host cannot make a period late.
#[test]
#[ignore = "slow"]
fn the_rtos_keeps_its_period_through_linuxs_reboot_panic_and_quarantine() -> Result<()> {
    let boot = default_system("")?.qemu(["-icount", "shift=0,sleep=off"]);
    let boot = boot.options(|options| options.admin = true);
    // The default system's, so that symbols are looked up in the kernel that runs.
    let setup = Setup {
        kernel: "6.12",
        ..LONG_TIMEOUTS
    };
    let mut machine = setup.start(|_| boot.interleaved())?;
    machine.wait_for_shell()?;
    for command in ["reboot -f", "echo c > /proc/sysrq-trigger"] {
        machine.launch(command)?;
        machine.expect("[hv] linux restarting")?;
        machine.wait_for_shell()?;
        machine.assert_rtos_on_time()?;
    }
    // The panic is news for the operator, and neither it nor the reboot is a finding.
    let panic = "Kernel panic - not syncing: sysrq triggered crash";
    machine.wait_for(&format!("[kernel] boot 2 failed: {panic}"))?;
    machine.wait_for_proxy(&format!("an earlier boot failed: {panic}"))?;
    let (_, report) = machine.operate("bartizan-proxy", "report device")?;
    assert!(report.contains(panic) && report.contains("FAILED BOOTS"));
    assert!(!machine.proxy_log().contains("quarantined"));

    let address = machine.unused_code()?;
    machine.flip_bit(address, 0)?;
    machine.wait_for_proxy("quarantined")?;
    machine.assert_rtos_on_time()?;
    assert_eq!(machine.console().matches("[hv] rtos ").count(), 1);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn debians_kernel_boots_to_a_shell_with_a_quarter_of_its_ram_local() -> Result<()> {
    let system = "[domain.paged]\nkernel = 'debian:6.1'\nmemory = '128MiB'\ncores = [1]\n\
        paging = { local = '32MiB', mode = 'sealed' }";
    let mut machine = Boot::new(system).start()?;
    machine.wait_until("a prompt", |t| {
        t.console().contains("linux# ").then_some(())
    })?;
    machine.send("echo answer $((6 * 7))\n")?;
    machine.expect("answer 42").map(drop)
}
