//! The hypervisor's own start, and the protection of its own memory.

use anyhow::{Context, ensure};
use bartizan_abi::image::{Header, PAGE};
use bartizan_harness::{Boot, Machine, Result, binary};
use object::{Object, ObjectSymbol};
use zerocopy::FromBytes;

use crate::rig::{Rig, domain, number_after};

/// The core that no domain has, which is always at EL2.
const SPARE_CORE: u32 = 1;
/// Its first instruction stores to the stack.
const INTERRUPT_VECTOR: u64 = 0x480;
const STACK_SIZE: u64 = 32 << 10;
const STACKS: u64 = 8;

fn system() -> Result<Boot> {
    Ok(Boot::new(&format!(
        "cores = 2\n{}",
        domain("subject", &[0], "", "devices = ['pci']")?
    )))
}

fn is_refused(machine: &mut Machine, reason: &str) -> Result<()> {
    let line = machine.wait_for("[hv] cannot start")?;
    ensure!(line.contains(reason), "{line}");
    ensure!(!machine.console().contains("started"));
    Ok(())
}

#[test]
fn a_board_that_lacks_something_is_told_what() -> Result<()> {
    for (arguments, reason) in [
        (["-m", "512M"], "subject needs RAM from 0x7"),
        (["-smp", "1"], "core 1 does not answer"),
        (["-machine", "dtb-randomness=off"], "random seed"),
        (["-machine", "iommu=none"], "subject needs an SMMU"),
        (["-machine", "virt-9.1"], "no coherent AArch64 stage 2"),
        (["-machine", "virtualization=off"], "did not enter at EL2"),
    ] {
        is_refused(&mut system()?.qemu(arguments).start()?, reason)?;
    }
    Ok(())
}

#[test]
fn a_linux_with_16k_pages_gets_a_cpu_that_has_them_or_is_told_that_it_has_not() -> Result<()> {
    // An `Image` that only branches to itself. Bits 1 and 2 of its flags give the size.
    let header = [0x1400_0000, 0, 0x1000, 2 << 1, 0, 0, 0].map(u64::to_le_bytes);
    let image = [header.as_flattened(), b"ARM\x64\0\0\0\0Linux version 6"].concat();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, image)?;
    let text = format!(
        "[domain.linux]\nkernel = {:?}\ninitramfs = false\nmemory = '4MiB'\ncores = [0]",
        file.path()
    );
    Boot::new(&text).start()?.wait_for("[hv] linux started")?;
    let reason = "linux needs a CPU with pages of 16KiB";
    is_refused(&mut Boot::new(&text).cpu("cortex-a72").start()?, reason)
}

#[test]
fn an_image_that_was_not_loaded_whole_does_not_start() -> Result<()> {
    let mut machine = system()?.qemu(["-S"]).start()?;
    let end = machine.image().span().end();
    machine.write_memory(end - 8, &[0; 8])?;
    is_refused(&mut machine, "incomplete")
}

/// Sends a core at EL2 to that vector, sets one register, and returns the panic's syndrome and
/// address.
fn panic_after(register: &str, value: impl FnOnce(&Header) -> u64) -> Result<(u64, u64)> {
    let mut rig = Rig::start(system()?)?;
    rig.reply()?;
    let machine = &mut rig.machine;
    let header = Header::read_from_prefix(machine.image().bytes());
    let value = value(&header.ok().context("no header")?.0);
    let mut paused = machine.pause()?;
    let vectors = paused.register(SPARE_CORE, "VBAR_EL2")?;
    paused.set_register(SPARE_CORE, "pc", vectors + INTERRUPT_VECTOR)?;
    paused.set_register(SPARE_CORE, register, value)?;
    drop(paused);
    ensure!(machine.wait_for_exit().is_err(), "it did not panic");

    let console = machine.console();
    Ok((
        number_after(console, "exception at EL2: syndrome 0x")?,
        number_after(console, ", address 0x")?,
    ))
}

/// The lowest byte of the spare core's stack, guard page included.
fn stack(header: &Header) -> u64 {
    header.address + header.footprint - (STACKS - u64::from(SPARE_CORE)) * STACK_SIZE
}

