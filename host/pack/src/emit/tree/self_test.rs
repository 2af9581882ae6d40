//! The node `/self-test`, which tells `sample:self-test` what to expect of the board.

use bartizan_abi::image::{MAX_IDENTITY, fill};
use dtoolkit::model::DeviceTreeNode;

use super::blank::Blank;
use super::properties::set;
use crate::model::Kernel;
use crate::plan::DomainPlan;

const PATH: &str = "/self-test";

/// Adds the node to `root`, if the domain runs the self-test, and returns its blanks.
pub(super) fn describe(plan: &DomainPlan<'_>, root: &mut DeviceTreeNode) -> Vec<Blank> {
    let kernel = plan.domain.guest().map(|guest| &guest.kernel.value);
    if !matches!(kernel, Some(Kernel::Sample("self-test"))) {
        return Vec::new();
    }
    let board = plan.hardware.board;
    let mut node = DeviceTreeNode::new_unchecked(&PATH[1..]);
    set(&mut node, "#address-cells", 2u32);
    set(&mut node, "#size-cells", 2u32);
    set(&mut node, "board", board.name);
    set(&mut node, "silicon", "okay");
    set(&mut node, "survey", vec![0u8; MAX_IDENTITY]);
    if let Some(megahertz) = board.cores.megahertz {
        set(&mut node, "megahertz", megahertz);
    }
    let mut blanks = vec![
        Blank::new(fill::FAIL_IF_EMULATED, PATH, "silicon"),
        Blank::new(fill::SURVEY, PATH, "survey"),
    ];

    // Those that the domain lacks are listed too, so that the report can say what it left out.
    for device in board.devices.iter().filter(|device| device.filtered) {
        let span = device.registers[0];
        let name = format!("{}@{:x}", device.name, span.start);
        let is_owned = (plan.domain.devices.iter()).any(|own| own.name == device.name);
        let mut child = DeviceTreeNode::new_unchecked(&name);
        set(
            &mut child,
            "reg",
            [span.start, span.size].map(u64::to_be_bytes).concat(),
        );
        set(
            &mut child,
            "status",
            if is_owned { "okay" } else { "disabled" },
        );
        node.add_child(child);
        if is_owned && device.qemu.absent {
            blanks.push(Blank::new(
                fill::FAIL_IF_EMULATED,
                &format!("{PATH}/{name}"),
                "status",
            ));
        }
    }
    root.add_child(node);
    blanks
}
