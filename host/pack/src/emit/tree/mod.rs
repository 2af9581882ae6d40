//! The device tree that a domain finds in `x0`.
//!
//! Most domains get a generated tree. On a board whose vendor has a tree, the base's Linux gets
//! that one, with the generated nodes grafted on and every device that it does not own turned off.

mod blank;
pub(super) mod board_tree;
mod generate;
mod graft;
mod pins;
mod properties;
mod prune;
mod self_test;
mod survey;

use bartizan_abi::image::{Fill, Span, fill};
use dtoolkit::fdt::Fdt;
use dtoolkit::memreserve::MemoryReservation;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node as _, Property as _};

use self::blank::Blank;
use self::board_tree::BoardTree;
use crate::error::Result;
use crate::model::Role;
use crate::plan::DomainPlan;

/// A flattened tree.
pub(super) struct Tree {
    pub bytes: Vec<u8>,
    blanks: Vec<Blank>,
}

impl Tree {
    /// Gives U-Boot a `command` to boot with, in place of its environment's.
    pub fn set_boot_command(&mut self, command: &str) {
        let mut tree = DeviceTree::from_fdt(&Fdt::new(&self.bytes).expect("it was just written"));
        let mut config = DeviceTreeNode::new_unchecked("config");
        properties::set(&mut config, "bootcmd", command);
        tree.root.add_child(config);
        self.bytes = tree.to_dtb();
    }

    /// The values that are filled in at boot, once the tree is loaded at `address`.
    pub fn fills_at(&self, address: u64) -> Vec<Fill> {
        let tree = Fdt::new(&self.bytes).expect("the tree was just written");
        let fill = |blank: &Blank| {
            let property = tree.find_node(&blank.path)?.property(blank.property)?;
            let offset = property.value().as_ptr().addr() - self.bytes.as_ptr().addr();
            Some(Fill {
                kind: blank.kind,
                guest: Span::new(address + offset as u64, property.value().len() as u64),
            })
        };
        self.blanks.iter().filter_map(fill).collect()
    }
}

/// The tree of the domain of `plan`, which has its initramfs at that span, and is to leave
/// `reserved` alone.
pub(super) fn build(
    plan: &DomainPlan<'_>,
    initramfs: Option<Span>,
    reserved: &[Span],
    board_tree: Option<&BoardTree>,
) -> Result<Tree> {
    let domain = plan.domain;
    let mut root = generate::virtual_hardware(plan, initramfs);
    let seed = |(name, _)| Blank::new(fill::SEED, "/chosen", name);
    let mut blanks = Vec::from(generate::SEEDS.map(seed));
    blanks.extend(self_test::describe(plan, &mut root));
    let mut tree = match board_tree {
        Some(board) if domain.role == Role::Base && domain.is_linux() => {
            let (tree, more) = graft::derive(plan, board, root)?;
            blanks.extend(more);
            tree
        }
        _ => {
            generate::add_real_devices(plan, &mut root);
            let mut tree = DeviceTree::new();
            tree.root = root;
            tree
        }
    };
    let reservation = |span: &Span| MemoryReservation::new(span.start, span.size);
    tree.memory_reservations
        .extend(reserved.iter().map(reservation));
    let bytes = tree.to_dtb();
    Ok(Tree { bytes, blanks })
}
