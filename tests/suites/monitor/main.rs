//! The monitor's runtime on the real firmware, against a payload and a Linux that misbehave.

use std::path::PathBuf;

use bartizan_abi::image::PAGE;
use bartizan_abi::machine::{RAM, UART, WATCH_WINDOW};
use bartizan_abi::monitor::{CONFIG, PAYLOAD, RUNTIME, SETTINGS};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Machine, Result, binary, kernel_map};
use bartizan_probe as order;
use tempfile::TempDir;

/// `wfi`, for ever.
const IDLE: [u32; 2] = [0xD503_207F, 0x17FF_FFFF];
/// A load from 0x1000, where no domain has anything.
const STRAY: [u32; 2] = [0xD282_0000, 0xF940_0000];
/// The probe has no settings, so its workspace starts where they would.
const WORKSPACE: u64 = SETTINGS;
const PAYLOAD_CODE: u64 = PAYLOAD.start + PAGE;

const LINUX: &str = r#"
[domain.linux]
role = "base"
kernel = "debian:6.1"
memory = "256MiB"
cores = [0]
"#;

/// Exception classes.
const UNDEFINED: u64 = 0x00;
const SYSTEM_REGISTER: u64 = 0x18;
const INSTRUCTION_ABORT: u64 = 0x20;
const DATA_ABORT: u64 = 0x24;

fn monitor(watched: &str) -> Result<String> {
    let probe = binary("bartizan-probe", "probe")?;
    Ok(format!(
        "[monitor.m]\npayload = {probe:?}\nwatch = {watched:?}\ncore = 3\nperiod = \"100ms\"\n"
    ))
}

/// The probe, watching a guest of two instructions. An idle neighbour keeps the machine running.
struct Bench {
    boot: Boot,
    files: TempDir,
}

impl Bench {
    fn watching(program: [u32; 2]) -> Result<Self> {
        Self::with_keys(program, "")
    }

    /// The monitor has these further `keys`.
    fn with_keys(program: [u32; 2], keys: &str) -> Result<Self> {
        let files = TempDir::new()?;
        let mut text = monitor("watched")? + keys;
        for (core, (name, program)) in [("watched", program), ("idle", IDLE)].iter().enumerate() {
            let path = files.path().join(name);
            std::fs::write(&path, program.map(u32::to_le_bytes).concat())?;
            text += &format!("[domain.{name}]\nkernel = {path:?}\n");
            text += &format!("memory = \"2MiB\"\ncores = [{core}]\n");
        }
        let boot = Boot::new(&text);
        Ok(Self { boot, files })
    }

    fn file(&self, contents: &[u8]) -> Result<PathBuf> {
        let path = self.files.path().join("file");
        std::fs::write(&path, contents)?;
        Ok(path)
    }

    /// Boots, gives one order, and returns the runtime's account of how the payload ended.
    fn last_words(&self, order: u64, address: u64) -> Result<String> {
        let mut machine = self.boot.clone().start()?;
        machine.expect("[m] ready")?;
        give(&mut machine, order, address)?;
        let line = machine.expect("[m] payload ")?;
        machine.expect("[m] finding: the monitor's payload failed")?;
        Ok(line)
    }
}

fn give(machine: &mut Machine, order: u64, address: u64) -> Result<()> {
    let placement = machine.system().layout().domain("m").unwrap();
    let workspace = placement.physical(WORKSPACE).unwrap();
    machine.write_memory(workspace, &[order, address].map(u64::to_le_bytes).concat())
}

/// The exception's class and address, from a line that reports a fault.
fn fault(line: &str) -> Option<(u64, u64)> {
    let field = |name| {
        let digits = line.split_once(name)?.1.split(',').next()?;
        u64::from_str_radix(digits, 16).ok()
    };
    Some((field("syndrome 0x")? >> 26, field("address 0x")?))
}

fn assert_aborts(class: u64, order: u64, addresses: &[u64]) -> Result<()> {
    let bench = Bench::watching(IDLE)?;
    for &address in addresses {
        let line = bench.last_words(order, address)?;
        assert_eq!(fault(&line), Some((class, address)), "{line}");
    }
    Ok(())
}