#[test]
fn el2_cannot_execute_its_stack() -> Result<()> {
    const FETCH_WITHOUT_PERMISSION: u64 = 0x8600_000F;
    let (syndrome, _) = panic_after("pc", |header| stack(header) + PAGE)?;
    assert_eq!(syndrome, FETCH_WITHOUT_PERMISSION);
    Ok(())
}

#[test]
fn el2_cannot_write_its_code() -> Result<()> {
    const WRITE_WITHOUT_PERMISSION: u64 = 0x9600_004F;
    let (syndrome, _) = panic_after("sp", |header| header.address + 4 * PAGE)?;
    assert_eq!(syndrome, WRITE_WITHOUT_PERMISSION);
    Ok(())
}

#[test]
fn a_full_stack_stops_at_its_guard_page() -> Result<()> {
    const WRITE_TO_NOTHING: u64 = 0x9600_0047;
    let mut guard = 0;
    let (syndrome, address) = panic_after("sp", |header| {
        guard = stack(header);
        guard + PAGE / 2
    })?;
    assert_eq!(syndrome, WRITE_TO_NOTHING);
    assert_eq!(address / PAGE, guard / PAGE);
    Ok(())
}

#[test]
fn a_panic_gives_every_register_and_a_backtrace_that_the_symbols_explain() -> Result<()> {
    const NOWHERE: u64 = 0x1000;
    let mut rig = Rig::start(system()?)?;
    rig.reply()?;
    let machine = &mut rig.machine;
    let mut paused = machine.pause()?;
    let sp = paused.register(SPARE_CORE, "sp")?;
    for number in 0..31 {
        paused.set_register(SPARE_CORE, &format!("x{number}"), 0xA00 + number)?;
    }
    paused.set_register(SPARE_CORE, "pc", NOWHERE)?;
    drop(paused);

    let report = machine.last_words()?;
    assert!(
        report.contains("at hypervisor/src/arch/crash.rs:"),
        "{report}"
    );
    assert!(report.contains("[hv] core 1, esr 0x86"), "{report}");
    for number in 0..31 {
        assert!(report.contains(&format!("x{number:<2} {:016x}", 0xA00 + number)));
    }
    assert!(report.contains(&format!("sp  {sp:016x}")), "{report}");

    let elf = std::fs::read(binary("bartizan-qemu-virt", "qemu-virt-gicv2")?)?;
    let elf = object::File::parse(&*elf)?;
    let function = |place: &str| {
        let at = number_after(place, "0x").ok()?;
        let mut symbols = elf.symbols();
        let holder = symbols.find(|it| (it.address()..it.address() + it.size()).contains(&at));
        holder?.name().ok()
    };
    let (_, places) = report
        .split_once("backtrace: 0x1000 ")
        .context("no backtrace")?;
    let functions = Vec::from_iter(places.split_whitespace().map(function));
    assert!(
        functions.contains(&Some("bartizan_other_core")),
        "{functions:?}"
    );
    Ok(())
}

#[test]
fn two_cores_that_fail_at_once_give_one_whole_report() -> Result<()> {
    const EL2_MASKED: u64 = 0x3C9;
    let busy = |name, core| domain(name, &[core], "echo busy; paging churn", "");
    let mut machine = Boot::new(&(busy("one", 1)? + &busy("two", 2)?)).start()?;
    machine.wait_for("[one] busy")?;
    machine.wait_for("[two] busy")?;
    let mut paused = machine.pause()?;
    for core in [1, 2] {
        paused.set_register(core, "cpsr", EL2_MASKED)?;
        paused.set_register(core, "x20", 0xC0 + u64::from(core))?;
        paused.set_register(core, "pc", 0x1000 * u64::from(core))?;
    }
    drop(paused);
    let report = machine.last_words()?;
    let core = number_after(&report, "[hv] core ")?;
    assert_eq!(number_after(&report, "backtrace: 0x")?, 0x1000 * core);
    assert!(
        report.contains(&format!("x20 {:016x}", 0xC0 + core)),
        "{report}"
    );
    assert_eq!(report.matches("[hv] panic").count(), 1, "{report}");
    Ok(())
}
