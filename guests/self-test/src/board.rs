//! What `pack` and the hypervisor say about the board, in the node `/self-test` of the device tree.

use bartizan_guest::machine;
use bartizan_guest::mmio::Registers;
use dtoolkit::standard::{NodeStandard, Status};
use dtoolkit::{Node, Property};

use crate::report::Report;

fn bytes(name: &str) -> Option<&'static [u8]> {
    machine()
        .tree
        .find_node("/self-test")?
        .property(name)?
        .value_as()
        .ok()
}

/// The text of a property, up to its first zero.
fn text(name: &str) -> &'static str {
    let bytes = bytes(name).expect("`pack` writes every property");
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    str::from_utf8(text).expect("the properties are text")
}

/// Its name in system files.
pub fn name() -> &'static str {
    text("board")
}

/// Whether it is silicon, and not an emulator.
pub fn is_real() -> bool {
    text("silicon") == "okay"
}

/// The clock that its cores should at least have, if that is known.
pub fn megahertz() -> Option<u64> {
    Some(u32::from_be_bytes(*bytes("megahertz")?.first_chunk()?).into())
}

/// Each of its devices that has a filter, by its name in system files, or why it cannot be used.
pub fn filtered_devices() -> impl Iterator<Item = (&'static str, Result<Registers, &'static str>)> {
    let devices = machine()
        .tree
        .find_node("/self-test")
        .into_iter()
        .flat_map(|node| node.children());
    devices.map(|node| {
        let registers = match node.status() {
            Ok(Status::Okay) => Ok(bartizan_guest::machine::registers(node, 0)),
            Ok(Status::Fail) => Err("the emulator lacks it"),
            _ => Err("this domain does not have it"),
        };
        (node.name_without_address(), registers)
    })
}

/// Repeats what the hypervisor found at boot, in the devices that it keeps for itself.
pub fn repeat_survey(report: &mut Report) {
    text("survey").lines().for_each(|line| report.repeat(line));
}
