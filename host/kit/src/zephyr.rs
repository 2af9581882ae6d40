//! Writes what turns Zephyr's board `qemu_cortex_a53` into a domain: an overlay and a `.conf` fragment.
//!
//! The overlay names by label only nodes that every release of the board has. It deletes the others by
//! name, which is no error where they are missing.

use bartizan_abi::image::Span;
use bartizan_pack::Preview;

use crate::machine::{Interrupt, Kind, Machine, Part, strings};
use crate::source::{heading, quoted};

/// How many cores the board's own tree has.
const BOARDS_CORES: usize = 2;

/// QEMU's devices that the board enables. A driver that probed one would reach outside the domain.
const ABSENT: &str = "
/ {
\tchosen {
\t\t/delete-property/ zephyr,pcie-controller;
\t\t/delete-property/ zephyr,display;
\t\t/delete-property/ zephyr,touch;
\t};

\t/delete-node/ ramfb;
\t/delete-node/ reserved-memory;
\t/delete-node/ fw-cfg@9020000;

\tsoc {
\t\t/delete-node/ pcie@4010000000;
\t\t/delete-node/ virtio_mmio@a000000;
\t\t/delete-node/ virtio_mmio@a000600;
\t};
};
";

pub fn overlay(domain: &Preview, machine: &Machine) -> String {
    let mut text = format!("/* {} */\n", heading(domain));
    text += "\n/* The devices of QEMU's that a domain does not have. */";
    text += ABSENT;
    text += "\n/* The device tree and any initramfs lie above this. */\n";
    text += &format!("&sram0 {{\n\t{}\n}};\n", reg(&[domain.room]));
    for gic in machine.of_kind(Kind::Gic) {
        text += &format!(
            "\n&gic {{\n\tcompatible = \"arm,gic-v{}\", \"arm,gic\";\n\t{}\n\n\t/delete-node/ its@8080000;\n}};\n",
            machine.gic_version,
            reg(&gic.registers)
        );
    }
    for console in machine.of_kind(Kind::Console) {
        let lines = [reg(&console.registers), interrupts(&console.interrupts)];
        text += &format!("\n&uart0 {{\n\t{}\n}};\n", lines.join("\n\t"));
    }

    text += "\n/ {\n\tcpus {\n";
    for core in machine.cores..BOARDS_CORES {
        text += &format!("\t\t/delete-node/ cpu@{core};\n");
    }
    for core in BOARDS_CORES..machine.cores {
        text += &format!(
            "\t\tcpu@{core} {{\n\t\t\tdevice_type = \"cpu\";\n\t\t\tcompatible = \"arm,cortex-a53\";\n\t\t\treg = <{core}>;\n\t\t}};\n"
        );
    }
    text += "\t};\n";
    let added = [Kind::Emulated, Kind::Real, Kind::Channel].map(|kind| machine.of_kind(kind));
    let added = Vec::from_iter(added.into_iter().flatten());
    text.extend(added.iter().filter_map(|part| clock(part)));
    text += "\n\tsoc {\n";
    text += &Vec::from_iter(added.iter().map(|part| node(part))).join("\n");
    text + "\t};\n};\n"
}

pub fn conf(domain: &Preview, machine: &Machine) -> String {
    let mut text = format!(
        "# {}\n\n\
         # A domain is in the non-secure world.\n\
         CONFIG_ARMV8_A_NS=y\n\
         # The counter's rate differs between boards, and between a Pi and its emulator.\n\
         CONFIG_TIMER_READS_ITS_FREQUENCY_AT_RUNTIME=y\n",
        heading(domain)
    );
    if machine.cores > 1 {
        text += "# Build for qemu_cortex_a53/qemu_cortex_a53/smp.\n";
    }
    text + &format!("CONFIG_MP_MAX_NUM_CPUS={}\n", machine.cores)
}

fn label(part: &Part) -> String {
    format!("bartizan_{}", part.identifier())
}

fn clock(part: &Part) -> Option<String> {
    let label = label(part);
    Some(format!(
        "\n\t{label}_clock: {}-clock {{\n\t\tcompatible = \"fixed-clock\";\n\t\tclock-frequency = <{}>;\n\t\t#clock-cells = <0>;\n\t}};\n",
        label.replace('_', "-"),
        part.clock_hz?
    ))
}

/// Zephyr refuses a property that its binding lacks, so a node has only those that all bindings share.
fn node(part: &Part) -> String {
    let label = label(part);
    let mut lines = Vec::new();
    let compatible = strings(&part.node, "compatible");
    if !compatible.is_empty() {
        lines.push(format!("compatible = {};", quoted(&compatible)));
    }
    lines.push(reg(&part.registers));
    if !part.interrupts.is_empty() {
        lines.push(interrupts(&part.interrupts));
        // The PL011's driver connects only interrupts that have names.
        let names = (0..part.interrupts.len()).map(|index| format!("\"irq_{index}\""));
        lines.push(format!(
            "interrupt-names = {};",
            Vec::from_iter(names).join(", ")
        ));
    }
    if part.clock_hz.is_some() {
        lines.push(format!("clocks = <&{label}_clock>;"));
    }
    if part.is_compatible("arm,pl011") {
        lines.push("current-speed = <115200>;".into());
    } else if part.kind != Kind::Channel {
        lines.push(
            "/* To use a driver of Zephyr's, add what its binding requires, and enable it. */"
                .into(),
        );
        lines.push("status = \"disabled\";".into());
    }
    let name = part.identifier().replace('_', "-");
    let address = part.registers.first().map_or(0, |span| span.start);
    format!(
        "\t\t{label}: {name}@{address:x} {{\n\t\t\t{}\n\t\t}};\n",
        lines.join("\n\t\t\t")
    )
}

fn reg(registers: &[Span]) -> String {
    let cells = |number: u64| format!("{:#x} {:#x}", number >> 32, number as u32);
    let entry = |span: &Span| format!("<{} {}>", cells(span.start), cells(span.size));
    format!(
        "reg = {};",
        Vec::from_iter(registers.iter().map(entry)).join(", ")
    )
}

/// In Zephyr's binding, whose fourth cell is a priority.
fn interrupts(list: &[Interrupt]) -> String {
    let entry = |interrupt: &Interrupt| {
        let (class, number) = match interrupt.intid {
            intid @ 32.. => ("GIC_SPI", intid - 32),
            intid => ("GIC_PPI", intid - 16),
        };
        let trigger = if interrupt.is_edge { "EDGE" } else { "LEVEL" };
        format!("<{class} {number} IRQ_TYPE_{trigger} IRQ_DEFAULT_PRIORITY>")
    };
    format!(
        "interrupts = {};",
        Vec::from_iter(list.iter().map(entry)).join(", ")
    )
}
