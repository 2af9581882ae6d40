//! Keeps Linux to its own pins, so that its drivers never ask for what the filter would refuse.

use bartizan_abi::image::Wiring;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node as _, Property as _};

use super::properties::{cell, cells, set};
use super::survey::Entry;
use crate::board::{Board, BoardDevice, Owner};
use crate::model::Domain;

/// The names of the functions in a pin's node, in the order of the controller's codes.
const FUNCTIONS: [&str; 8] = [
    "gpio_in", "gpio_out", "alt5", "alt4", "alt0", "alt1", "alt2", "alt3",
];

/// If `node` is that of the divided controller, marks the pins that `domain` does not name as reserved.
pub(super) fn reserve(
    node: &mut DeviceTreeNode,
    board: &Board,
    domain: &Domain,
    device: &BoardDevice,
) {
    let Some(all) = (board.pins.as_ref()).filter(|_| device.owner == Some(Owner::Pins)) else {
        return;
    };
    let foreign = Vec::from_iter((0..all.count.into()).filter(|&pin| !is_named(domain, pin)));
    let runs = foreign.chunk_by(|pin, next| pin + 1 == *next);
    let ranges = Vec::from_iter(runs.flat_map(|run| [run[0], run.len() as u32]));
    set(node, "gpio-reserved-ranges", ranges);
}

/// Disables the entries that need a pin, or a function, that `domain` lacks. The controller's entry
/// has the index `controller`.
pub(super) fn disable_foreign(
    tree: &DeviceTree,
    entries: &mut [Entry],
    controller: usize,
    domain: &Domain,
) {
    let node = |entry: &Entry| tree.find_node(&entry.path).expect("it was surveyed");
    let handle = cell(node(&entries[controller]), "phandle");
    for entry in entries.iter_mut().filter(|it| it.registers.is_empty()) {
        let node = node(entry);
        let is_line_foreign = |(property, provider): &(String, usize)| {
            let is_foreign = |line: &[u32]| Some(line[0]) == handle && !is_named(domain, line[1]);
            *provider == controller
                && property.contains("gpio")
                && cells(node, property).chunks_exact(3).any(is_foreign)
        };
        let is_group = entry.parent == Some(controller);
        if is_group && !is_group_allowed(node, &domain.sharing.wiring)
            || entry.needs.iter().any(is_line_foreign)
        {
            entry.enabled = false;
        }
    }
}

fn is_named(domain: &Domain, pin: u32) -> bool {
    domain.pins().any(|own| u32::from(own.number) == pin)
}

/// Whether the filter lets a group of pins be applied, in Broadcom's binding or in the generic one.
fn is_group_allowed(group: &DeviceTreeNode, wiring: &Wiring) -> bool {
    let is_allowed = |pin: u32, function: Option<u32>| {
        let is_own = |function| function == u32::from(wiring.functions[pin as usize]);
        wiring.pins.unbounded_shr(pin) & 1 != 0
            && function.is_none_or(|it| it <= Wiring::OUTPUT.into() || is_own(it))
    };
    let texts = |name| {
        let property = group.property(name);
        let text = String::from_utf8_lossy(property.as_ref().map_or(&[], |it| it.value()));
        Vec::from_iter(text.split_terminator('\0').map(str::to_owned))
    };
    let code = |name: &String| FUNCTIONS.iter().position(|it| it == name);
    let function = (texts("function").first()).map(|it| code(it).map_or(u32::MAX, |it| it as u32));
    let number = |name: &String| name.strip_prefix("gpio")?.parse().ok();
    let mut named = texts("pins").into_iter().chain(texts("groups"));
    // One function stands for all the pins.
    let functions = cells(group, "brcm,function");
    let mut numbered = cells(group, "brcm,pins").into_iter().enumerate();
    named.all(|name| number(&name).is_some_and(|pin| is_allowed(pin, function)))
        && numbered
            .all(|(at, pin)| is_allowed(pin, functions.get(at).or(functions.first()).copied()))
        && group.children().all(|it| is_group_allowed(it, wiring))
}
