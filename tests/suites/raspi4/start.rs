//! From the firmware's jump to the first guest, and the ways in which the board stops.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use bartizan_emulator::session::{Event, Options, Session};
use bartizan_harness::{Result, Turn, binary};
use bartizan_pack::System;
use bartizan_parts::Sources;
use object::{Object, ObjectSymbol};

use crate::rig::{Folder, boot, change, guest, node, overlay, register, vendor_tree, with};

const BANNER: &str = "[hv] Bartizan ";

/// The console up to the moment when the board halts or starts a second time.
fn first_boot(system: System, qemu: &[&str]) -> Result<(String, End)> {
    let options = Options {
        qemu_arguments: qemu.iter().map(Into::into).collect(),
        ..Options::default()
    };
    first_boot_with(system, options)
}

/// Likewise, with any options.
pub fn first_boot_with(system: System, mut options: Options) -> Result<(String, End)> {
    let _turn = Turn::wait();
    (options.qemu_arguments).extend(["-action", "reboot=reset"].map(Into::into));
    let mut session = Session::start(system, &options)?;
    session.set_deadline(Duration::from_secs(300));
    let mut console = String::new();
    loop {
        match session.next_event(Duration::MAX)? {
            Event::Console(bytes) => console += &String::from_utf8_lossy(&bytes),
            Event::Ended(status) if status.success() => return Ok((console, End::Halt)),
            Event::Ended(status) => bail!("QEMU failed ({status}):\n{console}"),
            _ => {}
        }
        if console.matches(BANNER).count() > 1 {
            return Ok((console, End::Reset));
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum End {
    Halt,
    Reset,
}

fn sleeper(top: &str) -> Result<System> {
    boot(&(top.to_owned() + &guest(1, "sleep")?)).system()
}

#[test]
fn a_boot_from_the_spare_slot_is_announced() -> Result<()> {
    let folder = Folder::new()?;
    for (partition, warns) in [(1u32, false), (2, true)] {
        let loader = with(node("bootloader", []), "partition", partition);
        let file = folder.put("a.dtbo", &overlay([("/chosen", change([loader]))]))?;
        let text = format!("overlays = [{file:?}]\n{}", guest(0, "off")?);
        let (console, _) = first_boot(boot(&text).system()?, &[])?;
        assert_eq!(
            console.contains("booted from partition"),
            warns,
            "{console}"
        );
    }
    Ok(())
}

/// QEMU's CPUACTLR_EL1 ignores writes, so this looks at what each core is about to write.
#[test]
fn every_core_gets_the_a72s_workarounds() -> Result<()> {
    const WRITE: u32 = 0xD519_F209; // msr s3_1_c15_c2_0, x9
    let folder = Folder::new()?;
    let log = folder.0.path().join("log").display().to_string();
    let image = Sources::default().pack(&mut sleeper("")?)?;
    let mut words = image.bytes().as_chunks().0.iter();
    let index = words.position(|&word| u32::from_le_bytes(word) == WRITE);
    let address = image.span().start + 4 * index.context("no write")? as u64;
    let range = format!("{address:#x}+4");
    let trace = [
        "-accel",
        "tcg,one-insn-per-tb=on",
        "-d",
        "cpu,nochain",
        "-dfilter",
        &range,
        "-D",
        &log,
    ];
    first_boot(boot(&guest(0, "off")?).system()?, &trace)?;
    let log = std::fs::read_to_string(log)?;
    assert_eq!(log.matches("X09=0080000100000000").count(), 4, "{log}");
    Ok(())
}

#[test]
fn a_board_that_cannot_start_says_why_and_halts() -> Result<()> {
    let folder = Folder::new()?;
    let image = Sources::default().pack(&mut sleeper("")?)?;
    let cut = folder.put("cut", &image.bytes()[..image.bytes().len() - 1])?;
    let unseeded = vendor_tree("6.1", "4-b")?;
    let cut = cut.display().to_string();
    let unseeded = unseeded.display().to_string();
    for (qemu, reason) in [
        (["-kernel", &cut], "the boot image is incomplete"),
        (["-dtb", &unseeded], "gave a random seed"),
    ] {
        let (console, end) = first_boot(sleeper("")?, &qemu)?;
        let last = console.lines().last().unwrap_or_default();
        assert!(
            last.starts_with("[hv] cannot start: ") && last.contains(reason),
            "{console}"
        );
        assert_eq!(end, End::Halt);
    }
    Ok(())
}

#[test]
fn a_system_for_a_larger_model_is_refused_and_fails_the_run() -> Result<()> {
    let folder = Folder::new()?;
    let text = format!("board = 'raspi4'\nmemory = '4GiB'\n{}", guest(0, "off")?);
    let system = folder.put("system.toml", text.as_bytes())?;
    let _turn = Turn::wait();
    let run = Command::new(binary("bartizan", "bartizan")?)
        .arg("run")
        .arg(system)
        .output()?;
    assert!(
        String::from_utf8_lossy(&run.stdout).contains("which this board lacks"),
        "{run:?}"
    );
    assert_eq!(run.status.code(), Some(1));
    Ok(())
}

#[test]
fn a_crash_before_the_mmu_is_on_is_printed_and_resets_the_board() -> Result<()> {
    let elf = std::fs::read(binary("bartizan-raspi4", "raspi4-gicv2")?)?;
    let elf = object::File::parse(&*elf)?;
    let routine = elf.symbol_by_name("enable_mmu").context("no enable_mmu")?;
    let image = Sources::default().pack(&mut sleeper("")?)?;
    let mut bytes = image.bytes().to_vec();
    // Zero is an undefined instruction.
    bytes[(routine.address() - image.span().start) as usize..][..4].fill(0);
    let folder = Folder::new()?;
    let broken = folder.put("broken", &bytes)?.display().to_string();

    let (console, end) = first_boot(sleeper("")?, &["-kernel", &broken])?;
    assert!(console.contains("[hv] panic: "), "{console}");
    assert_eq!(end, End::Reset);
    Ok(())
}

/// QEMU's watchdog expires the moment that it is armed.
#[test]
fn on_a_real_board_the_watchdog_is_armed_to_reset() -> Result<()> {
    let folder = Folder::new()?;
    let (console, end) = first_boot(sleeper(&folder.pass_for_real("okay")?)?, &[])?;
    assert!(
        console.contains("watchdog: 16 s") && !console.contains("panic"),
        "{console}"
    );
    assert_eq!(end, End::Reset);
    Ok(())
}

#[test]
fn the_watchdog_is_fed_only_while_every_core_answers() -> Result<()> {
    const COUNT: u64 = 0xFE10_0024;
    const EMPTY: u32 = 0x5A00_0000;
    const MICROSECONDS: u64 = 0xFE00_3004;
    /// Longer than the time between two feeds.
    const ROUND: u32 = 4_000_000;

    // Idle time passes at once.
    let boot = boot(&guest(1, "")?).qemu(["-icount", "shift=0,sleep=off"]);
    let mut machine = boot.start()?;
    machine.wait_for("ready")?;
    let mut feeds = |stopped: bool| -> Result<usize> {
        if stopped {
            machine.stop_core(3)?
        } else {
            machine.resume_core(3)?
        }
        let mut feeds = 0;
        for _ in 0..4 {
            machine.write_memory(COUNT, &EMPTY.to_le_bytes())?;
            let start = register(&mut machine, MICROSECONDS)?;
            bartizan_harness::proxy::eventually("a round to pass", || {
                let now = register(&mut machine, MICROSECONDS)?;
                Ok((now.wrapping_sub(start) >= ROUND).then_some(()))
            })?;
            feeds += usize::from(register(&mut machine, COUNT)? == 0xF_FFFF);
        }
        Ok(feeds)
    };
    assert_eq!(feeds(false)?, 4);
    // The core may have answered the last call before it stopped.
    assert!(feeds(true)? <= 1);
    assert!(feeds(false)? >= 3);
    Ok(())
}