#[test]
fn a_payload_reads_the_watched_ram() -> Result<()> {
    let line = Bench::watching(IDLE)?.last_words(order::READ, WATCH_WINDOW + RAM)?;
    assert!(line.contains("payload panicked"), "{line}");
    Ok(())
}

#[test]
fn a_payload_reads_nothing_of_the_runtimes() -> Result<()> {
    // The keys live on the runtime's stack, which is the last thing in its image.
    let bench = Bench::watching(IDLE)?;
    let runtime = bench
        .boot
        .clone()
        .start()?
        .image()
        .contents("m")
        .unwrap()
        .kernel;
    let beyond_the_window = WATCH_WINDOW + RAM + (2 << 20);
    let addresses = [runtime.end() - 8, CONFIG.start, beyond_the_window];
    assert_aborts(DATA_ABORT, order::READ, &addresses)
}

#[test]
fn a_payload_writes_neither_code_nor_devices_nor_the_watched_ram() -> Result<()> {
    let addresses = [PAYLOAD_CODE, UART, WATCH_WINDOW + RAM];
    assert_aborts(DATA_ABORT, order::WRITE, &addresses)
}

#[test]
fn a_payload_executes_only_its_own_code() -> Result<()> {
    let addresses = [WORKSPACE, RUNTIME.start, WATCH_WINDOW + RAM];
    assert_aborts(INSTRUCTION_ABORT, order::EXECUTE, &addresses)
}

#[test]
fn a_payload_can_neither_keep_the_core_nor_call_the_hypervisor() -> Result<()> {
    let bench = Bench::watching(IDLE)?;
    for (order, class) in [
        (order::STOP_TIMER, SYSTEM_REGISTER),
        (order::MASK_INTERRUPTS, SYSTEM_REGISTER),
        (order::HYPERCALL, UNDEFINED),
    ] {
        let line = bench.last_words(order, 0)?;
        assert_eq!(fault(&line).map(|(class, _)| class), Some(class), "{line}");
    }
    Ok(())
}

#[test]
fn an_unknown_call_is_a_finding() -> Result<()> {
    let line = Bench::watching(IDLE)?.last_words(order::CALL, 0x77)?;
    assert!(line.contains("unknown call 0x77"), "{line}");
    Ok(())
}

#[test]
fn a_payload_that_ends_leaves_nothing_in_its_domain() -> Result<()> {
    let bench = Bench::watching(IDLE)?;
    let mut machine = bench.boot.clone().start()?;
    let ram = machine.system().layout().domain("m").unwrap().ram[0].host;
    let marks = |machine: &mut Machine, start: u64| -> Result<usize> {
        let skipped = start - RAM;
        let bytes =
            machine.read_memory(ram.start + skipped, (WORKSPACE + PAGE - start) as usize)?;
        let words = bytes.as_chunks().0.iter();
        Ok(words
            .filter(|&&word| word == order::MARK.to_le_bytes())
            .count())
    };
    machine.expect("[m] ready")?;
    give(&mut machine, order::BEHAVE, 0)?;
    machine.expect("[m] reference taken")?;
    assert!(marks(&mut machine, PAYLOAD.start)? >= 3);

    give(&mut machine, order::SCRIBBLE, 0)?;
    machine.expect("[m] finding: the monitor's payload failed")?;
    assert_eq!(marks(&mut machine, RAM)?, 0);
    let memory = machine.read_memory(
        ram.start + PAYLOAD.start - RAM,
        (SETTINGS - PAYLOAD.start) as usize,
    )?;
    assert!(
        memory.iter().all(|&byte| byte == 0),
        "neither the payload nor its decrypted file is left"
    );
    Ok(())
}

#[test]
fn a_payload_that_hangs_is_a_finding() -> Result<()> {
    let bench = Bench::with_keys(IDLE, "time_limit = '200ms'\n")?;
    let mut machine = bench.boot.clone().start()?;
    machine
        .wait_for("[m] finding: the monitor's payload hung")
        .map(drop)
}

