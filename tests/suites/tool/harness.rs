//! The harness really reaches the machine, and its waits really fail.

use std::time::{Duration, Instant};

use bartizan_harness::{Boot, Machine, Result};

/// Prints whatever appears in `x5`, lowest byte first.
const PRINTER: [u32; 5] = [
    0xd2a1_2002, //       mov  x2, #UART
    0xb400_0005, // idle: cbz  x5, idle
    0xb900_0045, //       str  w5, [x2]
    0xd348_fca5, //       lsr  x5, x5, #8
    0x17ff_fffd, //       b    idle
];
const IDLE: u64 = 4;

fn code() -> Vec<u8> {
    PRINTER.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Boots a printer on each of cores 1 and 2. The second is the base.
fn printers() -> Result<Machine> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, code())?;
    let common = format!("kernel = {:?}\nmemory = \"2MiB\"", file.path());
    Boot::new(&format!(
        "[domain.one]\n{common}\ncores = [1]\n\
         [domain.two]\n{common}\ncores = [2]\nrole = \"base\"\ndevices = []"
    ))
    .start()
}

fn idle_loop(machine: &Machine, core: u32) -> u64 {
    let name = if core == 1 { "one" } else { "two" };
    machine.system().layout().domain(name).unwrap().ram[0].guest + IDLE
}

fn print(machine: &mut Machine, core: u32, text: &[u8; 8]) -> Result<()> {
    let idle = idle_loop(machine, core);
    let start = Instant::now();
    while start.elapsed() < machine.timeout {
        let mut paused = machine.pause()?;
        if paused.register(core, "pc")? == idle && paused.register(core, "x5")? == 0 {
            return paused.set_register(core, "x5", u64::from_le_bytes(*text));
        }
    }
    anyhow::bail!("core {core} never came to its idle loop")
}

#[test]
fn memory_and_registers_are_the_machines_own() -> Result<()> {
    let mut machine = printers()?;
    print(&mut machine, 1, b"hello\n\0\0")?;
    assert_eq!(machine.expect("hello")?, "[one] hello");

    let ram = machine.system().layout().domain("one").unwrap().ram[0].host;
    assert_eq!(machine.read_memory(ram.start, code().len())?, code());
    let mut pattern: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
    machine.write_memory(ram.start + 0x1001, &pattern)?;
    machine.flip_bit(ram.start + 0x1003, 7)?;
    pattern[2] ^= 0x80;
    assert_eq!(machine.read_memory(ram.start + 0x1001, 5000)?, pattern);

    let mut paused = machine.pause()?;
    let tables = [1, 2].map(|core| paused.register(core, "VTTBR_EL2").unwrap());
    assert_ne!(tables[0], tables[1]);
    assert!(paused.register(1, "NO_SUCH_EL2").is_err());
    assert!(paused.register(7, "pc").is_err());
    Ok(())
}

#[test]
fn a_stopped_core_does_nothing_until_it_is_resumed() -> Result<()> {
    let mut machine = printers()?;
    let idle = idle_loop(&machine, 2);
    print(&mut machine, 2, b"awake\n\0\0")?;
    machine.expect("awake")?;
    machine.stop_core(2)?;
    // The last byte's trap may have been under way.
    let mut paused = machine.pause()?;
    assert_eq!(paused.register(2, "cpsr")? >> 2 & 3, 1, "not in its guest");
    paused.set_register(2, "pc", idle)?;
    paused.set_register(2, "x5", u64::from_le_bytes(*b"late\n\0\0\0"))?;
    drop(paused);
    print(&mut machine, 1, b"early\n\0\0")?;
    machine.expect("early")?;
    let unprinted = machine.pause()?.register(2, "x5")?;
    assert_eq!(&unprinted.to_le_bytes(), b"late\n\0\0\0");
    machine.resume_core(2)?;
    machine.expect("late").map(drop)
}

#[test]
fn a_panic_fails_even_a_wait_that_would_succeed() -> Result<()> {
    let mut machine = printers()?;
    machine.wait_for("one started")?;
    print(&mut machine, 2, b"[hv] pan")?;
    print(&mut machine, 2, b"ic: no\n\0")?;
    for text in ["never printed", "one started"] {
        let error = machine.wait_for(text).unwrap_err().to_string();
        assert!(error.starts_with("the hypervisor died"), "{error}");
    }
    Ok(())
}

#[test]
fn the_deadline_ends_qemu_and_shows_the_transcript() -> Result<()> {
    let mut machine = printers()?;
    machine.wait_for("one started")?;
    machine.set_deadline(Duration::ZERO);
    let error = machine.wait_for("never printed").unwrap_err().to_string();
    assert!(error.contains("deadline") && error.contains("[hv] one started"));
    assert!(!machine.wait_for_exit()?.success());
    Ok(())
}
