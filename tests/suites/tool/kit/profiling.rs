//! `bartizan run --profile`: its lines are pasted in, and QEMU's log shows what the real pager then does.

use std::fs;
use std::path::Path;

use anyhow::Context;
use bartizan_abi::image::Span;
use bartizan_abi::machine::RAM;
use bartizan_harness::{Result, binary};
use bartizan_parts::Sources;
use bartizan_workspace::release;

use super::desk::Desk;

const MEMORY: u64 = 4 << 20;

/// What the pager did, from the guest's first interrupt on.
#[derive(Debug, Default)]
struct Paging {
    /// Pages that were brought in.
    jobs: usize,
    /// Faults, of any kind, that were taken with interrupts masked.
    masked_faults: usize,
}

fn desk(gic: u32) -> Result<Desk> {
    let desk = Desk::new("qemu-virt", gic)?;
    let place = Path::new(release::FIRMWARE).join(release::TRACER);
    desk.ship(&Sources::default().tracer()?, &place)?;
    desk.ship_firmware(&binary(
        "bartizan-pager-worker-crypto",
        "pager-worker-crypto",
    )?)?;
    Ok(desk)
}

fn system(kernel: &str, more: &str) -> String {
    format!("[domain.rtos]\nkernel = '{kernel}'\nmemory = {MEMORY}\ncores = [1]\n{more}\n")
}

/// What follows the console's lines.
fn advice(output: &str) -> Result<&str> {
    Ok(&output[output.find("# Paging profile").context("no profile")?..])
}

/// Runs the system until it prints `end`.
fn run_paged(desk: &Desk, system: &str, end: &str) -> Result<Paging> {
    desk.write_system(system)?;
    desk.run(&["--", "-d", "int", "-D", "exceptions"])?
        .expect(end)?;
    let log = fs::read_to_string(desk.path("exceptions"))?;
    let exceptions = log.split("Taking exception");
    let mut paging = Paging::default();
    for exception in exceptions.skip_while(|it| !it.contains("[Virtual IRQ]")) {
        let field = |name: &str| {
            let digits = exception.split_once(name)?.1.lines().next()?;
            u64::from_str_radix(digits, 16).ok()
        };
        let is_in_ram = |address| Span::new(RAM, MEMORY).contains(Span::new(address, 1));
        if exception.contains("Abort]") && field("FAR 0x").is_some_and(is_in_ram) {
            let is_masked = field("SPSR 0x").is_some_and(|pstate| pstate & 1 << 7 != 0);
            paging.masked_faults += usize::from(is_masked);
        }
        // The worker's HVC at the end of a job.
        paging.jobs += usize::from(field("ESR 0x16/0x") == Some(0x5A00_0001));
    }
    Ok(paging)
}

#[test]
#[ignore = "slow"]
fn the_advice_for_a_c_guest_keeps_its_handler_resident_and_foresees_its_faults() -> Result<()> {
    let desk = desk(2)?;
    let plain = system("rtos.kit/guest.elf", "");
    desk.write_system(&plain)?;
    desk.build("rtos", Some(include_str!("sweeper.c")))?;
    let output = desk.run(&["--profile", "rtos"])?.finish()?;
    let advice = advice(&output)?;
    assert!(
        advice.contains(r#"pin = [".stack", ".text", ".rodata", ".bss", { address"#),
        "{advice}"
    );
    let row = advice.lines().find(|line| line.ends_with("<-"));
    let foreseen = row.and_then(|row| row.split_whitespace().nth(2));
    let foreseen: usize = foreseen.context("no row is marked")?.parse()?;

    let end = "rtos powered off";
    let advised = run_paged(&desk, &format!("{plain}{advice}"), end)?;
    assert_eq!(advised.masked_faults, 0, "{advice}");
    assert!(
        advised.jobs.abs_diff(foreseen) <= 2,
        "{advised:?} after {advice}"
    );

    let least = "paging = { mode = 'sealed', local = '96KiB' }";
    let unadvised = run_paged(&desk, &format!("{plain}{least}"), end)?;
    assert!(
        unadvised.masked_faults > 0 && unadvised.jobs > 2 * foreseen,
        "{unadvised:?}"
    );
    Ok(())
}

#[test]
#[ignore = "slow"]
fn the_advice_for_the_sample_keeps_its_handlers_resident() -> Result<()> {
    let desk = desk(3)?;
    desk.ship_firmware(&binary("bartizan-sample-rtos", "sample-rtos")?)?;
    let paged = |keys: &str| {
        system("sample:rtos", "cmdline = 'report'")
            + "[domain.rtos.paging]\nmode = 'sealed'\n"
            + keys
    };
    let least = paged("local = '96KiB'");
    desk.write_system(&least)?;
    let output = desk.run(&["--profile", "rtos", "--for", "5s"])?.finish()?;
    let advice = advice(&output)?;
    // The background task keeps the history, and waits for nothing but its pages.
    assert!(!advice.contains("address"), "{advice}");

    let end = "periods 300";
    let advised = run_paged(&desk, &paged(advice), end)?;
    assert!(
        advised.jobs > 24 && advised.masked_faults == 0,
        "{advised:?}"
    );
    assert!(run_paged(&desk, &least, end)?.masked_faults > 0);
    Ok(())
}
