//! Finds out what this board has, and says so. The MMU is still off, so these lines appear even if
//! nothing after them works.
//!
//! The self-test's report repeats them, along with the checks of what no guest can reach.

use core::fmt::{Arguments, Write};

use aarch64_cpu::registers::{CNTFRQ_EL0, Readable};
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::config::firmware::Firmware;
use bartizan_hypervisor::vgic::Gic;
use dtoolkit::fdt::Fdt;
use dtoolkit::standard::{NodeStandard, Status};
use dtoolkit::{Node, Property};

use crate::{GICD, RaspberryPi4, cortex_a72, rng, watchdog};

const GICD_IIDR: usize = 0x008;
/// Arm, and no product. The real GIC-400 names itself.
const QEMU_IIDR: u32 = 0x43B;

/// Whether the chip is QEMU's, which has no Ethernet, PCIe or random number generator.
pub fn is_qemu() -> bool {
    GICD.read(GICD_IIDR) == QEMU_IIDR
}

/// Completes `firmware`.
pub fn probe(tree: Fdt, firmware: &mut Firmware) {
    // An emulator gets a bus master more and a watchdog less, so it takes two signs: only the real
    // firmware adds /system.
    firmware.is_emulated = is_qemu() && tree.find_node("/system").is_none();
    firmware.has_watchdog = is_enabled(tree, "brcm,bcm2835-pm-wdt");
    if !firmware.is_emulated {
        watchdog::allow_arming();
    }

    let seeded = firmware.entropy.len();
    let has_rng = !is_qemu() && is_enabled(tree, "brcm,bcm2711-rng200");
    let random = has_rng.then(rng::read);
    if let Some(Ok(mut random)) = random {
        // The result is as good as the better of the two sources.
        for (byte, seed) in random.iter_mut().zip(&firmware.entropy) {
            *byte ^= seed;
        }
        firmware.entropy = random.into();
    }

    let mut survey = Survey(&mut firmware.survey);
    let fact = |path, name| number(tree, path, name).unwrap_or_default();
    let revision = fact("/system", "linux,revision");
    let eeprom = fact("/chosen/bootloader", "build-timestamp");
    survey.note(format_args!(
        "board: revision {revision:#x}, boot EEPROM of Unix time {eeprom}"
    ));
    for bank in &firmware.memory {
        let start = bank.start;
        let end = bank.end();
        let size = bank.size >> 20;
        survey.say(format_args!("memory: {start:#x} to {end:#x}, {size} MiB"));
    }
    let hertz = CNTFRQ_EL0.get();
    let iidr = GICD.read(GICD_IIDR);
    let lists = RaspberryPi4::GIC.list_count();
    survey.say(format_args!(
        "counter: {hertz} Hz; GIC: {iidr:#010x}, {lists} list registers"
    ));
    let generated = random.and_then(Result::ok).map_or(0, |random| random.len());
    let watchdog = match (firmware.has_watchdog, firmware.is_emulated) {
        (false, _) => "off",
        (true, true) => "not armed on an emulator",
        (true, false) => "16 s",
    };
    survey.say(format_args!(
        "entropy: {seeded} bytes from the firmware, {generated} from RNG200; watchdog: {watchdog}"
    ));
    // The boot loader moves on by itself if it cannot boot the first.
    if let Some(partition @ 2..) = number(tree, "/chosen/bootloader", "partition")
        && !firmware.is_trial
    {
        survey.say(format_args!(
            "warning: booted from partition {partition}, so the first slot may be damaged"
        ));
    }

    if is_qemu() {
        survey.note(format_args!("RNG200: absent: QEMU lacks it"));
        survey.note(format_args!("watchdog: absent: QEMU's does not count"));
        survey.note(format_args!("A72 workarounds: absent: QEMU ignores them"));
        return;
    }
    match random {
        Some(Ok(_)) => survey.check("RNG200", true, format_args!("no repeats and no bias")),
        Some(Err(fault)) => survey.check("RNG200", false, format_args!("{fault}")),
        None => survey.note(format_args!("RNG200: absent: the device tree disables it")),
    }
    if firmware.has_watchdog {
        let hertz = watchdog::measure();
        let is_right = hertz.abs_diff(watchdog::HERTZ) < watchdog::HERTZ / 10;
        survey.check(
            "watchdog",
            is_right,
            format_args!("it counts down at {hertz} Hz"),
        );
    } else {
        survey.note(format_args!(
            "watchdog: absent: the device tree disables it"
        ));
    }
    let are_set = cortex_a72::has_workarounds();
    survey.check(
        "A72 workarounds",
        are_set,
        format_args!("CPUACTLR_EL1 was read back"),
    );
}

/// Writes the lines that the self-test gets.
struct Survey<'a>(&'a mut dyn Write);

impl Survey<'_> {
    fn note(&mut self, line: Arguments) {
        writeln!(self.0, "{line}").expect("the longest survey fits");
    }

    /// Prints the line at every boot too.
    fn say(&mut self, line: Arguments) {
        // The UART never fails.
        let _ = write!({ RaspberryPi4::SERIAL }, "[hv] {line}\r\n");
        self.note(line);
    }

    fn check(&mut self, name: &str, is_good: bool, details: Arguments) {
        if is_good {
            self.note(format_args!("{name}: ok: {details}"));
        } else {
            self.say(format_args!("{name}: FAILED: {details}"));
        }
    }
}

fn number(tree: Fdt, path: &str, name: &str) -> Option<u32> {
    tree.find_node(path)?.property(name)?.value_as().ok()
}

fn is_enabled(tree: Fdt, compatible: &str) -> bool {
    let mut devices = tree.root().children().flat_map(|bus| bus.children());
    devices.any(|node| node.is_compatible(compatible) && node.status() == Ok(Status::Okay))
}
