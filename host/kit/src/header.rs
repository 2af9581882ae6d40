//! Writes `bartizan_domain.h`. It holds only macros with plain numbers, so assembly can include it too.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bartizan_abi::machine::{PHYSICAL_TIMER_INTID, VIRTUAL_TIMER_INTID};
use bartizan_pack::Preview;
use dtoolkit::{Node as _, Property as _};

use crate::machine::{Kind, Machine, Part, as_strings, cells, identifier};
use crate::source::{heading, quoted};

const GIB: u64 = 1 << 30;

/// The header so far, and what each of its macros describes.
struct Header {
    text: String,
    owners: BTreeMap<String, String>,
}

impl Header {
    fn define(&mut self, owner: &str, name: &str, value: impl std::fmt::Display) -> Result<()> {
        let name = format!("BARTIZAN_{}", name.to_ascii_uppercase());
        if let Some(other) = self.owners.insert(name.clone(), owner.to_owned()) {
            bail!("`{other}` and `{owner}` would both define {name} in C; rename one of them");
        }
        self.text += &format!("#define {name} {value}\n");
        Ok(())
    }

    fn comment(&mut self, text: &str) {
        self.text += &format!("\n/* {text} */\n");
    }
}

pub fn write(domain: &Preview, machine: &Machine) -> Result<String> {
    let mut header = Header {
        text: format!(
            "/* {} */\n\n#ifndef BARTIZAN_DOMAIN_H\n#define BARTIZAN_DOMAIN_H\n\n",
            heading(domain)
        ),
        owners: BTreeMap::new(),
    };
    for (name, value) in [
        ("domain_name", quoted(&[&domain.name])),
        ("cores", machine.cores.to_string()),
        ("gic_version", machine.gic_version.to_string()),
        ("virtual_timer_intid", VIRTUAL_TIMER_INTID.to_string()),
        ("physical_timer_intid", PHYSICAL_TIMER_INTID.to_string()),
        ("device_tree", format!("{:#x}", domain.tree_address)),
    ] {
        header.define(&domain.name, name, value)?;
    }
    header.comment("A bit for each GiB of addresses that holds RAM or a channel.");
    let gibs = format!("{:#x}", memory_gibs(machine));
    header.define(&domain.name, "memory_gibs", gibs)?;

    for (index, part) in machine.parts.iter().enumerate() {
        // Only the hypervisor's own parts can share a name, as the base's ranges of RAM do.
        let is_namesake = |it: &&Part| it.kind == part.kind && it.name == part.name;
        let earlier = machine.parts[..index].iter().filter(is_namesake).count();
        header.comment(&description(domain, machine, part));
        describe(&mut header, &numbered(&part.identifier(), earlier), part)?;
    }

    header.comment("Calls X(name, base, index, intid) for each channel.");
    header.text += "#define BARTIZAN_FOR_EACH_CHANNEL(X)";
    for part in machine.of_kind(Kind::Channel) {
        let prefix = format!("BARTIZAN_{}", part.identifier().to_ascii_uppercase());
        let name = quoted(&[&part.name]);
        header.text +=
            &format!(" \\\n    X({name}, {prefix}_BASE, {prefix}_INDEX, {prefix}_INTID)");
    }
    Ok(header.text + "\n\n#endif\n")
}

fn description(domain: &Preview, machine: &Machine, part: &Part) -> String {
    let device = domain.devices.iter().find(|it| it.name == part.name);
    match (part.kind, device) {
        (Kind::Gic, _) if machine.gic_version == 3 => {
            "The GIC's distributor, and then its redistributors.".into()
        }
        (Kind::Gic, _) => "The GIC's distributor, and then its CPU interface.".into(),
        _ if part.is_compatible("arm,sbsa-gwdt") => {
            "The SBSA watchdog's control frame, and then its refresh frame.".into()
        }
        (Kind::Console, _) => "The console, a PL011.".into(),
        (Kind::Channel, _) => format!(
            "The channel `{}`: this end's half, and then the other's. Its doorbell is an edge.",
            part.name
        ),
        (Kind::Real, Some(device)) => format!("`{}`: {}.", part.name, device.description),
        _ => format!("{} in domain.dts.", part.node.name()),
    }
}

fn describe(header: &mut Header, prefix: &str, part: &Part) -> Result<()> {
    let mut define =
        |name: &str, value| header.define(&part.name, &format!("{prefix}_{name}"), value);
    for (index, span) in part.registers.iter().enumerate() {
        define(&numbered("base", index), format!("{:#x}", span.start))?;
        define(&numbered("size", index), format!("{:#x}", span.size))?;
    }
    for (index, interrupt) in part.interrupts.iter().enumerate() {
        define(&numbered("intid", index), interrupt.intid.to_string())?;
    }
    if let Some(rate) = part.clock_hz {
        define("clock_hz", rate.to_string())?;
    }
    let reserved = cells(&part.node, "gpio-reserved-ranges");
    if !reserved.is_empty() {
        let pins = reserved
            .as_chunks()
            .0
            .iter()
            .flat_map(|&[first, count]| first..first + count);
        let mask = pins.fold(0, |mask, pin| mask | 1u64.unbounded_shl(pin));
        define("reserved_mask", format!("{mask:#x}"))?;
    }
    // Bartizan's own properties, such as a channel's index. A list is for an initialiser.
    for property in part.node.properties() {
        if let Some(name) = property.name().strip_prefix("bartizan,") {
            let numbers = Vec::from_iter(
                cells(&part.node, property.name())
                    .iter()
                    .map(u32::to_string),
            );
            let value = match as_strings(property.value()) {
                Some(list) => quoted(&list),
                None if numbers.is_empty() => "1".into(),
                None => numbers.join(", "),
            };
            define(&identifier(name), value)?;
        }
    }
    Ok(())
}

/// `name` for the first of several, and then `name_1` and so on.
fn numbered(name: &str, index: usize) -> String {
    match index {
        0 => name.to_owned(),
        _ => format!("{name}_{index}"),
    }
}

fn memory_gibs(machine: &Machine) -> u64 {
    let memory = machine
        .of_kind(Kind::Ram)
        .chain(machine.of_kind(Kind::Channel));
    let spans = memory.flat_map(|part| &part.registers);
    let gibs = spans.flat_map(|span| span.start / GIB..span.end().div_ceil(GIB));
    gibs.fold(0, |mask, gib| mask | 1 << gib)
}