#[test]
fn a_monitor_has_only_the_access_that_it_declares() -> Result<()> {
    let [memory, registers] = ["memory", "registers"].map(|it| format!("access = ['{it}']\n"));
    let line = Bench::with_keys(IDLE, &memory)?.last_words(order::SAMPLE, 0)?;
    assert!(line.contains("a register that it may not read"), "{line}");

    let bench = Bench::with_keys(IDLE, &registers)?;
    let line = bench.last_words(order::SAMPLE, 0)?;
    assert!(line.contains("payload panicked"), "{line}");
    let line = bench.last_words(order::READ, WATCH_WINDOW + RAM)?;
    assert_eq!(
        fault(&line),
        Some((DATA_ABORT, WATCH_WINDOW + RAM)),
        "{line}"
    );
    Ok(())
}

#[test]
fn the_watched_domains_fault_is_a_finding_even_while_the_payload_hangs() -> Result<()> {
    let bench = Bench::watching(STRAY)?;
    for gic in [2, 3] {
        let mut machine = bench.boot.clone().gic(gic).start()?;
        machine.wait_for("[m] finding: the watched domain faulted, address 0x1000")?;
    }
    Ok(())
}

#[test]
fn the_runtime_refuses_to_start_without_an_identity() -> Result<()> {
    let bench = Bench::watching(IDLE)?;
    let blank = bench.file(&[0; 64])?;
    let mut machine = bench.boot.qemu(["-initrd".into(), blank]).start()?;
    machine.wait_for("[m] refusing to start: the identity file is missing")?;
    machine.wait_for("[hv] m powered off")?;
    Ok(())
}

#[test]
fn no_monitor_starts_without_entropy() -> Result<()> {
    let bench = Bench::watching(IDLE)?;
    let mut machine = bench
        .boot
        .qemu(["-machine", "dtb-randomness=off"])
        .start()?;
    machine.wait_for("neither the firmware nor the board gave a random seed")?;
    assert!(!machine.console().contains("[m] ready"));
    Ok(())
}

#[test]
fn heartbeats_go_on_while_a_payload_hangs_and_its_failure_quarantines() -> Result<()> {
    let boot = Boot::new(&(monitor("linux")? + LINUX)).gic(3).interleaved();
    let mut machine = boot
        .proxy(["--timeout=60s", "--max-check-age=3s"])
        .start()?;
    machine.expect("[m] ready")?;
    give(&mut machine, order::BEHAVE, 0)?;
    machine.expect_proxy("admitted")?;

    // Only a reply can say how old the last check is.
    give(&mut machine, order::HANG, 0)?;
    machine.expect_proxy("unreachable: the last")?;
    give(&mut machine, order::BEHAVE, 0)?;
    machine.expect_proxy("admitted")?;

    give(&mut machine, order::PANIC, 0)?;
    machine.expect_proxy("quarantined: the monitor's payload failed")?;
    Ok(())
}

#[test]
fn a_flooded_mailbox_does_not_hide_the_last_watched_byte() -> Result<()> {
    let monitor = "[monitor.m]\npayload = \"kernel-integrity\"\nwatch = \"linux\"\ncore = 3\n";
    let mut machine = Boot::new(&format!("{monitor}{LINUX}")).start()?;
    machine.wait_for_shell()?;
    // The port opens only once the relay has let go of it. No text is a well-formed datagram.
    machine.run(
        "kill $(cat /run/bartizan-relay.pid); port=/dev/bartizan/monitor.m; \
         until true >$port; do usleep 10000; done; \
         yes | dd of=$port bs=4096 count=100 && (yes | dd of=$port bs=9 &)",
    )?;

    // That byte is in a page table which Linux uses only to map nothing, and is not a valid bit.
    let map = kernel_map(&Kernel::debian("6.1")?)?;
    let address = machine.image().contents("linux").unwrap().kernel.start + map.watched().end() - 1;
    machine.flip_bit(address, 0)?;
    let line = machine.wait_for("[m] finding")?;
    let finding = format!("kernel read-only data changed, address {address:#x} (");
    assert!(line.contains(&finding), "{line}");
    machine.run("pidof dd")?;
    assert_eq!(machine.console().matches("[m] ").count(), 4);
    Ok(())
}
