//! Reads and writes the properties of a node.

use dtoolkit::model::{DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::{Node as _, Property as _, ToPropertyValue};

use crate::board::PropertyValue;

/// The phandles of a generated tree, which `board.toml` calls `&gic` and `&clock`.
pub(super) const GIC_PHANDLE: u32 = 1;
pub(super) const CLOCK_PHANDLE: u32 = 2;

/// Adds or replaces a property.
pub(super) fn set(node: &mut DeviceTreeNode, name: &str, value: impl ToPropertyValue) {
    node.add_property(DeviceTreeProperty::new_unchecked(name, value));
}

/// The value of a property that is one cell.
pub(super) fn cell(node: &DeviceTreeNode, name: &str) -> Option<u32> {
    node.property(name)?.value_as().ok()
}

/// The cells of a property. There are none if it is absent or is not whole cells.
pub(super) fn cells(node: &DeviceTreeNode, name: &str) -> Vec<u32> {
    let cells = node.property(name).and_then(|cells| cells.value_as().ok());
    cells.unwrap_or_default()
}

/// A clock of this rate, which becomes each of the `clocks` of `device`.
pub(super) fn fixed_clock(device: &mut DeviceTreeNode, hertz: u32, phandle: u32) -> DeviceTreeNode {
    let names = device.property("clock-names");
    let count = names.map_or(1, |it| it.value().iter().filter(|&&byte| byte == 0).count());
    set(device, "clocks", vec![phandle; count]);
    let mut clock = DeviceTreeNode::new_unchecked(format!("clock-{phandle}"));
    set(&mut clock, "compatible", "fixed-clock");
    set(&mut clock, "#clock-cells", 0u32);
    set(&mut clock, "clock-frequency", hertz);
    set(&mut clock, "phandle", phandle);
    clock
}

/// The bytes of a property from `board.toml`.
pub(super) fn encode(value: &PropertyValue) -> Vec<u8> {
    match value {
        PropertyValue::Present(_) => Vec::new(),
        PropertyValue::Cell(cell) => cell.to_be_bytes().to_vec(),
        PropertyValue::Text(text) if text == "&gic" => encode(&PropertyValue::Cell(GIC_PHANDLE)),
        PropertyValue::Text(text) if text == "&clock" => {
            encode(&PropertyValue::Cell(CLOCK_PHANDLE))
        }
        PropertyValue::Text(text) => text.bytes().chain([0]).collect(),
        PropertyValue::List(values) => values.iter().flat_map(encode).collect(),
    }
}
