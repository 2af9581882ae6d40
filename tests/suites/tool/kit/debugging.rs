//! `bartizan run --gdb=DOMAIN`, with a real gdb.

use bartizan_harness::Result;

use super::desk::Desk;

/// Both run one program, which is linked where the hypervisor is.
const TWINS: &str = "
    [domain.twin]
    kernel = 'rtos.kit/guest.elf'
    memory = '4MiB'
    cores = [0]
    cmdline = 'twin'
    [domain.rtos]
    kernel = 'rtos.kit/guest.elf'
    memory = '4MiB'
    cores = [2]
    paging = { local = '128KiB', mode = 'hashed' }
";

#[test]
fn gdb_stops_only_in_its_domain_and_steps_over_the_hypervisor() -> Result<()> {
    let desk = Desk::new("qemu-virt", 2)?;
    // A kit links at a `load_address`, which the ELF file then has no need of.
    desk.write_system(&format!("{TWINS}load_address = 0x4020_0000"))?;
    desk.build("rtos", None)?;
    desk.write_system(TWINS)?;

    let mut run = desk.run(&["--gdb=rtos"])?;
    run.expect("`rtos` runs unpaged")?;
    run.expect("_start () at start.S")?;
    // Stepping through a line of output takes several traps.
    let stop = r#"printf "stop: level %d, domain %d\n", $cpsr >> 2 & 3, $VTTBR_EL2 >> 48"#;
    let commands = [
        "break bartizan_print",
        "continue",
        "delete 1",
        "stepi 40",
        "break bartizan_interrupt",
        "continue",
        "continue",
        "continue",
        "delete 2",
        "watch next_tick",
        "continue",
        "continue",
        "info threads",
    ];
    run.send(&String::from_iter(
        commands.map(|command| format!("{command}\n{stop}\n")),
    ))?;
    let output = run.finish()?;
    let in_domain = output.matches("stop: level 1, domain 2\n").count();
    assert_eq!(in_domain, commands.len(), "{output}");
    assert_eq!(
        output.matches("Breakpoint 2, bartizan_interrupt").count(),
        3
    );
    assert_eq!(output.matches("New value").count(), 2, "{output}");
    assert_eq!(output.matches("(CPU#").count(), 1, "{output}");
    Ok(())
}

#[test]
fn a_domain_that_cannot_be_debugged_or_profiled_is_refused_with_the_reason() -> Result<()> {
    let desk = Desk::new("qemu-virt", 2)?;
    desk.write_system(
        "domain.base = { role = 'base', kernel = 'sample:rtos', memory = '4MiB', cores = [0, 1] }
         domain.app = { kernel = 'sample:sandbox', memory = '1MiB' }",
    )?;
    for (flag, reason) in [
        ("--gdb=app", "give it `cores`"),
        ("--gdb=ap", "no domain called `ap`"),
        ("--profile=base", "could not be paged"),
        ("--profile=app", "could not be paged"),
    ] {
        let refusal = desk.tool(&["run", flag]).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    Ok(())
}
